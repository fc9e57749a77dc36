"""Any axis, for the operations whose kernels work along the last."""

from typing import Any

from softfuse._accept import accept
from softfuse._arguments import integer
from softfuse._frameworks import Framework
from softfuse._operator import Given, Operator
from softfuse._scores import has_band


def is_last(dim: object) -> bool:
    return type(dim) is int and dim == -1


def accept_along(operator: Operator, given: Given, dim: object) -> tuple[Framework, Given, int]:
    """With views of `x` and its mask that end in that axis, which is also given from the end.

    Per-row arrays lack the axis, and stay as they are.
    """
    operation = operator.name
    framework, accepted = accept(operator, given, checks=False)
    x, mask = accepted["x"], accepted.get("mask")
    axis = integer(operation, "dim", dim, "an integer")
    rank: int = max(x.ndim, 1)
    if not -rank <= axis < rank:
        raise IndexError(
            f"{operation}: dim is {axis}; expected {-rank} to {rank - 1} for shape {tuple(x.shape)}"
        )
    axis = axis % rank - rank
    if axis != -1:
        if has_band(accepted):
            raise ValueError(
                f"{operation}: dim is {rank + axis}; expected the last axis with causal or window"
            )
        accepted["x"] = framework.namespace.moveaxis(x, axis, -1)
        if mask is not None:
            accepted["mask"] = framework.namespace.moveaxis(_widened(operation, mask, x), axis, -1)
    if operator.check is not None:
        operator.check(operation, accepted)
    return framework, accepted, axis


def _widened(operation: str, mask: Any, x: Any) -> Any:
    """To the rank of `x`."""
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(own != 1 and own != other for own, other in sizes):
        raise ValueError(
            f"{operation}: mask has shape {tuple(mask.shape)}; "
            f"expected one that broadcasts to {tuple(x.shape)}"
        )
    return mask[(*[None] * (x.ndim - mask.ndim), ...)]
