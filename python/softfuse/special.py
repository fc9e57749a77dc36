"""SciPy's `softmax`, `log_softmax` and `logsumexp`, with its signatures and defaults.

Whatever NumPy can make an array of real numbers from is accepted, and NumPy arrays come out.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import softfuse as sf
from softfuse._arguments import axes
from softfuse._frameworks.base import is_numbers
from softfuse._frameworks.numpy import FRAMEWORK, is_float_type
from softfuse._shapes import reduced_axes, reduced_shape, reduced_type
from softfuse._signed_sums import signed_logsumexp

__all__ = ["log_softmax", "logsumexp", "softmax"]

Axis = int | tuple[int, ...] | None


def softmax(x: ArrayLike, axis: Axis = None) -> Any:
    """`exp(x) / sum(exp(x))` over `axis`, which by default is all of them."""
    return sf.softmax(_scores("softmax", x, axis), axis)


def log_softmax(x: ArrayLike, axis: Axis = None) -> Any:
    """The logarithm of `softmax`, computed without underflow."""
    return sf.log_softmax(_scores("log_softmax", x, axis), axis)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(a)))` over `axis`, which by default is all of them.

    Args:
        b: Weights of any sign, which broadcast with `a`. An entry whose weight is 0 does not count.
        keepdims: The reduced axes stay, with size 1.
        return_sign: Give the logarithm of the sum's magnitude, and its sign. Without it, a negative
            sum gives NaN.
    """
    given = {"a": a} if b is None else {"a": a, "b": b}
    arrays = [np.atleast_1d(_real("logsumexp", name, value)) for name, value in given.items()]
    listed = axes("logsumexp", "dim", axis)
    if b is None:
        [scores], dtype = arrays, arrays[0].dtype
        result = _unweighted(scores, listed)
        sign = _sign_of_positive(result)
    else:
        (scores, weights), dtype = _broadcast(*arrays), _common_type(a, b)
        result, sign = _weighted(scores, weights, listed)
        if not return_sign:
            result = np.where(sign < 0, np.nan, result)
    shape = reduced_shape(scores.shape, listed, keepdims)
    result, sign = (each.astype(dtype).reshape(shape)[()] for each in (result, sign))
    return (result, sign) if return_sign else result


def _real(operation: str, name: str, value: Any) -> NDArray[Any]:
    is_known = is_numbers(value) or isinstance(value, np.ndarray)
    accepted: NDArray[Any] = FRAMEWORK.accept(
        operation, name, value if is_known else np.asarray(value)
    )
    return accepted


def _scores(operation: str, x: Any, axis: Axis) -> NDArray[Any]:
    """Integers that float64 would round are first taken from their row's largest, exactly."""
    scores = _real(operation, "x", x)
    if scores is x or not (abs(scores) >= np.float64(2**53)).any():
        return scores
    exact = np.asarray(x)
    if exact.dtype.kind not in "iu":
        return scores
    reduced = reduced_axes(exact.ndim, axes(operation, "dim", axis))
    largest = exact.max(tuple(reduced), keepdims=True)
    below = np.subtract(largest, exact, dtype=np.uint64, casting="unsafe")
    return np.asarray(-below.astype(np.float64))


def _sign_of_positive(logarithm: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isnan(logarithm), np.nan, logarithm > -np.inf)


def _common_type(a: Any, b: Any) -> np.dtype[Any]:
    """NumPy's promotion, in which a Python number has no say, and float64 for integers."""
    given = [each if type(each) in (int, float) else np.asarray(each).dtype for each in (a, b)]
    dtype = np.result_type(*[0 if type(each) is int else each for each in given]).newbyteorder("=")
    return dtype if is_float_type(dtype) else np.dtype(np.float64)


def _broadcast(a: NDArray[Any], b: NDArray[Any]) -> list[NDArray[Any]]:
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"logsumexp: b has shape {b.shape}; expected one that broadcasts with a's, {a.shape}"
        ) from None
    wide = reduced_type(a, b)
    return [np.broadcast_to(each.astype(wide, copy=False), shape) for each in (a, b)]


def _rows(array: NDArray[Any], axis: Axis, chosen: NDArray[Any]) -> NDArray[Any]:
    """The chosen ones, as a float64 matrix."""
    reduced = reduced_axes(array.ndim, axis)
    rows = np.moveaxis(array, reduced, range(-len(reduced), 0))[chosen]
    return np.asarray(rows.reshape(len(rows), math.prod(rows.shape[1:])), np.float64)


def _unweighted(a: NDArray[Any], axis: Axis) -> NDArray[Any]:
    result = np.asarray(sf.logsumexp(a, axis=axis))
    # Only the float64 kernel keeps the digits of a result near 0.
    if a.dtype != np.float64 and (is_small := abs(result) < 1).any():
        result[is_small] = sf.logsumexp(_rows(a, axis, is_small))
    return result


def _weighted(a: NDArray[Any], b: NDArray[Any], axis: Axis) -> tuple[NDArray[Any], NDArray[Any]]:
    """The logarithm of the sum's magnitude, and its sign."""
    with np.errstate(divide="ignore"):
        result = np.asarray(sf.logsumexp(a, axis=axis, mask=np.log(abs(b))))
    sign = _sign_of_positive(result)
    # The kernel's error is absolute, and it has no negative or infinite terms.
    is_plain = ((b >= 0) & (b < np.inf)).all(tuple(reduced_axes(b.ndim, axis)))
    delicate = ~is_plain | (abs(result) < 1)
    result[delicate], sign[delicate] = signed_logsumexp(
        _rows(a, axis, delicate), _rows(b, axis, delicate)
    )
    return result, sign
