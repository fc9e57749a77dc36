"""Any axis, for the operations whose kernels work along the last."""

from typing import Any

from softfuse._arguments import UNSET, integer, one_dim
from softfuse._arrays import Adapter
from softfuse._scores import Scores


def accept_axis(operation: str, x: Any, dim: object, axis: object) -> int:
    """Counted from the end, so that the last is -1."""
    if axis is UNSET and type(dim) is int and dim == -1:
        return -1
    given = integer(operation, "dim", one_dim(operation, dim, axis), "an integer")
    rank: int = max(x.ndim, 1)
    if not -rank <= given < rank:
        raise IndexError(
            f"{operation}: dim is {given}; "
            f"expected {-rank} to {rank - 1} for shape {tuple(x.shape)}"
        )
    return given % rank - rank


def move_to_last(
    operation: str, adapter: Adapter, x: Any, scores: Scores, dim: int
) -> tuple[Any, Scores]:
    """Views of `x` and its mask. Per-row arrays lack that axis, and stay as they are."""
    if scores.causal or scores.window is not None:
        raise ValueError(
            f"{operation}: dim is {x.ndim + dim}; expected the last axis with causal or window"
        )
    mask = scores.mask
    if mask is not None:
        sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
        if mask.ndim > x.ndim or any(own != 1 and own != other for own, other in sizes):
            raise ValueError(
                f"{operation}: mask has shape {tuple(mask.shape)}; "
                f"expected one that broadcasts to {tuple(x.shape)}"
            )
        mask = adapter.namespace.moveaxis(mask[(*[None] * (x.ndim - mask.ndim), ...)], dim, -1)
    return adapter.namespace.moveaxis(x, dim, -1), Scores(mask, *scores[1:])
