"""torch.func can differentiate an autograd.Function, but not an operator's own formula."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

FUNCTIONS: dict[str, Any] = {}  # By their kernels' names.


def apply(name: str, *arguments: Any) -> Any:
    if "torch.distributed.tensor" in sys.modules:
        import_module("softfuse._frameworks.torch.sharded.dtensor_kernels")
    wrapped = [Whole(each) if isinstance(each, list | tuple) else each for each in arguments]
    if torch.is_grad_enabled():
        wrapped = [_outside_inference(each) for each in wrapped]
    return FUNCTIONS[name].apply(*wrapped)


def _outside_inference(argument: Any) -> Any:
    """vmap's wrapper hides from `savable` that a tensor was made in inference mode."""
    if not isinstance(argument, Tensor) or argument.is_inference():
        return argument
    return argument.clone() if torch.func.debug_unwrap(argument).is_inference() else argument


class Whole:
    """Keeps torch.func from taking a list of integers for a list of arguments."""

    def __init__(self, value: Sequence[int]) -> None:
        self.value = value

    @staticmethod
    def unwrap(argument: Any) -> Any:
        return argument.value if isinstance(argument, Whole) else argument
