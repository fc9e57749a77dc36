"""What needs whole rows of logits, a block at a time: top-k, sampling, losses and layers."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from softfuse._errors import CommandError
from softfuse.bench.operations import Operation
from softfuse.cli import layers, targets
from softfuse.cli.array_types import Layout, float_type, reduced_type
from softfuse.cli.blocks import Block, Blocks, Logits, store
from softfuse.cli.outputs import create_output, probability_type
from softfuse.cli.rows import Rows
from softfuse.cli.sample_flags import SampleFlags


def run(arguments: argparse.Namespace, operation: Operation) -> None:
    options = _options(arguments, operation)
    logits = (layers.read if operation.is_linear else _read_logits)(arguments, operation)
    if operation.any_axis:
        if len(logits.shape) > 2 and arguments.dim is None:
            raise CommandError(
                f"the logits have shape {logits.shape}; expected --dim, the classes' axis"
            )
        options["dim"] = logits.axis
    layouts = _layouts(arguments, operation, logits)
    if "dtype" in operation.parameters:
        options["dtype"] = logits.device.dtype(layouts[0].dtype)
    read_target = targets.Teacher if operation.has_teacher else targets.Target
    target = read_target(arguments, operation, logits) if operation.is_loss else None
    options |= target.options if target else {}
    sampling = SampleFlags(arguments, operation, logits)
    sums = []
    with create_output(arguments, logits.row_shape, *layouts) as (outs, advance):
        for rows, operands, own_options in logits.blocks:
            others, of_target = target.upload(rows) if target else ((), {})
            keywords = options | own_options | of_target | sampling.for_block(rows)
            results = operation.function(*operands, *others, **keywords)
            if options.get("reduction") == "sum":
                sums.append(float(results))
            else:
                store(map(logits.device.download, _arrays(results)), outs, rows)
            advance(rows)
        if target and sums:  # They meet on the host, in float64.
            denominator = 1 if arguments.reduction == "sum" else target.weight
            outs[0][...] = sum(sums) / denominator if denominator else math.nan


def _arrays(results: Any) -> list[Any]:
    if not isinstance(results, tuple):
        return [] if results is None else [results]
    return [array for each in results for array in _arrays(each)]


def _options(arguments: argparse.Namespace, operation: Operation) -> dict[str, Any]:
    """The flags that are numbers or switches, and that every block takes alike."""
    flags = {name: getattr(arguments, name, None) for name in operation.parameters}
    options: dict[str, Any] = {n: v for n, v in flags.items() if isinstance(v, int | float)}
    if arguments.logprobs:
        options["logprobs"] = arguments.logprobs
    if "tf32" in flags:
        options["tf32"] = bool(arguments.tf32)
    if (mebibytes := arguments.max_workspace) is not None:
        if mebibytes <= 0:
            raise CommandError(f"--max-workspace is {mebibytes}; expected a positive number of MiB")
        options["max_workspace"] = mebibytes << 20
    if "reduction" in flags:
        options["reduction"] = "none" if arguments.reduction == "none" else "sum"
    return options


def _layouts(arguments: argparse.Namespace, operation: Operation, logits: Logits) -> list[Layout]:
    if operation.normalises:
        return [Layout(logits.shape, probability_type(arguments, logits.dtype))]
    is_reduced = "reduction" in operation.parameters and arguments.reduction != "none"
    shape = () if is_reduced else logits.row_shape
    integers, reals = np.dtype("i8"), reduced_type(logits.dtype)
    if operation.draws:
        if not 0 <= (top := arguments.top or 0) <= logits.shape[-1]:
            raise CommandError(f"--top is {top}; expected 0 to the row length, {logits.shape[-1]}")
        best = [Layout((*shape, top), each) for each in (reals, integers)]
        return [Layout(shape, each) for each in (integers, reals, integers)] + best
    if operation.is_topk:
        k, length = arguments.k, logits.shape[-1]
        if k is None:
            raise CommandError(f"{operation.name} needs -k, the number of entries to choose")
        if not 0 <= k <= length:
            raise CommandError(f"-k is {k}; expected 0 to the row length, {length}")
        return [Layout((*shape, k), each) for each in (reals, integers)]
    floats = [Layout(shape, reals)] * (2 if arguments.entropy else 1)
    return [*floats, Layout(shape, integers)] if arguments.predictions else floats


def _read_logits(arguments: argparse.Namespace, operation: Operation) -> Logits:
    rows = Rows(arguments)
    x, dtype, row_shape = rows.x, float_type(rows.x.dtype), rows.score.row_shape
    if len(rows.axes) != 1:
        raise CommandError(
            f"{operation.name} needs rows along one axis; the input has shape {x.shape}"
        )
    [axis] = rows.axes

    def blocks() -> Iterator[Block]:
        first_entries = x[(slice(None),) * axis + (0, ...)] if x.size else np.empty(row_shape)
        grid = Blocks(first_entries, (), max(x.shape[axis], 1) * dtype.itemsize)
        for group in grid.row_groups():
            index = (*group[:axis], slice(0, x.shape[axis]), *group[axis:])
            block, options = rows.upload(index)
            yield group, (block,), options

    return Logits(rows.device, x.shape, row_shape, axis, x.dtype, blocks())
