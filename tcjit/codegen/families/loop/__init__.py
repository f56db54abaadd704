"""Loops: in one kernel, as a parallel scan, or with launches in each step."""
