"""Time the operations beside every installed peer and the machine's limit.

Each result is checked before it is timed. A ratio above 1 means that softfuse is faster.
"""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console

import softfuse
from softfuse._devices import CupyGpu, open_device
from softfuse._errors import CommandError
from softfuse.bench import report
from softfuse.bench.cases import (
    DEFAULT_FEATURES,
    DEFAULT_WIDTH,
    DTYPES,
    HEADS,
    LINEAR,
    MASKS,
    OPERATIONS,
    PRODUCTS,
    ROW_OPERATIONS,
    WITH_OPTIONS,
    Case,
    default_cases,
    of_layer,
    of_length,
)
from softfuse.bench.contenders import PEERS
from softfuse.bench.measure import measure

_WIDTH_OF_A_LOG = 160
_ALONG_THE_LAST = ("token_logprobs", "softmax_topk", *PRODUCTS, *LINEAR)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operations", nargs="*", metavar="OP", help=f"{', '.join(OPERATIONS)}; default: all")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", nargs="+", choices=DTYPES, default=["bfloat16", "float32"])
    add("--length", nargs="+", type=_positive, default=[], help="row lengths, in large matrices")
    add("--shape", nargs="+", type=_shape, default=[], help="shapes such as 64x128256")
    add("--dim", type=int, default=-1, help="the axis of each --shape")
    add("--in-place", action="store_true", help="overwrite each --shape; no peer is timed")
    add("--host-time", action="store_true", help="on a GPU, time the Python call for each --shape")
    add(
        "--width",
        nargs="+",
        type=_positive,
        metavar="D",
        help=f"v's last size, where each --shape or --length is a's (default: {DEFAULT_WIDTH})",
    )
    add(
        "--layer",
        nargs="+",
        type=_shape,
        default=[],
        help="for the linear operations: rows, features and classes, such as 64x768x50257",
    )
    add(
        "--features",
        nargs="+",
        type=_positive,
        help=f"where each --shape or --length is a layer's logits' (default: {DEFAULT_FEATURES})",
    )
    add("--transposed", action="store_true", help="store a layer's weight as (features, classes)")
    add("--max-workspace", type=_positive, metavar="MIB", help="for softfuse's linear losses")
    add("--tf32", action="store_true", help="lets every contender's float32 products use TF32")
    add("--scale", type=float, default=1.0, help="for softmax or a product, of a given size")
    add("--causal", action="store_true", help="likewise")
    add("--mask", choices=MASKS, help="likewise; over the last two axes, shared along the others")
    add("--dropout", type=float, default=0.0, help="likewise")
    add("-k", "--k", type=_positive, default=50, help="for top-k (default: 50)")
    add("--threads", nargs="+", type=_positive, help="thread counts on the CPU")
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    add(
        "--json",
        nargs="?",
        const=Path("-"),
        type=Path,
        metavar="FILE",
        help="default: standard output",
    )
    add(
        "--plot",
        nargs="?",
        const=Path("bench.png"),
        type=Path,
        metavar="FILE",
        help="default: bench.png",
    )


def execute(arguments: argparse.Namespace) -> None:
    if not arguments.operations:
        arguments.operations = _default_operations(arguments)
    _check(arguments)
    device = open_device(arguments.device)
    if isinstance(device, CupyGpu):
        raise CommandError(
            "timing on a GPU needs PyTorch with CUDA; install it, or use --device cpu"
        )
    on_gpu = device.name != "cpu"
    thread_counts = (
        arguments.threads if arguments.threads and not on_gpu else [softfuse.get_num_threads()]
    )
    json_to_stdout = arguments.json == Path("-")
    console = Console(stderr=json_to_stdout, highlight=False, markup=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_LOG
    machine = device.description()
    console.print(f"softfuse {softfuse.__version__} on {machine}")

    groups = []
    for operation, dtype, threads in itertools.product(
        arguments.operations, arguments.dtype, thread_counts
    ):
        group = []
        for case in dict.fromkeys(_cases(arguments, operation, dtype, on_gpu)):
            with console.status(f"{operation}, {dtype}, {case.label}"):
                group.append(measure(case, device, threads, arguments.peers))
        console.print(report.table(group))
        groups.append(group)

    results = [result for group in groups for result in group]
    for line in report.exclusions(results):
        console.print(f"not timed everywhere, {line}")
    if json_to_stdout:
        print(report.to_json(machine, results))
    elif arguments.json:
        arguments.json.write_text(report.to_json(machine, results))
    if arguments.plot:
        report.plot(machine, groups, arguments.plot)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("scale", "causal", "mask", "dropout", "k")}


