"""Cuts an array into blocks of bounded size."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from softfuse._devices import Device
from softfuse.cli.array_types import Array, DType

BLOCK_BYTES = 64 << 20

# A block that is scattered more finely than this uses only a part of each page that it touches,
# and the file would be read many times over.
MOST_RUNS_PER_BLOCK = 1 << 14

Index: TypeAlias = tuple[slice, ...]
# Some whole rows: their place among all rows, and a call's operands and options, on a device.
Block: TypeAlias = tuple[Index, tuple[Any, ...], dict[str, Any]]


class Logits(NamedTuple):
    """Stored ones, or a linear layer's."""

    device: Device
    shape: tuple[int, ...]
    row_shape: tuple[int, ...]
    axis: int  # Of the classes.
    dtype: DType  # Of the file that they come from.
    blocks: Iterator[Block]


def capacity(itemsize: int) -> int:
    """How many elements of that size a block holds."""
    return max(BLOCK_BYTES // max(itemsize, 1), 1)


def slices(size: int, step: int) -> list[slice]:
    """Cuts an axis. An empty one still has one slice."""
    return [slice(start, start + step) for start in range(0, size or 1, step)]


class Blocks:
    """A grid over `array`, whose rows lie along `axes`, for elements that take `itemsize` bytes.

    A block holds whole rows if it can. Otherwise it is one run of the file, with a piece of each.
    """

    def __init__(self, array: Array, axes: tuple[int, ...], itemsize: int) -> None:
        self._shape = array.shape
        self._axes = axes
        self._row_axes = [axis for axis in range(array.ndim) if axis not in axes]
        self._capacity = capacity(itemsize)
        self._inner_to_outer = sorted(range(array.ndim), key=lambda axis: array.strides[axis])

        self._extents = self._fill(sorted(self._inner_to_outer, key=lambda axis: axis not in axes))
        if self.splits_rows or self._runs_per_block() > MOST_RUNS_PER_BLOCK:
            self._extents = self._fill(self._inner_to_outer)

    @property
    def splits_rows(self) -> bool:
        return any(self._extents[axis] < self._shape[axis] for axis in self._axes)

    def row_groups(self) -> Iterator[Index]:
        """Indices into an array that has one value per row."""
        return self._grid(self._row_axes)

    def pieces(self, rows: Index) -> Iterator[Index]:
        """The blocks that make up a group of rows, as indices into the array."""
        places = np.argsort([*self._row_axes, *self._axes])
        return (tuple((*rows, *cuts)[at] for at in places) for cuts in self._grid(self._axes))

    def _fill(self, axes: Iterable[int]) -> dict[int, int]:
        """A block's extents, when each axis in turn takes all the room that it can."""
        extents, room = {}, self._capacity
        for axis in axes:
            extents[axis] = max(min(self._shape[axis], room), 1)
            room //= extents[axis]
        return extents

    def _runs_per_block(self) -> int:
        first_cut_outwards = itertools.dropwhile(
            lambda axis: self._extents[axis] >= self._shape[axis], self._inner_to_outer
        )
        return math.prod(self._extents[axis] for axis in list(first_cut_outwards)[1:])

    def _grid(self, axes: Sequence[int]) -> Iterator[Index]:
        """In the file's order."""
        outer_to_inner = [axis for axis in reversed(self._inner_to_outer) if axis in axes]
        cuts = [slices(self._shape[axis], self._extents[axis]) for axis in outer_to_inner]
        for block in itertools.product(*cuts):
            yield tuple(block[outer_to_inner.index(axis)] for axis in axes)


def groups(shape: tuple[int, ...], itemsize: int) -> Iterator[Index]:
    """Blocks of a grid in C order, whose cells take `itemsize` bytes and are never split."""
    return Blocks(np.empty(shape, bool), (), itemsize).row_groups()


def cut(array: Array, index: Index) -> Array:
    """A view, also of a 0-d array, from which NumPy would otherwise take a scalar."""
    return array[index] if index else array


def store(results: Iterable[Array], outs: Sequence[Array], index: Index) -> None:
    for out, result in zip(outs, results, strict=True):
        cut(out, index)[...] = result
