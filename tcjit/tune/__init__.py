"""Searching for fast schedules by measuring them, in worker processes."""
