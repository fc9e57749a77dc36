"""softmax_matmul and attention on files, a block of the scores at a time."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

import softfuse as sf
from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.bench.operations import Operation
from softfuse.cli.array_types import FLOAT64, Array, Layout, float_type, reduced_type
from softfuse.cli.blocks import Index, capacity, groups, slices, store
from softfuse.cli.outputs import create_output, probability_type
from softfuse.cli.read_arrays import read_array, read_operands
from softfuse.cli.rows import download_wide
from softfuse.cli.score_flags import ScoreFlags

Part: TypeAlias = tuple[Any, sf.SoftmaxState[Any]]


def run(arguments: argparse.Namespace, operation: Operation) -> None:
    is_attention, tf32 = operation.is_attention, bool(arguments.tf32)
    first, *others = _read_operands(arguments, is_attention)
    v = others[-1]
    shape = (*first.shape[:-1], v.shape[-2])  # The scores'.
    score = ScoreFlags(arguments, shape, (len(shape) - 1,))
    sinks = arguments.sinks and read_array(arguments.sinks, arguments.scratch)
    if sinks is not None and sinks.shape != (heads := shape[-3:-2] or (1,)):
        raise CommandError(
            f"--sinks {arguments.sinks} has shape {sinks.shape}; expected {heads}, one per head"
        )
    device = open_device(arguments.device)
    result = Layout((*shape[:-1], v.shape[-1]), probability_type(arguments, v.dtype))
    states = Layout(shape[:-1], reduced_type(v.dtype))

    queries, length = shape[-2:]
    width = max(each.shape[-1] for each in others)  # For one query or key.
    dtype = result.dtype
    if length * max(width, 1) > capacity(dtype.itemsize):
        dtype = reduced_type(dtype)  # A piece's result is not rounded to 16 bits.
    # The shares of the scores, each operand and the result all fit in a block.
    most_keys = max(min(length, capacity(max(width, 1) * dtype.itemsize)), 1)
    most_rows = capacity(max(most_keys, width) * dtype.itemsize)
    matrix_bytes = max(queries * most_keys, most_keys * width, queries * width) * dtype.itemsize

    def piece(index: Index) -> Part:
        *matrices, _, keys = index
        options = score.for_block(index, device) | {"return_state": True, "tf32": tf32}
        # The mask hides the same scores, but only lengths keep a NaN in v out of the result.
        if (lengths := score.lengths_within(index)) is not None:
            options["lengths"] = device.upload(lengths)
        if sinks is not None and keys.start == 0:  # They count once.
            own = sinks[matrices[-1]] if matrices else sinks
            options["sinks"] = device.upload(own.astype(float_type(own.dtype)))
        blocks = [first[index[:-1] if is_attention else index]]
        blocks += [_keys_of(each, shape, matrices, keys) for each in others]
        placed = [device.upload(block.astype(dtype, copy=False)) for block in blocks]
        out, state = operation.function(*placed, **options)
        advance(index)
        return device.download(out), download_wide(device, state)

    with create_output(arguments, shape, result, states) as (outs, advance):
        for matrices in groups(shape[:-2], matrix_bytes):
            for rows in slices(queries, most_rows):
                parts = (piece((*matrices, rows, keys)) for keys in slices(length, most_keys))
                out, state = _merged(parts, score) if length > most_keys else next(parts)
                store([out, *state][: len(outs)], outs, (*matrices, rows))


def _merged(parts: Iterator[Part], score: ScoreFlags) -> Part:
    """Pieces meet on the host in float64, so that the error does not grow with their number."""
    widened = ((out.astype(FLOAT64), state) for out, state in parts)
    out, state = functools.reduce(lambda left, right: sf.merge_outputs([left, right]), widened)
    if not score.has_masking:
        out[state.max == -np.inf] = np.nan  # To a merge, a row of -inf is merely empty.
    return out, state


def _keys_of(operand: Array, shape: tuple[int, ...], matrices: list[slice], keys: slice) -> Array:
    """With a key head for each query head, since a block may cut a group."""
    if operand.shape[:-2] == shape[:-2]:
        return operand[(*matrices, keys)]
    heads = np.arange(shape[-3])[matrices[-1]]
    return operand[(*matrices[:-1], heads * operand.shape[-3] // max(shape[-3], 1), keys)]


def _read_operands(arguments: argparse.Namespace, is_attention: bool) -> list[Array]:
    """With an axis for each of the scores'. All broadcast, but for a group's shared key head."""
    (first, *others), found = read_operands(arguments.inputs, arguments.scratch)
    k, v = others[0], others[-1]  # softmax_matmul's are one array.
    inner, expected = -2, "(..., m, n) and (..., n, d)"
    if is_attention:
        inner, expected = -1, "(..., queries, size), (..., keys, size) and (..., keys, value size)"
    are_matrices = min(first.ndim, k.ndim, v.ndim) >= 2
    if not are_matrices or first.shape[-1] != k.shape[inner] or k.shape[-2] != v.shape[-2]:
        raise CommandError(f"{found}; expected {expected}")
    try:
        own, shared = first.shape[:-2], np.broadcast_shapes(k.shape[:-2], v.shape[:-2])
        are_grouped = is_attention and own and shared and shared[-1] and own[-1] % shared[-1] == 0
        own = np.broadcast_shapes(own, (*shared[:-1], 1) if are_grouped else shared)
    except ValueError:
        grouped = ", or key heads that divide the heads" * is_attention
        raise CommandError(f"{found}; expected leading axes that broadcast{grouped}") from None
    shared = (*own[:-1], shared[-1]) if are_grouped else own
    others = [np.broadcast_to(each, shared + each.shape[-2:]) for each in others]
    return [np.broadcast_to(first, own + first.shape[-2:]), *others]
