"""Showing a run: its progress, and the HTML page."""
