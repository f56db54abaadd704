"""Kernels that were compiled ahead of time: what a bundle holds, and finding the code for a call in it."""
