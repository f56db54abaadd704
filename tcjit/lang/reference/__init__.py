"""A program's meaning in plain NumPy, with error bounds."""
