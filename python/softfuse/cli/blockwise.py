"""The operations, a block at a time, from arrays as files store them into arrays on disk."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import softfuse as sf
from softfuse._devices import Device
from softfuse.cli.array_types import FLOAT64, Array, DType, float_type, reduced_type
from softfuse.cli.blocks import Blocks, Index, cut
from softfuse.cli.progress import Advance, progress_bar
from softfuse.cli.score_flags import ScoreFlags


@dataclass(frozen=True)
class Rows:
    """The rows of `x` along `axes`. Per-row arrays have been broadcast to one value per row."""

    device: Device
    x: Array
    axes: tuple[int, ...]
    score: ScoreFlags

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.x.shape) if axis not in self.axes)

    def options(self, index: Index) -> dict[str, Any]:
        return self.score.for_block(index, self.device)

    def normalise(self, operation: str, out: Array, state: Sequence[Array] | None) -> None:
        """`softmax` or `log_softmax`. Rows that blocks split are read twice, for their state."""
        function: Callable[..., Any] = getattr(sf, operation)
        blocks = self._blocks(out)
        state_type = reduced_type(self.x.dtype)
        needs_state = state is None and blocks.splits_rows
        with progress_bar(operation, self.x.size * (2 if needs_state else 1)) as advance:
            for rows in blocks.row_groups():
                options: dict[str, Any] = {"dtype": self.device.dtype(out.dtype)}
                if state is not None:
                    halves = [cut(half, rows) for half in state]
                    options["state"] = upload_state(self.device, halves, state_type)
                elif needs_state:
                    merged = self._merged_state(blocks, rows, advance)
                    options["state"] = upload_state(self.device, merged, state_type)
                for index, block in self._pieces(blocks, rows, advance):
                    result = function(block, self.axes, **options, **self.options(index))
                    cut(out, index)[...] = self.device.download(result)

    def logsumexp(self, out: Array) -> None:
        blocks = self._blocks(out)
        with progress_bar("logsumexp", self.x.size) as advance:
            for rows in blocks.row_groups():
                if blocks.splits_rows:
                    cut(out, rows)[...] = self._merged_state(blocks, rows, advance).logsumexp
                else:
                    [(index, block)] = self._pieces(blocks, rows, advance)
                    result = sf.logsumexp(block, self.axes, **self.options(index))
                    cut(out, rows)[...] = self.device.download(result)

    def softmax_state(self, outs: Sequence[Array]) -> None:
        blocks = self._blocks(outs[0])
        with progress_bar("softmax_state", self.x.size) as advance:
            for rows in blocks.row_groups():
                for out, half in zip(outs, self._merged_state(blocks, rows, advance), strict=True):
                    cut(out, rows)[...] = half

    def _blocks(self, out: Array) -> Blocks:
        return Blocks(self.x, self.axes, max(float_type(self.x.dtype).itemsize, out.itemsize))

    def _pieces(self, blocks: Blocks, rows: Index, advance: Advance) -> Iterator[tuple[Index, Any]]:
        for index in blocks.pieces(rows):
            block = cut(self.x, index)
            yield index, self.device.upload(block.astype(float_type(block.dtype), copy=False))
            advance(block.size)

    def _merged_state(self, blocks: Blocks, rows: Index, advance: Advance) -> sf.SoftmaxState[Any]:
        """On the host and in float64, so that the error does not grow with the number of pieces."""
        pieces = self._pieces(blocks, rows, advance)
        states = (
            download_wide(self.device, sf.softmax_state(block, self.axes, **self.options(index)))
            for index, block in pieces
        )
        return functools.reduce(lambda left, right: sf.merge_states([left, right]), states)


def merge_states(device: Device, states: Sequence[Sequence[Array]], outs: Sequence[Array]) -> None:
    """Every array has the shape of the outputs. One block holds a part of all of them."""
    like = outs[0]
    blocks = Blocks(like, (), like.itemsize * len(outs) * len(states))
    with progress_bar("merge_states", like.size) as advance:
        for rows in blocks.row_groups():
            merged = sf.merge_states(
                upload_state(device, [cut(half, rows) for half in state], like.dtype)
                for state in states
            )
            for out, half in zip(outs, merged, strict=True):
                cut(out, rows)[...] = device.download(half)
            advance(cut(like, rows).size)


def upload_state(device: Device, halves: Sequence[Array], dtype: DType) -> sf.SoftmaxState[Any]:
    return sf.SoftmaxState(*(device.upload(np.array(half, dtype)) for half in halves))


def download_wide(device: Device, state: sf.SoftmaxState[Any]) -> sf.SoftmaxState[Any]:
    return sf.SoftmaxState(*(device.download(half).astype(FLOAT64) for half in state))
