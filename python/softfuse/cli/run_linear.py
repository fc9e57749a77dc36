"""Reads and checks the files of the linear operations, and lays out their results."""

import argparse
from pathlib import Path
from typing import Any

from softfuse._devices import Device, open_device
from softfuse._errors import CommandError
from softfuse.cli import losses, run_losses
from softfuse.cli.array_types import Array, require_one_type
from softfuse.cli.layers import Layer, upload_floats
from softfuse.cli.locations import Location
from softfuse.cli.outputs import create_output, probability_type, topk_layouts
from softfuse.cli.read_arrays import read_array
from softfuse.cli.score_flags import ScoreFlags, broadcast
from softfuse.cli.write_arrays import Layout


def on_layer(arguments: argparse.Namespace) -> None:
    x, weight = _read_operands(arguments)
    shape = (*x.shape[:-1], len(weight))
    is_topk = arguments.operation == "linear_softmax_topk"
    if is_topk:
        layouts = topk_layouts(arguments, shape, x.dtype)
    else:
        layouts = [Layout(shape, probability_type(arguments, x.dtype))]
    layer = _open_layer(arguments, x, weight, *arguments.inputs[2:])
    options: dict[str, Any] = {"tf32": bool(arguments.tf32)}
    if is_topk:
        options |= {name: getattr(arguments, name) for name in ("k", "log", "renormalize")}
    else:
        options["dtype"] = layer.device.dtype(layouts[0].dtype)
    with create_output(arguments, *layouts) as outs:
        layer.write(arguments.operation, outs, options)


def loss(arguments: argparse.Namespace) -> None:
    options: dict[str, Any] = {"tf32": bool(arguments.tf32)}
    if (mebibytes := arguments.max_workspace) is not None:
        if mebibytes <= 0:
            raise CommandError(f"--max-workspace is {mebibytes}; expected a positive number of MiB")
        options["max_workspace"] = mebibytes << 20
    x, weight = _read_operands(arguments)
    shape, axis = (*x.shape[:-1], len(weight)), x.ndim - 1
    target = run_losses.read_target(arguments, arguments.inputs[2], shape, axis)
    layer = _open_layer(arguments, x, weight, *arguments.inputs[3:])
    logits = losses.Logits(layer.device, shape, axis, layer.loss_blocks(arguments.operation))
    run_losses.write(arguments, logits, target, x.dtype, options)


def _open_layer(
    arguments: argparse.Namespace, x: Array, weight: Array, bias_location: Location | None = None
) -> Layer:
    """Checks the other files before it uploads the weight, which may take long."""
    scratch = arguments.output.path.parent
    shape = (*x.shape[:-1], len(weight))
    bias = residual = None
    if bias_location is not None:
        bias = _read_bias(bias_location, len(weight), scratch)
    if location := arguments.residual:
        residual = broadcast(read_array(location, scratch), shape, f"--residual {location}")
    score = ScoreFlags(arguments, shape, (len(shape) - 1,), scratch)

    device = open_device(arguments.device)
    weight = _upload_weight(device, weight, arguments.inputs[1])
    bias = None if bias is None else upload_floats(device, bias)
    return Layer(device, x, weight, bias, residual, score)


def _read_operands(arguments: argparse.Namespace) -> tuple[Array, Array]:
    """x, and the weight as (classes, features)."""
    locations, transposed = arguments.inputs[:2], arguments.transposed
    x, stored = (read_array(location, arguments.output.path.parent) for location in locations)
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
