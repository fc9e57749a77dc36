"""Checks every contender's result for a case, and times those that are right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softfuse._devices import Device
from softfuse._errors import CommandError
from softfuse.bench import contenders
from softfuse.bench.cases import Case
from softfuse.bench.naive import relative_error
from softfuse.bench.workloads import Call, CpuWorkload, GpuWorkload, Workload

_CHECKED_ROWS = 16
_CHECKED_ENTRIES = 2**20
_PEER_TOLERANCE = 0.05  # Only a wrong result excludes a peer, not an inexact one.


@dataclass
class Result:
    case: Case
    threads: int | None  # On the CPU.
    seconds: dict[str, float] = field(default_factory=dict)  # With "softfuse" and "limit".
    errors: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)  # Why a peer was not timed.

    @property
    def gigabytes_per_second(self) -> float:
        return self.case.moved_bytes / self.seconds["softfuse"] / 1e9

    def speedup_over(self, name: str) -> float:
        return self.seconds[name] / self.seconds["softfuse"]


def measure(case: Case, device: Device, threads: int, peers: Sequence[str]) -> Result:
    work = (CpuWorkload if device.name == "cpu" else GpuWorkload)(case, device, threads)
    result = Result(case, None if work.on_gpu else threads)
    calls = {"softfuse": contenders.softfuse(work), "limit": work.limit()}
    result.errors["softfuse"] = error = _error_of(calls["softfuse"], work)
    if not error <= _tolerance(case):
        raise CommandError(f"{case.operation} of {case.label} is wrong: its error is {error:.1e}")

    for name in () if case.in_place else peers:
        try:
            if (call := contenders.PEERS[name](work)) is None:
                continue
            result.errors[name] = error = _error_of(call, work)
        except ImportError:
            result.excluded[name] = "not installed"
        except Exception as refusal:  # A peer may refuse a shape in any way.
            result.excluded[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
        else:
            if error <= _PEER_TOLERANCE:
                calls[name] = call
            else:
                result.excluded[name] = "wrong result"
    result.seconds = work.time_interleaved(calls)
    return result


def _tolerance(case: Case) -> float:
    arithmetic = np.finfo(np.float64 if case.dtype == "float64" else np.float32)
    rounding = 0 if case.reduces else float(ml_dtypes.finfo(np.dtype(case.dtype)).eps)
    return rounding + float(arithmetic.eps) * (8 + math.log(case.length))


def _error_of(call: Call, work: Workload) -> float:
    """Over rows spread from the first to the last."""
    case = work.case
    row_shape = tuple(np.delete(case.shape, case.dim)) or (1,)
    count = min(max(_CHECKED_ENTRIES // case.length, 2), _CHECKED_ROWS)
    picks = np.unique(np.linspace(0, math.prod(row_shape) - 1, count).astype(np.int64))

    def sample(array: Any, *, whole_rows: bool) -> NDArray[Any]:
        if whole_rows:
            is_numpy = isinstance(array, np.ndarray)
            array = np.moveaxis(array, case.dim, -1) if is_numpy else array.movedim(case.dim, -1)
        array = array.reshape(row_shape + (case.length,) * whole_rows)
        return np.stack([_to_numpy(array[np.unravel_index(pick, row_shape)]) for pick in picks])

    rows = sample(work.x, whole_rows=True)
    if work.out is not None and not case.in_place:
        work.out[...] = np.nan  # So that a contender cannot pass on another's result.
    output = call(work.x)
    if case.operation == "softmax_state":
        return relative_error(
            case.operation, rows, [sample(half, whole_rows=False) for half in output]
        )
    return relative_error(case.operation, rows, sample(output, whole_rows=not case.reduces))


def _to_numpy(array: Any) -> NDArray[np.float64]:
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array, np.float64)
    return np.asarray(array.double().cpu())
