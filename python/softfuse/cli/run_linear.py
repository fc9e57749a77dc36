"""Reads and checks the files of the linear operations, and lays out their results."""

import argparse
from pathlib import Path
from typing import Any

from softfuse._devices import Device, open_device
from softfuse._errors import CommandError
from softfuse.cli.array_types import Array, require_one_type
from softfuse.cli.layers import Layer, upload_floats
from softfuse.cli.locations import Location
from softfuse.cli.outputs import create_output, probability_type, topk_layouts
from softfuse.cli.read_arrays import read_array
from softfuse.cli.score_flags import ScoreFlags, broadcast
from softfuse.cli.write_arrays import Layout


def on_layer(arguments: argparse.Namespace) -> None:
    scratch = arguments.output.path.parent
    x, weight = _read_operands(arguments.inputs[:2], bool(arguments.transposed), scratch)
    shape = (*x.shape[:-1], len(weight))
    bias = residual = None
    if len(arguments.inputs) > 2:
        bias = _read_bias(arguments.inputs[2], len(weight), scratch)
    if location := arguments.residual:
        residual = broadcast(read_array(location, scratch), shape, f"--residual {location}")
    score = ScoreFlags(arguments, shape, (len(shape) - 1,), scratch)

    device = open_device(arguments.device)
    options: dict[str, Any] = {"tf32": bool(arguments.tf32)}
    if arguments.operation == "linear_softmax_topk":
        layouts = topk_layouts(arguments, shape, x.dtype)
        options |= {name: getattr(arguments, name) for name in ("k", "log", "renormalize")}
    else:
        layouts = [Layout(shape, probability_type(arguments, x.dtype))]
        options["dtype"] = device.dtype(layouts[0].dtype)

    weight = _upload_weight(device, weight, arguments.inputs[1])
    bias = None if bias is None else upload_floats(device, bias)
    with create_output(arguments, *layouts) as outs:
        Layer(device, x, weight, bias, residual, score).write(arguments.operation, outs, options)


def _read_operands(
    locations: list[Location], transposed: bool, scratch: Path
) -> tuple[Array, Array]:
    """x, and the weight as (classes, features)."""
    x, stored = (read_array(location, scratch) for location in locations)
    require_one_type(*zip(locations, (x, stored), strict=True))
    weight = stored.T if transposed else stored
    fits = [x.shape[-1:] == (size,) for size in weight.shape]
    if len(fits) == 2 and fits[1]:
        return x, weight
    expected = "(features, classes)" if transposed else "(classes, features)"
    advice = "leave out --transposed" if transposed else "add --transposed"
    raise CommandError(
        f"{locations[0]} has shape {x.shape} and {locations[1]} has shape {stored.shape}; "
        f"expected (..., features) and {expected}" + f", or {advice}" * (fits == [True, False])
    )


def _read_bias(location: Location, classes: int, scratch: Path) -> Array:
    bias = read_array(location, scratch)
    if bias.shape != (classes,):
        raise CommandError(
            f"{location} has shape {bias.shape}; expected {(classes,)}, a bias for each class"
        )
    return bias


def _upload_weight(device: Device, weight: Array, location: Location) -> Any:
    try:
        return upload_floats(device, weight)
    except (MemoryError, RuntimeError) as error:  # PyTorch's lack of memory is the second.
        raise CommandError(
            f"cannot hold the whole of {location} on {device.name}: {error}"
        ) from error
