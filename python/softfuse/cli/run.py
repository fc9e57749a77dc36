"""Apply an operation to .npy, .npz or .safetensors files.

FILE:KEY picks one array of a file, or names the output's. Files may be larger than memory.
"""

import argparse
import re
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from softfuse._devices import open_device
from softfuse._errors import CommandError
from softfuse.cli import blockwise, score_flags, whole_rows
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

_ROW_FLAGS = ("dim", *score_flags.NAMES)
_LOSS_FLAGS = ("ignore_index", "reduction", "label_smoothing", "z_loss")
_FLAGS = {
    "softmax": (*_ROW_FLAGS, "state", "dtype"),
    "log_softmax": (*_ROW_FLAGS, "state", "dtype"),
    "logsumexp": (*_ROW_FLAGS, "keepdim"),
    "softmax_state": _ROW_FLAGS,
    "merge_states": (),
    "softmax_topk": (*score_flags.NAMES, "k", "log", "renormalize"),
    "cross_entropy": (*_ROW_FLAGS, *_LOSS_FLAGS, "class_weight"),
    "token_logprobs": (*score_flags.NAMES, "ignore_index", "entropy"),
}
_TAKE_A_TARGET = ("cross_entropy", "token_logprobs")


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
    score_flags.add_arguments(parser)
    add("--state", metavar="FILE", type=Location.parse, help="the state of the whole rows")
    add("--dtype", choices=FLOATS, help="the result's type (default: the input's)")
    add("-k", "--k", type=int, help="how many entries softmax_topk chooses")
    add("--log", action="store_true", default=None, help="give log-probabilities")
    add("--renormalize", action="store_true", default=None, help="over the chosen entries")
    add("--entropy", action="store_true", default=None, help="also give each row's entropy")
    add("--ignore-index", type=int, help="the target of rows that do not count (default: -100)")
    add("--reduction", choices=("none", "sum", "mean"), help="of the losses (default: mean)")
    add("--label-smoothing", type=float, help="the share that is spread over all classes")
    add("--z-loss", type=float, help="the weight of logsumexp squared")
    add("--class-weight", metavar="FILE", type=Location.parse, help="one for each class")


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
    score = score_flags.ScoreFlags(arguments, x.shape, axes, scratch)
    rows = blockwise.Rows(open_device(arguments.device), x, axes, score)
    if arguments.operation in ("softmax_topk", *_TAKE_A_TARGET):
        _run_on_whole_rows(arguments, rows)
        return

    state = None
    if arguments.state is not None:
        halves = read_state(arguments.state, scratch)
        state = [
            score_flags.per_row(half, rows.row_shape, f"--state {arguments.state}")
            for half in halves
        ]
    layout = _result_layout(arguments, x, axes, rows.row_shape)
    with _create_output(arguments, layout) as outs:
        if arguments.operation == "softmax_state":
            rows.softmax_state(outs)
        elif arguments.operation == "logsumexp":
            rows.logsumexp(outs[0].squeeze(axes) if arguments.keepdim else outs[0])
        else:
            rows.normalise(arguments.operation, outs[0], state)


