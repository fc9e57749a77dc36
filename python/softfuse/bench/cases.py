"""What is timed."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

ROW_OPERATIONS = ("softmax", "log_softmax", "logsumexp", "softmax_state")
BACKWARD = ("softmax_backward", "log_softmax_backward")
LOSSES = ("cross_entropy", "token_logprobs")
PRODUCTS = ("softmax_matmul", "softmax_matmul_step")
HEADS = ("linear_cross_entropy", "linear_token_logprobs")
LINEAR = ("linear_softmax", "linear_log_softmax", "linear_softmax_topk", *HEADS)
TOP_K = ("softmax_topk", "linear_softmax_topk")
STEPS = (*LOSSES, "softmax_matmul_step", "linear_cross_entropy")  # Forward and backward together.
WITH_OPTIONS = ("softmax", *PRODUCTS)
OPERATIONS = (*ROW_OPERATIONS, *BACKWARD, *LOSSES, "softmax_topk", *PRODUCTS, *LINEAR)
DTYPES = ("bfloat16", "float16", "float32", "float64")
MASKS = ("boolean", "additive")
DEFAULT_WIDTH = 64
DEFAULT_FEATURES = 256

# How often an array of an operand's size is read or written, at the least.
_PASSES = {"softmax": 2, "log_softmax": 2} | dict.fromkeys((*BACKWARD, *STEPS), 3)

_GPU_BYTES = 2**29
_GPU_LENGTHS = [2, 3, 10, 17, 31, 32, 33, 64, 128, 197, 256, 513, 1024, 1025, 2048, 3001, 4096]
_GPU_LENGTHS += [8192, 12_345, 16_384, 32_768, 50_257, 65_536, 100_003, 128_256, 151_936, 262_144]
_GPU_LENGTHS += [2**19, 1_000_003, 2**21, 2**22, 2**24]
_FEW_ROWS = [(1, 128_256), (8, 151_936), (64, 128_256)]
_CPU_LENGTHS = [128, 197, 1024, 4096, 50_257, 262_144, 2**20, 2**24]
_CPU_ENTRIES = 2**23
_ATTENTION: list[dict[str, Any]] = [
    {"causal": True},
    *({"mask": kind} for kind in MASKS),
    {"dropout": 0.1},
]
# Rows, features and classes.
_GPU_CLASSIFIERS = [(2**20, 128, 10), (2**18, 256, 128), (65_536, 768, 1000), (16_384, 4096, 256)]
_GPU_DECODING = [(1, 4096, 128_256), (32, 4096, 128_256)]
_CPU_CLASSIFIERS = [(65_536, 64, 10), (4096, 512, 1000)]
_GPU_HEADS = [(8192, 768, 50_257), (8192, 4096, 128_256)]
_CPU_HEADS = [(2048, 768, 50_257)]
_CPU_DECODING = [(1, 768, 50_257), (64, 768, 50_257)]

# Roughly the flops that a machine does while it moves a byte. The GPU's are an H100's.
_TENSOR_CORE_BALANCE = 256
_GPU_BALANCE = 16
_CPU_BALANCE = 8


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: str
    shape: tuple[int, ...]
    dim: int = -1
    in_place: bool = False
    host_time: bool = False  # Time the Python call, not the work that it queues.
    # Options of the scores. A mask covers the last two axes, and is shared along the others.
    scale: float = 1.0
    causal: bool = False
    mask: str | None = None
    dropout: float = 0.0
    k: int = 50  # Of top-k.
    # Of a product, whose `a` has `shape`.
    width: int = DEFAULT_WIDTH
    tf32: bool = False
    # Of a linear layer, whose logits have `shape`.
    features: int = DEFAULT_FEATURES
    transposed: bool = False  # The weight is stored as (features, classes).
    max_workspace: int | None = None  # Of a linear loss.

    @property
    def is_product(self) -> bool:
        return self.operation in PRODUCTS

    @property
    def is_linear(self) -> bool:
        return self.operation in LINEAR

    @property
    def is_head(self) -> bool:
        return self.operation in HEADS

    @property
    def reduces(self) -> bool:
        return self.operation not in _PASSES

    @property
    def has_options(self) -> bool:
        return bool(self.scale != 1 or self.causal or self.mask or self.dropout)

    @property
    def needs_torch(self) -> bool:
        return self.has_options or self.operation not in ROW_OPERATIONS

    @property
    def length(self) -> int:
        return self.shape[self.dim]

    @property
    def v_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.length, self.width)

    @property
    def product_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.width)

    @property
    def layer_shapes(self) -> list[tuple[int, ...]]:
        """Of a linear layer's x, weight and bias."""
        return [(*self.shape[:-1], self.features), (self.length, self.features), (self.length,)]

    @property
    def layer_flops(self) -> int:
        return 2 * math.prod(self.shape) * self.features * (3 if self.operation in STEPS else 1)

    @property
    def layer_result_bytes(self) -> int:
        if self.is_head:  # The gradients, or two numbers for each row.
            is_step = self.operation in STEPS
            return sum(self.operand_bytes) if is_step else 8 * math.prod(self.shape[:-1])
        if self.operation not in TOP_K:
            return self.bytes_of(self.shape)
        value_and_index = max(np.dtype(self.dtype).itemsize, 4) + 8
        return math.prod(self.shape[:-1]) * self.k * value_and_index

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * np.dtype(self.dtype).itemsize

    @property
    def input_bytes(self) -> int:
        return self.bytes_of(self.shape)

    @property
    def operand_bytes(self) -> list[int]:
        if self.is_linear:
            return [self.bytes_of(shape) for shape in self.layer_shapes]
        return [self.input_bytes, *[self.bytes_of(self.v_shape)] * self.is_product]

    @property
    def mask_bytes(self) -> int:
        size = {None: 0, "boolean": 1, "additive": np.dtype(self.dtype).itemsize}[self.mask]
        return math.prod(self.shape[-2:]) * size

    @property
    def moved_bytes(self) -> int:
        if self.is_linear:
            return sum(self.operand_bytes) + self.layer_result_bytes
        moved = sum(self.operand_bytes) * _PASSES.get(self.operation, 1) + self.mask_bytes
        if self.is_product:  # It writes its result, and a step also reads that result's gradient.
            moved += self.bytes_of(self.product_shape) * (2 if self.operation in STEPS else 1)
        return moved

    @property
    def limit_bytes(self) -> int:
        """The share of `moved_bytes` that the limit's pass moves: the largest array's."""
        if self.is_linear:
            return max(*self.operand_bytes, self.layer_result_bytes)
        return max(self.operand_bytes) * _PASSES.get(self.operation, 1)

    def is_bound_by_arithmetic(self, on_gpu: bool) -> bool:
        """Whether a linear layer's product alone must take longer than its memory traffic."""
        balance = _GPU_BALANCE if on_gpu else _CPU_BALANCE
        if on_gpu and np.dtype(self.dtype).itemsize == 2:
            balance = _TENSOR_CORE_BALANCE
        elif on_gpu and self.tf32:
            balance = _TENSOR_CORE_BALANCE // 2
        return self.is_linear and self.layer_flops > balance * self.moved_bytes

    @property
    def label(self) -> str:
        notes = {
            f"dim={self.dim}": self.dim != -1,
            f"d={self.width:,}": self.is_product,
            "transposed": self.transposed,
            "tf32": self.tf32,
            f"in {(self.max_workspace or 0) / 2**20:,g} MiB": self.max_workspace,
            "scaled": self.scale != 1,
            "causal": self.causal,
            f"{self.mask} mask": self.mask,
            f"dropout {self.dropout}": self.dropout,
            f"k={self.k}": self.operation in TOP_K,
            "in place": self.in_place,
            "host time": self.host_time,
        }
        shape = self.layer_shapes[0] if self.is_linear else self.shape
        sizes = " × ".join(f"{size:,}" for size in shape) + f" → {self.length:,}" * self.is_linear
        return ", ".join([sizes, *(note for note, applies in notes.items() if applies)])


