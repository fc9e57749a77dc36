"""Stored logits, a block of whole rows at a time, as the losses and softmax_topk need them."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

import softfuse as sf
from softfuse.cli.array_types import Array, float_type
from softfuse.cli.blocks import Block, Blocks, cut
from softfuse.cli.blockwise import Rows
from softfuse.cli.progress import progress_bar


def blocks(rows: Rows, operation: str) -> Generator[Block, None, None]:
    x, [axis] = rows.x, rows.axes
    dtype = float_type(x.dtype)
    first_entries = x[(slice(None),) * axis + (0, ...)] if x.size else np.empty(rows.row_shape)
    grid = Blocks(first_entries, (), max(x.shape[axis], 1) * dtype.itemsize)
    with progress_bar(operation, x.size) as advance:
        for group in grid.row_groups():
            index = (*group[:axis], slice(0, x.shape[axis]), *group[axis:])
            block = x[index]
            uploaded = rows.device.upload(block.astype(dtype, copy=False))
            yield Block(group, (uploaded,), rows.options(index))
            advance(block.size)


def softmax_topk(rows: Rows, outs: Sequence[Array], options: dict[str, Any]) -> None:
    for group, [block], score in blocks(rows, "softmax_topk"):
        for out, result in zip(outs, sf.softmax_topk(block, **options, **score), strict=True):
            cut(out, group)[...] = rows.device.download(result)
