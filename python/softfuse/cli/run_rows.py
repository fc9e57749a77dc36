"""Reads and checks the files of the operations over rows, and lays out their results."""

import argparse

import numpy as np

from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.cli import blockwise, losses, run_losses, score_flags, whole_rows
from softfuse.cli.array_types import Array, reduced_type
from softfuse.cli.outputs import create_output, probability_type, topk_layouts
from softfuse.cli.read_arrays import read_array, read_state
from softfuse.cli.write_arrays import Layout


def on_rows(arguments: argparse.Namespace) -> None:
    """The operations that can take a row in pieces."""
    rows = _read_rows(arguments)
    x, axes, scratch = rows.x, rows.axes, arguments.output.path.parent
    state = None
    if arguments.state is not None:
        halves = read_state(arguments.state, scratch)
        state = [
            score_flags.per_row(half, rows.row_shape, f"--state {arguments.state}")
            for half in halves
        ]
    layout = _result_layout(arguments, x, axes, rows.row_shape)
    with create_output(arguments, layout) as outs:
        if arguments.operation == "softmax_state":
            rows.softmax_state(outs)
        elif arguments.operation == "logsumexp":
            rows.logsumexp(outs[0].squeeze(axes) if arguments.keepdim else outs[0])
        else:
            rows.normalise(arguments.operation, outs[0], state)


def softmax_topk(arguments: argparse.Namespace) -> None:
    rows = _read_whole_rows(arguments)
    options = {name: getattr(arguments, name) for name in ("k", "log", "renormalize")}
    with create_output(arguments, *topk_layouts(arguments, rows.x.shape, rows.x.dtype)) as outs:
        whole_rows.softmax_topk(rows, outs, options)


def loss(arguments: argparse.Namespace) -> None:
    rows = _read_whole_rows(arguments)
    operation, x, [axis] = arguments.operation, rows.x, rows.axes
    target = run_losses.read_target(arguments, arguments.inputs[1], x.shape, axis)
    options = {}
    if operation == "cross_entropy":
        if x.ndim > 2 and arguments.dim is None:
            raise CommandError(
                f"the logits have shape {x.shape}; expected --dim, the classes' axis"
            )
        options["dim"] = axis
    logits = losses.Logits(rows.device, x.shape, axis, whole_rows.blocks(rows, operation))
    run_losses.write(arguments, logits, target, x.dtype, options)


def merge_states(arguments: argparse.Namespace) -> None:
    states = [read_state(each, arguments.output.path.parent) for each in arguments.inputs]
    shape = max((largest.shape for largest, _ in states), key=len)
    for location, (largest, _) in zip(arguments.inputs, states, strict=True):
        if largest.shape not in (shape, ()):
            raise CommandError(
                f"{location} has shape {largest.shape}; expected {shape}, like the other states"
            )
    dtype = reduced_type(*(half.dtype for state in states for half in state))
    broadcast = [[np.broadcast_to(half, shape) for half in state] for state in states]
    device = open_device(arguments.device)
    with create_output(arguments, Layout(shape, dtype)) as outs:
        blockwise.merge_states(device, broadcast, outs)


def _read_rows(arguments: argparse.Namespace) -> blockwise.Rows:
    scratch = arguments.output.path.parent
    x = read_array(arguments.inputs[0], scratch)
    axes = _axes(arguments.dim, x.shape)
    score = score_flags.ScoreFlags(arguments, x.shape, axes, scratch)
    return blockwise.Rows(open_device(arguments.device), x, axes, score)


def _read_whole_rows(arguments: argparse.Namespace) -> blockwise.Rows:
    rows = _read_rows(arguments)
    if len(rows.axes) != 1:
        raise CommandError(
            f"{arguments.operation} needs rows along one axis; the input has shape {rows.x.shape}"
        )
    return rows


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


def _result_layout(
    arguments: argparse.Namespace, x: Array, axes: tuple[int, ...], row_shape: tuple[int, ...]
) -> Layout:
    fortran_order = bool(np.isfortran(x))
    if arguments.operation in ("softmax", "log_softmax"):
        return Layout(x.shape, probability_type(arguments, x.dtype), fortran_order)
    kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    shape = kept_shape if arguments.keepdim else row_shape
    return Layout(shape, reduced_type(x.dtype), fortran_order)
