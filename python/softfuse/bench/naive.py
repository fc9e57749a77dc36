"""Each operation as separate steps, in any framework. In float64, it is also the reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Reads and writes of an array the size of the input, as the steps below make them.
PASSES = {
    "softmax": 8,
    "log_softmax": 8,
    "logsumexp": 6,
    "softmax_state": 6,
    "cross_entropy": 8,
    "token_logprobs": 8,
    "softmax_topk": 9,
    "softmax_matmul": 9,
}
DEMO_K = 50


def logit_passes(operation: str) -> int:
    """Of a linear operation: the product writes the logits, and adding the bias rewrites them."""
    return 3 + PASSES[operation.removeprefix("linear_")]


def naive(operation: str, xp: Any, x: Any, dim: int = -1, v: Any = None) -> Any:
    """`xp` is the module of the array's framework, and `v` a product's second operand.

    A linear operation's `v` is its weight and bias, and attention's is its keys and values. The
    losses take class 0 for every target.
    """
    if operation.startswith("linear_"):
        weight, bias = v
        return naive(operation.removeprefix("linear_"), xp, x @ weight.T + bias)
    if operation == "attention":
        keys, values = v
        return naive("softmax_matmul", xp, (x * x.shape[-1] ** -0.5) @ keys.T, v=values)
    if operation == "softmax_matmul":
        return naive("softmax", xp, x) @ v
    if operation in ("cross_entropy", "token_logprobs"):
        logprobs = naive("log_softmax", xp, x)[..., 0]
        return -logprobs if operation == "cross_entropy" else logprobs
    if operation == "softmax_topk":
        probabilities = naive("softmax", xp, x)
        if hasattr(probabilities, "topk"):
            return probabilities.topk(DEMO_K).values
        return xp.sort(xp.partition(probabilities, -DEMO_K)[..., -DEMO_K:])[..., ::-1]
    largest = xp.amax(x, axis=dim, keepdims=True)
    shifted = x - largest
    weights = xp.exp(shifted)
    total = xp.sum(weights, axis=dim, keepdims=True)
    if operation == "softmax":
        return weights / total
    if operation == "log_softmax":
        return shifted - xp.log(total)
    if operation == "logsumexp":
        return (largest + xp.log(total)).squeeze(dim)
    return largest.squeeze(dim), total.squeeze(dim)


def relative_error(operation: str, rows: NDArray[Any], result: Any, v: Any = None) -> float:
    """The norm of the error in a result for `rows`, over the norm of the exact one."""
    expected = np.asarray(naive(operation, np, rows.astype(np.float64), v=v))
    error = np.asarray(result).astype(np.float64) - expected
    return float(np.sqrt(np.square(error).sum() / max(np.square(expected).sum(), 1e-300)))
