"""A workload's contenders, its limit, and the check of their results against the plain steps."""

import functools
import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softfuse._steps import is_tensor, namespace
from softfuse.bench import contenders
from softfuse.bench.workloads import Call, Workload

Indices: TypeAlias = NDArray[np.int64]  # Of rows, counted over all other axes of the scores.
Numbers: TypeAlias = NDArray[np.float64]

_CHECKED_ROWS = 16
_CHECKED_ENTRIES = 2**20


def spread(count: int, size: int) -> Indices:
    """At most `count` indices into `size` items, from the first to the last."""
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def on_host(array: Any) -> Numbers:
    return np.asarray(array.detach().double().cpu() if is_tensor(array) else array, np.float64)


def error_norm(result: Numbers, expected: Numbers) -> float:
    return math.sqrt(np.square(result - expected).sum() / max(np.square(expected).sum(), 1e-300))


class Trial:
    """A row operation without options, which every peer may have. It needs no PyTorch."""

    def __init__(self, work: Workload) -> None:
        self.work, self.case, self.kind = work, work.case, work.case.kind
        self.x, *self.others = work.inputs[0]
        self.firsts = [self.x]  # The first operands on which results are checked.
        self.row_shape = (1, *np.delete(self.case.shape, self.case.dim).tolist())
        self.row_count = math.prod(self.row_shape)
        count = min(max(_CHECKED_ENTRIES // self.case.length, 2), _CHECKED_ROWS)
        self.picks = spread(count, self.row_count)  # The rows that are checked.

    def softfuse(self) -> Call:
        return contenders.softfuse(self.work)

    def peer(self, name: str) -> Call | None:
        """None if the peer has no such operation, and ImportError if it is not installed."""
        return contenders.PEERS[name](self.work)

    def limit(self) -> Call:
        return self.work.limit()

    def errors_of(self, call: Call) -> Numbers:
        """The relative error norm of each result, against float64."""
        expected = self.expected  # Before a call in place.
        return np.array(list(map(error_norm, self.sample(call), expected)))

    def is_accurate(self, errors: Numbers) -> bool:
        """Whether softfuse's errors meet its bound."""
        case = self.case
        arithmetic = np.finfo(np.float64 if case.dtype == "float64" else np.float32)
        rounding = float(ml_dtypes.finfo(np.dtype(case.dtype)).eps) if case.passes > 1 else 0
        return bool(errors.max() <= rounding + float(arithmetic.eps) * (8 + math.log(case.length)))

    @functools.cached_property
    def expected(self) -> list[Numbers]:
        results = self.kind.steps(on_host(self.rows_of(self.x, self.picks)), style="naive")
        return list(as_tuple(results))

    def sample(self, call: Call) -> list[Numbers]:
        """What is checked of each result."""
        parts = []
        for x in self.firsts:
            if self.work.out is not None and not self.case.in_place:
                self.work.out[...] = np.nan  # So that a contender cannot pass on another's result.
            results = as_tuple(call(x, *self.others))
            parts.append([self.rows_of(each, self.picks) for each in results])
        return self.joined(parts)

    @staticmethod
    def joined(parts: list[Any]) -> list[Numbers]:
        """One array for each result, from the results of each chunk."""
        results = zip(*parts, strict=True)
        return [np.concatenate([np.atleast_1d(on_host(x)) for x in each]) for each in results]

    def rows_of(self, array: Any, rows: Indices) -> Any:
        """From an array that has a value or a vector for each row."""
        if array.ndim == len(self.case.shape):
            array = namespace(array).moveaxis(array, self.case.dim, -1)
        return array[None][np.unravel_index(rows, self.row_shape)]
