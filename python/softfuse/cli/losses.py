"""The losses on files, a block of whole rows at a time, from stored logits or from a layer."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

import softfuse as sf
from softfuse._devices import Device
from softfuse._errors import CommandError
from softfuse.cli.array_types import Array, float_type, whole_numbers
from softfuse.cli.blocks import Block, cut


class Logits(NamedTuple):
    device: Device
    shape: tuple[int, ...]
    axis: int  # Of the classes.
    blocks: Generator[Block, None, None]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]


def token_logprobs(
    operation: str, logits: Logits, target: Array, outs: Sequence[Array], options: dict[str, Any]
) -> None:
    function: Callable[..., Any] = getattr(sf, operation)
    for block in logits.blocks:
        indices = logits.device.upload(_indices(logits, cut(target, block.rows), options))
        results = function(*block.operands, indices, **options, **block.options)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            cut(out, block.rows)[...] = logits.device.download(result)


def cross_entropy(
    operation: str,
    logits: Logits,
    target: Array,
    class_weight: Array | None,
    out: Array,
    options: dict[str, Any],
) -> None:
    """The blocks' sums meet on the host, in float64."""
    function: Callable[..., Any] = getattr(sf, operation)
    device, axis = logits.device, logits.axis
    reduction = options.get("reduction", "mean")
    options = options | {"reduction": "none" if reduction == "none" else "sum"}
    if class_weight is not None:
        class_weight = class_weight.astype(float_type(class_weight.dtype))
        options["class_weight"] = device.upload(class_weight)
    has_labels = target.shape == logits.row_shape
    losses, weights = [], []
    for rows, operands, own_options in logits.blocks:
        if has_labels:
            own = _indices(logits, cut(target, rows), options)
            counted = own[own != options.get("ignore_index", -100)]
        else:
            own = target[(*rows[:axis], slice(None), *rows[axis:])].astype(float_type(target.dtype))
        loss = device.download(function(*operands, device.upload(own), **options, **own_options))
        if reduction == "none":
            cut(out, rows)[...] = loss
            continue
        losses.append(float(loss))
        if not has_labels:
            weights.append(math.prod(np.delete(own.shape, axis)))
        else:
            weights.append(
                counted.size if class_weight is None else class_weight[counted].sum(dtype=float)
            )
    if reduction != "none":
        denominator = sum(weights) if reduction == "mean" else 1
        out[...] = sum(losses) / denominator if denominator else math.nan


def _indices(logits: Logits, target: Array, options: dict[str, Any]) -> Array:
    """Checked here, because a GPU would answer with NaN."""
    classes, ignored = logits.shape[logits.axis], options.get("ignore_index", -100)
    target = whole_numbers(target, "the target")
    if (bad := target[((target < 0) | (target >= classes)) & (target != ignored)]).size:
        raise CommandError(
            f"the target holds {bad[0]}; expected 0 to {classes - 1}, or the ignore index {ignored}"
        )
    return target.astype(np.int64)
