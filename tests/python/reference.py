"""The float64 reference, and the accuracy that results are held to."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype(np.float32), BFLOAT16, np.dtype(np.float16), np.dtype(np.float64)]


def exact(array):
    """Wider than the array's arithmetic, so that the reference's own error does not count."""
    array = np.asarray(array)
    return array.astype(np.longdouble if array.dtype == np.float64 else np.float64)


def reduced_dtype(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _pairwise_sum(values, dim):
    """NumPy adds pairwise only along contiguous memory; elsewhere a long sum drifts."""
    axes = tuple(range(values.ndim)) if dim is None or values.ndim == 0 else np.atleast_1d(dim)
    last = tuple(range(-len(axes), 0))
    return np.moveaxis(values, axes, last).copy(order="C").sum(last)


def positions(shape, dim):
    """Each entry's row and its place in that row, both counted in row-major order."""
    axes = range(len(shape)) if dim is None else [axis % len(shape) for axis in np.atleast_1d(dim)]

    def count_along(counted):
        sizes = [size if counted(axis) else 1 for axis, size in enumerate(shape)]
        return np.arange(np.prod(sizes, dtype=int)).reshape(sizes)

    return count_along(lambda axis: axis not in axes), count_along(lambda axis: axis in axes)


def along_rows(per_row, shape, dim):
    if np.ndim(per_row) == 0:
        return per_row
    return np.expand_dims(per_row, tuple(range(len(shape))) if dim is None else dim)


def visible(shape, dim=-1, *, mask=None, lengths=None, causal=False, window=None, piece=None):
    """The entries that the masking options keep."""
    keep = np.ones(shape, bool)
    if mask is not None:
        keep &= mask if mask.dtype == bool else mask != -np.inf
    if lengths is None and not causal and window is None:
        return keep
    key = positions(shape, dim)[1]
    start, total = piece or (0, key.size)
    key = key + start
    if lengths is not None:
        total = np.clip(along_rows(lengths, shape, dim), 0, total)
        keep &= key < total
    if causal or window:
        diagonal = np.arange(shape[-2])[:, None] + (total - shape[-2]) * (causal == "lower_right")
        left, right = window or (None, None)
        for reach in [0] * bool(causal) + [right] * (right is not None):
            keep &= key <= diagonal + reach
        if left is not None:
            keep &= key >= diagonal - left
    return keep


def philox(counter, key):
    """Philox4x32-10, on words held in uint64."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    low = 0xFFFFFFFF
    for step in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a = second >> 32 ^ b ^ (key[0] + step * 0x9E3779B9) & low
        c = first >> 32 ^ d ^ (key[1] + step * 0xBB67AE85) & low
        b, d = second & low, first & low
    return np.stack(np.broadcast_arrays(a, b, c, d))


def kept_by_dropout(shape, dim, rate, seed, start=0):
    """Each block of eight entries takes the halves of one counter's four words."""
    row, place = positions(shape, dim)
    block = start // 8 + np.arange((start % 8 + place.size + 7) // 8)
    counter = (block % 2**32, block >> 32, np.arange(row.size)[:, None], 0)
    words = np.moveaxis(philox(counter, (seed % 2**32, seed >> 32)), 0, -1)
    draws = np.stack([words & 0xFFFF, words >> 16], -1).reshape(row.size, 8 * block.size)
    return (draws >= round(rate * 65536))[row, place + start % 8]


