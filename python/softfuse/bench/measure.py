"""Checks every contender's result for a case, and times those that are right."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from softfuse._devices import Device
from softfuse._errors import CommandError
from softfuse.bench.cases import Case
from softfuse.bench.trials import RowTrial, Trial
from softfuse.bench.workloads import CpuWorkload, GpuWorkload, Workload

_PEER_TOLERANCE = 0.05  # Only a wrong result excludes a peer, not an inexact one.


@dataclass
class Result:
    case: Case
    threads: int | None  # On the CPU.
    seconds: dict[str, float] = field(default_factory=dict)  # With "softfuse" and "limit".
    errors: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)  # Why a peer was not timed.
    scratch_bytes: int | None = None  # Of softfuse, for a product on a GPU.

    @property
    def gigabytes_per_second(self) -> float:
        return self.case.moved_bytes / self.seconds["softfuse"] / 1e9

    def speedup_over(self, name: str) -> float:
        return self.seconds[name] / self.seconds["softfuse"]


def measure(case: Case, device: Device, threads: int, peers: Sequence[str]) -> Result:
    work = (CpuWorkload if device.name == "cpu" else GpuWorkload)(case, device, threads)
    result = Result(case, None if work.on_gpu else threads)
    trial = _trial_for(work)
    calls = {"softfuse": trial.softfuse(), "limit": trial.limit()}
    result.errors["softfuse"] = error = trial.error_of(calls["softfuse"])
    if not trial.is_accurate(calls["softfuse"], error):
        raise CommandError(f"{case.operation} of {case.label} is wrong: its error is {error:.1e}")
    if case.is_product:
        result.scratch_bytes = work.scratch_bytes(calls["softfuse"])

    for name in () if case.in_place else peers:
        try:
            if (call := trial.peer(name)) is None:
                continue
            error = trial.error_of(call)
        except ImportError:
            result.excluded[name] = "not installed"
        except Exception as refusal:  # A peer may refuse a shape in any way.
            result.excluded[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
        else:
            if trial.checks(name):
                result.errors[name] = error
            if result.errors.get(name, 0) <= _PEER_TOLERANCE:
                calls[name] = call
            else:
                result.excluded[name] = "wrong result"
    result.seconds = work.time_interleaved(calls)
    # What the limit's pass leaves out, such as a mask, counts at the same rate.
    result.seconds["limit"] *= case.moved_bytes / case.limit_bytes
    return result


def _trial_for(work: Workload) -> Trial:
    if not work.case.needs_torch:
        return RowTrial(work)
    from softfuse.bench import product_trials, torch_trials

    return product_trials.trial_for(work) if work.case.is_product else torch_trials.trial_for(work)
