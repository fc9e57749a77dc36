"""Run each fused operation beside its unfused steps, on the best device present."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import softfuse
from softfuse._devices import Device, open_device
from softfuse.bench.cases import DEFAULT_WIDTH, Case
from softfuse.bench.naive import DEMO_K, PASSES, naive, relative_error

_VOCABULARY = 50_257
_CHECKED_ROWS = 16
_REPEATS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def execute(arguments: argparse.Namespace) -> None:
    device = open_device(arguments.device)
    shape = (128 if device.name == "cpu" else 1024, _VOCABULARY)
    generator = np.random.default_rng(0)
    scores = 4 * generator.standard_normal(shape, np.float32)
    values = generator.standard_normal((_VOCABULARY, DEFAULT_WIDTH), np.float32)
    x, v = device.upload(scores), device.upload(values)

    table = Table("operation", "as", box=box.SIMPLE_HEAD)
    for heading in ("error", "time", "traffic", "speedup"):
        table.add_column(heading, justify="right")
    target = device.upload(np.zeros(shape[0], np.int64))
    fused: dict[str, Callable[[Any], Any]] = {
        "cross_entropy": lambda x: softfuse.cross_entropy(x, target, reduction="none"),
        "token_logprobs": lambda x: softfuse.token_logprobs(x, target),
        "softmax_topk": lambda x: softfuse.softmax_topk(x, DEMO_K).values,
        "softmax_matmul": lambda x: softfuse.softmax_matmul(x, v),
    }
    for operation, passes in PASSES.items():
        case = Case(operation, "float32", shape)
        steps = functools.partial(naive, operation, device.namespace, v=v)
        # Either way, a product also reads v and writes its result.
        besides = (case.moved_bytes - case.input_bytes) * case.is_product
        ways = {
            "steps": (steps, passes * case.input_bytes + besides),
            "fused": (fused[operation], case.input_bytes + besides)
            if operation in fused
            else (getattr(softfuse, operation), case.moved_bytes),
        }
        seconds = {}
        for way, (call, traffic) in ways.items():
            result = _first_rows(call(x), device)
            error = relative_error(operation, scores[:_CHECKED_ROWS], result, values)
            seconds[way] = _best_time(call, x, device)
            table.add_row(
                operation * (way == "steps"),
                way,
                f"{error:.1e}",
                f"{seconds[way] * 1e3:.2f} ms",
                f"{traffic / 1e6:,.0f} MB",
                f"{seconds['steps'] / seconds[way]:.1f}×" * (way == "fused"),
                end_section=way == "fused",
            )

    console = Console(highlight=False)
    console.print(f"float32 {shape[0]:,} × {shape[1]:,} on {device.description()}")
    console.print(table)
    console.print(
        f"The steps are max, subtract, exp, sum and so on, in {device.namespace.__name__}."
    )
    console.print(f"softmax_matmul multiplies by a {_VOCABULARY:,} × {DEFAULT_WIDTH} matrix.")
    console.print("Error is the relative norm against float64. Traffic is modelled, not measured.")


def _first_rows(result: Any, device: Device) -> Any:
    if isinstance(result, tuple):
        return [_first_rows(half, device) for half in result]
    return device.download(result[:_CHECKED_ROWS])


def _best_time(call: Callable[[Any], Any], x: Any, device: Device) -> float:
    def once() -> float:
        device.synchronize()
        start = time.perf_counter()
        call(x)
        device.synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(_REPEATS))
