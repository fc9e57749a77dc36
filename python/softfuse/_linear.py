"""A linear layer and then softmax."""

from typing import Any, NamedTuple

from typing_extensions import Unpack

from softfuse._arrays import Adapter, Array, ArrayT, Numbers, adapter_for
from softfuse._scores import ScoreOptions, accept_dropout, accept_scores
from softfuse._topk import TopK, accept_k


class Layer(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    residual: Any


def linear_softmax(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    bias: Array | Numbers | None = None,
    *,
    residual: Array | Numbers | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    tf32: bool = False,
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
    given = Layer(x, weight, bias, residual)
    return _normalise("linear_softmax", given, tf32, dtype, out, score, dropout, seed)


def linear_log_softmax(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    bias: Array | Numbers | None = None,
    *,
    residual: Array | Numbers | None = None,
    tf32: bool = False,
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
    given = Layer(x, weight, bias, residual)
    return _normalise("linear_log_softmax", given, tf32, dtype, out, score, 0.0, None)


def linear_softmax_topk(
    x: ArrayT | Numbers,
    weight: ArrayT | Numbers,
    k: int,
    bias: Array | Numbers | None = None,
    *,
    residual: Array | Numbers | None = None,
    log: bool = False,
    renormalize: bool = False,
    tf32: bool = False,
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
        **score: See `ScoreOptions`. The scores are made from the logits.

    Returns:
        `TopK(values, indices)`, each of shape `(..., k)`, with the largest first.

    Example:
        >>> import torch, softfuse as sf
        >>> x, weight = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
        >>> sf.linear_softmax_topk(x, weight, 2)  # The logits are 1, 2 and 3.
        TopK(values=tensor([[0.6652, 0.2447]]), indices=tensor([[2, 1]]))
    """
    operation = "linear_softmax_topk"
    adapter = adapter_for(operation, "x", x, weight, bias, residual, score)
    layer, _ = accept_layer(operation, adapter, Layer(x, weight, bias, residual))
    k = accept_k(operation, k, layer.weight.shape[0])
    scores = accept_scores(operation, adapter, layer.x, score)
    flags = bool(log), bool(renormalize), bool(tf32)
    return TopK(*adapter.call(operation, *layer, k, *flags, *scores))


def accept_layer(operation: str, adapter: Adapter, given: Layer) -> tuple[Layer, str | None]:
    """Also gives the type of the softmax, if the framework's mode decides it."""
    x = adapter.accept(operation, "x", given.x)
    weight = adapter.accept_operand(operation, "weight", given.weight)
    # Before a result is allocated from these sizes.
    if x.ndim == 0:
        raise ValueError(f"{operation}: x is 0-d; expected (..., features)")
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        is_swapped = weight.ndim == 2 and weight.shape[0] == x.shape[-1]
        raise ValueError(
            f"{operation}: weight has shape {tuple(weight.shape)}; "
            f"expected (classes, {x.shape[-1]}) for x of shape {tuple(x.shape)}"
            + (", as its transpose has" if is_swapped else "")
        )
    bias, residual = [
        None if value is None else adapter.companions(operation, {name: value}, x)[0]
        for name, value in (("bias", given.bias), ("residual", given.residual))
    ]
    x, weight, dtype = adapter.autocast_layer(x, weight, residual)
    return Layer(x, weight, bias, residual), dtype


def _normalise(
    operation: str,
    given: Layer,
    tf32: bool,
    dtype: Any,
    out: ArrayT | None,
    score: ScoreOptions,
    dropout: object,
    seed: object,
) -> ArrayT:
    adapter = adapter_for(operation, "x", *given, seed, score)
    layer, usual = accept_layer(operation, adapter, given)
    options = (
        bool(tf32),
        *accept_dropout(operation, adapter, layer.x, dropout, seed),
        *accept_scores(operation, adapter, layer.x, score),
    )
    if out is None:
        name = usual if dtype is None else adapter.float_type(operation, dtype)
        result: ArrayT = adapter.call(operation, *layer, name, *options)[0]
        return result

    name = adapter.accept_typed_out(operation, out, dtype)
    inputs = zip(Layer._fields, given, layer, strict=True)
    adapter.refuse_overlap(operation, out, {field: (own, taken) for field, own, taken in inputs})
    adapter.call_into(operation, out, *layer, name, *options)
    return out
