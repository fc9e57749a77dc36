"""A case's arrays on a device, the machine's limit for it, and how calls are timed there."""

import functools
import gc
import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from softfuse._devices import Device
from softfuse._ops.examples import SPREAD, Labels, Normal
from softfuse.bench.cases import Case

Call: TypeAlias = Callable[..., Any]  # It takes the operation's positional arguments.
Timer: TypeAlias = Callable[[], float]

_SLICED_OFF = 64  # Entries at the end of each row.
_SEQUENCE = 2048  # Labels, of which the first may be ignored, as a prompt's are.


def as_tensor(array: Any) -> Any:
    """A NumPy array as a tensor on the same memory."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class Workload(ABC):
    out: Any = None  # Where results go, or None if each call allocates its own.
    rounds: int

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        self.case, self.device, self.threads = case, device, threads
        self.on_gpu = device.name != "cpu"
        self._generator = np.random.default_rng(0)
        sizes = case.operand_bytes
        # Where they rotate together, the larger operand drives the smaller out of the cache.
        sizes = [sum(sizes) if size and case.kind.counts_flops else size for size in sizes]
        copies = [
            [self._create(name, each) for _ in range(self._turns(size) if size else 1)]
            for (name, each), size in zip(case.arguments.items(), sizes, strict=True)
        ]
        # The arguments that calls take in turn.
        self.inputs: list[tuple[Any, ...]] = [
            tuple(each[turn % len(each)] for each in copies)
            for turn in range(max(map(len, copies)))
        ]
        self.x = self.inputs[0][0]

    def _create(self, name: str, argument: Normal | Labels | int) -> Any:
        """In the case's layout."""
        if isinstance(argument, int):
            return argument
        if isinstance(argument, Labels):
            labels = argument.draw(self._generator)
            period = min(labels.size, _SEQUENCE)
            labels.flat[np.arange(labels.size) % period < self.case.ignored * period] = -100
            return self.device.upload(labels)
        case, shape = self.case, argument.shape
        is_laid_out = case.kind.is_attention or name == case.kind.inputs[0]
        layout = case.layout if is_laid_out else None
        inner = len(shape) - (2 if case.kind.is_attention else 1)
        dtype, device = self.device.dtype(np.dtype(case.dtype)), self.device.name
        empty = functools.partial(self.device.namespace.empty, dtype=dtype, device=device)
        if layout == "sliced":
            array = empty((*shape[:-1], shape[-1] + _SLICED_OFF))[..., : shape[-1]]
        elif (layout == "swapped" and inner > 0) or (name == "weight" and case.transposed):
            stored = (*shape[: inner - 1], shape[inner], shape[inner - 1], *shape[inner + 1 :])
            array = empty(stored).swapaxes(inner - 1, inner)
        else:
            array = empty(shape)
        if case.logits is None or case.kind.is_linear:
            return self._randomise(array, argument.spread)
        rows = np.load(case.logits).astype(np.float32)[:, : shape[-1]]
        rows = np.pad(rows, ((0, 0), (0, shape[-1] - rows.shape[-1])), "median")
        array[...] = self.device.upload(rows[self._generator.integers(len(rows), size=shape[:-1])])
        return array

    def _turns(self, size: int) -> int:
        """How many operands of that many bytes the calls rotate through."""
        return 1

    @abstractmethod
    def _randomise(self, array: Any, spread: float) -> Any:
        """In place. Returns the array."""

    @abstractmethod
    def limit(self) -> Call:
        """An elementwise pass over the same bytes, or a read-only one for a reduction."""

    @abstractmethod
    def peak_bytes(self, call: Call) -> int:
        """The peak of what a PyTorch call allocates, its results included."""

    @abstractmethod
    def timer(self, call: Call) -> Timer:
        """Prepares a call, and returns what measures its seconds once."""

    def time_interleaved(self, calls: dict[str, Call]) -> dict[str, float]:
        """Median seconds. Contenders take turns, so that a drift in the machine meets them all."""
        timers = {name: self.timer(call) for name, call in calls.items()}
        samples: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(self.rounds):
            for name, timer in timers.items():
                for [x] in self.inputs if self.case.in_place else ():
                    self._randomise(x, SPREAD)
                samples[name].append(timer())
        return {name: statistics.median(seconds) for name, seconds in samples.items()}

    def _host_seconds(self, call: Call, repeats: int) -> float:
        operands = self.inputs[0]
        self.device.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call(*operands)
        return (time.perf_counter() - start) / repeats


