"""Reads and checks the files of softmax_matmul and merge_outputs, and lays out their results."""

import argparse
from pathlib import Path

import numpy as np

from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.cli import products
from softfuse.cli.array_types import Array, float_type, reduced_type, require_one_type
from softfuse.cli.locations import Location
from softfuse.cli.outputs import create_output, storable_type
from softfuse.cli.read_arrays import read_array, read_state
from softfuse.cli.score_flags import ScoreFlags, per_row
from softfuse.cli.write_arrays import Layout


def softmax_matmul(arguments: argparse.Namespace) -> None:
    scratch = arguments.output.path.parent
    a, v = _read_operands(arguments.inputs, scratch)
    score = ScoreFlags(arguments, a.shape, (a.ndim - 1,), scratch)
    product = products.Product(open_device(arguments.device), a, v, score, bool(arguments.tf32))
    dtype = storable_type(float_type(a.dtype), arguments.output)
    out = Layout((*a.shape[:-1], v.shape[-1]), dtype)
    with create_output(arguments, out, Layout(a.shape[:-1], reduced_type(a.dtype))) as outs:
        product.write(outs)


def merge_outputs(arguments: argparse.Namespace) -> None:
    locations = arguments.inputs
    parts = [_read_part(location, arguments.output.path.parent) for location in locations]
    first = parts[0][0]
    for location, (out, *_) in zip(locations, parts, strict=True):
        require_one_type((locations[0], first), (location, out))
        if out.shape != first.shape:
            raise CommandError(
                f"{location} has an out of shape {out.shape}; "
                f"expected {first.shape}, like {locations[0]}"
            )
    result = Layout(first.shape, storable_type(float_type(first.dtype), arguments.output))
    state = Layout(first.shape[:-1], reduced_type(*(each.dtype for part in parts for each in part)))
    device = open_device(arguments.device)
    with create_output(arguments, result, state) as outs:
        products.merge_outputs(device, parts, outs)


def _read_operands(locations: list[Location], scratch: Path) -> tuple[Array, Array]:
    """With their leading axes broadcast."""
    a, v = (read_array(location, scratch) for location in locations)
    require_one_type(*zip(locations, (a, v), strict=True))
    found = f"{locations[0]} has shape {a.shape} and {locations[1]} has shape {v.shape}"
    if min(a.ndim, v.ndim) < 2 or a.shape[-1] != v.shape[-2]:
        raise CommandError(f"{found}; expected (..., m, n) and (..., n, d)")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], v.shape[:-2])
    except ValueError:
        raise CommandError(f"{found}; expected leading axes that broadcast") from None
    return np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(v, batch + v.shape[-2:])


def _read_part(location: Location, scratch: Path) -> list[Array]:
    """`out`, `max` and `sum`."""
    out = read_array(location.member("out"), scratch)
    if out.ndim == 0:
        raise CommandError(f"{location} has a 0-d out; expected (..., d)")
    name = f"the state in {location}"
    return [out, *(per_row(half, out.shape[:-1], name) for half in read_state(location, scratch))]
