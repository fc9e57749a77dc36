"""Attention: softmax between two products."""

from typing import Any, Literal, NamedTuple, overload

from typing_extensions import Unpack

from softfuse._arguments import Array, ArrayT, Numbers
from softfuse._calls import call
from softfuse._operator import Given, Operator, Product, Result
from softfuse._ops.attention_steps import attention_steps
from softfuse._ops.examples import Example, Normal, Sizes
from softfuse._ops.matmul import count_scores, product_shapes
from softfuse._ops.states import SoftmaxState
from softfuse._scores import ScoreOptions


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
    k_scale: Array | Numbers | None = None,
    v_scale: Array | Numbers | None = None,
    batch_invariant: bool = False,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[False] = False,
    tf32: bool | None = None,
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
    k_scale: Array | Numbers | None = None,
    v_scale: Array | Numbers | None = None,
    batch_invariant: bool = False,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: Literal[True],
    tf32: bool | None = None,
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
    k_scale: Array | Numbers | None = None,
    v_scale: Array | Numbers | None = None,
    batch_invariant: bool = False,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_state: bool = False,
    tf32: bool | None = None,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, without storing the scores.

    Scores have shape `(..., heads, queries, keys)`. `mask` broadcasts to it; `lengths`, a
    `temperature` array and the state omit the last axis.

    Args:
        q: `(..., heads, queries, size)`. The leading axes of `q`, `k` and `v` broadcast.
        k: `(..., key heads, keys, size)`. A group of neighbouring heads shares each key head.
            `k` and `v` may have a narrower type than `q`, such as float8, without a backward pass.
        v: `(..., key heads, keys, value size)`.
        sinks: `(heads,)`. One more score in each row, with no value vector. No option changes it.
        cu_seqlens: `(sequences + 1,)` integers, for sequences that are packed end to end: where
            each begins, and where the last ends. A query sees only the keys of its own sequence,
            within which `causal`, `window` and `lengths` count. Leading axes must have size 1.
        cu_seqlens_k: The same for the keys, if their offsets differ.
        page_table: `(sequences, most pages)` integers: each sequence's pages, in order. `k` and `v`
            are then `(pages, key heads, page size, size)`, and there is no backward pass.
        key_lengths: With it, `(sequences,)`: how many keys each has, with the new tokens'.
        k_scale: What is stored in `k` is multiplied by this number, or by an array that broadcasts
            to `(sequences, key heads)`. There is then no backward pass.
        v_scale: The same for `v`.
        batch_invariant: Give a query's result the same bits in any batch, and with any pages.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        return_state: Also return each row's state, for `merge_outputs`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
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
    if k_scale is not None:
        given["k_scale"] = k_scale
    if v_scale is not None:
        given["v_scale"] = v_scale
    if batch_invariant:
        given["batch_invariant"] = True
    if "scale" in score:
        given["own_scale"] = score.pop("scale")
    if type(dropout) is not float or dropout != 0:
        given["dropout"], given["seed"] = dropout, seed
    try:
        result, *state = call(_ATTENTION, given, score, out)
    except ValueError as error:
        shape: tuple[int, ...] = getattr(q, "shape", ())
        may_be_swapped = cu_seqlens is not None and len(shape) == 3 and shape[0] > shape[1]
        # A batch over pages often has fewer tokens than heads.
        if may_be_swapped and (page_table is None or "q has shape" in str(error)):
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
    k = given["k"]
    if k.itemsize == 1 or ("page_table" in given and k.itemsize < 8):
        # To convert all of a cache would take far longer than to attend to it.
        return {"x": given["x"].to(dtype if k.itemsize == 1 else k.dtype)}
    return {name: given[name].to(dtype) for name in _OPERANDS if given[name].itemsize < 8}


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
    added=(
        "cu_seqlens",
        "cu_seqlens_k",
        "page_table",
        "key_lengths",
        "k_scale",
        "k_scales",
        "v_scale",
        "v_scales",
        "batch_invariant",
    ),
    gradient_orders=dict.fromkeys(_OPERANDS, "heads"),
    autocast=_autocast,
    products=_products,
    steps=attention_steps,
    example=_example,
)
