"""PyTorch's tensors, and the kernels as its operators."""

from softfuse._frameworks.torch.framework import FRAMEWORK

__all__ = ["FRAMEWORK"]
