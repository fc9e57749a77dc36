"""Leads an operation's checked arguments to the sharded kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from softfuse._arrays import Adapted
from softfuse._arrays.torch import TorchAdapter, has_dtensor
from softfuse.distributed import _keys, _slices
from softfuse.distributed._exchange import Group


class SliceAdapter(TorchAdapter):
    def __init__(self, group: Group) -> None:
        # The operators stay the plain adapter's.
        self._group = group

    def accept(self, operation: str, name: str, value: Any) -> Any:
        array = value.array if isinstance(value, Adapted) else value
        self.require_own(operation, name, array)
        return super().accept(operation, name, array)

    def call(self, operation: str, *arguments: Any) -> Sequence[Any]:
        if not has_dtensor(arguments):
            return self._on_slices(operation, arguments)
        if self._group is not None:
            raise ValueError(
                f"{operation}: got a group and a DTensor; expected none, as its mesh has the group"
            )
        return self.call_watched(operation, arguments)

    def call_into(self, operation: str, out: Any, *arguments: Any) -> Sequence[Any]:
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                self.refuse_gradient(operation, "an input", argument, "out= cannot carry")
        if has_dtensor(arguments):
            return super().call_into(operation, out, *arguments)
        return self._on_slices(operation, arguments, out)

    def _on_slices(self, name: str, arguments: Sequence[Any], out: Any = None) -> Sequence[Any]:
        if name == "attention":
            return _keys.call(arguments, self._group, out)
        return _slices.call(name, arguments, self._group, out)
