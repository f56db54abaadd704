"""Differentiating loops: each becomes a scan, whose gradient is a loop in the other direction."""
