"""cross_entropy, token_logprobs and softmax_topk on files, a block of whole rows at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import softfuse as sf
from softfuse._errors import CommandError
from softfuse.cli.array_types import Array, float_type
from softfuse.cli.blocks import Blocks, Index, cut
from softfuse.cli.blockwise import Rows
from softfuse.cli.progress import progress_bar


def _whole_rows(rows: Rows, operation: str) -> Iterator[tuple[Index, Index, Any, dict[str, Any]]]:
    """Each block's place among the rows and in the array, the block, and its score options."""
    x, [axis] = rows.x, rows.axes
    dtype = float_type(x.dtype)
    first_entries = x[(slice(None),) * axis + (0, ...)] if x.size else np.empty(rows.row_shape)
    blocks = Blocks(first_entries, (), max(x.shape[axis], 1) * dtype.itemsize)
    with progress_bar(operation, x.size) as advance:
        for group in blocks.row_groups():
            index = (*group[:axis], slice(0, x.shape[axis]), *group[axis:])
            block = x[index]
            yield (
                group,
                index,
                rows.device.upload(block.astype(dtype, copy=False)),
                rows.options(index),
            )
            advance(block.size)


def softmax_topk(rows: Rows, outs: Sequence[Array], options: dict[str, Any]) -> None:
    for group, _, block, score in _whole_rows(rows, "softmax_topk"):
        for out, result in zip(outs, sf.softmax_topk(block, **options, **score), strict=True):
            cut(out, group)[...] = rows.device.download(result)


def token_logprobs(
    rows: Rows, target: Array, outs: Sequence[Array], options: dict[str, Any]
) -> None:
    for group, _, block, score in _whole_rows(rows, "token_logprobs"):
        indices = rows.device.upload(_indices(rows, cut(target, group), options))
        results = sf.token_logprobs(block, indices, **options, **score)
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            cut(out, group)[...] = rows.device.download(result)


def cross_entropy(
    rows: Rows, target: Array, class_weight: Array | None, out: Array, options: dict[str, Any]
) -> None:
    """The blocks' sums meet on the host, in float64."""
    reduction = options.get("reduction", "mean")
    options = options | {"reduction": "none" if reduction == "none" else "sum", "dim": rows.axes[0]}
    if class_weight is not None:
        class_weight = class_weight.astype(float_type(class_weight.dtype))
        options["class_weight"] = rows.device.upload(class_weight)
    losses, weights = [], []
    for group, index, block, score in _whole_rows(rows, "cross_entropy"):
        if target.dtype.kind in "iu":
            own = _indices(rows, cut(target, group), options)
            counted = own[own != options.get("ignore_index", -100)]
        else:
            own = target[index].astype(float_type(target.dtype))
        loss = rows.device.download(
            sf.cross_entropy(block, rows.device.upload(own), **options, **score)
        )
        if reduction == "none":
            cut(out, group)[...] = loss
            continue
        losses.append(float(loss))
        if target.dtype.kind not in "iu":
            weights.append(math.prod(np.delete(own.shape, rows.axes)))
        else:
            weights.append(
                counted.size if class_weight is None else class_weight[counted].sum(dtype=float)
            )
    if reduction != "none":
        denominator = sum(weights) if reduction == "mean" else 1
        out[...] = sum(losses) / denominator if denominator else math.nan


def _indices(rows: Rows, target: Array, options: dict[str, Any]) -> Array:
    """Checked here, because a GPU would answer with NaN."""
    classes, ignored = rows.x.shape[rows.axes[0]], options.get("ignore_index", -100)
    if (bad := target[((target < 0) | (target >= classes)) & (target != ignored)]).size:
        raise CommandError(
            f"the target holds {bad[0]}; expected 0 to {classes - 1}, or the ignore index {ignored}"
        )
    return target.astype(np.int64)
