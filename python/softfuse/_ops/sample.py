"""Drawing tokens, and the filters that come before a draw."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from typing_extensions import NamedTuple, Unpack

from softfuse._arguments import Array, ArrayT, Numbers
from softfuse._calls import call
from softfuse._operator import REDUCED, Given, Operator, Result
from softfuse._ops.examples import Example, Labels, Normal, Sizes
from softfuse._ops.linear import (
    autocast_layer,
    check_layer,
    layer_example,
    layer_products,
    on_logits,
)
from softfuse._ops.sample_steps import filtered_softmax_steps, sample_steps, verify_draft_steps
from softfuse._ops.topk import TopK
from softfuse._scores import ScoreOptions

PerRow: TypeAlias = Array | Numbers
Logprobs: TypeAlias = Literal["raw", "scores", "filtered"]


class Sample(NamedTuple):
    """What was not asked for is None."""

    tokens: Any
    logprobs: Any = None
    ranks: Any = None
    top: TopK[Any] | None = None


class Verified(NamedTuple):
    tokens: Any
    counts: Any


def sample(
    x: Array | Numbers,
    *,
    seed: PerRow | None = None,
    position: PerRow = 0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    joint: bool = False,
    allowed: Array | Numbers | None = None,
    logprobs: Logprobs | None = None,
    top: int = 0,
    **score: Unpack[ScoreOptions],
) -> Sample:
    """Draws a token from each row's filtered softmax.

    The order is `allowed`, the score options, min-p, top-k and top-p. `seed`, `position`,
    `temperature` and the three filters are each a number, or an array with one value for each row.

    Args:
        x: Logits, `(..., classes)`.
        seed: With its own seed, a row's token never depends on the other rows. One seed for all
            gives each row its own stream. Without one, tensors use PyTorch's generator.
        position: The place in that stream. Use another for each token, or the draw repeats.
        top_k: Keep exactly so many entries. 0 or less keeps all.
        top_p: Keep the fewest entries whose probabilities reach this, and at least one.
        min_p: Keep the entries that are at least this many times as likely as the likeliest.
        joint: Top-p sees the whole row, and not the renormalised result of the other filters.
        allowed: int32, `(..., ceil(classes / 32))`. Bit `j % 32` of word `j // 32` keeps entry `j`.
        logprobs: Also give each token's log-probability and rank: "raw" before the score options,
            "scores" before the filters, or "filtered".
        top: With `logprobs`, also give so many of the likeliest entries.
        **score: See `ScoreOptions`. A temperature of 0 takes the first largest entry.

    Returns:
        `Sample(tokens, logprobs, ranks, top)`. The tokens are int64, of shape `(...)`. A row that
        has a NaN, or nothing to draw, gives -1.

    Example:
        >>> import torch, softfuse as sf
        >>> logits = torch.tensor([[1.0, 9.0, 2.0], [3.0, 2.9, 0.0]])
        >>> sf.sample(logits, temperature=torch.tensor([0.8, 0.0]), top_p=0.9, seed=1).tokens
        tensor([1, 0])
    """
    given = {"x": x, "seed": seed, "position": position, "logprobs_of": logprobs, "top": top}
    given |= _filters(top_k, top_p, min_p, joint, allowed)
    return _as_sample(call(_SAMPLE, given, score), logprobs, top)


def linear_sample(
    x: Array | Numbers,
    weight: Array | Numbers,
    bias: Array | Numbers | None = None,
    *,
    seed: PerRow | None = None,
    position: PerRow = 0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    joint: bool = False,
    allowed: Array | Numbers | None = None,
    logprobs: Logprobs | None = None,
    top: int = 0,
    tf32: bool | None = None,
    batch_invariant: bool = False,
    **score: Unpack[ScoreOptions],
) -> Sample:
    """`sample(x @ weight.T + bias)`, without a large array of logits.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`.
        bias: `(classes,)`.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        batch_invariant: Give a row's logits, and so its results, the same bits in any batch.

    The other arguments and the result are those of `sample`.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_sample(x, weight, temperature=0).tokens  # The logits are 1, 2 and 3.
        tensor([2])
    """
    given = {"x": x, "weight": weight, "bias": bias, "tf32": tf32}
    if batch_invariant:
        given["batch_invariant"] = True
    given |= {"seed": seed, "position": position, "logprobs_of": logprobs, "top": top}
    given |= _filters(top_k, top_p, min_p, joint, allowed)
    return _as_sample(call(_LINEAR_SAMPLE, given, score), logprobs, top)


def filtered_softmax(
    x: ArrayT | Numbers,
    *,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    joint: bool = False,
    allowed: Array | Numbers | None = None,
    log: bool = False,
    dtype: Any = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """The distribution that `sample` draws from, along the last axis.

    For its gradient, which entries the filters keep counts as a constant.

    Args:
        x: Logits, `(..., classes)`.
        log: Return log-probabilities.
        dtype: The result's type, if not that of `x`.

    The other arguments are those of `sample`.

    Example:
        >>> import torch, softfuse as sf
        >>> sf.filtered_softmax(torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), top_p=0.8)
        tensor([0.4444, 0.3333, 0.2222, 0.0000])
    """
    given = {"x": x, "log": log, "dtype": dtype} | _filters(top_k, top_p, min_p, joint, allowed)
    result: ArrayT = call(_FILTERED, given, score)[0]
    return result


def verify_draft(
    x: Array | Numbers,
    draft: Array | Numbers,
    *,
    draft_probs: Array | Numbers | None = None,
    seed: PerRow | None = None,
    position: PerRow = 0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    joint: bool = False,
    allowed: Array | Numbers | None = None,
    **score: Unpack[ScoreOptions],
) -> Verified:
    """Accepts or corrects drafted tokens, so that they have the distribution of `sample`.

    Args:
        x: The target model's logits at each draft and after the last, `(batch, n + 1, classes)`.
        draft: Integers, `(batch, n)`, padded with -1.
        draft_probs: What each draft was drawn from, `(batch, n, classes)`. Without it, drafts count
            as certain, and the tokens are the very ones that `sample` would draw.
        position: That of the first draft.

    The other arguments are those of `sample`. Per-row arrays have shape `(batch,)`.

    Returns:
        `Verified(tokens, counts)`. The tokens are `(batch, n + 1)`: the accepted drafts, one more
        token, and then -1. `counts` includes that token.

    Example:
        >>> import torch, softfuse as sf
        >>> logits = torch.tensor([[[0.0, 5, 0], [0, 0, 5], [5, 0, 0]]])
        >>> sf.verify_draft(logits, torch.tensor([[1, 0]]), temperature=0)
        Verified(tokens=tensor([[ 1,  2, -1]]), counts=tensor([2]))
    """
    given = {"x": x, "draft": draft, "draft_probs": draft_probs, "seed": seed, "position": position}
    given |= _filters(top_k, top_p, min_p, joint, allowed)
    return Verified(*call(_VERIFY, given, score))


def _filters(top_k: Any, top_p: Any, min_p: Any, joint: bool, allowed: Any) -> Given:
    return {"top_k": top_k, "top_p": top_p, "min_p": min_p, "joint": joint, "allowed": allowed}


def _as_sample(results: Sequence[Any], logprobs: str | None, top: int) -> Sample:
    if logprobs is None:
        return Sample(results[0])
    return Sample(results[0], results[1], results[2], TopK(*results[3:5]) if top else None)


def _check(operation: str, given: Given) -> None:
    if "weight" in given:
        check_layer(operation, given)
    if given["x"].ndim == 0:
        raise ValueError(f"{operation}: x is 0-d; expected (..., classes)")
    classes = given["weight"].shape[0] if "weight" in given else given["x"].shape[-1]
    if (top := given.get("top", 0)) and "logprobs_of" not in given:
        raise ValueError(
            f"{operation}: top is {top}; expected logprobs too, to say of which distribution"
        )
    if not 0 <= top <= classes:
        raise ValueError(f"{operation}: top is {top}; expected 0 to the row length, {classes}")


def _sample_shapes(given: Given, saves: bool) -> dict[str, Result]:
    rows = given["x"].shape[:-1]
    shapes = {"tokens": Result(rows, "int64")}
    if given.get("logprobs_of") is not None:
        shapes |= {"logprobs": Result(rows, REDUCED), "ranks": Result(rows, "int64")}
    if top := given.get("top"):
        shapes |= {
            "values": Result([*rows, top], REDUCED),
            "indices": Result([*rows, top], "int64"),
        }
    return shapes


def _verified_shapes(given: Given, saves: bool) -> dict[str, Result]:
    shape = given["x"].shape
    return {"tokens": Result(shape[:-1], "int64"), "counts": Result(shape[:-2], "int64")}


def _logits_example(sizes: Sizes) -> Example:
    return {"x": Normal(sizes.shape)}


def _draft_example(sizes: Sizes) -> Example:
    *batch, steps, classes = sizes.shape
    return {"x": Normal(sizes.shape), "draft": Labels((*batch, steps - 1), classes)}


_LABELS = {"logprobs_of": "logprobs"}
_SAMPLE = Operator(
    "sample",
    _sample_shapes,
    labels=_LABELS,
    check=_check,
    steps=sample_steps,
    example=_logits_example,
)
_LINEAR_SAMPLE = Operator(
    "linear_sample",
    _sample_shapes,
    labels=_LABELS,
    check=_check,
    products=layer_products,
    autocast=autocast_layer,
    steps=lambda *layer, **options: on_logits(sample_steps, *layer, **options),
    example=layer_example,
)
_FILTERED = Operator(
    "filtered_softmax",
    lambda given, saves: {"out": Result(given["x"].shape, given.get("dtype"))},
    check=_check,
    steps=filtered_softmax_steps,
    example=_logits_example,
)
_VERIFY = Operator(
    "verify_draft", _verified_shapes, check=_check, steps=verify_draft_steps, example=_draft_example
)
