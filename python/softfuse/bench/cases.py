"""What is timed."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from softfuse._ops.examples import Example, Normal, Sizes
from softfuse.bench import patterns
from softfuse.bench.operations import OPERATIONS, Operation

DTYPES = ("bfloat16", "float16", "float32", "float64")
RANDOM_MASKS = ("boolean", "additive")
MASKS = (*RANDOM_MASKS, "bias", *patterns.NAMES)
LAYOUTS = ("sliced", "swapped")
# The kinds of request in a batch that is sampled.
REQUESTS: dict[str, dict[str, Any]] = {
    "plain": {"temperature": 0.8},
    "greedy": {"temperature": 0.0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
    "top-k": {"temperature": 0.8, "top_k": 50},
    "top-k-p": {"temperature": 1.0, "top_k": 50, "top_p": 0.9},
}
DEFAULT = Sizes(())

_GPU_BYTES = 2**29
_CPU_ENTRIES = 2**23


@dataclass(frozen=True)
class Case:
    operation: str
    dtype: str
    shape: tuple[int, ...]
    dim: int = -1
    in_place: bool = False
    host_time: bool = False  # Time the Python call, not the work that it queues.
    # Of the first operand, or of attention's three. Rows are sliced from longer ones; or the last
    # two axes, which for attention are heads and length, are swapped in memory.
    layout: str | None = None
    # Options of the scores.
    scale: float = 1.0
    softcap: float | None = None
    causal: bool = False
    window: int | None = None  # Keys before the diagonal.
    mask: str | None = None
    dropout: float = 0.0
    k: int = DEFAULT.k  # Of top-k.
    # Of a product, whose scores have `shape`.
    width: int = DEFAULT.width
    key_heads: int | None = None  # Of attention, if fewer than its heads.
    page_size: int | None = None  # Of its keys and values, for softfuse alone.
    cache: str | None = None  # The float8 type of those pages.
    batch_invariant: bool = False  # Of that call.
    tf32: bool = False
    # Of a linear layer, whose logits have `shape`.
    features: int = DEFAULT.features
    transposed: bool = False  # The weight is stored as (features, classes).
    max_workspace: int | None = None  # Of a linear loss.
    ignored: float = 0.0  # The share of its targets.
    beta: float = 0.0  # Of a divergence.
    # Of sampling.
    requests: str = "plain"  # One of REQUESTS, or "mixed".
    spread: float = 3.0  # Of the logits...
    logits: str | None = None  # ...or a .npy file with some rows of them.

    @property
    def kind(self) -> Operation:
        return OPERATIONS[self.operation]

    @property
    def arguments(self) -> Example:
        example: Example = self.kind.example(Sizes(*(getattr(self, n) for n in Sizes._fields)))
        if self.kind.is_linear and (self.kind.is_loss or self.kind.draws):
            del example["bias"]  # As in most language models.
        elif self.kind.has_filters:
            example["x"] = Normal(self.shape, self.spread)
        return example

    @property
    def has_options(self) -> bool:
        return any((self.scale != 1, self.softcap, self.causal, self.mask, self.dropout))

    @property
    def needs_torch(self) -> bool:
        return self.has_options or not self.kind.takes_pieces or self.kind.timed != "forward"

    @property
    def length(self) -> int:
        return self.shape[self.dim]

    @property
    def product_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.width)

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """It is shared along the other axes."""
        return self.shape[-3 if self.mask == "bias" else -2 :]

    @property
    def adds_mask(self) -> bool:
        return self.mask in ("additive", "bias")

    @property
    def pattern(self) -> patterns.Pattern | None:
        if self.mask is None or self.mask not in patterns.NAMES:
            return None
        return patterns.pattern(self.mask, self.length, self.window)

    @property
    def flops(self) -> int:
        """Of the products that cannot be avoided. Attention's step makes its scores twice."""
        is_step = self.kind.is_step
        if not self.kind.is_attention:
            teacher = self.arguments.get("teacher_x")
            width = self.features * (3 if is_step else 1)
            width += teacher.shape[-1] if isinstance(teacher, Normal) else 0
            return round(2 * math.prod(self.shape) * width * (1 - self.ignored))
        visible = self.pattern.visible_scores() if self.pattern else math.prod(self.shape[-2:])
        if self.causal:
            most = self.length if self.window is None else self.window + 1
            visible = int(np.arange(1, self.shape[-2] + 1).clip(max=most).sum())
        return 2 * math.prod(self.shape[:-2]) * visible * self.width * (7 if is_step else 2)

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * np.dtype(self.dtype).itemsize

    @property
    def operand_bytes(self) -> list[int]:
        """For each argument. Labels count as nothing."""
        arguments = self.arguments.values()
        sizes = [self.bytes_of(each.shape) if isinstance(each, Normal) else 0 for each in arguments]
        narrowing = np.dtype(self.dtype).itemsize if self.cache else 1
        return sizes[:1] + [size // narrowing for size in sizes[1:]]

    @property
    def passes(self) -> int:
        """How often an array of an operand's size is read or written, at the least."""
        return 3 if self.kind.timed != "forward" else 2 if self.kind.normalises else 1

    @property
    def layer_result_bytes(self) -> int:
        rows = math.prod(self.shape[:-1])
        if self.kind.is_topk:  # Values and indices.
            return rows * self.k * (max(np.dtype(self.dtype).itemsize, 4) + 8)
        if self.kind.is_step:  # Gradients.
            return sum(self.operand_bytes)
        return self.bytes_of(self.shape) if self.kind.normalises else 8 * rows

    @property
    def moved_bytes(self) -> int:
        if self.kind.is_linear:
            return sum(self.operand_bytes) + self.layer_result_bytes
        moved = sum(self.operand_bytes) * self.passes
        if self.mask not in (None, "packed"):
            moved += (self.bytes_of if self.adds_mask else math.prod)(self.mask_shape)
        if self.kind.is_product:  # It writes its result, and a step also reads that one's gradient.
            moved += self.bytes_of(self.product_shape) * (2 if self.kind.is_step else 1)
        return moved

    @property
    def limit_bytes(self) -> int:
        """The share of `moved_bytes` that the limit's pass moves."""
        if self.kind.is_linear:
            return max(*self.operand_bytes, self.layer_result_bytes)
        read = sum(self.operand_bytes) if self.kind.is_attention else max(self.operand_bytes)
        return read * self.passes

    @property
    def label(self) -> str:
        notes = {
            f"dim={self.dim}": self.dim != -1,
            f"d={self.width:,}": self.kind.is_product,
            f"{self.key_heads} key heads": self.key_heads,
            f"pages of {self.page_size}": self.page_size,
            f"in {self.cache}": self.cache,
            "batch-invariant": self.batch_invariant,
            f"{self.layout}": self.layout,
            "transposed": self.transposed,
            "tf32": self.tf32,
            f"in {(self.max_workspace or 0) / 2**20:,g} MiB": self.max_workspace,
            f"{self.ignored:.0%} ignored": self.ignored,
            f"beta={self.beta:g}": self.kind.has_teacher,
            "scaled": self.scale != 1,
            f"softcap {self.softcap or 0:g}": self.softcap,
            "causal": self.causal,
            f"window {self.window or 0:,}": self.window,
            f"{self.mask}{' mask' * (self.mask not in ('bias', 'packed'))}": self.mask,
            f"dropout {self.dropout}": self.dropout,
            f"k={self.k}": self.kind.is_topk,
            self.requests: self.kind.has_filters,
            self.logits or f"spread {self.spread:g}": self.logits or self.spread != Case.spread,
            "in place": self.in_place,
            "host time": self.host_time,
        }
        is_linear = self.kind.is_linear
        shape = (*self.shape[:-1], self.features) if is_linear else self.shape
        sizes = " × ".join(f"{size:,}" for size in shape) + f" → {self.length:,}" * is_linear
        return ", ".join([sizes, *(note for note, applies in notes.items() if applies)])


def of_length(
    operation: str, dtype: str, length: int, on_gpu: bool, features: int = DEFAULT.features
) -> Case:
    """Enough rows of that length to be far larger than any cache."""
    entries = _GPU_BYTES // np.dtype(dtype).itemsize if on_gpu else _CPU_ENTRIES
    widest = max(length, features) if OPERATIONS[operation].is_linear else length
    return Case(operation, dtype, (-(-entries // widest), length), features=features)


def of_layer(operation: str, dtype: str, sizes: tuple[int, ...], transposed: bool = False) -> Case:
    """`sizes` are those of x, and then the number of classes."""
    *rows, features, classes = sizes
    return Case(operation, dtype, (*rows, classes), features=features, transposed=transposed)
