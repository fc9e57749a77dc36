"""The operations that can take a row in pieces, a block at a time."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import softfuse as sf
from softfuse._devices import Device, open_device
from softfuse._errors import CommandError
from softfuse.bench.operations import Operation
from softfuse.cli.array_types import FLOAT64, Layout, float_type, reduced_type
from softfuse.cli.blocks import Blocks, Index, cut, store
from softfuse.cli.outputs import create_output, probability_type
from softfuse.cli.read_arrays import read_array, read_state
from softfuse.cli.score_flags import ScoreFlags, broadcast


class Rows:
    """The first input, whose rows lie along `--dim`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.x = x = read_array(arguments.inputs[0], arguments.scratch)
        self.axes = _axes(arguments.dim, x.shape)
        self.score = ScoreFlags(arguments, x.shape, self.axes)
        self.device = open_device(arguments.device)

    def upload(self, index: Index) -> tuple[Any, dict[str, Any]]:
        """A block, and its score options."""
        block = cut(self.x, index).astype(float_type(self.x.dtype), copy=False)
        return self.device.upload(block), self.score.for_block(index, self.device)


def run(arguments: argparse.Namespace, operation: Operation) -> None:
    """`softmax` and `log_softmax` read rows twice if blocks split them, first for their state."""
    rows = Rows(arguments)
    x, axes, device = rows.x, rows.axes, rows.device
    row_shape, location = rows.score.row_shape, arguments.state
    halves = read_state(location, arguments.scratch) if location else ()
    state = [broadcast(half, row_shape, f"--state {location}", per_row=True) for half in halves]
    kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    shape, dtype = kept_shape if arguments.keepdim else row_shape, reduced_type(x.dtype)
    if operation.normalises:
        shape, dtype = x.shape, probability_type(arguments, x.dtype)
    layout = Layout(shape, dtype, bool(np.isfortran(x)))
    blocks = Blocks(x, axes, max(float_type(x.dtype).itemsize, layout.dtype.itemsize))
    reads = 2 if operation.normalises and blocks.splits_rows and not state else 1

    def on_pieces(function: Any, group: Index, **options: Any) -> Iterator[tuple[Index, Any]]:
        for index in blocks.pieces(group):
            block, own = rows.upload(index)
            yield index, function(block, axes, **options, **own)
            advance(index)

    def merged_state(group: Index) -> sf.SoftmaxState[Any]:
        """On the host and in float64, so that the error does not grow with the number of pieces."""
        states = (download_wide(device, each) for _, each in on_pieces(sf.softmax_state, group))
        return functools.reduce(lambda left, right: sf.merge_states([left, right]), states)

    with create_output(arguments, x.shape, layout, passes=reads) as (outs, advance):
        out = outs[0].squeeze(axes) if arguments.keepdim else outs[0]
        for group in blocks.row_groups():
            if operation.normalises:
                options = {"dtype": device.dtype(out.dtype)}
                if own := merged_state(group) if reads > 1 else [cut(h, group) for h in state]:
                    wide = reduced_type(x.dtype)
                    options["state"] = tuple(device.upload(np.array(each, wide)) for each in own)
                for index, result in on_pieces(operation.function, group, **options):
                    cut(out, index)[...] = device.download(result)
            elif operation.name == "softmax_state":
                store(merged_state(group), outs, group)
            elif blocks.splits_rows:
                cut(out, group)[...] = merged_state(group).logsumexp
            else:
                [(_, result)] = on_pieces(operation.function, group)
                cut(out, group)[...] = device.download(result)


def download_wide(device: Device, state: sf.SoftmaxState[Any]) -> sf.SoftmaxState[Any]:
    return sf.SoftmaxState(*(device.download(half).astype(FLOAT64) for half in state))


def _axes(text: str | None, shape: tuple[int, ...]) -> tuple[int, ...]:
    if text == "all":
        return tuple(range(len(shape)))
    try:
        dims = [-1] if text is None else [int(each) for each in text.split(",")]
    except ValueError:
        raise CommandError(
            f"--dim is {text!r}; expected an integer, integers with commas between, or all"
        ) from None
    rank = max(len(shape), 1)  # A 0-d array is one row of one entry.
    if not all(-rank <= dim < rank for dim in dims):
        raise CommandError(f"--dim is {text}; expected {-rank} to {rank - 1} for shape {shape}")
    axes = {dim % rank for dim in dims}
    if len(axes) < len(dims):
        raise CommandError(f"--dim is {text}; expected each axis at most once")
    return tuple(sorted(axes)) if shape else ()
