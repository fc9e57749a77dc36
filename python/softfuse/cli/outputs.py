"""The arrays that `softfuse run` writes: their names and types, and what they may replace."""

import argparse
import itertools
from contextlib import AbstractContextManager

from softfuse._errors import CommandError
from softfuse.bench.operations import FUNCTIONS
from softfuse.cli.array_types import BFLOAT16, FLOAT32, FLOATS, Array, DType, float_type
from softfuse.cli.locations import NPY, SAFETENSORS, Location
from softfuse.cli.read_arrays import held_keys, show_keys
from softfuse.cli.write_arrays import Layout, create_arrays

_STATE = ("max", "sum")
_PART = ("out", *_STATE)
_TOKENS = ("logprobs", "entropy")


def check_format(arguments: argparse.Namespace) -> None:
    """Refuses a file that cannot hold the results."""
    output = arguments.output
    if (names := result_names(arguments)) and output.format == NPY:
        count = {2: "two", 3: "three"}[len(names)]
        raise CommandError(
            f"{arguments.operation} gives {count} arrays, {', '.join(names[:-1])} and {names[-1]}; "
            "expected a .npz or .safetensors output"
        )
    if arguments.dtype == BFLOAT16.name and output.format != SAFETENSORS:
        raise CommandError(f"{output.path} cannot hold bfloat16; expected a .safetensors output")


def protect_other_arrays(arguments: argparse.Namespace) -> None:
    """A result replaces only an earlier one with the same members.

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
    for names in (_PART, _TOKENS, *(each.results for each in FUNCTIONS.values())):
        if output.key is not None or related.intersection(names):
            related.update(output.member(name).key for name in names)
    held = [key for key in held_keys(output) if key in related]
    if held and {*held} != {*written}:
        raise CommandError(
            f"{output.path} holds {show_keys(held)}, which a result of {show_keys(written)} would "
            f"not replace as a whole; name another key with {output.path}:KEY"
        )


def probability_type(arguments: argparse.Namespace, stored: DType) -> DType:
    """`--dtype`, or else the input's. NumPy's formats would store bfloat16 as untyped bytes."""
    dtype = float_type(stored) if arguments.dtype is None else FLOATS[arguments.dtype]
    return FLOAT32 if dtype == BFLOAT16 and arguments.output.format != SAFETENSORS else dtype


def create_output(
    arguments: argparse.Namespace, *layouts: Layout
) -> AbstractContextManager[list[Array]]:
    """An array for each result, with the layouts in turn. The last serves all that remain."""
    padded = itertools.chain(layouts, itertools.repeat(layouts[-1]))
    return create_arrays(arguments.output, dict(zip(_output_keys(arguments), padded, strict=False)))


def result_names(arguments: argparse.Namespace) -> tuple[str, ...]:
    """Of an operation that has several."""
    if arguments.operation == "merge_outputs" or arguments.return_state:
        return _PART
    if arguments.operation == "merge_states":
        return _STATE
    return _TOKENS if arguments.entropy else FUNCTIONS[arguments.operation].results


def _output_keys(arguments: argparse.Namespace) -> list[str]:
    output = arguments.output
    names = [str(output.member(name).key) for name in result_names(arguments)]
    return names or [output.key or arguments.operation]
