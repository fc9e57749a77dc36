"""A workload's contenders, its limit, and the check of their results."""

import math
from abc import ABC, abstractmethod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softfuse.bench import contenders
from softfuse.bench.naive import relative_error
from softfuse.bench.workloads import Call, Workload

_CHECKED_ROWS = 16
_CHECKED_ENTRIES = 2**20


def spread(count: int, size: int) -> NDArray[np.int64]:
    """At most `count` indices into `size` items, from the first to the last."""
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64))


class Trial(ABC):
    peer_tolerance = 0.05  # Only a wrong result excludes a peer, not an inexact one.

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.case = case = work.case
        self.row_shape = tuple(np.delete(case.shape, case.dim)) or (1,)
        count = min(max(_CHECKED_ENTRIES // case.length, 2), _CHECKED_ROWS)
        self.picks = spread(count, math.prod(self.row_shape))  # The rows that are checked.

    @abstractmethod
    def softfuse(self) -> Call: ...

    @abstractmethod
    def peer(self, name: str) -> Call | None:
        """None if the peer has no such operation, and ImportError if it is not installed."""

    @abstractmethod
    def error_of(self, call: Call) -> float:
        """The relative error norm of its result, against float64."""

    def limit(self) -> Call:
        return self.work.limit()

    def checks(self, peer: str) -> bool:
        """Whether that peer's result should be the reference's."""
        return True

    def is_accurate(self, call: Call, error: float) -> bool:
        """Whether softfuse's call, which has that error, meets its bound."""
        case = self.case
        arithmetic = np.finfo(np.float64 if case.dtype == "float64" else np.float32)
        rounding = 0 if case.reduces else float(ml_dtypes.finfo(np.dtype(case.dtype)).eps)
        return error <= rounding + float(arithmetic.eps) * (8 + math.log(case.length))


class RowTrial(Trial):
    """A row operation without options, which every peer may have."""

    def softfuse(self) -> Call:
        return contenders.softfuse(self.work)

    def peer(self, name: str) -> Call | None:
        return contenders.PEERS[name](self.work)

    def error_of(self, call: Call) -> float:
        case, work = self.case, self.work
        rows = self._sample(work.x, whole_rows=True)
        if work.out is not None and not case.in_place:
            work.out[...] = np.nan  # So that a contender cannot pass on another's result.
        output = call(work.x)
        result: Any
        if case.operation == "softmax_state":
            result = [self._sample(half, whole_rows=False) for half in output]
        else:
            result = self._sample(output, whole_rows=not case.reduces)
        return relative_error(case.operation, rows, result)

    def _sample(self, array: Any, *, whole_rows: bool) -> NDArray[Any]:
        is_numpy, dim = isinstance(array, np.ndarray | np.generic), self.case.dim
        if whole_rows:
            array = np.moveaxis(array, dim, -1) if is_numpy else array.movedim(dim, -1)
        array = array.reshape(self.row_shape + (self.case.length,) * whole_rows)
        rows = [array[np.unravel_index(pick, self.row_shape)] for pick in self.picks]
        return np.stack(
            [np.asarray(row if is_numpy else row.double().cpu(), np.float64) for row in rows]
        )
