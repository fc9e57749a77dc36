"""The plain steps of sampling. But for rounding, the exact style draws the kernels' own tokens."""

import math
from typing import Any

from softfuse._ops.topk import descending, topk_steps
from softfuse._steps import (
    Rows,
    Style,
    allowed_mask,
    arange,
    cast,
    constant,
    gather,
    is_boolean,
    namespace,
    per_row,
    philox,
)

# As in src/core/sample/: the entries of a chunk, and the uses of a row's random numbers.
_CHUNK = 256
_CANDIDATES = 16
_AMONG_KEPT, _ACCEPTANCE, _CORRECTION = range(_CANDIDATES, _CANDIDATES + 3)


class Filtered:
    """The scores of `x`, and which of them the filters keep."""

    def __init__(
        self,
        x: Any,
        *,
        top_k: Any = None,
        top_p: Any = None,
        min_p: Any = None,
        joint: bool = False,
        allowed: Any = None,
        temperature: Any = 1.0,
        mask: Any = None,
        style: Style = "exact",
        **score: Any,
    ) -> None:
        self.x, self.style, self.xp = x, style, namespace(x)
        self.places = arange(x.shape[-1], x)
        is_greedy = temperature == 0
        self.raw = {"mask": allowed_mask(allowed, self.places)}
        self.score = score | {"mask": allowed_mask(allowed, self.places, mask)}
        self.score["temperature"] = temperature + is_greedy
        self.rows = Rows(x, style=style, **self.score)
        self.order = self.kept = self.has_top_k = None
        scores = constant(self.rows.scores)
        if min_p is not None:
            weights = self.xp.exp(scores - self.xp.amax(scores, axis=-1, keepdims=True))
            self.kept = ~(weights < per_row(min_p))
        if hasattr(is_greedy, "ndim"):
            top_k = is_greedy + (0 if top_k is None else top_k) * (temperature != 0)
        if is_greedy is True:
            self.kept = self.places == scores.argmax(-1)[..., None]
        elif top_k is not None or top_p is not None:
            self._cut(scores, top_k, top_p, joint)

    def _cut(self, scores: Any, top_k: Any, top_p: Any, joint: bool) -> None:
        xp, places = self.xp, self.places
        self.order = descending(scores, -1, len(places))
        ranked = gather(scores, self.order, -1)
        weights = xp.exp(ranked - ranked[..., :1])
        kept = ~xp.zeros_like(ranked, dtype=bool)
        if self.kept is not None:
            kept = gather(self.kept, self.order, -1)
        if top_k is not None:
            total = (self.score.get("piece") or (0, len(places)))[1]
            self.has_top_k = (top_k > 0) & (top_k < total)
            kept = kept & ((places < per_row(top_k)) | per_row(top_k <= 0))
        if top_p is not None:
            masses = weights if joint else weights * kept
            sums = xp.cumsum(masses, -1)
            is_enough = sums - masses >= per_row(top_p) * sums[..., -1:]
            kept = kept & ~(is_enough & (places > 0) & per_row(top_p < 1))
        if self.style == "usual":
            self.kept = kept.scatter(-1, self.order, kept)
        else:
            self.kept = gather(kept, descending(-self.order, -1, len(places)), -1) | xp.isnan(
                scores
            )

    def options(self, of: str = "filtered") -> dict[str, Any]:
        """The score options of one of the distributions that `logprobs` can name."""
        if of != "filtered" or self.kept is None:
            return self.raw if of == "raw" else self.score
        mask = self.score["mask"]
        if mask is None or is_boolean(mask):
            return self.score | {"mask": self.kept if mask is None else self.kept & mask}
        return self.score | {"mask": self.xp.where(self.kept, mask, -math.inf)}

    def result(self, of: str = "filtered") -> Rows:
        is_known = of != "raw" and (of == "scores" or self.kept is None)
        return self.rows if is_known else Rows(self.x, style=self.style, **self.options(of))

    def draw(self, stream: "Stream") -> Any:
        xp = self.xp
        weights = cast(self.rows.softmax(), xp.float64)
        candidates = _draw(weights, *stream.shares(0, 1 if self.kept is None else _CANDIDATES))
        tokens = candidates[..., 0]
        if self.kept is not None:
            order = self.order
            if order is None:
                order = descending(self.rows.scores, -1, len(self.places))
            place = _invert(gather(weights * self.kept, order, -1), stream.shares(_AMONG_KEPT)[0])
            are_kept = gather(self.kept, candidates, -1)
            if self.has_top_k is not None:
                are_kept = are_kept & per_row(self.has_top_k == 0)
            first = gather(candidates, cast(are_kept, xp.int32).argmax(-1)[..., None], -1)
            tokens = xp.where(are_kept.any(-1), first[..., 0], gather(order, place, -1)[..., 0])
        return xp.where(weights.sum(-1) > 0, tokens, -1)


