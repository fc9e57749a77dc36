"""Each operation as separate steps, in any framework. In float64, it is also the reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Reads and writes of an array the size of the input, as the steps below make them.
PASSES = {"softmax": 8, "log_softmax": 8, "logsumexp": 6, "softmax_state": 6}


def naive(operation: str, xp: Any, x: Any, dim: int = -1) -> Any:
    """`xp` is the module of the array's framework."""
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


def relative_error(operation: str, rows: NDArray[Any], result: Any) -> float:
    """The norm of the error in a result for `rows`, over the norm of the exact one."""
    expected = np.asarray(naive(operation, np, rows.astype(np.float64)))
    error = np.asarray(result).astype(np.float64) - expected
    return float(np.sqrt(np.square(error).sum() / max(np.square(expected).sum(), 1e-300)))