class CpuWorkload(Workload):
    """NumPy arrays, with the output preallocated for every contender that can take one."""

    rounds = 15
    _IDLE_SECONDS = 0.01  # For the previous contender's threads to stop spinning.
    _SHORTEST_SAMPLE = 0.002

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        super().__init__(case, device, threads)
        if case.kind.is_head:
            self.rounds = 5  # A call takes seconds.
        elif case.host_time and not case.in_place:
            self.out = None  # As in a user's call.
        elif case.kind.is_product and not case.kind.is_step:
            self.out = np.ones(case.product_shape, case.dtype)
        elif case.kind.normalises and case.kind.is_linear:
            self.out = np.ones(case.shape, case.dtype)
        elif case.kind.normalises:
            self.out = self.x if case.in_place else np.ones_like(self.x)
        self._torch: Any = import_module("torch") if find_spec("torch") else None
        if self._torch:
            self._torch.set_num_threads(threads)

    def _randomise(self, array: Any, spread: float) -> Any:
        array[...] = Normal(array.shape, spread).draw(self._generator)
        return array

    def peak_bytes(self, call: Call) -> int:
        with self._torch.autograd.profiler.profile(profile_memory=True) as profile:
            call(*self.inputs[0])
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
        return int(max(itertools.accumulate(changes), default=0))

    def limit(self) -> Call:
        # As integers, which NumPy handles at full speed; but only PyTorch's passes are threaded.
        bits, xp = f"i{self.x.itemsize}", self._torch or np
        source, target = self.x.view(bits), None if self.out is None else self.out.view(bits)
        if self._torch:
            source, target = as_tensor(source), as_tensor(target)
        if target is None:
            return lambda *_: source.max()
        return lambda *_: xp.negative(source, out=target)

    def timer(self, call: Call) -> Timer:
        def measure(repeats: int) -> float:
            time.sleep(self._IDLE_SECONDS)
            call(*self.inputs[0])
            return self._host_seconds(call, repeats)

        repeats = 1 + int(self._SHORTEST_SAMPLE / measure(1))
        return lambda: measure(repeats)


class GpuWorkload(Workload):
    """Tensors, timed as CUDA graph replays over inputs that rotate through more than L2 holds."""

    rounds = 9
    _ROTATION_IN_L2S = 3
    _MOST_INPUTS = 512
    _FEWEST_CALLS = 4  # Per graph, to hide the start of a replay.
    _ENOUGH_FLOPS = 2**45  # For that, in fewer calls.
    _HOST_CALLS = 500

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        self._cuda = cuda = device.namespace.cuda
        cuda.set_device(device.name)
        cuda.empty_cache()  # Nothing else frees the pools of the previous case's graphs.
        device.namespace.manual_seed(0)
        super().__init__(case, device, threads)
        self._stream = cuda.Stream()

    def _turns(self, size: int) -> int:
        cache = self._cuda.get_device_properties(self.device.name).L2_cache_size
        needed = -(-self._ROTATION_IN_L2S * cache // size)
        # A power of two, so that the rotations of two operands end together.
        return min(1 << int(needed - 1).bit_length(), self._MOST_INPUTS)

    def _randomise(self, array: Any, spread: float) -> Any:
        return array.normal_(std=spread)

    def peak_bytes(self, call: Call, *, scratch_only: bool = False) -> int:
        """Its scratch is what it holds at the peak above its inputs and results."""
        gc.collect()  # Whatever is freed during the call would count as its scratch.
        self._cuda.reset_peak_memory_stats()
        # The caching allocator may hand out a larger block, depending on what ran earlier.
        kind = "requested" if self._cuda.get_allocator_backend() == "native" else "allocated"
        current, peak = f"{kind}_bytes.all.current", f"{kind}_bytes.all.peak"
        before = self._cuda.memory_stats()[current]
        _results = call(*self.inputs[0])
        after = self._cuda.memory_stats()
        return int(after[peak] - (after[current] if scratch_only else before))

    def limit(self) -> Call:
        if not self.case.kind.normalises:
            return lambda x, *_: x.sum()
        return (lambda x: x.mul_(2)) if self.case.in_place else lambda x: x * 2

    def timer(self, call: Call) -> Timer:
        if self.case.host_time:
            return lambda: self._host_seconds(call, self._HOST_CALLS)
        calls = self._FEWEST_CALLS
        if self.case.kind.is_head or self.case.kind.is_attention:
            calls = min(calls, -(-self._ENOUGH_FLOPS // self.case.flops))
        inputs = self.inputs * -(-calls // len(self.inputs))

        def run_all() -> None:
            for operands in inputs:
                call(*operands)

        call(*inputs[0])
        # A training step is timed as it is called, since some peers' cannot be captured.
        run = run_all if self.case.kind.is_step else self._captured(run_all)
        return lambda: self._seconds_of(run) / len(inputs)

    def _captured(self, run: Callable[[], None]) -> Any:
        graph = self._cuda.CUDAGraph()
        self._cuda.synchronize()
        with self._cuda.stream(self._stream):
            graph.capture_begin()
            run()
            graph.capture_end()
        return graph.replay

    def _seconds_of(self, run: Callable[[], None]) -> float:
        start, end = self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True)
        if not self.case.in_place:
            run()  # Keeps the GPU busy while the host queues the timed run.
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000
