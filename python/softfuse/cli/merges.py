"""merge_states and merge_outputs on files. One block holds some rows of every input."""

import argparse
from pathlib import Path

import numpy as np

import softfuse as sf
from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.cli.array_types import Array, Layout, reduced_type
from softfuse.cli.blocks import cut, groups, store
from softfuse.cli.locations import Location
from softfuse.cli.outputs import create_output, probability_type
from softfuse.cli.read_arrays import read_array, read_state, require_one_type
from softfuse.cli.score_flags import broadcast


def merge_states(arguments: argparse.Namespace) -> None:
    states = [read_state(each, arguments.scratch) for each in arguments.inputs]
    shape = max((largest.shape for largest, _ in states), key=len)
    for location, (largest, _) in zip(arguments.inputs, states, strict=True):
        if largest.shape not in (shape, ()):
            raise CommandError(
                f"{location} has shape {largest.shape}; expected {shape}, like the other states"
            )
    _merge(arguments, [[np.broadcast_to(half, shape) for half in state] for state in states])


def merge_outputs(arguments: argparse.Namespace) -> None:
    locations = arguments.inputs
    parts = [_read_part(location, arguments.scratch) for location in locations]
    first = parts[0][0]
    for location, (out, *_) in zip(locations, parts, strict=True):
        require_one_type((locations[0], first), (location, out))
        if out.shape != first.shape:
            raise CommandError(
                f"{location} has an out of shape {out.shape}; "
                f"expected {first.shape}, like {locations[0]}"
            )
    _merge(arguments, parts, Layout(first.shape, probability_type(arguments, first.dtype)))


def _merge(arguments: argparse.Namespace, parts: list[list[Array]], *result: Layout) -> None:
    """Each part has a state, which follows its output if there is a `result`."""
    shape, dtype = parts[0][-1].shape, reduced_type(*(x.dtype for part in parts for x in part))
    row_bytes = (2 + sum(each.shape[-1] for each in result)) * dtype.itemsize * len(parts)
    device = open_device(arguments.device)
    with create_output(arguments, shape, *result, Layout(shape, dtype)) as (outs, advance):
        for rows in groups(shape, row_bytes):
            cuts = ([np.array(cut(array, rows), dtype) for array in part] for part in parts)
            blocks = [list(map(device.upload, part)) for part in cuts]
            states = [sf.SoftmaxState(*block[-2:]) for block in blocks]
            if result:
                out, state = sf.merge_outputs(zip((b[0] for b in blocks), states, strict=True))
            merged = [out, *state] if result else sf.merge_states(states)
            store(map(device.download, merged), outs, rows)
            advance(rows)


def _read_part(location: Location, scratch: Path) -> list[Array]:
    """`out`, `max` and `sum`."""
    out = read_array(location.member("out"), scratch)
    if out.ndim == 0:
        raise CommandError(f"{location} has a 0-d out; expected (..., d)")
    name, state = f"the state in {location}", read_state(location, scratch)
    return [out, *(broadcast(half, out.shape[:-1], name, per_row=True) for half in state)]
