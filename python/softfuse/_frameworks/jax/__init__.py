"""JAX's arrays, and the kernels as its primitive."""

from softfuse._frameworks.jax.framework import FRAMEWORK

__all__ = ["FRAMEWORK"]
