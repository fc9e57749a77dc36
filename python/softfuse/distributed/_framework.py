"""Leads an operation's accepted arguments to the sharded kernels."""

from collections.abc import Sequence
from typing import Any

from softfuse._frameworks import WithFramework
from softfuse._frameworks.torch.framework import FRAMEWORK, TorchFramework, has_dtensor
from softfuse._frameworks.torch.sharded import slices
from softfuse._frameworks.torch.sharded.exchange import Group
from softfuse._operator import Given, Operator


class SliceFramework(TorchFramework):
    def __init__(self, group: Group) -> None:
        self._group = group

    def accept_first(self, operation: str, name: str, value: WithFramework, dtype: Any) -> Any:
        self.require_own(operation, name, value.array)
        return super().accept_first(operation, name, value.array, dtype)

    def knows_sizes(self, operation: str) -> bool:
        return operation not in slices.CHOICES  # They choose among all ranks' classes.

    def readable(self, operation: str, name: str, array: Any) -> Any:
        if array.is_nested:
            raise TypeError(f"{operation}: {name} is nested; expected a dense slice")
        return super().readable(operation, name, array)

    def call(self, operator: Operator, given: Given) -> Sequence[Any]:
        if not has_dtensor(given.values()):
            return slices.call(FRAMEWORK, operator, given, self._group)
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
        return slices.call(FRAMEWORK, operator, given, self._group, out)
