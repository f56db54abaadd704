"""Kernels under jax.jit, grad and vmap."""

import jax

from tcjit.errors import ArgumentError

if jax.__version_info__ < (0, 10):
    raise ArgumentError(f"a kernel needs JAX 0.10 or later inside jax.jit, grad or vmap, and this is {jax.__version__}")
