"""What the operations' plain steps share: from raw values to scores, softmax and dropout.

An operation's steps are separate array operations on the arrays of any of the frameworks.
They take its function's arguments, except for `out` and the aliases, and also a `style`:

- "exact", the default, follows every documented rule.
- "usual" is what a PyTorch user writes. It saves passes by assuming that no row is empty, no hidden
  entry is NaN and no target is ignored.
- "naive" assumes the same, and spells softmax out as max, subtract, exp, sum and divide. Arrays
  other than tensors are always normalised in that way.
"""

import math
import sys
from typing import Any, Literal

import ml_dtypes
import numpy as np

Style = Literal["exact", "usual", "naive"]

_WORD = 0xFFFFFFFF


def is_tensor(x: Any) -> bool:
    return hasattr(x, "log_softmax")


def is_boolean(x: Any) -> bool:
    return bool(x.dtype == (namespace(x).bool if is_tensor(x) else bool))


def namespace(x: Any) -> Any:
    """The module whose functions take `x`."""
    if is_tensor(x):
        import torch

        return torch
    if isinstance(x, (np.ndarray, np.generic)):
        return np
    if _is_of_jax(x):
        return sys.modules["jax"].numpy
    import cupy

    return cupy


def _is_of_jax(x: Any) -> bool:
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].Array)


def cast(x: Any, dtype: Any) -> Any:
    return x.to(dtype) if is_tensor(x) else x.astype(dtype, copy=False)


def widened(x: Any, dtype: Any) -> Any:
    """In a type that also holds `dtype`."""
    return cast(x, namespace(x).promote_types(x.dtype, dtype))


def finfo(x: Any) -> Any:
    return (namespace(x) if is_tensor(x) else ml_dtypes).finfo(x.dtype)


def constant(x: Any) -> Any:
    if is_tensor(x):
        return x.detach()
    return sys.modules["jax"].lax.stop_gradient(x) if _is_of_jax(x) else x


def arange(size: int, like: Any) -> Any:
    xp = namespace(like)
    return xp.arange(size, device=like.device) if is_tensor(like) else xp.arange(size)


def gather(x: Any, indices: Any, dim: int) -> Any:
    if is_tensor(x):
        return x.gather(dim, indices.long())
    return namespace(x).take_along_axis(x, indices, dim)


def capped(scores: Any, softcap: float | None) -> Any:
    return scores if softcap is None else softcap * namespace(scores).tanh(scores / softcap)


def in_band(key: Any, diagonal: Any, left: int | None, right: int | None) -> Any:
    """Whether a key lies at most that far to each side of the diagonal. One side may be open."""
    if right is None:
        return diagonal - key <= left
    is_before = key <= (diagonal + right if right else diagonal)
    return is_before if left is None else is_before & (diagonal - key <= left)


