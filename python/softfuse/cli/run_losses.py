"""Reads and checks the files that every loss takes, and lays out the results."""

import argparse
from contextlib import closing
from typing import Any

from softfuse._errors import CommandError
from softfuse.cli import losses
from softfuse.cli.array_types import Array, DType, reduced_type
from softfuse.cli.locations import Location
from softfuse.cli.outputs import create_output
from softfuse.cli.read_arrays import read_array
from softfuse.cli.write_arrays import Layout

LOSS_FLAGS = ("ignore_index", "reduction", "label_smoothing", "z_loss")


def read_target(
    arguments: argparse.Namespace, location: Location, shape: tuple[int, ...], axis: int
) -> Array:
    """For logits of that shape, whose classes lie along `axis`."""
    target = read_array(location, arguments.output.path.parent)
    row_shape = shape[:axis] + shape[axis + 1 :]
    takes_probabilities = arguments.operation == "cross_entropy"
    if takes_probabilities and target.dtype.kind not in "biu" and target.shape == shape:
        return target
    columns = (*row_shape, 1), (*shape[:axis], 1, *shape[axis + 1 :])
    if target.dtype == bool or target.shape not in (row_shape, *columns):
        raise CommandError(
            f"{location} holds {target.dtype} of shape {target.shape}; "
            f"expected integers of shape {row_shape}"
            + f", or probabilities of shape {shape}"
            * takes_probabilities
        )
    return target.reshape(row_shape)


def write(
    arguments: argparse.Namespace,
    logits: losses.Logits,
    target: Array,
    stored: DType,
    options: dict[str, Any],
) -> None:
    """`stored` is the input's type, and `options` are the operation's besides the loss flags."""
    operation, dtype = arguments.operation, reduced_type(stored)
    options = options | {
        name: value
        for name in (*LOSS_FLAGS, "entropy")
        if (value := getattr(arguments, name)) is not None
    }
    # Closing takes the progress bar down before an error is printed.
    with closing(logits.blocks):
        if operation.endswith("token_logprobs"):
            with create_output(arguments, Layout(logits.row_shape, dtype)) as outs:
                losses.token_logprobs(operation, logits, target, outs, options)
            return
        location = arguments.class_weight
        class_weight = location and read_array(location, arguments.output.path.parent)
        shape = logits.row_shape if arguments.reduction == "none" else ()
        with create_output(arguments, Layout(shape, dtype)) as [out]:
            losses.cross_entropy(operation, logits, target, class_weight, out, options)
