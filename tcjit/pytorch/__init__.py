"""Kernels under autograd and torch.compile. Only a call on PyTorch tensors imports this."""
