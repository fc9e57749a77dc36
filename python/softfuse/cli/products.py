"""softmax_matmul and attention on files, a block of the scores at a time."""

import argparse
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import softfuse as sf
from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.bench.operations import Operation
from softfuse.cli.array_types import FLOAT64, Array, DType, float_type, reduced_type
from softfuse.cli.blocks import Index, capacity, groups, slices, store
from softfuse.cli.outputs import create_output, probability_type
from softfuse.cli.progress import Advance, progress_bar
from softfuse.cli.read_arrays import read_array, read_operands
from softfuse.cli.rows import download_wide
from softfuse.cli.score_flags import ScoreFlags
from softfuse.cli.write_arrays import Layout

Part: TypeAlias = tuple[Any, sf.SoftmaxState[Any]]


def run(arguments: argparse.Namespace, operation: Operation) -> None:
    product = _Product(arguments, operation)
    rows, v = product.shape[:-1], product.operands[-1]
    out = Layout((*rows, v.shape[-1]), probability_type(arguments, v.dtype))
    with create_output(arguments, out, Layout(rows, reduced_type(v.dtype))) as outs:
        product.write(outs)


class _Product:
    """The operands have an axis for each of the scores'."""

    def __init__(self, arguments: argparse.Namespace, operation: Operation) -> None:
        self.operation, self.tf32 = operation, bool(arguments.tf32)
        broadcast = _broadcast_heads if operation.is_attention else _broadcast_matrices
        self.operands = broadcast(*read_operands(arguments.inputs, arguments.scratch))
        self.shape = (*self.operands[0].shape[:-1], self.operands[-1].shape[-2])  # The scores'.
        self.score = ScoreFlags(arguments, self.shape, (len(self.shape) - 1,))
        self.sinks = sinks = arguments.sinks and read_array(arguments.sinks, arguments.scratch)
        if sinks is not None and sinks.shape != (heads := self.shape[-3:-2] or (1,)):
            raise CommandError(
                f"--sinks {arguments.sinks} has shape {sinks.shape}; expected {heads}, one per head"
            )
        self.device = open_device(arguments.device)

    def write(self, outs: Sequence[Array]) -> None:
        """The result, and the state if there are arrays for it."""
        queries, length = self.shape[-2:]
        width = max(each.shape[-1] for each in self.operands[1:])  # For one query or key.
        dtype = outs[0].dtype
        if length * max(width, 1) > capacity(dtype.itemsize):
            dtype = reduced_type(dtype)  # A piece's result is not rounded to 16 bits.
        # The shares of the scores, each operand and the result all fit in a block.
        keys = max(min(length, capacity(max(width, 1) * dtype.itemsize)), 1)
        rows = capacity(max(keys, width) * dtype.itemsize)
        matrix_bytes = max(queries * keys, keys * width, queries * width) * dtype.itemsize
        pieces = slices(length, keys)
        with progress_bar(self.operation.name, math.prod(self.shape)) as advance:
            for matrices in groups(self.shape[:-2], matrix_bytes):
                for some_rows in slices(queries, rows):
                    out, state = self._rows((*matrices, some_rows), pieces, dtype, advance)
                    store([out, *state][: len(outs)], outs, (*matrices, some_rows))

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
        device, (first, *others), (*matrices, _, keys) = self.device, self.operands, index
        options = self.score.for_block(index, device) | {"return_state": True, "tf32": self.tf32}
        # The mask hides the same scores, but only lengths keep a NaN in v out of the result.
        if (lengths := self.score.lengths_within(index)) is not None:
            options["lengths"] = device.upload(lengths)
        if self.sinks is not None and keys.start == 0:  # They count once.
            sinks = self.sinks[matrices[-1]] if matrices else self.sinks
            options["sinks"] = device.upload(sinks.astype(float_type(sinks.dtype)))
        blocks = [first[index[:-1] if self.operation.is_attention else index]]
        blocks += [self._keys_of(each, matrices, keys) for each in others]
        placed = [device.upload(block.astype(dtype, copy=False)) for block in blocks]
        out, state = self.operation.function(*placed, **options)
        advance(np.broadcast_to(0, self.shape)[index].size)
        return device.download(out), download_wide(device, state)

    def _keys_of(self, operand: Array, matrices: list[slice], keys: slice) -> Array:
        """With a key head for each query head, since a block may cut a group."""
        if operand.shape[:-2] == self.shape[:-2]:
            return operand[(*matrices, keys)]
        heads = np.arange(self.shape[-3])[matrices[-1]]
        key_heads = heads * operand.shape[-3] // max(self.shape[-3], 1)
        return operand[(*matrices[:-1], key_heads, keys)]


def _broadcast_matrices(operands: list[Array], found: str) -> list[Array]:
    a, v = operands
    if min(a.ndim, v.ndim) < 2 or a.shape[-1] != v.shape[-2]:
        raise CommandError(f"{found}; expected (..., m, n) and (..., n, d)")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], v.shape[:-2])
    except ValueError:
        raise CommandError(f"{found}; expected leading axes that broadcast") from None
    return [np.broadcast_to(each, batch + each.shape[-2:]) for each in operands]


def _broadcast_heads(operands: list[Array], found: str) -> list[Array]:
    """All leading axes, but for a group's shared key head."""
    q, k, v = operands
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise CommandError(
            f"{found}; expected (..., queries, size), (..., keys, size) and (..., keys, value size)"
        )
    try:
        of_keys = np.broadcast_shapes(k.shape[:-2], v.shape[:-2])
        are_grouped = bool(
            q.ndim > 2 and of_keys and of_keys[-1] and q.shape[-3] % of_keys[-1] == 0
        )
        batch = np.broadcast_shapes(q.shape[:-2], (*of_keys[:-1], 1) if are_grouped else of_keys)
    except ValueError:
        raise CommandError(
            f"{found}; expected leading axes that broadcast, or key heads that divide the heads"
        ) from None
    batches = [batch, *[(*batch[:-1], of_keys[-1]) if are_grouped else batch] * 2]
    return [
        np.broadcast_to(array, leading + array.shape[-2:])
        for array, leading in zip(operands, batches, strict=True)
    ]
