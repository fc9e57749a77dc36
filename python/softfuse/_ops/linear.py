"""A linear layer and then softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

from typing_extensions import Unpack

from softfuse._arguments import Array, ArrayT, Numbers
from softfuse._calls import call
from softfuse._operator import Given, Operator, Product, Result
from softfuse._ops.examples import SPREAD, Example, Normal, Sizes
from softfuse._ops.softmax import log_softmax_steps, softmax_steps
from softfuse._ops.topk import TopK, check_k, topk_shapes, topk_steps
from softfuse._scores import ScoreOptions
from softfuse._shapes import type_name
from softfuse._steps import Style, cast, is_tensor, namespace


def linear_softmax(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    bias: Array | Numbers | None = None,
    *,
    residual: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    tf32: bool | None = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """`softmax(x @ weight.T + bias + residual)`, without a large array of logits.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`. Pass a `(features, classes)` matrix
            as `W.T`.
        bias: `(classes,)`.
        residual: Broadcasts to `(..., classes)`.
        dropout: The share of probabilities to zero; the rest are scaled by `1 / (1 - dropout)`.
        seed: The seed for dropout. Without one, tensors use PyTorch's generator.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        dtype: The result's type, if not that of `x`.
        out: Where to write the result.
        **score: See `ScoreOptions`. The scores are made from the logits.

    Returns:
        Probabilities, of shape `(..., classes)`.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_softmax(x, weight)  # The logits are 1, 2 and 3.
        tensor([[0.0900, 0.2447, 0.6652]])
    """
    given = _given(x, weight, bias, residual, tf32, dtype)
    if type(dropout) is not float or dropout != 0:
        given["dropout"], given["seed"] = dropout, seed
    result: ArrayT = call(_SOFTMAX, given, score, out)[0]
    return result


def linear_log_softmax(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    bias: Array | Numbers | None = None,
    *,
    residual: Array | Numbers | None = None,
    tf32: bool | None = None,
    dtype: Any = None,
    out: ArrayT | None = None,
    **score: Unpack[ScoreOptions],
) -> ArrayT:
    """The logarithm of `linear_softmax`, computed without underflow.

    It takes the arguments of `linear_softmax`, except for dropout: `x` is `(..., features)`, and
    `weight` is `(classes, features)`.

    Returns:
        Log-probabilities, of shape `(..., classes)`.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_log_softmax(x, weight)  # The logits are 1, 2 and 3.
        tensor([[-2.4076, -1.4076, -0.4076]])
    """
    given = _given(x, weight, bias, residual, tf32, dtype)
    result: ArrayT = call(_LOG_SOFTMAX, given, score, out)[0]
    return result


def _given(x: Any, weight: Any, bias: Any, residual: Any, tf32: Any, dtype: Any) -> Given:
    """What has its default is left out, since each value costs host time."""
    given = {"x": x, "weight": weight, "bias": bias, "tf32": tf32}
    if residual is not None:
        given["residual"] = residual
    if dtype is not None:
        given["dtype"] = dtype
    return given


def linear_softmax_topk(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    k: int,
    bias: Array | Numbers | None = None,
    *,
    residual: Array | Numbers | None = None,
    log: bool = False,
    renormalize: bool = False,
    tf32: bool | None = None,
    **score: Unpack[ScoreOptions],
) -> TopK[ArrayT]:
    """`softmax_topk(x @ weight.T + bias + residual, k)`, without a large array of logits.

    Args:
        x: `(..., features)`.
        weight: `(classes, features)`, in the type of `x`.
        k: How many classes to return, from 0 to `classes`.
        bias: `(classes,)`.
        residual: Broadcasts to `(..., classes)`.
        log: Return log-probabilities.
        renormalize: Make the chosen `k` sum to 1, not the whole row.
        tf32: On CUDA, allow float32 operands to be rounded to TF32 (10 fraction bits).
            By default, tensors follow `torch.set_float32_matmul_precision`.
        **score: See `ScoreOptions`. The scores are made from the logits.

    Returns:
        `TopK(values, indices)`, each of shape `(..., k)`, with the largest first.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_softmax_topk(x, weight, 2)  # The logits are 1, 2 and 3.
        TopK(values=tensor([[0.6652, 0.2447]]), indices=tensor([[2, 1]]))
    """
    given = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "residual": residual,
        "k": k,
        "log": log,
        "renormalize": renormalize,
        "tf32": tf32,
    }
    return TopK(*call(_TOPK, given, score))


def check_layer(operation: str, given: Given) -> None:
    x, weight = given["x"].shape, given["weight"].shape
    if not x:
        raise ValueError(f"{operation}: x is 0-d; expected (..., features)")
    if len(weight) != 2 or weight[1] != x[-1]:
        is_swapped = len(weight) == 2 and weight[0] == x[-1]
        raise ValueError(
            f"{operation}: weight has shape {tuple(weight)}; "
            f"expected (classes, {x[-1]}) for x of shape {tuple(x)}"
            + (", as its transpose has" if is_swapped else "")
        )
    if "k" in given:
        check_k(operation, given["k"], weight[0])


def layer_products(given: Given) -> list[Product]:
    return [Product(math.prod(given["x"].shape) * given["weight"].shape[0], "x", "weight")]


def autocast_layer(given: Given, dtype: Any) -> Given:
    x, weight = given["x"], given["weight"]
    return (
        {} if 8 in (x.itemsize, weight.itemsize) else {"x": x.to(dtype), "weight": weight.to(dtype)}
    )


def _autocast_softmax(given: Given, dtype: Any) -> Given:
    """The result gets the type of PyTorch's `softmax(linear(x) + residual)`."""
    operands, residual = autocast_layer(given, dtype), given.get("residual")
    if not operands or "dtype" in given:
        return operands
    # A 0-d tensor has no say in PyTorch's type of a sum.
    added = dtype if residual is None or residual.ndim == 0 else residual.dtype
    name = type_name(dtype) if added == dtype and not given["x"].is_cuda else "float32"
    return operands | {"dtype": "float64" if added.itemsize == 8 else name}


def _shapes(given: Given, saves: bool) -> dict[str, Result]:
    return {"out": Result([*given["x"].shape[:-1], given["weight"].shape[0]], given.get("dtype"))}


def logits_steps(
    x: Any, weight: Any, bias: Any = None, residual: Any = None, style: Style = "exact"
) -> Any:
    if style == "naive" or not is_tensor(x):
        logits = x @ weight.T
    elif bias is not None and bias.dtype != x.dtype:
        logits = namespace(x).nn.functional.linear(x, weight)
    else:
        logits, bias = namespace(x).nn.functional.linear(x, weight, bias), None
    for added in (bias, residual):
        logits = logits if added is None else logits + added
    return cast(logits, x.dtype)


def on_logits(
    steps: Callable[..., Any],
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    residual: Any = None,
    tf32: bool | None = None,
    max_workspace: int | None = None,
    style: Style = "exact",
    **options: Any,
) -> Any:
    """The layer, and then the steps of an operation on its logits."""
    return steps(logits_steps(x, weight, bias, residual, style), style=style, **options)


def _topk_steps(x: Any, weight: Any, k: int, bias: Any = None, **options: Any) -> Any:
    return on_logits(topk_steps, x, weight, bias, k=k, **options)


def layer_example(sizes: Sizes, **between: Any) -> Example:
    *rows, classes = sizes.shape
    return {
        "x": Normal((*rows, sizes.features), 1),
        "weight": Normal((classes, sizes.features), SPREAD / sizes.features**0.5),
        **between,
        "bias": Normal((classes,), 1),
    }


_SOFTMAX, _LOG_SOFTMAX = (
    Operator(
        name,
        _shapes,
        keeps=("out",),
        check=check_layer,
        products=layer_products,
        autocast=_autocast_softmax,
        steps=functools.partial(on_logits, steps),
        example=layer_example,
    )
    for name, steps in (
        ("linear_softmax", softmax_steps),
        ("linear_log_softmax", log_softmax_steps),
    )
)
_TOPK = Operator(
    "linear_softmax_topk",
    topk_shapes,
    keeps=("indices",),
    check=check_layer,
    products=layer_products,
    autocast=autocast_layer,
    steps=_topk_steps,
    example=lambda sizes: layer_example(sizes, k=sizes.k),
)
