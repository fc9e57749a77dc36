"""The arrays that `softfuse run` writes: their names and types, and what they may replace."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich.console import Console
from rich.progress import Progress

from softfuse._errors import CommandError
from softfuse.bench.operations import FUNCTIONS
from softfuse.cli.array_types import BFLOAT16, FLOAT32, FLOATS, Array, DType, Layout, float_type
from softfuse.cli.locations import NPY, NPZ, SAFETENSORS, Location
from softfuse.cli.read_arrays import METADATA, held_keys, show_keys
from softfuse.cli.replacing import check_writable
from softfuse.cli.write_arrays import create_arrays

_STATE = ("max", "sum")
_PART = ("out", *_STATE)
_TOKENS = ("logprobs", "entropy", "predictions")
_SAMPLE = ("tokens", "logprobs", "ranks", "values", "indices")


def check_output(arguments: argparse.Namespace) -> None:
    """Refuses a file that cannot hold the results, or cannot be written."""
    output, path = arguments.output, arguments.output.path
    if (names := _result_names(arguments)) and output.format == NPY:
        count = {2: "two", 3: "three", 5: "five"}[len(names)]
        raise CommandError(
            f"{arguments.operation} gives {count} arrays, {', '.join(names[:-1])} and {names[-1]}; "
            "expected a .npz or .safetensors output"
        )
    if arguments.dtype == BFLOAT16.name and output.format != SAFETENSORS:
        raise CommandError(f"{path} cannot hold bfloat16; expected a .safetensors output")
    if output.format not in (NPY, NPZ, SAFETENSORS):
        raise CommandError(
            f"the output is {path}; expected a name that ends in {NPY}, {NPZ} or {SAFETENSORS}"
        )
    if output.format == NPY and output.key is not None:
        raise CommandError(f"the output is {output}, but the one array of a .npy file has no key")
    if output.format == SAFETENSORS and output.key == METADATA:
        raise CommandError(f"the output is {output}, but safetensors reserves that key")
    if path.exists() and not path.is_file():
        raise CommandError(f"cannot write {path}: it exists and is not a regular file")
    check_writable(path)


def protect_other_arrays(arguments: argparse.Namespace) -> None:
    """A result replaces only an earlier one with the same members, or a state that it includes.

    Any other array of such a name is either the user's own, or would be read with the new ones as
    if it belonged to them.
    """
    output, written = arguments.output, _output_keys(arguments)
    given = (*arguments.inputs, *vars(arguments).values())
    for source in (each for each in given if isinstance(each, Location)):
        is_replaced = source.key in written and source.path.resolve() == output.path.resolve()
        if is_replaced and output.key is None:
            raise CommandError(
                f"the result would replace the input {source}; name it with {output.path}:KEY"
            )
    related = {*written, output.key}
    for names in (_PART, _TOKENS, _SAMPLE, *(each.results for each in FUNCTIONS.values())):
        if output.key is not None or related.intersection(names):
            related.update(output.member(name).key for name in names)
    held = [key for key in held_keys(output) if key in related]
    is_own_state = {*held} == {output.member(name).key for name in _STATE} <= {*written}
    if held and {*held} != {*written} and not is_own_state:
        raise CommandError(
            f"{output.path} holds {show_keys(held)}, which a result of {show_keys(written)} would "
            f"not replace as a whole; name another key with {output.path}:KEY"
        )


def probability_type(arguments: argparse.Namespace, stored: DType) -> DType:
    """`--dtype`, or else the input's. NumPy's formats would store bfloat16 as untyped bytes."""
    dtype = float_type(stored) if arguments.dtype is None else FLOATS[arguments.dtype]
    return FLOAT32 if dtype == BFLOAT16 and arguments.output.format != SAFETENSORS else dtype


@contextmanager
def create_output(
    arguments: argparse.Namespace, work: tuple[int, ...], *layouts: Layout, passes: int = 1
) -> Iterator[tuple[list[Array], Callable[[tuple[slice, ...]], None]]]:
    """An array for each result, with the layouts in turn. The last serves all that remain.

    A progress bar on stderr, if that is a terminal, advances by blocks of the shape `work`.
    """
    padded = itertools.chain(layouts, itertools.repeat(layouts[-1]))
    by_key = dict(zip(_output_keys(arguments), padded, strict=False))
    with create_arrays(arguments.output, by_key) as outs:
        if not sys.stderr.isatty():
            yield outs, lambda _: None
            return
        entries = np.broadcast_to(0, work)
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(arguments.operation, total=entries.size * passes)
            yield outs, lambda index: progress.advance(task, entries[index].size)


def _result_names(arguments: argparse.Namespace) -> tuple[str, ...]:
    """Of an operation that has several."""
    if arguments.operation == "merge_outputs" or arguments.return_state:
        return _PART
    if arguments.operation == "merge_states":
        return _STATE
    if arguments.logprobs:
        return _SAMPLE[: 5 if arguments.top else 3]
    asked = [name for name in _TOKENS[1:] if getattr(arguments, name)]
    return (_TOKENS[0], *asked) if asked else FUNCTIONS[arguments.operation].results


def _output_keys(arguments: argparse.Namespace) -> list[str]:
    output = arguments.output
    names = [str(output.member(name).key) for name in _result_names(arguments)]
    return names or [output.key or arguments.operation]
