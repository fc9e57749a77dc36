"""Reads and checks the files of the fused products and their merge, and lays out the results."""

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
    device, tf32 = open_device(arguments.device), bool(arguments.tf32)
    _write(arguments, products.SoftmaxMatmul(device, a.shape, score, tf32, (a, v)))


def attention(arguments: argparse.Namespace) -> None:
    scratch = arguments.output.path.parent
    q, k, _ = operands = _read_heads(arguments.inputs, scratch)
    shape = (*q.shape[:-1], k.shape[-2])
    score = ScoreFlags(arguments, shape, (q.ndim - 1,), scratch)
    sinks = None if arguments.sinks is None else read_array(arguments.sinks, scratch)
    if sinks is not None and sinks.shape != (heads := shape[-3:-2] or (1,)):
        raise CommandError(
            f"--sinks {arguments.sinks} has shape {sinks.shape}; expected {heads}, one per head"
        )
    device, tf32 = open_device(arguments.device), bool(arguments.tf32)
    _write(arguments, products.Attention(device, shape, score, tf32, operands, sinks))


def _write(arguments: argparse.Namespace, product: products.Product) -> None:
    rows, v = product.shape[:-1], product.operands[-1]
    out = Layout((*rows, v.shape[-1]), storable_type(float_type(v.dtype), arguments.output))
    with create_output(arguments, out, Layout(rows, reduced_type(v.dtype))) as outs:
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


def _read_heads(locations: list[Location], scratch: Path) -> list[Array]:
    """q, k and v, with their leading axes broadcast, but for a group's shared key head."""
    q, k, v = arrays = [read_array(location, scratch) for location in locations]
    named = list(zip(locations, arrays, strict=True))
    require_one_type(*named)
    found = ", ".join(f"{location} has shape {array.shape}" for location, array in named)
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
        for array, leading in zip(arrays, batches, strict=True)
    ]


def _read_part(location: Location, scratch: Path) -> list[Array]:
    """`out`, `max` and `sum`."""
    out = read_array(location.member("out"), scratch)
    if out.ndim == 0:
        raise CommandError(f"{location} has a 0-d out; expected (..., d)")
    name = f"the state in {location}"
    return [out, *(per_row(half, out.shape[:-1], name) for half in read_state(location, scratch))]
