"""Kernels under autograd, torch.func and torch.compile."""