def of_length(
    operation: str, dtype: str, length: int, on_gpu: bool, features: int = DEFAULT_FEATURES
) -> Case:
    """Enough rows of that length to be far larger than any cache."""
    entries = _GPU_BYTES // np.dtype(dtype).itemsize if on_gpu else _CPU_ENTRIES
    widest = max(length, features) if operation in LINEAR else length
    return Case(operation, dtype, (-(-entries // widest), length), features=features)


def of_layer(operation: str, dtype: str, sizes: tuple[int, ...], transposed: bool = False) -> Case:
    """`sizes` are those of x, and then the number of classes."""
    *rows, features, classes = sizes
    return Case(operation, dtype, (*rows, classes), features=features, transposed=transposed)


def default_cases(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    if operation in PRODUCTS:
        cases = _products(operation, dtype, on_gpu)
        yield from cases[:1] if operation in STEPS else cases
        return
    if operation in HEADS:
        yield from _heads(operation, dtype, on_gpu)
        return
    if operation in LINEAR:
        yield from _layers(operation, dtype, on_gpu)
        return
    if operation in LOSSES:
        shapes = [(8192, 50_257), (8192, 128_256)] if on_gpu else [(512, 50_257)]
        yield from (Case(operation, dtype, shape) for shape in shapes)
        return
    if operation == "softmax_topk":
        yield from (Case(operation, dtype, shape) for shape in _FEW_ROWS)
        return
    lengths = _GPU_LENGTHS if on_gpu else _CPU_LENGTHS
    if operation in BACKWARD:
        lengths = [length for length in lengths if 128 <= length <= 128_256]
    yield from (of_length(operation, dtype, length, on_gpu) for length in lengths)
    if on_gpu and operation == "softmax":
        yield Case(operation, dtype, (16, 150, 256, 256), dim=1)
        yield from (Case(operation, dtype, shape) for shape in _FEW_ROWS)
        for options in _ATTENTION:
            yield Case(operation, dtype, (16, 4096, 4096), scale=0.125, **options)
        yield Case(operation, dtype, (32, 1024), host_time=True)


def _layers(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    case = functools.partial(of_layer, operation, dtype)
    if operation not in TOP_K:
        yield from map(case, _GPU_CLASSIFIERS if on_gpu else _CPU_CLASSIFIERS)
    yield from map(case, _GPU_DECODING if on_gpu else _CPU_DECODING)
    if on_gpu and operation not in TOP_K:
        yield from (case((4096, 768, 50_257), transposed) for transposed in (False, True))
        if np.dtype(dtype).itemsize == 2:
            yield case((4096, 4096, 128_256))


def _heads(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    case = functools.partial(of_layer, operation, dtype)
    if not on_gpu or np.dtype(dtype).itemsize > 2:
        yield case((_GPU_HEADS if on_gpu else _CPU_HEADS)[0])
        return
    yield from map(case, _GPU_HEADS)
    if operation in STEPS:
        yield replace(case(_GPU_HEADS[-1]), max_workspace=256 * 2**20)
        yield case((32_768, 4096, 128_256))


def _products(operation: str, dtype: str, on_gpu: bool) -> list[Case]:
    case = functools.partial(Case, operation, dtype)
    if not on_gpu:
        return [case((4096, 4096), width=width) for width in (64, 128)]
    square = case((4096, 4096), width=4096)
    if np.dtype(dtype).itemsize > 2:
        return [case((8, 4096, 4096), width=64), square]
    heads = [
        case((16, 4096, 4096), width=width, causal=causal)
        for causal in (False, True)
        for width in (64, 128)
    ]
    return [*heads, case((96, 1001, 1001), width=80), square, case((32, 1, 131_072), width=128)]