class Reference:
    """Exact results for `x`, and checks of computed ones against the documented bounds."""

    def __init__(self, x, dim=-1, *, scale=1.0, softcap=None, temperature=1.0, **masking):
        self.dim = dim
        self.arithmetic = np.finfo(reduced_dtype(x.dtype))
        self.eps = float(self.arithmetic.eps)
        raw = exact(x)
        temperature = np.asarray(temperature).astype(raw.dtype)
        if temperature.ndim > 0:
            temperature = np.expand_dims(temperature, dim)
        with np.errstate(all="ignore"):
            mask = masking.get("mask")
            added = exact(0.0 if mask is None or mask.dtype == bool else mask).astype(raw.dtype)
            has_options = (
                scale != 1 or softcap is not None or np.any(temperature != 1) or added.any()
            )
            scores = raw
            if has_options:
                scaled = self._saturate(raw, raw * scale)
                capped = scaled if softcap is None else softcap * np.tanh(scaled / softcap)
                masked = self._saturate(np.maximum(np.abs(capped), np.abs(added)), capped + added)
                scores = self._saturate(masked, masked / temperature)
            self.visible = visible(x.shape, dim, **masking)
            self.scores = scores = np.where((raw == -np.inf) | ~self.visible, -np.inf, scores)

            self.max = np.max(scores, dim, keepdims=True, initial=-np.inf)
            self.distance = scores - self.max
            weights = np.exp(scores - np.where(self.max == -np.inf, 0, self.max))
            self.sum = _pairwise_sum(weights, dim).reshape(self.max.shape)
            self.log_softmax = self.distance - np.log(self.sum)
            self.softmax = weights / self.sum
            if any(masking.get(name) is not None for name in masking.keys() - {"piece"}):
                is_empty = self.max == -np.inf
                self.distance = np.where(is_empty, -np.inf, self.distance)
                self.log_softmax = np.where(is_empty, -np.inf, self.log_softmax)
                self.softmax = np.where(is_empty, 0, self.softmax)
            self.logsumexp = np.where(self.max == np.inf, np.inf, self.max + np.log(self.sum))

            # With options, each score may be 4 eps off, relative to the largest value on its way.
            self.score_error = np.zeros_like(self.max)
            if has_options:
                largest = np.maximum(np.abs(scores), np.abs(scaled / temperature))
                largest = np.where(np.isfinite(largest), largest, np.abs(scores))
                largest = np.max(largest, dim, keepdims=True, initial=0, where=np.isfinite(largest))
                self.score_error = 4 * self.eps * largest
        self.log_length = np.log(max(x.size // max(self.max.size, 1), 1))

    def _saturate(self, before, after):
        top = self.arithmetic.max
        return np.where(np.isfinite(before), np.clip(after, -top, top), after)

    def check(self, operation, result):
        getattr(self, f"check_{operation}")(result)

    def check_softmax(self, result):
        with np.errstate(all="ignore"):
            relative = self.eps * (8 + 2 * np.abs(self.distance) + self.log_length)
            bound = (relative + np.expm1(2 * self.score_error)) * self.softmax
        bound = np.where(self.softmax < self.arithmetic.tiny, self.arithmetic.tiny, bound)
        _assert_within(result, self.softmax, np.where(self.distance == -np.inf, 0, bound))

    def check_log_softmax(self, result):
        _assert_within(result, self.log_softmax, self._log_bound(self.log_softmax, 2))

    def check_logsumexp(self, result):
        assert result.dtype == self.arithmetic.dtype
        self._check_reduction(result, self.logsumexp, self._log_bound(self.logsumexp, 1))

    def check_softmax_state(self, state):
        largest, total = state
        assert largest.dtype == total.dtype == self.arithmetic.dtype
        self._check_reduction(largest, self.max, self.score_error)
        with np.errstate(all="ignore"):
            relative = self.eps * (8 + self.log_length) + np.expm1(2 * self.score_error)
            self._check_reduction(total, self.sum, relative * self.sum)

    def _log_bound(self, expected, scores):
        with np.errstate(all="ignore"):
            return (
                self.eps * (8 + 2 * np.abs(expected) + 2 * self.log_length)
                + scores * self.score_error
            )

    def _check_reduction(self, result, expected, bound):
        if result.ndim != expected.ndim:
            expected, bound = np.squeeze(expected, self.dim), np.squeeze(bound, self.dim)
        _assert_within(result, expected, bound)


def _assert_within(result, expected, bound):
    assert result.shape == expected.shape
    got = exact(result)
    info = ml_dtypes.finfo(result.dtype)
    with np.errstate(all="ignore"):
        if result.dtype.itemsize == 2:
            last_place = np.ldexp(float(info.eps) / 2, np.frexp(expected)[1])
            bound = bound + np.where(
                expected == 0, 0, np.maximum(last_place, float(info.smallest_subnormal))
            )
        finite = np.isfinite(expected)
        close = finite & (np.abs(got - expected) <= bound)
        if close.all():
            return
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        overflows = (got == -np.inf) & (expected - bound < float(info.min))
        good = close | same | (finite & overflows)
    if not good.all():
        at = tuple(int(i) for i in np.argwhere(~good)[0])
        raise AssertionError(
            f"{(~good).sum()} of {good.size} results are out of bounds; at {at}, got {got[at]}, "
            f"expected {expected[at]} within {np.broadcast_to(bound, got.shape)[at]}"
        )
