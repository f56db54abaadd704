"""Helps for slips from the habits of NumPy, PyTorch, einsum and C. Nothing here runs until a program has failed."""
