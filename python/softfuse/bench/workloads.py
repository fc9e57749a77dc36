"""A case's arrays on a device, the machine's limit for it, and how calls are timed there."""

import gc
import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from softfuse._devices import Device
from softfuse.bench.cases import STEPS, TOP_K, Case

Call: TypeAlias = Callable[[Any], Any]
Timer: TypeAlias = Callable[[], float]

# Wide enough that probabilities span many orders of magnitude.
_SPREAD = 4.0
_SLICED_OFF = 64  # Entries at the end of each row.


def as_tensor(array: Any) -> Any:
    """A NumPy array as a tensor on the same memory."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class Workload(ABC):
    inputs: list[Any]  # What calls take in turn: an array, or a tuple of a product's operands.
    x: Any  # The first array.
    out: Any  # Where results go, or None if each call allocates its own.
    rounds: int

    def __init__(self, case: Case, device: Device, threads: int) -> None:
        self.case = case
        self.device = device
        self.threads = threads

    @property
    def on_gpu(self) -> bool:
        return self.device.name != "cpu"

    def _create_inputs(self) -> None:
        if self.case.is_linear or self.case.is_attention:
            # They rotate together, so the larger operand drives the smaller out of the cache.
            turns = range(self._turns(sum(self.case.operand_bytes)))
            create = self._random_layer if self.case.is_linear else self._random_heads
            self.inputs = [create() for _ in turns]
            self.x = self.inputs[0][0]
            return
        self.inputs = arrays = self._random_arrays(self.case.shape, self._laid_out)
        self.x = arrays[0]
        if self.case.is_product:
            values = self._random_arrays(self.case.v_shape, self._empty)
            turns = range(max(len(arrays), len(values)))
            self.inputs = [(arrays[i % len(arrays)], values[i % len(values)]) for i in turns]

    def _random_arrays(self, shape: tuple[int, ...], empty: Call) -> list[Any]:
        turns = range(self._turns(self.case.bytes_of(shape)))
        return [self._randomise(empty(shape)) for _ in turns]

    def _laid_out(self, shape: tuple[int, ...]) -> Any:
        """An empty array in the case's layout."""
        if self.case.layout == "sliced":
            return self._empty((*shape[:-1], shape[-1] + _SLICED_OFF))[..., : shape[-1]]
        inner = len(shape) - (2 if self.case.is_attention else 1)
        if self.case.layout is None or inner < 1:
            return self._empty(shape)
        stored = (*shape[: inner - 1], shape[inner], shape[inner - 1], *shape[inner + 1 :])
        return self._empty(stored).swapaxes(inner - 1, inner)

    def _random_layer(self) -> tuple[Any, Any, Any]:
        """x, a weight that gives logits of the usual spread, and a bias."""
        x, weight, bias = self.case.layer_shapes
        transposed = self.case.transposed
        stored = self._empty(weight[::-1] if transposed else weight)
        self._randomise(stored, _SPREAD / self.case.features**0.5)
        return (
            self._randomise(self._laid_out(x), 1.0),
            stored.T if transposed else stored,
            self._randomise(self._empty(bias), 1.0),
        )

    def _random_heads(self) -> tuple[Any, Any, Any]:
        """q, k and v, whose scores have the usual spread."""
        q, k, v = map(self._laid_out, self.case.head_shapes)
        return self._randomise(q), self._randomise(k, 1.0), self._randomise(v)

    def _turns(self, size: int) -> int:
        """How many operands of that many bytes the calls rotate through."""
        return 1

    @abstractmethod
    def _empty(self, shape: tuple[int, ...]) -> Any: ...

    @abstractmethod
    def _randomise(self, array: Any, spread: float = _SPREAD) -> Any:
        """In place. Returns the array."""

    @abstractmethod
    def limit(self) -> Call:
        """An elementwise pass over the same bytes, or a read-only one for a reduction."""

    def refill(self) -> None:
        """Gives the inputs random values again, after a call in place."""
        for x in self.inputs:
            self._randomise(x)

    def scratch_bytes(self, call: Call) -> int | None:
        """The call's peak of memory above its inputs and results, where that can be told."""
        return None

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
        self._generator = np.random.default_rng(0)
        self._create_inputs()
        if case.is_product:
            self.out = None if case.operation in STEPS else np.ones(case.product_shape, case.dtype)
        elif case.is_head:
            self.out, self.rounds = None, 5  # A call takes seconds.
        elif case.is_linear:
            self.out = None if case.operation in TOP_K else np.ones(case.shape, case.dtype)
        else:
            self.out = self.x if case.in_place else None if case.reduces else np.ones_like(self.x)
        if find_spec("torch"):
            import torch

            torch.set_num_threads(threads)

    def _empty(self, shape: tuple[int, ...]) -> Any:
        return np.empty(shape, self.case.dtype)

    def _randomise(self, array: Any, spread: float = _SPREAD) -> Any:
        array[...] = spread * self._generator.standard_normal(array.shape, np.float32)
        return array

    def peak_bytes(self, call: Call) -> int:
        import torch

        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call(self.inputs[0])
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
        return int(max(itertools.accumulate(changes), default=0))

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
        [operands] = self.inputs

        def measure(repeats: int) -> float:
            time.sleep(self._IDLE_SECONDS)
            call(operands)
            start = time.perf_counter()
            for _ in range(repeats):
                call(operands)
            return (time.perf_counter() - start) / repeats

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
        import torch

        super().__init__(case, device, threads)
        self._torch = torch
        torch.cuda.set_device(device.name)
        torch.cuda.empty_cache()  # Nothing else frees the pools of the previous case's graphs.
        torch.manual_seed(0)
        self._create_inputs()
        self.out = None
        self._stream = torch.cuda.Stream()

    def _turns(self, size: int) -> int:
        torch, device = self._torch, self.device.name
        rotation = self._ROTATION_IN_L2S * torch.cuda.get_device_properties(device).L2_cache_size
        needed = -(-rotation // size)
        # A power of two, so that the rotations of two operands end together.
        return min(1 << int(needed - 1).bit_length(), self._MOST_INPUTS)

    def _empty(self, shape: tuple[int, ...]) -> Any:
        dtype = getattr(self._torch, self.case.dtype)
        return self._torch.empty(shape, dtype=dtype, device=self.device.name)

    def _randomise(self, array: Any, spread: float = _SPREAD) -> Any:
        return array.normal_(std=spread)

    def scratch_bytes(self, call: Call) -> int:
        peak, after = self._memory_of(call)
        return peak - after

    def peak_bytes(self, call: Call) -> int:
        return self._memory_of(call)[0]

    def _memory_of(self, call: Call) -> tuple[int, int]:
        """What it adds at its peak, and with its results."""
        cuda = self._torch.cuda
        gc.collect()  # Whatever is freed during the call would count as its scratch.
        cuda.reset_peak_memory_stats()
        # The caching allocator may hand out a larger block, depending on what ran earlier.
        kind = "requested" if cuda.get_allocator_backend() == "native" else "allocated"
        current, peak = f"{kind}_bytes.all.current", f"{kind}_bytes.all.peak"
        before = cuda.memory_stats()[current]
        _results = call(self.inputs[0])
        after = cuda.memory_stats()
        return after[peak] - before, after[current] - before

    def limit(self) -> Call:
        if self.case.reduces:
            return lambda x: x.sum()
        return (lambda x: x.mul_(2)) if self.case.in_place else lambda x: x * 2

    def timer(self, call: Call) -> Timer:
        if self.case.host_time:
            return self._host_timer(call)
        calls = self._FEWEST_CALLS
        if self.case.is_head or self.case.is_attention:
            calls = min(calls, -(-self._ENOUGH_FLOPS // self.case.flops))
        inputs = self.inputs * -(-calls // len(self.inputs))

        def run_all() -> None:
            for x in inputs:
                call(x)

        call(inputs[0])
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
                call(self.inputs[0])
            return (time.perf_counter() - start) / self._HOST_CALLS

        return measure
