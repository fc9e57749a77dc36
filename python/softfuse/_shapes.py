"""Axes, shapes and types that operations and frameworks both work out."""

from collections.abc import Mapping, Sequence
from typing import Any

from softfuse._arguments import Dim

FLOAT8_TYPES = ("float8_e4m3fn", "float8_e5m2")  # Only a cache of keys and values may have them.


def class_dim(types: Mapping[str, str], given: Mapping[str, Any]) -> Any:
    """In a kernel's call. A product's is the last."""
    return given.get("dim", None if types.get("dim") == "axes?" else -1)


def reduced_axes(rank: int, dim: Dim) -> list[int]:
    """Axes out of range are for the library to refuse."""
    listed = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return [axis for axis in range(rank) if axis in listed or axis - rank in listed]


def reduced_shape(shape: Sequence[Any], dim: Dim, keepdim: bool = False) -> list[Any]:
    if dim == -1 and not keepdim:  # Saves host time in the usual case.
        return list(shape[:-1])
    axes = reduced_axes(len(shape), dim)
    kept = [axis for axis in range(len(shape)) if keepdim or axis not in axes]
    return [1 if axis in axes else shape[axis] for axis in kept]


def reduced_type(*arrays: Any) -> str:
    return "float64" if 8 in [each.dtype.itemsize for each in arrays] else "float32"


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
