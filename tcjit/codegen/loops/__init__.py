"""Rewrites of a checked program's loops, which come before its statements become definitions."""
