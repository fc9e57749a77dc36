"""A check of a tensor's values that also works inside a compiled graph."""

import torch
from torch import Tensor


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """An eager call waits for the device. A graph cannot, and asserts there."""
    if torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)
