"""Recognising matrix products in a stage."""
