"""A check of a tensor's values that also works where they cannot be read."""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


def can_read(tensor: Tensor) -> bool:
    """Not while a graph is compiled or captured."""
    return not (torch.compiler.is_compiling() or is_tracing(tensor) or tensor.is_meta)


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """An eager call waits for the device. A graph cannot, and asserts there."""
    if not can_read(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)
