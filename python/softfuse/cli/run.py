"""Apply an operation to .npy, .npz or .safetensors files.

FILE:KEY picks one array of a file, or names the output's. Files may be larger than memory.
"""

import argparse
import re
from contextlib import AbstractContextManager, suppress

import numpy as np

from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.cli import blockwise
from softfuse.cli.array_types import (
    BFLOAT16,
    FLOAT32,
    FLOATS,
    Array,
    DType,
    float_type,
    reduced_type,
)
from softfuse.cli.locations import NPY, SAFETENSORS, Location
from softfuse.cli.read_arrays import read_array, read_keys, read_state, show_keys
from softfuse.cli.write_arrays import Layout, check_output, create_arrays

_ROW_FLAGS = ("dim", "scale", "softcap", "temperature")
_FLAGS = {
    "softmax": (*_ROW_FLAGS, "state", "dtype"),
    "log_softmax": (*_ROW_FLAGS, "state", "dtype"),
    "logsumexp": (*_ROW_FLAGS, "keepdim"),
    "softmax_state": _ROW_FLAGS,
    "merge_states": (),
}
_GIVE_A_STATE = ("softmax_state", "merge_states")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would take the values in `--dim -2,-1` and `--scale -1e-3` for flags.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument
    add("operation", metavar="OP", choices=_FLAGS, help=", ".join(_FLAGS))
    add("inputs", metavar="INPUT", nargs="+", type=Location.parse, help="FILE or FILE:KEY")
    add("-o", "--output", required=True, type=Location.parse, help="FILE or FILE:KEY")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--dim", "--axis", help="an axis, axes with commas between, or all (default: -1)")
    add("--keepdim", "--keepdims", action="store_true", default=None, help="keep reduced axes")
    add("--scale", type=float, help="multiplies the input")
    add("--softcap", type=float, help="bounds the scores: softcap * tanh(score / softcap)")
    add("--temperature", type=_number_or_location, help="a number, or FILE[:KEY] with one per row")
    add("--state", metavar="FILE", type=Location.parse, help="the state of the whole rows")
    add("--dtype", choices=FLOATS, help="the result's type (default: the input's)")


def execute(arguments: argparse.Namespace) -> None:
    _check_request(arguments)
    check_output(arguments.output)
    _protect_other_arrays(arguments)
    if arguments.operation == "merge_states":
        _merge_states(arguments)
    else:
        _run_on_rows(arguments)


def _run_on_rows(arguments: argparse.Namespace) -> None:
    scratch = arguments.output.path.parent
    x = read_array(arguments.inputs[0], scratch)
    axes = _axes(arguments.dim, x.shape)
    row_shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)

    given = {name: getattr(arguments, name) for name in ("scale", "softcap", "temperature")}
    score = {name: value for name, value in given.items() if isinstance(value, float)}
    temperatures = state = None
    if isinstance(arguments.temperature, Location):
        stored = read_array(arguments.temperature, scratch)
        temperatures = _per_row(stored, row_shape, f"--temperature {arguments.temperature}")
    if arguments.state is not None:
        halves = read_state(arguments.state, scratch)
        state = [_per_row(half, row_shape, f"--state {arguments.state}") for half in halves]

    layout = _result_layout(arguments, x, axes, row_shape)
    rows = blockwise.Rows(open_device(arguments.device), x, axes, score, temperatures)
    with _create_output(arguments, layout) as outs:
        if arguments.operation == "softmax_state":
            rows.softmax_state(outs)
        elif arguments.operation == "logsumexp":
            rows.logsumexp(outs[0].squeeze(axes) if arguments.keepdim else outs[0])
        else:
            rows.normalise(arguments.operation, outs[0], state)


def _merge_states(arguments: argparse.Namespace) -> None:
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
    with _create_output(arguments, Layout(shape, dtype)) as outs:
        blockwise.merge_states(device, broadcast, outs)


def _number_or_location(text: str) -> float | Location:
    try:
        return float(text)
    except ValueError:
        return Location.parse(text)


def _check_request(arguments: argparse.Namespace) -> None:
    operation, output = arguments.operation, arguments.output
    for flag in sorted(set().union(*_FLAGS.values()).difference(_FLAGS[operation])):
        if getattr(arguments, flag) is not None:
            takers = ", ".join(name for name, flags in _FLAGS.items() if flag in flags)
            raise CommandError(f"--{flag} does not apply to {operation}; it is for {takers}")
    if operation != "merge_states" and len(arguments.inputs) > 1:
        raise CommandError(f"{operation} takes one input; got {len(arguments.inputs)}")
    if operation in _GIVE_A_STATE and output.format == NPY:
        raise CommandError(
            f"{operation} gives two arrays, max and sum; expected a .npz or .safetensors output"
        )
    if arguments.dtype == BFLOAT16.name and output.format != SAFETENSORS:
        raise CommandError(f"{output.path} cannot hold bfloat16; expected a .safetensors output")


def _protect_other_arrays(arguments: argparse.Namespace) -> None:
    """Naming one array of a file, to read or to write it, is no request to drop the others."""
    path = arguments.output.path
    if not path.exists():
        return
    sources = [*arguments.inputs, arguments.temperature, arguments.state]
    is_read = any(
        isinstance(each, Location) and each.path.exists() and each.path.samefile(path)
        for each in sources
    )
    keys: list[str] = []
    if is_read or arguments.output.key is not None:
        with suppress(CommandError):  # A file that cannot be read has no arrays to lose.
            keys = read_keys(path)
    lost = [key for key in keys if key not in _output_keys(arguments)]
    if lost and len(keys) > 1:
        raise CommandError(f"writing {path} would destroy its {show_keys(lost)}; name another file")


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


def _per_row(array: Array, row_shape: tuple[int, ...], name: str) -> Array:
    if array.ndim in (0, len(row_shape)):
        with suppress(ValueError):
            return np.broadcast_to(array, row_shape)
    raise CommandError(
        f"{name} has shape {array.shape}; expected {row_shape}, one value per row "
        "(any of these sizes may be 1), or a 0-d array"
    )


def _result_layout(
    arguments: argparse.Namespace, x: Array, axes: tuple[int, ...], row_shape: tuple[int, ...]
) -> Layout:
    fortran_order = bool(np.isfortran(x))
    if "dtype" in _FLAGS[arguments.operation]:
        return Layout(x.shape, _normalised_type(arguments, x), fortran_order)
    kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    shape = kept_shape if arguments.keepdim else row_shape
    return Layout(shape, reduced_type(x.dtype), fortran_order)


def _normalised_type(arguments: argparse.Namespace, x: Array) -> DType:
    dtype = float_type(x.dtype) if arguments.dtype is None else FLOATS[arguments.dtype]
    # NumPy's formats would store bfloat16 as untyped bytes.
    return FLOAT32 if dtype == BFLOAT16 and arguments.output.format != SAFETENSORS else dtype


def _output_keys(arguments: argparse.Namespace) -> list[str]:
    if arguments.operation in _GIVE_A_STATE:
        return [half.key for half in arguments.output.state_halves()]
    return [arguments.output.key or arguments.operation]


def _create_output(
    arguments: argparse.Namespace, layout: Layout
) -> AbstractContextManager[list[Array]]:
    return create_arrays(arguments.output, _output_keys(arguments), layout)
