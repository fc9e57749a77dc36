"""Attention: softmax between two products."""

import math
from typing import Any, Literal, NamedTuple, overload

from typing_extensions import Unpack

from softfuse._arguments import Array, ArrayT, Numbers
from softfuse._calls import call
from softfuse._operator import Given, Operator, Product, Result
from softfuse._ops.examples import Example, Normal, Sizes
from softfuse._ops.matmul import count_scores, product_shapes, product_steps
from softfuse._ops.states import SoftmaxState
from softfuse._scores import ScoreOptions
from softfuse._steps import Rows, arange, in_band, is_boolean, is_tensor, namespace


@overload
def attention(
    q: ArrayT | Numbers,
    k: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    sinks: Array | Numbers | None = None,
    cu_seqlens: Array | Numbers | None = None,
    cu_seqlens_k: Array | Numbers | None = None,
    page_table: Array | Numbers | None = None,
    key_lengths: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[False] = False,
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT | Numbers,
    k: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    sinks: Array | Numbers | None = None,
    cu_seqlens: Array | Numbers | None = None,
    cu_seqlens_k: Array | Numbers | None = None,
    page_table: Array | Numbers | None = None,
    key_lengths: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[True],
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> tuple[ArrayT, SoftmaxState[ArrayT]]: ...
def attention(
    q: ArrayT | Numbers,
    k: ArrayT | Numbers,
    v: ArrayT | Numbers,
    *,
    sinks: Array | Numbers | None = None,
    cu_seqlens: Array | Numbers | None = None,
    cu_seqlens_k: Array | Numbers | None = None,
    page_table: Array | Numbers | None = None,
    key_lengths: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: bool = False,
    tf32: bool = False,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, without storing the scores.

    Scores have shape `(..., heads, queries, keys)`. `mask` broadcasts to it; `lengths`, a
    `temperature` array and the state omit the last axis.

    Args:
        q: `(..., heads, queries, size)`. The leading axes of `q`, `k` and `v` broadcast.
        k: `(..., key heads, keys, size)`. A group of neighbouring heads shares each key head.
        v: `(..., key heads, keys, value size)`.
        sinks: `(heads,)`. One more score in each row, with no value vector. No option changes it.
        cu_seqlens: `(sequences + 1,)` integers, for sequences that are packed end to end: where
            each begins, and where the last ends. A query sees only the keys of its own sequence,
            within which `causal`, `window` and `lengths` count. Leading axes must have size 1.
        cu_seqlens_k: The same for the keys, if their offsets differ.
        page_table: `(sequences, most pages)` integers: each sequence's pages, in order. `k` and `v`
            are then `(pages, key heads, page size, size)`, and there is no backward pass.
        key_lengths: With it, `(sequences,)`: how many keys each has, with the new tokens'.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        return_state: Also return each row's state, for `merge_outputs`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
        out: Where to write the result.
        **score: See `ScoreOptions`. Here `scale` defaults to `1 / sqrt(size)`.

    Returns:
        `(..., heads, queries, value size)`, or the pair `(out, state)` with `return_state`.

    Example:
        >>> import torch, softfuse as sf
        >>> q = k = torch.zeros(1, 3, 8)  # Equal scores, so each query averages what it sees.
        >>> v = torch.tensor([[[2.0], [4.0], [6.0]]])
        >>> sf.attention(q, k, v, causal=True).flatten()
        tensor([2., 3., 4.])
    """
    given: Given = {"x": q, "k": k, "v": v, "return_state": return_state, "tf32": tf32}
    # What has its default is left out, since each value costs host time.
    if sinks is not None:
        given["sinks"] = sinks
    if cu_seqlens is not None:
        given["cu_seqlens"] = cu_seqlens
    if cu_seqlens_k is not None:
        given["cu_seqlens_k"] = cu_seqlens_k
    if page_table is not None or key_lengths is not None:
        given["page_table"], given["key_lengths"] = page_table, key_lengths
    if "scale" in score:
        given["own_scale"] = score.pop("scale")
    if type(dropout) is not float or dropout != 0:
        given["dropout"], given["seed"] = dropout, seed
    try:
        result, *state = call(_ATTENTION, given, score, out)
    except ValueError as error:
        shape: tuple[int, ...] = getattr(q, "shape", ())
        if cu_seqlens is not None and len(shape) == 3 and shape[0] > shape[1]:
            raise ValueError(
                f"{error}. q has shape {tuple(shape)}, which is read as (heads, tokens, size); "
                "swap the first two axes of (tokens, heads, size) operands"
            ) from None
        raise
    return (result, SoftmaxState(*state)) if return_state else result


_OPERANDS = ("x", "k", "v")


class _Shaped(NamedTuple):
    shape: tuple[Any, ...]


def _operands(given: Given) -> tuple[Any, Any, Any]:
    """For their shapes. Pages count as the dense keys that one row of the table has room for."""
    q, k, v, table = given["x"], given["k"], given["v"], given.get("page_table")
    if table is None or (table.ndim, k.ndim, v.ndim) != (2, 4, 4):
        return q, k, v
    keys = table.shape[1] * k.shape[2]
    return q, _Shaped((keys, k.shape[3])), _Shaped((keys, v.shape[3]))


def _shapes(given: Given, saves: bool) -> dict[str, Result]:
    return product_shapes(_operands(given), saves or given["return_state"], "heads")


def _products(given: Given) -> list[Product]:
    q, k, v = _operands(given)
    scores = count_scores(q, k, v)
    return [Product(scores * q.shape[-1], "x", "k"), Product(scores * v.shape[-1], None, "v")]


def _autocast(given: Given, dtype: Any) -> Given:
    return {name: given[name].to(dtype) for name in _OPERANDS if given[name].itemsize < 8}


def _steps(q: Any, k: Any, v: Any, *, scale: float | None = None, **options: Any) -> Any:
    if options.get("page_table") is not None:
        options["lengths"] = options.pop("key_lengths")[:, None, None]
        k, v = _from_pages(q, k, v, options.pop("page_table"), options)
    heads = max(each.shape[-3] if each.ndim > 2 else 1 for each in (q, k, v))
    k, v = _for_each_head(k, heads), _for_each_head(v, heads)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if options.get("style") == "naive":  # The queries are fewer than the scores.
        q, scale = q * scale, 1.0
    scores = q @ k.swapaxes(-1, -2)
    return product_steps(scores, v, scale=scale, **_unpacked(scores, **options))


def _from_pages(q: Any, k: Any, v: Any, table: Any, options: Given) -> list[Any]:
    """Dense keys and values, which are 0 where no query sees them."""
    xp, table = namespace(q), table.clip(0, k.shape[0] - 1)
    k, v = (
        each[table].swapaxes(1, 2).reshape(table.shape[0], each.shape[1], -1, each.shape[3])
        for each in (k, v)
    )
    band: Given = {name: options.get(name) for name in ("lengths", "causal", "window", "piece")}
    scores = xp.broadcast_to(q[:, :1, :, :1], (q.shape[0], 1, q.shape[2], k.shape[2]))
    is_seen = xp.broadcast_to(Rows(scores, **band).keep, scores.shape).any(-2)[..., None]
    return [xp.where(is_seen, each, 0) for each in (k, v)]


def _unpacked(
    scores: Any, cu_seqlens: Any = None, cu_seqlens_k: Any = None, **options: Any
) -> dict[str, Any]:
    """The options, with a mask for the offsets and for all that counts within a sequence."""
    if cu_seqlens is None:
        return options
    xp, (queries, keys) = namespace(scores), scores.shape[-2:]
    of_keys = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    query = arange(queries, scores)[:, None]
    # A token outside every sequence gets one that begins where it ends.
    after = (cu_seqlens <= query).sum(-1)[:, None]  # ONNX has no searchsorted.
    first, last = (after - 1).clip(0, None), after.clip(0, cu_seqlens.shape[0] - 1)
    key = arange(keys, scores) + (options.get("piece") or (0,))[0] - of_keys[first]

    total = of_keys[last] - of_keys[first]
    if (lengths := options.pop("lengths", None)) is not None:
        total = total.clip(None, lengths if isinstance(lengths, int) else lengths[..., None])
    keep = (key >= 0) & (key < total)
    causal = options.pop("causal", False)
    left, right = options.pop("window", None) or (None, None)
    if causal or (left, right) != (None, None):
        is_lower = causal == "lower_right"
        diagonal = query - cu_seqlens[last] + total if is_lower else query - cu_seqlens[first]
        keep = keep & in_band(key, diagonal, left, 0 if causal else right)
    if (mask := options.get("mask")) is not None:
        keep = keep & mask if is_boolean(mask) else xp.where(keep, mask, -math.inf)
    return options | {"mask": keep}


def _for_each_head(x: Any, heads: int) -> Any:
    if x.ndim < 3 or x.shape[-3] == heads:
        return x
    return (x.repeat_interleave if is_tensor(x) else x.repeat)(heads // x.shape[-3], -3)


def _example(sizes: Sizes) -> Example:
    *batch, queries, keys = sizes.shape
    of_keys = (*batch[:-1], sizes.key_heads) if sizes.key_heads else batch
    shared = (*of_keys, keys, sizes.width)
    return {
        "q": Normal((*batch, queries, sizes.width)),
        "k": Normal(shared, 1),
        "v": Normal(shared),
    }


_ATTENTION = Operator(
    "attention",
    _shapes,
    keeps=("out", "max", "sum"),
    labels={"x": "q", "own_scale": "scale"},
    added=("cu_seqlens", "cu_seqlens_k", "page_table", "key_lengths"),
    gradient_orders=dict.fromkeys(_OPERANDS, "heads"),
    autocast=_autocast,
    products=_products,
    steps=_steps,
    example=_example,
)
