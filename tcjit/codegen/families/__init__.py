"""The schedule families, each of which lowers stages to kernels."""