class Stream:
    """The random numbers of rows of that shape, whose first `axes` may share a seed."""

    def __init__(self, like: Any, seed: Any, position: Any, axes: int) -> None:
        shape = like.shape[:-1]
        own = getattr(seed, "shape", ()) or [1] * len(shape)
        sizes = [n if axis < axes and own[axis] == 1 else 1 for axis, n in enumerate(shape)]
        self._xp, self._rows = namespace(like), arange(math.prod(sizes), like).reshape(sizes)
        zeros = self._xp.zeros_like(like.sum(-1), dtype=self._xp.int64)
        if not hasattr(seed, "ndim"):
            seed = ((seed or 0) + 2**63) % 2**64 - 2**63
        self._seed, self._position = per_row(seed + zeros), per_row(position + zeros)

    def shares(self, first: int, count: int = 1) -> tuple[Any, Any]:
        """Two numbers from 0 to 1 for each of those uses, along a last axis."""
        rows = per_row(self._rows) + ((arange(count, self._rows) + first) << 56)
        words = [cast(each, self._xp.float64) for each in philox(self._seed, self._position, rows)]
        return (words[1] + words[0] / 2**32) / 2**32, (words[3] + words[2] / 2**32) / 2**32


def _invert(weights: Any, shares: Any) -> Any:
    """For each share, where the running sum first passes it."""
    sums = namespace(weights).cumsum(weights, -1)[..., None, :]
    return (sums[..., :-1] <= shares[..., None] * sums[..., -1:]).sum(-1)


def _draw(weights: Any, of_chunks: Any, of_entries: Any) -> Any:
    xp, classes = namespace(weights), weights.shape[-1]
    padding = xp.zeros_like(weights[..., arange(-classes % _CHUNK, weights) * 0])
    chunks = xp.concatenate([weights, padding], -1).reshape(*weights.shape[:-1], -1, _CHUNK)
    chosen = _invert(chunks.sum(-1), of_chunks)
    entries = gather(chunks, xp.broadcast_to(chosen[..., None], (*chosen.shape, _CHUNK)), -2)
    return (chosen * _CHUNK + _invert(entries, of_entries[..., None])[..., 0]).clip(0, classes - 1)


def _race(probabilities: Any) -> Any:
    """As `torch.multinomial` draws, but with no wait for the host."""
    noise = namespace(probabilities).empty_like(probabilities).exponential_()
    return (probabilities / noise).argmax(-1)


def filtered_softmax_steps(x: Any, *, log: bool = False, **options: Any) -> Any:
    rows = Filtered(x, **options).result()
    return rows.log_softmax() if log else rows.softmax()


def sample_steps(
    x: Any,
    *,
    seed: Any = None,
    position: Any = 0,
    logprobs: str | None = None,
    top: int = 0,
    **options: Any,
) -> tuple[Any, ...]:
    """The tokens, and those of their log-probabilities, ranks and `top` that are asked for."""
    is_usual, temperature = options.get("style") == "usual", options.get("temperature")
    if is_usual and logprobs is None and isinstance(temperature, float) and temperature == 0:
        return (x.argmax(-1),)
    xp, filtered = namespace(x), Filtered(x, **options)
    if is_usual:
        tokens = _race(filtered.result().softmax())
    else:
        tokens = filtered.draw(Stream(x, seed, position, x.ndim - 1))
    if logprobs is None:
        return (tokens,)
    logs = filtered.result(logprobs).log_softmax()
    own = xp.where(tokens[..., None] < 0, math.nan, gather(logs, tokens.clip(0)[..., None], -1))
    results = tokens, own[..., 0], (logs >= own).sum(-1)
    if top == 0:
        return results
    indices = descending(filtered.result("raw" if logprobs == "raw" else "scores").scores, -1, top)
    return *results, topk_steps(x, top, log=True, indices=indices, **filtered.options(logprobs))


def verify_draft_steps(
    x: Any,
    draft: Any,
    *,
    draft_probs: Any = None,
    seed: Any = None,
    position: Any = 0,
    **options: Any,
) -> tuple[Any, Any]:
    def for_each_step(value: Any) -> Any:
        return per_row(value) if getattr(value, "ndim", None) == x.ndim - 2 else value

    xp, steps = namespace(x), arange(x.shape[-2], x)
    own = options.keys() & {"temperature", "lengths", "top_k", "top_p", "min_p"}
    filtered = Filtered(x, **options | {name: for_each_step(options[name]) for name in own})
    stream = Stream(x, for_each_step(seed), for_each_step(position) + steps, x.ndim - 2)
    draft = xp.concatenate([draft, xp.full_like(draft.sum(-1)[..., None], -1)], -1)
    if draft_probs is None:
        tokens = filtered.draw(stream)
    else:
        p = cast(filtered.result().softmax(), xp.float64)
        q = xp.concatenate([cast(draft_probs, xp.float64), p[..., :1, :]], -2)
        q = xp.where(draft[..., None] >= 0, q, 0)
        p_at, q_at = (gather(each, draft.clip(0)[..., None], -1) for each in (p, q))
        is_accepted = (stream.shares(_ACCEPTANCE)[0] * q_at < p_at)[..., 0] & (draft >= 0)
        left = (p - q).clip(0)
        left = xp.where(left.sum(-1)[..., None] > 0, left, p)
        tokens = xp.where(is_accepted, draft, _draw(left, *stream.shares(_CORRECTION))[..., 0])
        tokens = xp.where(p.sum(-1) > 0, tokens, -1)
    ends = cast((tokens != draft) | (tokens < 0), xp.int64)
    tokens = xp.where(xp.cumsum(ends, -1) > ends, -1, tokens)
    return tokens, (tokens >= 0).sum(-1)