def _default_operations(arguments: argparse.Namespace) -> list[str]:
    """All that the flags and the shapes apply to."""
    if arguments.max_workspace:
        return list(HEADS)
    if arguments.layer or arguments.features or arguments.transposed:
        return list(LINEAR)
    has_options = Case("softmax", "", (), **_options(arguments)).has_options
    if arguments.width or arguments.tf32:
        return [*PRODUCTS, *(() if arguments.width or has_options else LINEAR)]
    names: Sequence[str] = OPERATIONS if find_spec("torch") else ROW_OPERATIONS
    if has_options:
        names = WITH_OPTIONS
    if any(len(shape) < 2 for shape in arguments.shape):
        names = [name for name in names if name not in PRODUCTS]
    return [name for name in names if arguments.dim == -1 or name not in _ALONG_THE_LAST]


def _check(arguments: argparse.Namespace) -> None:
    """Finds mistakes before minutes have been spent."""
    for operation in set(arguments.operations) - set(OPERATIONS):
        raise CommandError(
            f"the operation is {operation!r}; expected one of {', '.join(OPERATIONS)}"
        )
    if not arguments.shape and (arguments.in_place or arguments.host_time or arguments.dim != -1):
        raise CommandError("--dim, --in-place and --host-time need a --shape")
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
    if arguments.plot and not find_spec("matplotlib"):
        raise CommandError("--plot needs matplotlib; install it")
    for path in (arguments.json, arguments.plot):
        if path and not path.parent.is_dir():
            raise CommandError(f"cannot write {path}: there is no directory {path.parent}")


def _check_options(arguments: argparse.Namespace) -> None:
    for operation in arguments.operations:
        case = Case(operation, "", (), **_options(arguments))
        if case.has_options and (
            operation not in WITH_OPTIONS or not (arguments.shape or arguments.length)
        ):
            raise CommandError(
                "--scale, --causal, --mask and --dropout need softmax or softmax_matmul, "
                "and a --shape or --length"
            )
        if case.has_options and (arguments.in_place or not 0 <= case.dropout < 1):
            raise CommandError(
                "the options of softmax need a --dropout from 0 to under 1, and no --in-place"
            )
        if (case.has_options or operation in _ALONG_THE_LAST) and arguments.dim != -1:
            raise CommandError(f"--dim is {arguments.dim}; this {operation} is timed along -1")
        if case.needs_torch and not find_spec("torch"):
            raise CommandError(f"timing this {operation} needs PyTorch; install it")


def _check_products(arguments: argparse.Namespace) -> None:
    products = [operation for operation in arguments.operations if operation in PRODUCTS]
    if arguments.width and not products:
        raise CommandError(f"--width needs the operation {' or '.join(PRODUCTS)}")
    if arguments.tf32 and not {*arguments.operations} & {*PRODUCTS, *LINEAR}:
        raise CommandError(f"--tf32 needs one of the operations {', '.join(PRODUCTS + LINEAR)}")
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


def _cases(
    arguments: argparse.Namespace, operation: str, dtype: str, on_gpu: bool
) -> Iterator[Case]:
    for plain in _plain_cases(arguments, operation, dtype, on_gpu):
        options: dict[str, Any] = _options(arguments) | {"k": min(arguments.k, plain.length)}
        case = plain if plain.has_options else dataclasses.replace(plain, **options)
        tf32 = arguments.tf32 and dtype == "float32"
        if case.is_product:
            for width in arguments.width or [case.width]:
                yield dataclasses.replace(case, width=width, tf32=tf32)
        elif case.is_linear:
            transposed = case.transposed or arguments.transposed
            limit = (
                arguments.max_workspace * 2**20 if arguments.max_workspace else case.max_workspace
            )
            yield dataclasses.replace(case, transposed=transposed, tf32=tf32, max_workspace=limit)
        else:
            yield case


def _plain_cases(
    arguments: argparse.Namespace, operation: str, dtype: str, on_gpu: bool
) -> Iterator[Case]:
    if not (arguments.length or arguments.shape or arguments.layer):
        yield from default_cases(operation, dtype, on_gpu)
    for sizes in arguments.layer:
        yield of_layer(operation, dtype, sizes)
    feature_counts = arguments.features or [DEFAULT_FEATURES]
    for length, features in itertools.product(arguments.length, feature_counts):
        yield of_length(operation, dtype, length, on_gpu, features)
    for shape, features in itertools.product(arguments.shape, feature_counts):
        yield Case(
            operation,
            dtype,
            shape,
            arguments.dim,
            arguments.in_place,
            arguments.host_time and on_gpu,
            features=features,
        )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(_positive(size) for size in re.split("[x×]", text))