def allowed_mask(allowed: Any, classes: Any, mask: Any = None) -> Any:
    """`mask`, which also hides those of the `classes` whose bits are not set."""
    if allowed is None:
        return mask
    bits = allowed[..., classes // 32] >> classes % 32 & 1 != 0
    if mask is None:
        return bits
    return mask & bits if is_boolean(mask) else namespace(mask).where(bits, mask, -math.inf)


def per_row(value: Any) -> Any:
    """A number or a per-row array, in a shape that broadcasts to the rows' entries."""
    return value[..., None] if hasattr(value, "ndim") else value


def philox(key: Any, block: Any, row: Any) -> tuple[Any, Any, Any, Any]:
    """The four words of Philox4x32-10, held in int64 as its key and its counter's halves are."""
    a, b, c, d = block & _WORD, block >> 32 & _WORD, row & _WORD, row >> 32
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = (second >> 32 ^ b ^ (key & _WORD) + step * 0x9E3779B9) & _WORD
        c = (first >> 32 ^ d ^ (key >> 32 & _WORD) + step * 0xBB67AE85) & _WORD
        b, d = second & _WORD, first & _WORD
    return a, b, c, d


def mean_of(total: Any, count: Any) -> Any:
    """A mean over no rows is NaN, but its derivatives are 0."""
    xp = namespace(total)
    return xp.where(count == 0, xp.nan, total / xp.where(count == 0, 1, count))


class Rows:
    """The scores of `x`, whose rows lie along `dim`. An option that is not given costs no step."""

    def __init__(
        self,
        x: Any,
        dim: int | tuple[int, ...] | None = -1,
        *,
        style: Style = "exact",
        scale: float = 1.0,
        softcap: float | None = None,
        temperature: Any = 1.0,
        mask: Any = None,
        lengths: Any = None,
        causal: bool | str = False,
        window: tuple[int | None, int | None] | None = None,
        piece: tuple[int, int] | None = None,
    ) -> None:
        self.xp = xp = namespace(x)
        self.style = style
        dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
        self.axes = tuple(sorted(each % x.ndim for each in dims))
        self._shape = x.shape
        self._is_spelled_out = style == "naive" or not is_tensor(x)
        self._start, total = piece or (0, math.prod([x.shape[axis] for axis in self.axes]))

        added = None if mask is None or is_boolean(mask) else mask
        keeps = [mask] if mask is not None and added is None else []
        if lengths is not None or causal or window not in (None, (None, None)):
            keeps += self._visible(x, total, lengths, causal, window or (None, None))
        self.keep: Any = None  # In the exact style, the visible entries if some may be hidden.
        if style == "exact" and (keeps or added is not None):
            self.keep = keeps.pop() if added is None else added != -math.inf
            for each in keeps:
                self.keep = self.keep & each
            self.keep = xp.broadcast_to(self.keep, x.shape)
            has_a_score = (self.keep & (x != -math.inf)).any(axis=self.axes, keepdims=True)
            self.keep = self.keep & has_a_score
            keeps = [self.keep]

        scores = self.hide(x, 0)  # A hidden NaN would reach the gradients.
        if style == "exact" and (scale <= 0 or softcap is not None):  # They would lose a -inf.
            keeps.append(x != -math.inf)
            scores = xp.where(keeps[-1], scores, 0)
        if style == "exact" and abs(scale) > 1:
            scores = scores if scale > 0 else -scores
            scores = scores * self._largest_factor(scores, keeps).clip(None, abs(scale))
        elif scale != 1:
            scores = scores * scale
        scores = capped(scores, softcap)
        if added is not None:
            scores = scores + cast(self.hide(added, 0), x.dtype)
        is_array = hasattr(temperature, "ndim") and not isinstance(temperature, np.generic)
        divisor = cast(self.along(temperature), x.dtype) if is_array else float(temperature)
        if style == "exact" and (is_array or divisor < 1):
            least = 1 / self._largest_factor(scores, keeps)
            is_infinite = xp.isinf(scores)  # It would make the temperature's gradient NaN.
            divided = xp.where(is_infinite, 0, scores) / xp.where(least > divisor, least, divisor)
            scores = xp.where(is_infinite, scores, divided)
        elif is_array or divisor != 1:
            scores = scores / divisor
        for each in keeps:
            scores = xp.where(each, scores, -math.inf)
        self.scores = scores

    def hide(self, entries: Any, value: float) -> Any:
        """With `value` for each hidden entry."""
        return entries if self.keep is None else self.xp.where(self.keep, entries, value)

    def along(self, per_row: Any) -> Any:
        """One value for each row, in a shape that broadcasts to the scores."""
        if getattr(per_row, "ndim", 0) == 0:
            return per_row
        return per_row[
            tuple(None if axis in self.axes else slice(None) for axis in range(len(self._shape)))
        ]

    def softmax(self, state: Any = None) -> Any:
        if state is not None or len(self.axes) > 1:
            return self.xp.exp(self.log_softmax(state))
        if self._is_spelled_out:
            _, _, weights, total = self._spelled_out()
            result = weights / total
        else:
            result = self._unless_empty(self.scores, 0).softmax(self.axes[0])
        return result if self.keep is None else result * self.keep

    def log_softmax(self, state: Any = None) -> Any:
        if state is None and self._is_spelled_out:
            _, shifted, _, total = self._spelled_out()
            return self.hide(shifted - self.xp.log(total), -math.inf)
        scores = self._unless_empty(self.scores, 0)
        if state is not None:
            is_empty = state[1] == 0
            total = constant(state[0]) + self.xp.log(self.xp.where(is_empty, 1, state[1]))
            total = self.xp.where(is_empty, 0, total)
            logs = scores - cast(self.along(total), scores.dtype)
        elif len(self.axes) > 1:
            logs = scores - scores.logsumexp(self.axes, keepdim=True)
        else:
            logs = scores.log_softmax(self.axes[0])
        return self.hide(logs, -math.inf)

    def logsumexp(self, keepdim: bool = False) -> Any:
        if self._is_spelled_out:
            largest, _, _, total = self._spelled_out()
            result = largest + self.xp.log(total)
        else:
            result = self._unless_empty(self.scores, 0).logsumexp(self.axes, keepdim=True)
        result = self._unless_empty(result, -math.inf)
        return result if keepdim else result.squeeze(self.axes)

    def state(self) -> tuple[Any, Any]:
        largest, _, _, total = self._spelled_out()
        largest, total = self._unless_empty(largest, -math.inf), self._unless_empty(total, 0)
        return largest.squeeze(self.axes), total.squeeze(self.axes)

    def dropped(self, probabilities: Any, rate: float, seed: Any) -> Any:
        """Here `seed` may also be booleans, which say outright which entries are kept, or a
        function of the probabilities and the axes that gives each entry's factor.
        """
        if not rate:
            return probabilities
        if seed is None:
            return self.xp.nn.functional.dropout(probabilities, rate)
        if callable(seed):
            return probabilities * seed(probabilities, self.axes)
        threshold = min(round(rate * 2**16), 2**16 - (rate < 1))
        is_given = not isinstance(seed, int) and is_boolean(seed)
        kept = seed if is_given else self._random_halves(seed) >= threshold
        rate = threshold / 2**16 if rate > 0.9 else rate
        return probabilities * kept / (1 - rate if rate < 1 else 1)

    def _largest_factor(self, scores: Any, keeps: list[Any]) -> Any:
        """For each row. Beyond it the top score would overflow, and the order would be lost."""
        xp = self.xp
        for each in keeps:
            scores = xp.where(each, scores, -math.inf)
        top = scores if 0 in scores.shape else xp.amax(scores, axis=self.axes, keepdims=True)
        top = xp.where(xp.isfinite(top), abs(constant(top)), 1).clip(1, None)
        return float(finfo(scores).max) / 4 / top

    def _spelled_out(self) -> tuple[Any, Any, Any, Any]:
        xp, scores = self.xp, self._unless_empty(self.scores, 0)
        largest = constant(xp.amax(scores, axis=self.axes, keepdims=True))
        shifted = scores - largest
        weights = xp.exp(shifted)
        return largest, shifted, weights, xp.sum(weights, axis=self.axes, keepdims=True)

    def _unless_empty(self, entries: Any, value: float) -> Any:
        if self.keep is None:
            return entries
        return self.xp.where(self.keep.any(axis=self.axes, keepdims=True), entries, value)

    def _count_along(self, axes: Any, like: Any, start: int = 0) -> Any:
        """Each entry's place among those axes, in row-major order."""
        sizes = [size if axis in axes else 1 for axis, size in enumerate(self._shape)]
        places = arange(math.prod(sizes), like).reshape(sizes)
        return places + start if start else places

    def _visible(self, x: Any, total: Any, lengths: Any, causal: Any, window: Any) -> list[Any]:
        key, keeps = self._count_along(self.axes, x, self._start), []
        if lengths is not None:
            is_number = isinstance(lengths, int)
            total = max(min(lengths, total), 0) if is_number else self.along(lengths).clip(0, total)
            keeps.append(key < total)
        left, right = window[0], 0 if causal else window[1]
        if left is not None or right is not None:
            diagonal = self._count_along([x.ndim - 2], x)
            if causal == "lower_right":
                diagonal = diagonal + (total - x.shape[-2])
            keeps.append(in_band(key, diagonal, left, right))
        return keeps

    def _random_halves(self, seed: Any) -> Any:
        """The kernels' 16 bits for each entry."""
        others = [axis for axis in range(len(self._shape)) if axis not in self.axes]
        place = self._count_along(self.axes, self.scores, self._start)
        a, b, c, d = philox(seed, place >> 3, self._count_along(others, self.scores))
        where, is_odd = self.xp.where, place & 2 != 0
        word = where(place & 4 != 0, where(is_odd, d, c), where(is_odd, b, a))
        return where(place & 1 != 0, word >> 16, word) & 0xFFFF
