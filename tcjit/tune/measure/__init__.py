"""Checking and timing a candidate, inside a worker."""
