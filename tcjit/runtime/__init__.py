"""Compiling, caching, placing arrays and launching."""
