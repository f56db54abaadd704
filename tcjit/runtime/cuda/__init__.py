"""The CUDA driver, and launching on a GPU."""
