"""softmax_matmul, attention and merge_outputs on files, a block at a time."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

import softfuse as sf
from softfuse._devices import Device
from softfuse.cli.array_types import FLOAT64, Array, DType, float_type, reduced_type
from softfuse.cli.blocks import Index, capacity, cut, groups, slices
from softfuse.cli.blockwise import download_wide, upload_state
from softfuse.cli.progress import Advance, progress_bar
from softfuse.cli.score_flags import ScoreFlags

Part: TypeAlias = tuple[Any, sf.SoftmaxState[Any]]


@dataclass(frozen=True)
class Product(ABC):
    """For scores of that shape. The operands have an axis for each of theirs."""

    name: ClassVar[str]
    device: Device
    shape: tuple[int, ...]
    score: ScoreFlags
    tf32: bool
    operands: Sequence[Array]

    @property
    @abstractmethod
    def _widest(self) -> int:
        """The most entries that an operand or the result has for one query or key."""

    @abstractmethod
    def _multiply(self, index: Index, dtype: DType, options: dict[str, Any]) -> Any:
        """For that block of the scores."""

    def write(self, outs: Sequence[Array]) -> None:
        """The result, and the state if there are arrays for it."""
        (queries, length), width = self.shape[-2:], self._widest
        dtype = outs[0].dtype
        if length * max(width, 1) > capacity(dtype.itemsize):
            dtype = reduced_type(dtype)  # A piece's result is not rounded to 16 bits.
        # The shares of the scores, each operand and the result all fit in a block.
        keys = max(min(length, capacity(max(width, 1) * dtype.itemsize)), 1)
        rows = capacity(max(keys, width) * dtype.itemsize)
        matrix_bytes = max(queries * keys, keys * width, queries * width) * dtype.itemsize
        pieces = slices(length, keys)
        with progress_bar(self.name, math.prod(self.shape)) as advance:
            for matrices in groups(self.shape[:-2], matrix_bytes):
                for some_rows in slices(queries, rows):
                    index = (*matrices, some_rows)
                    _store(self._rows(index, pieces, dtype, advance), outs, index)

    def _rows(self, rows: Index, pieces: list[slice], dtype: DType, advance: Advance) -> Part:
        """Pieces meet on the host in float64, so that the error does not grow with their number."""
        parts = (self._piece((*rows, keys), dtype, advance) for keys in pieces)
        if len(pieces) == 1:
            return next(parts)
        widened = ((out.astype(FLOAT64), state) for out, state in parts)
        out, state = functools.reduce(lambda left, right: sf.merge_outputs([left, right]), widened)
        if not self.score.has_masking:
            out[state.max == -np.inf] = np.nan  # To a merge, a row of -inf is merely empty.
        return out, state

    def _piece(self, index: Index, dtype: DType, advance: Advance) -> Part:
        device = self.device
        options = self.score.for_block(index, device) | {"return_state": True, "tf32": self.tf32}
        # The mask hides the same scores, but only lengths keep a NaN in v out of the result.
        if (lengths := self.score.lengths_within(index)) is not None:
            options["lengths"] = device.upload(lengths)
        out, state = self._multiply(index, dtype, options)
        advance(np.broadcast_to(0, self.shape)[index].size)
        return device.download(out), download_wide(device, state)

    def _uploaded(self, dtype: DType, *blocks: Array) -> list[Any]:
        return [self.device.upload(block.astype(dtype, copy=False)) for block in blocks]


class SoftmaxMatmul(Product):
    name = "softmax_matmul"

    @property
    def _widest(self) -> int:
        return int(self.operands[-1].shape[-1])

    def _multiply(self, index: Index, dtype: DType, options: dict[str, Any]) -> Any:
        a, v = self.operands
        blocks = self._uploaded(dtype, a[index], v[(*index[:-2], index[-1])])
        return sf.softmax_matmul(*blocks, **options)


@dataclass(frozen=True)
class Attention(Product):
    name = "attention"
    sinks: Array | None

    @property
    def _widest(self) -> int:
        return max(int(each.shape[-1]) for each in self.operands)

    def _multiply(self, index: Index, dtype: DType, options: dict[str, Any]) -> Any:
        q, k, v = self.operands
        *matrices, _, keys = index
        if self.sinks is not None and keys.start == 0:  # They count once.
            sinks = self.sinks[matrices[-1]] if matrices else self.sinks
            [options["sinks"]] = self._uploaded(float_type(sinks.dtype), sinks)
        blocks = q[index[:-1]], *(self._keys_of(each, matrices, keys) for each in (k, v))
        return sf.attention(*self._uploaded(dtype, *blocks), **options)

    def _keys_of(self, operand: Array, matrices: list[slice], keys: slice) -> Array:
        """With a key head for each query head, since a block may cut a group."""
        if not matrices:
            return operand[keys]
        heads = np.arange(self.shape[-3])[matrices[-1]]
        key_heads = heads * operand.shape[-3] // max(self.shape[-3], 1)
        return operand[(*matrices[:-1], key_heads, keys)]


def merge_outputs(device: Device, parts: Sequence[Sequence[Array]], outs: Sequence[Array]) -> None:
    """Each part has arrays like the outputs. One block holds some rows of all of them."""
    row_shape, dtype = outs[1].shape, outs[1].dtype
    row_bytes = (outs[0].shape[-1] + 2) * dtype.itemsize * len(parts)
    with progress_bar("merge_outputs", outs[1].size) as advance:
        for rows in groups(row_shape, row_bytes):
            blocks = ([cut(array, rows) for array in part] for part in parts)
            merged, state = sf.merge_outputs(
                [
                    (device.upload(out.astype(dtype)), upload_state(device, halves, dtype))
                    for out, *halves in blocks
                ]
            )
            _store((device.download(merged), download_wide(device, state)), outs, rows)
            advance(cut(outs[1], rows).size)


def _store(part: Part, outs: Sequence[Array], rows: Index) -> None:
    result, state = part
    for out, block in zip(outs, (result, *state), strict=False):
        cut(out, rows)[...] = block
