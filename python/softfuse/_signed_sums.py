"""`log(abs(sum(b * exp(a))))` where its terms cancel, or add up to nearly 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEAR = 0.5  # Within this of the largest score, exp(d) is taken as 1 + expm1(d).


def signed_logsumexp(a: NDArray[Any], b: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of each row of two float64 matrices, with the sum's sign. A weight of 0 hides its score."""
    result, sign = np.empty((2, len(a)))
    rows, a = np.arange(len(a)), np.where(b == 0, -np.inf, a)
    a[np.isinf(b) & np.isfinite(a)] = np.inf  # Such a term never underflows.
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
    """
    largest = a.max(-1, initial=-np.inf)
    below = np.subtract(a, largest[:, None], out=a.copy(), where=~np.isinf(a))
    is_near = (below > -_NEAR) & (below <= 0)
    lead = b.sum(-1, np.longdouble, where=is_near)  # Which cannot overflow.
    # In two factors, since a large weight may make up for an exponential that would underflow.
    root = np.exp(below / 2)
    terms = b * root
    terms *= root
    terms[is_near] = b[is_near] * np.expm1(below[is_near])
    near = terms.sum(-1, np.longdouble, where=is_near)
    terms[is_near] = 0
    rest = near + terms.sum(-1, np.longdouble)
    total = lead + rest
    logarithm = np.where(
        abs(rest) < abs(lead) / 2,
        largest + np.log(abs(lead)) + np.log1p(rest / lead),
        largest + np.log(abs(total)),
    )
    return logarithm, np.sign(total), is_near & (lead + near == 0)[:, None]
