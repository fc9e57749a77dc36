"""Run each fused operation beside its unfused steps, on the best device present."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import softfuse
from softfuse._devices import Device, open_device
from softfuse.bench.cases import DEFAULT_WIDTH, LINEAR, Case
from softfuse.bench.naive import DEMO_K, PASSES, logit_passes, naive, relative_error

_VOCABULARY = 50_257
_FEATURES = 64
_CHECKED_ROWS = 16
_REPEATS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


class _Way(NamedTuple):
    call: Callable[[Any], Any]
    traffic: int  # In bytes.


class _Comparison(NamedTuple):
    operation: str
    x: Any  # On the device.
    steps: _Way
    fused: _Way
    error_of: Callable[[Any], float]  # For the first rows of a result.


def execute(arguments: argparse.Namespace) -> None:
    device = open_device(arguments.device)
    shape = (128 if device.name == "cpu" else 1024, _VOCABULARY)
    table = Table("operation", "as", box=box.SIMPLE_HEAD)
    for heading in ("error", "time", "traffic", "speedup"):
        table.add_column(heading, justify="right")
    comparisons = itertools.chain(
        _on_scores(device, shape), _on_a_layer(device, shape), _on_a_head(device, shape)
    )
    for operation, x, steps, fused, error_of in comparisons:
        seconds = {}
        for way, (call, traffic) in {"steps": steps, "fused": fused}.items():
            error = error_of(_first_rows(call(x), device))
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
    console.print(f"The linear operations make their logits from {_FEATURES} features and a bias.")
    console.print(f"attention makes its scores from queries and keys of size {DEFAULT_WIDTH}.")
    console.print("Error is the relative norm against float64. Traffic is modelled, not measured.")


def _on_scores(device: Device, shape: tuple[int, int]) -> Iterator[_Comparison]:
    generator = np.random.default_rng(0)
    scores = 4 * generator.standard_normal(shape, np.float32)
    values = generator.standard_normal((_VOCABULARY, DEFAULT_WIDTH), np.float32)
    x, v = device.upload(scores), device.upload(values)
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
        way = (
            _Way(fused[operation], case.input_bytes + besides)
            if operation in fused
            else _Way(getattr(softfuse, operation), case.moved_bytes)
        )
        error_of = functools.partial(relative_error, operation, scores[:_CHECKED_ROWS], v=values)
        unfused = _Way(steps, passes * case.input_bytes + besides)
        yield _Comparison(operation, x, unfused, way, error_of)


def _on_a_layer(device: Device, shape: tuple[int, int]) -> Iterator[_Comparison]:
    generator = np.random.default_rng(1)
    cases = [Case(name, "float32", shape, k=DEMO_K, features=_FEATURES) for name in LINEAR]
    rows, *layer = (generator.standard_normal(each, np.float32) for each in cases[0].layer_shapes)
    rows *= 4 / _FEATURES**0.5
    x, weight, bias = map(device.upload, (rows, *layer))
    target = device.upload(np.zeros(shape[0], np.int64))
    fused: dict[str, Callable[[Any], Any]] = {
        "linear_softmax": lambda x: softfuse.linear_softmax(x, weight, bias),
        "linear_log_softmax": lambda x: softfuse.linear_log_softmax(x, weight, bias),
        "linear_softmax_topk": lambda x: softfuse.linear_softmax_topk(x, weight, DEMO_K, bias)[0],
        "linear_cross_entropy": lambda x: softfuse.linear_cross_entropy(
            x, weight, target, bias, reduction="none"
        ),
        "linear_token_logprobs": lambda x: softfuse.linear_token_logprobs(x, weight, target, bias),
    }
    for case in cases:
        operation = case.operation
        steps = functools.partial(naive, operation, device.namespace, v=(weight, bias))
        traffic = sum(case.operand_bytes) + logit_passes(operation) * case.input_bytes
        error_of = functools.partial(relative_error, operation, rows[:_CHECKED_ROWS], v=layer)
        # A benchmark's loss also writes gradients, but this is the forward pass alone.
        way = _Way(fused[operation], sum(case.operand_bytes) if case.is_head else case.moved_bytes)
        yield _Comparison(operation, x, _Way(steps, traffic), way, error_of)


def _on_a_head(device: Device, shape: tuple[int, int]) -> Iterator[_Comparison]:
    generator = np.random.default_rng(2)
    case = Case("attention", "float32", shape)
    queries, *others = (generator.standard_normal(each, np.float32) for each in case.head_shapes)
    queries *= 4
    q, k, v = map(device.upload, (queries, *others))
    steps = functools.partial(naive, case.operation, device.namespace, v=(k, v))
    # The first product writes the scores.
    unfused = _Way(steps, case.moved_bytes + (1 + PASSES["softmax_matmul"]) * case.input_bytes)
    fused = _Way(lambda q: softfuse.attention(q, k, v), case.moved_bytes)
    error_of = functools.partial(relative_error, case.operation, queries[:_CHECKED_ROWS], v=others)
    yield _Comparison(case.operation, q, unfused, fused, error_of)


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
