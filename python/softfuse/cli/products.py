"""softmax_matmul and merge_outputs on files, a block at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import softfuse as sf
from softfuse._devices import Device
from softfuse.cli.array_types import FLOAT64, Array, DType, reduced_type
from softfuse.cli.blocks import Index, capacity, cut, groups, slices
from softfuse.cli.blockwise import download_wide, upload_state
from softfuse.cli.progress import Advance, progress_bar
from softfuse.cli.score_flags import ScoreFlags

Part: TypeAlias = tuple[Any, sf.SoftmaxState[Any]]


@dataclass(frozen=True)
class Product:
    """`a` and `v` have the same leading axes."""

    device: Device
    a: Array
    v: Array
    score: ScoreFlags
    tf32: bool

    def write(self, outs: Sequence[Array]) -> None:
        """The result, and the state if there are arrays for it."""
        (queries, length), width = self.a.shape[-2:], self.v.shape[-1]
        dtype = outs[0].dtype
        if length * max(width, 1) > capacity(dtype.itemsize):
            dtype = reduced_type(dtype)  # A piece's result is not rounded to 16 bits.
        # The shares of a, v and the result each fit in a block.
        keys = max(min(length, capacity(max(width, 1) * dtype.itemsize)), 1)
        rows = capacity(max(keys, width) * dtype.itemsize)
        matrix_bytes = max(queries * keys, keys * width, queries * width) * dtype.itemsize
        pieces = slices(length, keys)
        with progress_bar("softmax_matmul", self.a.size) as advance:
            for matrices in groups(self.a.shape[:-2], matrix_bytes):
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
        blocks = self.a[index], self.v[(*index[:-2], index[-1])]
        options = self.score.for_block(index, device)
        # The mask hides the same scores, but only lengths keep a NaN in v out of the result.
        if (lengths := self.score.lengths_within(index)) is not None:
            options["lengths"] = device.upload(lengths)
        a, v = (device.upload(block.astype(dtype, copy=False)) for block in blocks)
        out, state = sf.softmax_matmul(a, v, return_state=True, tf32=self.tf32, **options)
        advance(blocks[0].size)
        return device.download(out), download_wide(device, state)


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
