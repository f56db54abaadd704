"""The processes that compile and measure, on this machine or on a Ray cluster."""
