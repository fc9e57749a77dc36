"""Leads an operation's accepted arguments to the sharded kernels."""

from collections.abc import Sequence
from typing import Any

from softfuse._frameworks import WithFramework
from softfuse._frameworks.torch.framework import FRAMEWORK, TorchFramework, has_dtensor
from softfuse._frameworks.torch.sharded import keys, slices
from softfuse._frameworks.torch.sharded.exchange import Group
from softfuse._operator import Given, Operator


class SliceFramework(TorchFramework):
    def __init__(self, group: Group) -> None:
        self._group = group

    def accept(self, operation: str, name: str, value: Any) -> Any:
        array = value.array if isinstance(value, WithFramework) else value
        self.require_own(operation, name, array)
        return super().accept(operation, name, array)

    def call(self, operator: Operator, given: Given) -> Sequence[Any]:
        if not has_dtensor(given.values()):
            return self._on_slices(operator, given)
        if self._group is not None:
            raise ValueError(
                f"{operator.name}: got a group and a DTensor; "
                "expected none, as its mesh has the group"
            )
        return FRAMEWORK.call(operator, given)

    def call_into(self, operator: Operator, out: Any, given: Given) -> Sequence[Any]:
        if has_dtensor(given.values()):
            return FRAMEWORK.call_into(operator, out, given)
        self.refuse_gradients(operator.name, given, "out= cannot carry")
        return self._on_slices(operator, given, out)

    def _on_slices(self, operator: Operator, given: Given, out: Any = None) -> Sequence[Any]:
        if operator.name == "attention":
            self.refuse_gradients(operator.name, given, "keys on several ranks cannot give")
            return keys.call(operator, given, self._group, out)
        return slices.call(FRAMEWORK, operator, given, self._group, out)
