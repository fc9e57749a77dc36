"""Run each fused operation beside its unfused steps and PyTorch, on the best device present."""

import argparse
import functools
import math
import timeit
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from softfuse import Sample, TopK
from softfuse._devices import CupyGpu, Device, open_device
from softfuse._ops.examples import Sizes, draw
from softfuse.bench.operations import FUNCTIONS, Operation
from softfuse.bench.trials import as_tuple, error_norm
from softfuse.bench.workloads import as_tensor

_VOCABULARY = 50_257
_CHECKED_ROWS = 16
_REPEATS = 5
_OPTIONS: dict[str, dict[str, Any]] = {
    "sample": {"top_p": 0.9, "seed": 0},
    "linear_sample": {"seed": 0},
    "filtered_softmax": {"top_k": 50},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def execute(arguments: argparse.Namespace) -> None:
    device = open_device(arguments.device)
    rows = 128 if device.name == "cpu" else 1024
    sizes = Sizes((rows, _VOCABULARY), features=64)
    table = Table("operation", "as", box=box.SIMPLE_HEAD)
    for heading in ("error", "time", "traffic", "speedup"):
        table.add_column(heading, justify="right")
    for name, operation in FUNCTIONS.items():
        (_, *steps), *others = _compare(operation, sizes, device)
        table.add_row(name, "steps", *_cells(*steps))
        for label, *figures in others:
            table.add_row("", label, *_cells(*figures), f"{steps[1] / figures[1]:.1f}×")
        table.add_section()

    show = Console(highlight=False).print
    show(f"float32 {rows:,} × {_VOCABULARY:,} on {device.description()}")
    show(table)
    show(f"The steps are max, subtract, exp, sum and so on, in {device.namespace.__name__}.")
    show(f"softmax_matmul multiplies by a {_VOCABULARY:,} × {sizes.width} matrix.")
    show(f"The linear operations make their logits from {sizes.features} features and a bias.")
    show(f"attention makes its scores from queries and keys of size {sizes.width}.")
    show("sample has a top_p of 0.9 and filtered_softmax a top_k of 50. Their steps sort.")
    show("Each speedup is over the steps. PyTorch, if it is installed, runs eagerly.")
    show("Error is the relative norm against float64. Traffic is modelled, not measured.")


def _compare(operation: Operation, sizes: Sizes, device: Device) -> Iterator[tuple[Any, ...]]:
    """Each contender's label, error, seconds and bytes moved."""
    example = operation.example(sizes)
    given = draw(example, np.random.default_rng(0))
    options: dict[str, Any] = {"reduction": "none"} if "reduction" in operation.parameters else {}
    options |= _OPTIONS.get(operation.name, {})
    steps = functools.partial(operation.steps, style="naive", **options)
    expected = _floats(steps(*map(_exact_part, given, example)), Device())
    placed = [each if isinstance(each, int) else device.upload(each) for each in given]
    calls = {"steps": functools.partial(steps, *placed)}
    if find_spec("torch") and not isinstance(device, CupyGpu):
        usual = _sdpa if operation.is_attention else functools.partial(steps, style="usual")
        calls["PyTorch"] = functools.partial(usual, *map(as_tensor, placed))
    calls["fused"] = functools.partial(operation.function, *placed, **options)

    def run(label: str) -> Any:
        results = calls[label]()
        device.synchronize()
        return results

    for label in calls:
        results = run(label)
        arrays: list[Any] = [x for x in (*placed, *as_tuple(results)) if hasattr(x, "shape")]
        traffic = 0 if label == "PyTorch" else sum(each.nbytes for each in arrays)
        if label == "steps":  # Its passes count the arrays that have the scores' size.
            counted = sum(each.shape == sizes.shape for each in arrays)
            traffic += (operation.passes - counted) * math.prod(sizes.shape) * given[0].itemsize
        timer = timeit.Timer(functools.partial(run, label), setup=device.synchronize)
        error = error_norm(_floats(results, device), expected)
        if operation.draws and label == "PyTorch":  # It has random numbers of its own.
            error = math.nan
        yield label, error, min(timer.repeat(_REPEATS, 1)), traffic


def _sdpa(*matrices: Any) -> Any:
    from torch.nn.functional import scaled_dot_product_attention

    return scaled_dot_product_attention(*[each[None, None] for each in matrices])[0, 0]


def _exact_part(argument: Any, name: str) -> Any:
    """For the checked rows."""
    if isinstance(argument, int):
        return argument
    part = argument if name.endswith(("weight", "bias", "k", "v")) else argument[:_CHECKED_ROWS]
    return part if part.dtype.kind == "i" else part.astype(np.float64)


def _floats(results: Any, device: Device) -> Any:
    """The checked rows of each result, but for indices."""
    arrays = results[:1] if isinstance(results, (TopK, Sample)) else as_tuple(results)
    return np.array([device.download(each[:_CHECKED_ROWS]) for each in arrays], np.float64)


def _cells(error: float, seconds: float, traffic: float) -> list[str]:
    return [
        f"{error:.1e}" * (error >= 0),
        f"{seconds * 1e3:.2f} ms",
        f"{traffic / 1e6:,.0f} MB" * (traffic > 0),
    ]
