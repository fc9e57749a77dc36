"""`log(abs(sum(b * exp(a))))` where its terms cancel, or add up to nearly 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEAR = 0.5  # Within this of the largest score, exp(d) is taken as 1 + expm1(d).


def signed_logsumexp(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of each row of two float64 matrices, with the sum's sign. A weight of 0 hides its score."""
    result, sign = np.empty((2, len(a)))
    rows, a = np.arange(len(a)), np.where(b == 0, -np.inf, a)
    while len(rows):
        with np.errstate(all="ignore"):
            result[rows], sign[rows], cancelled = _around_largest(a, b)
        # The other terms may have underflowed beside those that cancelled.
        again = cancelled.any(-1)
        rows, a, b = rows[again], np.where(cancelled[again], -np.inf, a[again]), b[again]
    return result, sign


def _around_largest(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Also marks the terms near the largest score, in rows where those add up to exactly 0.

    Their weights are summed apart from all that is small, so that neither rounds the other away.
    Sums are long doubles, whose range holds any product of a weight and an exponential.
    """
    largest = a.max(-1, initial=-np.inf)
    below = np.where(np.isinf(a), a, a - largest[:, None])
    is_near = (abs(below) < _NEAR) & np.isfinite(b)
    weights, root = b.astype(np.longdouble), np.exp(below / 2)
    lead = weights.sum(-1, where=is_near)
    near = (weights * np.expm1(below)).sum(-1, where=is_near)
    rest = near + (weights * root * root).sum(-1, where=~is_near)
    total = lead + rest
    logarithm = np.where(
        abs(rest) < abs(lead) / 2,
        largest + np.log(abs(lead)) + np.log1p(rest / lead),
        largest + np.log(abs(total)),
    )
    return logarithm, np.sign(total), is_near & (lead + near == 0)[:, None]
