"""A linear layer from files: a block of rows at a time, against the whole weight."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from softfuse._devices import Device, open_device
from softfuse._errors import CommandError
from softfuse.bench.operations import Operation
from softfuse.cli.array_types import FLOAT64, Array, float_type
from softfuse.cli.blocks import Block, Logits, cut, groups
from softfuse.cli.locations import Location
from softfuse.cli.outputs import probability_type
from softfuse.cli.read_arrays import read_array, read_operands
from softfuse.cli.score_flags import ScoreFlags, broadcast

# However few the features, a row also has a target, results and a share of the workspace.
_LEAST_LOSS_ROW_BYTES = 256


def read(arguments: argparse.Namespace, operation: Operation) -> Logits:
    x, weight = read_layer(arguments, arguments.inputs[:2])
    classes, features = weight.shape
    shape = (*x.shape[:-1], classes)
    residual = None
    if location := arguments.residual:
        stored = read_array(location, arguments.scratch)
        residual = broadcast(stored, shape, f"--residual {location}")
    score = ScoreFlags(arguments, shape, (x.ndim - 1,))
    device = open_device(arguments.device)

    if operation.is_loss:
        # Only a mask has an entry for each logit, so without one the weight is read less often.
        width = max(classes, features) if score.has_masking else features
        row_bytes = max(width * float_type(x.dtype).itemsize, _LEAST_LOSS_ROW_BYTES)
    else:  # The shares of x, the residual and the results each fit in a block.
        result = probability_type(arguments, x.dtype) if operation.normalises else FLOAT64
        types = [x.dtype, result] if residual is None else [x.dtype, result, residual.dtype]
        row_bytes = max(classes, features) * max(float_type(each).itemsize for each in types)

    def blocks() -> Iterator[Block]:
        """The weight's upload may take long, so it waits until every file has been checked."""
        has_bias = len(arguments.inputs) == len(operation.inputs)
        bias = read_array(arguments.inputs[-1], arguments.scratch) if has_bias else None
        if bias is not None and bias.shape != (classes,):
            raise CommandError(
                f"{arguments.inputs[-1]} has shape {bias.shape}; "
                f"expected {(classes,)}, a bias for each class"
            )
        try:
            placed = upload(device, weight)
        except (MemoryError, RuntimeError) as error:  # PyTorch's lack of memory is the second.
            raise CommandError(
                f"cannot hold the whole of {arguments.inputs[1]} on {device.name}: {error}"
            ) from error
        options = {"bias": None if bias is None else upload(device, bias)}
        for rows in groups(x.shape[:-1], row_bytes):
            own = options | score.for_block((*rows, slice(0, classes)), device)
            if residual is not None:
                own["residual"] = upload(device, cut(residual, rows))
            yield rows, (upload(device, cut(x, rows)), placed), own

    return Logits(device, shape, score.row_shape, x.ndim - 1, x.dtype, blocks())


def read_layer(arguments: argparse.Namespace, files: list[Location]) -> tuple[Array, Array]:
    """x, and the weight as (classes, features)."""
    (x, stored), found = read_operands(files, arguments.scratch)
    weight = stored.T if arguments.transposed else stored
    fits = [x.shape[-1:] == (size,) for size in weight.shape]
    if len(fits) == 2 and fits[1]:
        return x, weight
    expected = "(features, classes)" if arguments.transposed else "(classes, features)"
    advice = ", or leave out --transposed" if arguments.transposed else ", or add --transposed"
    raise CommandError(
        f"{found}; expected (..., features) and {expected}" + advice * (fits == [True, False])
    )


def upload(device: Device, array: Array) -> Any:
    """A matrix keeps the order that it is stored in, since the kernels take either."""
    if array.ndim == 2 and np.isfortran(array):
        return upload(device, array.T).T
    return device.upload(array.astype(float_type(array.dtype), copy=False))
