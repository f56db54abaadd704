"""The families for the largest keys of each row."""