def _run_on_whole_rows(arguments: argparse.Namespace, rows: blockwise.Rows) -> None:
    operation, x, scratch = arguments.operation, rows.x, arguments.output.path.parent
    if len(rows.axes) != 1:
        raise CommandError(f"{operation} needs rows along one axis; the input has shape {x.shape}")
    length, dtype = x.shape[rows.axes[0]], reduced_type(x.dtype)
    options: dict[str, Any] = {
        name: value
        for name in (*_LOSS_FLAGS, "k", "log", "renormalize", "entropy")
        if (value := getattr(arguments, name)) is not None
    }
    if operation == "softmax_topk":
        if arguments.k is None:
            raise CommandError("softmax_topk needs -k, the number of entries to choose")
        if not 0 <= arguments.k <= length:
            raise CommandError(f"-k is {arguments.k}; expected 0 to the row length, {length}")
        shape = (*rows.row_shape, arguments.k)
        with _create_output(
            arguments, Layout(shape, dtype), Layout(shape, np.dtype(np.int64))
        ) as outs:
            whole_rows.softmax_topk(rows, outs, options)
        return

    target = _read_target(arguments, rows)
    if operation == "token_logprobs":
        with _create_output(arguments, Layout(rows.row_shape, dtype)) as outs:
            whole_rows.token_logprobs(rows, target, outs, options)
        return
    if x.ndim > 2 and arguments.dim is None:
        raise CommandError(f"the logits have shape {x.shape}; expected --dim, the classes' axis")
    weights = arguments.class_weight and read_array(arguments.class_weight, scratch)
    with _create_output(
        arguments, Layout(rows.row_shape if arguments.reduction == "none" else (), dtype)
    ) as [out]:
        whole_rows.cross_entropy(rows, target, weights, out, options)


def _read_target(arguments: argparse.Namespace, rows: blockwise.Rows) -> Array:
    location = arguments.inputs[1]
    target = read_array(location, arguments.output.path.parent)
    takes_probabilities = arguments.operation == "cross_entropy"
    if target.dtype.kind in "iu":
        is_right = target.shape == rows.row_shape
    else:
        is_right = takes_probabilities and target.dtype != bool and target.shape == rows.x.shape
    if not is_right:
        raise CommandError(
            f"{location} holds {target.dtype} of shape {target.shape}; "
            f"expected integers of shape {rows.row_shape}"
            + f", or probabilities of shape {rows.x.shape}"
            * takes_probabilities
        )
    return target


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


def _check_request(arguments: argparse.Namespace) -> None:
    operation, output = arguments.operation, arguments.output
    for flag in sorted(set().union(*_FLAGS.values()).difference(_FLAGS[operation])):
        if getattr(arguments, flag) is not None:
            takers = ", ".join(name for name, flags in _FLAGS.items() if flag in flags)
            raise CommandError(
                f"--{flag.replace('_', '-')} does not apply to {operation}; it is for {takers}"
            )
    count = len(arguments.inputs)
    if operation != "merge_states" and count != 1 + (operation in _TAKE_A_TARGET):
        inputs = "two inputs, logits and a target" if operation in _TAKE_A_TARGET else "one input"
        raise CommandError(f"{operation} takes {inputs}; got {count}")
    if (names := _pair_of_results(arguments)) and output.format == NPY:
        raise CommandError(
            f"{operation} gives two arrays, {' and '.join(names)}; "
            "expected a .npz or .safetensors output"
        )
    if arguments.dtype == BFLOAT16.name and output.format != SAFETENSORS:
        raise CommandError(f"{output.path} cannot hold bfloat16; expected a .safetensors output")


def _protect_other_arrays(arguments: argparse.Namespace) -> None:
    """Naming one array of a file, to read or to write it, is no request to drop the others."""
    path = arguments.output.path
    if not path.exists():
        return
    sources = [
        *arguments.inputs,
        arguments.temperature,
        arguments.state,
        arguments.mask,
        arguments.lengths,
        arguments.class_weight,
    ]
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


def _pair_of_results(arguments: argparse.Namespace) -> tuple[str, ...]:
    if arguments.operation in ("softmax_state", "merge_states"):
        return "max", "sum"
    if arguments.operation == "softmax_topk":
        return "values", "indices"
    return ("logprobs", "entropy") if arguments.entropy else ()


def _output_keys(arguments: argparse.Namespace) -> list[str]:
    key = arguments.output.key
    names = [name if key is None else f"{key}.{name}" for name in _pair_of_results(arguments)]
    return names or [key or arguments.operation]


def _create_output(
    arguments: argparse.Namespace, first: Layout, second: Layout | None = None
) -> AbstractContextManager[list[Array]]:
    layouts = zip(_output_keys(arguments), (first, second or first), strict=False)
    return create_arrays(arguments.output, dict(layouts))
