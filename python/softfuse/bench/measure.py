"""Checks every contender's result for a case, and times those that are right."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import softfuse as sf
from softfuse._devices import Device
from softfuse._errors import CommandError
from softfuse.bench.cases import Case
from softfuse.bench.trials import Trial
from softfuse.bench.workloads import CpuWorkload, GpuWorkload

BEST_OF_TORCH = "best torch"
TORCH_PEERS = ("eager", "compile")
# Only a wrong result excludes a peer, not an inexact one. A linear layer's peers round their
# logits, and bfloat16 moves one of 16 or more by up to 0.06.
_ERROR, _LINEAR_ERROR = 0.05, 0.25
# Roughly the flops that a machine does while it moves a byte. The GPU's are an H100's.
_TENSOR_CORE_BALANCE = 256
_GPU_BALANCE = 16
_CPU_BALANCE = 8


@dataclass
class Result:
    case: Case
    threads: int | None  # On the CPU.
    seconds: dict[str, float] = field(default_factory=dict)  # With "softfuse" and "limit".
    errors: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)  # Why a peer was not timed.
    scratch_bytes: int | None = None  # Of softfuse, for a product on a GPU.
    peer_scratch_bytes: dict[str, int] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # Of a linear loss's contenders.

    @property
    def gigabytes_per_second(self) -> float:
        return self.case.moved_bytes / self.seconds["softfuse"] / 1e9

    @property
    def is_bound_by_arithmetic(self) -> bool:
        """Whether its products outlast its memory traffic. If so, the limit says nothing."""
        case, on_gpu = self.case, self.threads is None
        balance = _GPU_BALANCE if on_gpu else _CPU_BALANCE
        if on_gpu and case.dtype in ("bfloat16", "float16"):
            balance = _TENSOR_CORE_BALANCE
        elif on_gpu and case.tf32:
            balance = _TENSOR_CORE_BALANCE // 2
        return case.kind.counts_flops and case.flops > balance * case.moved_bytes

    @property
    def speedups(self) -> dict[str, float]:
        """Over the limit and each peer, and for a linear layer over the faster PyTorch."""
        ours = self.seconds["softfuse"]
        ratios = {name: time / ours for name, time in self.seconds.items() if name != "softfuse"}
        if self.case.kind.is_linear and all(name in ratios for name in TORCH_PEERS):
            ratios[BEST_OF_TORCH] = min(ratios[name] for name in TORCH_PEERS)
        return ratios


def measure(case: Case, device: Device, threads: int, peers: Sequence[str]) -> Result:
    sf.set_num_threads(threads)
    work = (CpuWorkload if device.name == "cpu" else GpuWorkload)(case, device, threads)
    result = Result(case, None if work.on_gpu else threads)
    make_trial = Trial
    if case.needs_torch:
        from softfuse.bench.torch_trials import Backward, Step, TorchTrial

        make_trial = {"forward": TorchTrial, "backward": Backward, "step": Step}[case.kind.timed]
    if case.kind.has_filters:
        from softfuse.bench.sampling import SampleTrial

        make_trial = SampleTrial
    if case.page_size:
        from softfuse.bench.paging import PagedTrial

        make_trial = PagedTrial
    trial = make_trial(work)
    calls = {"softfuse": trial.softfuse(), "limit": trial.limit()}
    errors = trial.errors_of(calls["softfuse"])
    result.errors["softfuse"] = error = float(errors.max())
    if not trial.is_accurate(errors):
        raise CommandError(f"{case.operation} of {case.label} is wrong: its error is {error:.1e}")

    for name in () if case.in_place else peers:
        try:
            if (call := trial.peer(name)) is None:
                continue
            # Which entries a peer has dropped cannot be told from a product.
            if name in ("product", "logsumexp") or (case.kind.is_product and case.dropout):
                call(*work.inputs[0])
            else:
                result.errors[name] = float(trial.errors_of(call).max())
        except ImportError:
            result.excluded[name] = "not installed"
        except Exception as refusal:  # A peer may refuse a shape in any way.
            result.excluded[name] = f"{type(refusal).__name__}: {refusal}".partition("\n")[0]
        else:
            if result.errors.get(name, 0) <= (_LINEAR_ERROR if case.kind.is_linear else _ERROR):
                calls[name] = call
            else:
                result.excluded[name] = "wrong result"
    if case.kind.is_head:
        whole = [name for name in calls if name not in ("limit", "product")]
        result.peak_bytes = {name: work.peak_bytes(calls[name]) for name in whole}
    elif case.kind.is_fused and isinstance(work, GpuWorkload):
        result.scratch_bytes = work.peak_bytes(calls["softfuse"], scratch_only=True)
        for name in TORCH_PEERS:
            if name in calls:
                calls[name](*work.inputs[0])  # A later peer may have discarded its compiled code.
                result.peer_scratch_bytes[name] = work.peak_bytes(calls[name], scratch_only=True)
    result.errors = {name: error for name, error in result.errors.items() if name in calls}
    result.seconds = work.time_interleaved(calls)
    # What the limit's pass leaves out, such as a mask, counts at the same rate.
    result.seconds["limit"] *= case.moved_bytes / case.limit_bytes
    return result
