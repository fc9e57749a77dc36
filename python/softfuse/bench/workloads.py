"""A case's arrays on a device, the machine's limit for it, and how calls are timed there."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from softfuse._devices import Device
from softfuse.bench.cases import STEPS, Case

Call: TypeAlias = Callable[[Any], Any]
Timer: TypeAlias = Callable[[], float]

# Wide enough that probabilities span many orders of magnitude.
_SPREAD = 4.0


def as_tensor(array: Any) -> Any:
    """A NumPy array as a tensor on the same memory."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class Workload(ABC):
    inputs: list[Any]
    x: Any  # The first of them.
    out: Any  # Where results go, or None if each call allocates its own.
    rounds: int

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        self.case = case
        self.device = device
        self.threads = threads

    @property
    def on_gpu(self) -> bool:
        return self.device.name != "cpu"

    @abstractmethod
    def limit(self) -> Call:
        """An elementwise pass over the same bytes, or a read-only one for a reduction."""

    @abstractmethod
    def refill(self) -> None:
        """Gives `x` random values again, after a call in place."""

    @abstractmethod
    def timer(self, call: Call) -> Timer:
        """Prepares a call, and returns what measures its seconds once."""

    def time_interleaved(self, calls: dict[str, Call]) -> dict[str, float]:
        """Median seconds. Contenders take turns, so that a drift in the machine meets them all."""
        timers = {name: self.timer(call) for name, call in calls.items()}
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(self.rounds):
            for name, timer in timers.items():
                if self.case.in_place:
                    self.refill()
                samples[name].append(timer())
        return {name: statistics.median(seconds) for name, seconds in samples.items()}


class CpuWorkload(Workload):
    """NumPy arrays, with the output preallocated for every contender that can take one."""

    rounds = 15
    _IDLE_SECONDS = 0.01  # For the previous contender's threads to stop spinning.
    _SHORTEST_SAMPLE = 0.002

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        super().__init__(case, device, threads)
        self.x = np.empty(case.shape, case.dtype)
        self.inputs = [self.x]
        self.refill()
        self.out = self.x if case.in_place else None if case.reduces else np.ones_like(self.x)
        if find_spec("torch"):
            import torch

            torch.set_num_threads(threads)

    def refill(self) -> None:
        self.x[...] = _SPREAD * np.random.default_rng(0).standard_normal(self.x.shape, np.float32)

    def limit(self) -> Call:
        # As integers, which NumPy handles at full speed; but only PyTorch's passes are threaded.
        bits = f"i{self.x.itemsize}"
        source = self.x.view(bits)
        target = None if self.out is None else self.out.view(bits)
        xp: Any = np
        if find_spec("torch"):
            import torch

            xp, source, target = torch, as_tensor(source), as_tensor(target)
        return (
            (lambda _: source.max())
            if target is None
            else lambda _: xp.negative(source, out=target)
        )

    def timer(self, call: Call) -> Timer:
        def measure(repeats: int) -> float:
            time.sleep(self._IDLE_SECONDS)
            call(self.x)
            start = time.perf_counter()
            for _ in range(repeats):
                call(self.x)
            return (time.perf_counter() - start) / repeats

        repeats = 1 + int(self._SHORTEST_SAMPLE / measure(1))
        return lambda: measure(repeats)


class GpuWorkload(Workload):
    """Tensors, timed as CUDA graph replays over inputs that rotate through more than L2 holds."""

    rounds = 9
    _ROTATION_IN_L2S = 3
    _MOST_INPUTS = 512
    _FEWEST_CALLS = 4  # Per graph, to hide the start of a replay.
    _HOST_CALLS = 500

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        import torch

        super().__init__(case, device, threads)
        self._torch = torch
        torch.cuda.set_device(device.name)
        torch.cuda.empty_cache()  # Nothing else frees the pools of the previous case's graphs.
        torch.manual_seed(0)
        rotation = (
            self._ROTATION_IN_L2S * torch.cuda.get_device_properties(device.name).L2_cache_size
        )
        count = min(-(-rotation // case.input_bytes), self._MOST_INPUTS)
        dtype = getattr(torch, case.dtype)
        self.inputs = [
            torch.empty(case.shape, dtype=dtype, device=device.name) for _ in range(count)
        ]
        self.refill()
        self.x = self.inputs[0]
        self.out = None
        self._stream = torch.cuda.Stream()

    def refill(self) -> None:
        for x in self.inputs:
            x.normal_(std=_SPREAD)

    def limit(self) -> Call:
        if self.case.reduces:
            return lambda x: x.sum()
        return (lambda x: x.mul_(2)) if self.case.in_place else lambda x: x * 2

    def timer(self, call: Call) -> Timer:
        if self.case.host_time:
            return self._host_timer(call)
        inputs = self.inputs * -(-self._FEWEST_CALLS // len(self.inputs))

        def run_all() -> None:
            for x in inputs:
                call(x)

        call(self.x)
        # A training step is timed as it is called, since some peers' cannot be captured.
        run = run_all if self.case.operation in STEPS else self._captured(run_all)
        return lambda: self._seconds_of(run) / len(inputs)

    def _captured(self, run: Callable[[], None]) -> Callable[[], None]:
        cuda: Any = self._torch.cuda
        graph = cuda.CUDAGraph()
        cuda.synchronize()
        with cuda.stream(self._stream):
            graph.capture_begin()
            run()
            graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def _seconds_of(self, run: Callable[[], None]) -> float:
        cuda: Any = self._torch.cuda
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        if not self.case.in_place:
            run()  # Keeps the GPU busy while the host queues the timed run.
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _host_timer(self, call: Call) -> Timer:
        def measure() -> float:
            self.device.synchronize()
            start = time.perf_counter()
            for _ in range(self._HOST_CALLS):
                call(self.x)
            return (time.perf_counter() - start) / self._HOST_CALLS

        return measure
