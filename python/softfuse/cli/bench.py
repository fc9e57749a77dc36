"""Time the operations beside every installed peer and the machine's limit.

Each result is checked before it is timed. A ratio above 1 means that softfuse is faster.
"""

import argparse
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Console

import softfuse
from softfuse._devices import CupyGpu, open_device
from softfuse._errors import CommandError
from softfuse.bench import report
from softfuse.bench.cases import DEFAULT, Case, of_layer, of_length
from softfuse.bench.defaults import default_cases
from softfuse.bench.measure import measure
from softfuse.bench.sweep import sweep_cases
from softfuse.cli import bench_flags
from softfuse.cli.replacing import replacing

_WIDTH_OF_A_LOG = 160

add_arguments = bench_flags.add_arguments


def execute(arguments: argparse.Namespace) -> None:
    if not arguments.operations:
        arguments.operations = bench_flags.default_operations(arguments)
    for mistake in bench_flags.mistakes(arguments):
        raise CommandError(mistake)
    device = open_device(arguments.device)
    if isinstance(device, CupyGpu):
        raise CommandError(
            "timing on a GPU needs PyTorch with CUDA; install it, or use --device cpu"
        )
    on_gpu = device.name != "cpu"
    thread_counts = ([] if on_gpu else arguments.threads) or [softfuse.get_num_threads()]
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
        for line in report.laggards(group) if arguments.sweep else ():
            console.print(f"softfuse is behind on {line}")
        groups.append(group)

    results = [result for group in groups for result in group]
    for line in sorted({f"{name}: {why}" for r in results for name, why in r.excluded.items()}):
        console.print(f"not timed everywhere, {line}")
    if json_to_stdout:
        print(report.to_json(machine, results))
    elif arguments.json:
        _save(arguments.json, report.to_json(machine, results).encode())
    if arguments.plot:
        _save(arguments.plot, report.plot(machine, groups, arguments.plot.suffix[1:]))


def _save(path: Path, content: bytes) -> None:
    is_stream = path.exists() and not path.is_file()
    with path.open("wb") if is_stream else replacing(path) as file:
        file.write(content)


def _cases(flags: argparse.Namespace, operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    named = [of_layer(operation, dtype, sizes) for sizes in flags.layer]
    feature_counts = flags.features or [DEFAULT.features]
    for length, features in itertools.product(flags.length, feature_counts):
        named.append(of_length(operation, dtype, length, on_gpu, features))
    for shape, features in itertools.product(flags.shape, feature_counts):
        case = Case(operation, dtype, shape, flags.dim, features=features)
        named.append(replace(case, in_place=flags.in_place, host_time=flags.host_time))
    listed = functools.partial(sweep_cases, seed=flags.seed) if flags.sweep else default_cases
    for case in named or listed(operation, dtype, on_gpu):
        given = {
            "k": min(flags.k, case.length),
            "layout": flags.layout,
            "key_heads": flags.key_heads,
            "page_size": flags.page_size,
            "cache": flags.cache,
            "batch_invariant": flags.batch_invariant,
            "transposed": flags.transposed,
            "max_workspace": flags.max_workspace and flags.max_workspace * 2**20,
            "ignored": flags.ignored,
            "beta": flags.beta,
            "spread": flags.spread,
            "logits": flags.logits,
            "tf32": flags.tf32 and dtype == "float32" and case.kind.is_fused,
        }
        changes = {name: value for name, value in given.items() if value}
        changes |= bench_flags.score_options(flags)
        widths = flags.width if flags.width and case.kind.is_product else [case.width]
        for width, requests in itertools.product(widths, flags.requests or [case.requests]):
            yield replace(case, width=width, requests=requests, **changes)
