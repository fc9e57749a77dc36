"""Time the operations beside every installed peer and the machine's limit.

Each result is checked before it is timed. A ratio above 1 means that softfuse is faster.
"""

import argparse
import dataclasses
import itertools
import re
import tempfile
from collections.abc import Iterator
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
    LAYOUTS,
    MASKS,
    OPERATIONS,
    Case,
    of_layer,
    of_length,
)
from softfuse.bench.contenders import PEERS
from softfuse.bench.defaults import default_cases
from softfuse.bench.measure import measure
from softfuse.bench.sweep import sweep_cases
from softfuse.cli import bench_flags
from softfuse.cli.replacing import replacing

_WIDTH_OF_A_LOG = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operations", nargs="*", metavar="OP", help=f"{', '.join(OPERATIONS)}; default: all")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", nargs="+", choices=DTYPES, default=["bfloat16", "float32"])
    add("--length", nargs="+", type=_positive, default=[], help="row lengths, in large matrices")
    add("--shape", nargs="+", type=_shape, default=[], help="shapes such as 64x128256")
    add("--sweep", action="store_true", help="awkward shapes and layouts, in place of the usual")
    add("--layout", choices=LAYOUTS, help="rows cut from longer ones, or two axes swapped")
    add("--dim", type=int, default=-1, help="the axis of each --shape")
    add("--in-place", action="store_true", help="overwrite each --shape; no peer is timed")
    add("--host-time", action="store_true", help="on a GPU, time the Python call for each --shape")
    add(
        "--width",
        nargs="+",
        type=_positive,
        metavar="D",
        help=f"v's last size, where each --shape is the scores' (default: {DEFAULT_WIDTH})",
    )
    add("--key-heads", type=_positive, help="for attention, where fewer than a --shape's heads")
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
    add("--softcap", type=_positive, help="likewise")
    add("--causal", action="store_true", help="likewise")
    add("--window", type=_positive, metavar="KEYS", help="with --causal: those before the diagonal")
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
        arguments.operations = bench_flags.default_operations(arguments)
    bench_flags.check(arguments)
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
    for line in report.laggards(results) if arguments.sweep else ():
        console.print(f"softfuse is behind on {line}")
    if json_to_stdout:
        print(report.to_json(machine, results))
    elif arguments.json:
        _save(arguments.json, report.to_json(machine, results).encode())
    if arguments.plot:
        with tempfile.NamedTemporaryFile(suffix=arguments.plot.suffix) as drawn:
            report.plot(machine, groups, Path(drawn.name))
            _save(arguments.plot, drawn.read())


def _save(path: Path, content: bytes) -> None:
    is_stream = path.exists() and not path.is_file()
    with path.open("wb") if is_stream else replacing(path) as file:
        file.write(content)


def _cases(
    arguments: argparse.Namespace, operation: str, dtype: str, on_gpu: bool
) -> Iterator[Case]:
    for plain in _plain_cases(arguments, operation, dtype, on_gpu):
        options: dict[str, Any] = bench_flags.options(arguments) | {
            "k": min(arguments.k, plain.length)
        }
        case = plain if plain.has_options else dataclasses.replace(plain, **options)
        case = dataclasses.replace(case, layout=arguments.layout or case.layout)
        tf32 = arguments.tf32 and dtype == "float32"
        if case.is_product:
            key_heads = arguments.key_heads or case.key_heads
            for width in arguments.width or [case.width]:
                yield dataclasses.replace(case, width=width, key_heads=key_heads, tf32=tf32)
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
        yield from (sweep_cases if arguments.sweep else default_cases)(operation, dtype, on_gpu)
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
