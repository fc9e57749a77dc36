"""Which operations the flags of `softfuse bench` apply to, and which flags go together."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from softfuse._errors import CommandError
from softfuse.bench.cases import (
    ALONG_THE_LAST,
    ATTENTION,
    HEADS,
    LINEAR,
    OPERATIONS,
    ROW_OPERATIONS,
    WITH_OPTIONS,
    WITH_VALUES,
    Case,
)
from softfuse.cli.replacing import check_writable

_OPTIONS = ("scale", "softcap", "causal", "window", "mask", "dropout", "k")


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _OPTIONS}


def default_operations(arguments: argparse.Namespace) -> list[str]:
    """All that the flags and the shapes apply to."""
    if arguments.max_workspace:
        return list(HEADS)
    if arguments.key_heads:
        return list(ATTENTION)
    if arguments.layer or arguments.features or arguments.transposed:
        return list(LINEAR)
    has_options = Case("softmax", "", (), **options(arguments)).has_options
    if arguments.width or arguments.tf32:
        return [*WITH_VALUES, *(() if arguments.width or has_options else LINEAR)]
    names: Sequence[str] = OPERATIONS if find_spec("torch") else ROW_OPERATIONS
    if has_options:
        names = WITH_OPTIONS
    if any(len(shape) < 2 for shape in arguments.shape):
        names = [name for name in names if name not in WITH_VALUES]
    return [name for name in names if arguments.dim == -1 or name not in ALONG_THE_LAST]


def check(arguments: argparse.Namespace) -> None:
    """Finds mistakes before minutes have been spent."""
    for operation in set(arguments.operations) - set(OPERATIONS):
        raise CommandError(
            f"the operation is {operation!r}; expected one of {', '.join(OPERATIONS)}"
        )
    if not arguments.shape and (arguments.in_place or arguments.host_time or arguments.dim != -1):
        raise CommandError("--dim, --in-place and --host-time need a --shape")
    has_sizes = arguments.shape or arguments.length or arguments.layer
    if arguments.sweep and has_sizes:
        raise CommandError("--sweep has sizes of its own; expected no --shape, --length or --layer")
    if arguments.layout and not has_sizes:
        raise CommandError("--layout needs a --shape, --length or --layer")
    for shape in arguments.shape:
        if not -len(shape) <= arguments.dim < len(shape):
            raise CommandError(f"--dim is {arguments.dim}; expected an axis of {shape}")
    if arguments.in_place and not {*arguments.operations} <= {
        "softmax",
        "log_softmax",
    }:
        raise CommandError("--in-place needs the operation softmax or log_softmax")
    _check_options(arguments)
    _check_products(arguments)
    _check_layers(arguments)
    _check_attention(arguments)
    for path in filter(None, (arguments.json, arguments.plot)):
        check_writable(path)
    if arguments.plot:
        _check_plot(arguments.plot, arguments.json)


def _check_plot(plot: Path, json: Path | None) -> None:
    if not find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib; install it")
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if plot.suffix[1:].lower() not in formats:
        raise CommandError(f"--plot is {plot}; expected a name that ends in .{', .'.join(formats)}")
    if json and json.resolve() == plot.resolve():
        raise CommandError(f"--json and --plot both name {plot}; expected two files")


def _check_options(arguments: argparse.Namespace) -> None:
    are_square = all(shape[-2:-1] == shape[-1:] for shape in arguments.shape)
    if arguments.window and not (arguments.causal and are_square and not arguments.length):
        raise CommandError("--window needs --causal, and a --shape whose last two sizes are equal")
    for operation in arguments.operations:
        case = Case(operation, "", (), **options(arguments))
        if case.has_options and (
            operation not in WITH_OPTIONS or not (arguments.shape or arguments.length)
        ):
            raise CommandError(
                "--scale, --softcap, --causal, --mask and --dropout need softmax, softmax_matmul "
                "or attention, and a --shape or --length"
            )
        if case.has_options and (arguments.in_place or not 0 <= case.dropout < 1):
            raise CommandError(
                "the options of softmax need a --dropout from 0 to under 1, and no --in-place"
            )
        if (case.has_options or operation in ALONG_THE_LAST) and arguments.dim != -1:
            raise CommandError(f"--dim is {arguments.dim}; this {operation} is timed along -1")
        if case.needs_torch and not find_spec("torch"):
            raise CommandError(f"timing this {operation} needs PyTorch; install it")


def _check_products(arguments: argparse.Namespace) -> None:
    products = [operation for operation in arguments.operations if operation in WITH_VALUES]
    if arguments.width and not products:
        raise CommandError(f"--width needs the operation {' or '.join(WITH_VALUES)}")
    if arguments.tf32 and not {*arguments.operations} & {*WITH_VALUES, *LINEAR}:
        raise CommandError(f"--tf32 needs one of the operations {', '.join(WITH_VALUES + LINEAR)}")
    if arguments.width and not (arguments.shape or arguments.length):
        raise CommandError("--width needs a --shape or --length")
    for shape in arguments.shape:
        if products and len(shape) < 2:
            raise CommandError(f"--shape is {shape[0]}; {products[0]} expects two axes or more")


def _check_layers(arguments: argparse.Namespace) -> None:
    others = [operation for operation in arguments.operations if operation not in LINEAR]
    if (arguments.layer or arguments.features or arguments.transposed) and others:
        raise CommandError(
            f"--layer, --features and --transposed are for {', '.join(LINEAR)}; got {others[0]}"
        )
    if arguments.max_workspace and not {*arguments.operations} <= {*HEADS}:
        raise CommandError(f"--max-workspace needs the operation {' or '.join(HEADS)}")
    if arguments.features and not (arguments.shape or arguments.length):
        raise CommandError("--features needs a --shape or --length")
    for sizes in arguments.layer:
        if len(sizes) < 3:
            raise CommandError(
                f"--layer is {'x'.join(map(str, sizes))}; expected ROWSxFEATURESxCLASSES"
            )


def _check_attention(arguments: argparse.Namespace) -> None:
    if not (count := arguments.key_heads):
        return
    if not {*arguments.operations} <= {*ATTENTION} or arguments.length or not arguments.shape:
        raise CommandError(
            f"--key-heads needs the operation {' or '.join(ATTENTION)}, and a --shape"
        )
    for shape in arguments.shape:
        if len(shape) < 3 or shape[-3] % count:
            raise CommandError(
                f"--key-heads is {count}; expected a divisor of the heads in {shape}"
            )
