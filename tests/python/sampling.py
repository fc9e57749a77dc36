"""What the filters keep, by a float64 sort, and whether draws follow a distribution."""

import numpy as np
from scipy import stats

SIGNIFICANCE = 1e-5


def kept_counts(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, joint=False):
    """The ranking, and the fewest and the most entries that float32's rounding may keep."""
    order = np.argsort(-row.astype(float), kind="stable")
    ranked = row.astype(float)[order]
    weights = np.exp((ranked - ranked[0]) / (temperature or 1))
    count = min(int((weights >= min_p).sum()), int((ranked > -np.inf).sum()))
    count = 1 if temperature == 0 else min(count, top_k) if top_k > 0 else count
    if top_p == 1:
        return order, count, count
    sums = np.cumsum(weights if joint else weights[:count])
    ends = np.searchsorted(sums, top_p * sums[-1] * np.array([1 - 2e-6, 1 + 2e-6])) + 1
    return order, *np.minimum(ends, count)


def assert_filtered(logs, x, **options):
    """`logs` are the log-probabilities of a matrix. An option may have a value for each row."""
    for i, (found, row) in enumerate(zip(logs, x, strict=True)):
        own = {name: each[i] if np.ndim(each) else each for name, each in options.items()}
        order, fewest, most = kept_counts(row, **own)
        count = int((found > -np.inf).sum())
        assert fewest <= count <= most, (i, own)
        scores = row.astype(float)[order[:count]] / (own.get("temperature") or 1)
        expected = scores - np.logaddexp.reduce(scores - scores[0]) - scores[0]
        tolerance = 1e-11 if found.dtype == float else 2e-6
        np.testing.assert_allclose(found[order[:count]], expected, tolerance, tolerance)


def follows(tokens, probabilities):
    """By chi-square tests on groups of neighbours, first in the row and then in the ranking."""
    counts = np.bincount(np.ravel(tokens), minlength=len(probabilities))
    expected = probabilities.astype(float) / probabilities.sum(dtype=float) * counts.sum()
    if counts[expected == 0].any():
        return False
    for order in (np.arange(len(counts)), np.argsort(-expected, kind="stable")):
        before = np.cumsum(expected[order]) - expected[order]
        groups = np.minimum(before * 40 // counts.sum(), 39).astype(int)
        found, wanted = (np.bincount(groups, each[order]) for each in (counts, expected))
        used = wanted > 0
        if used.sum() > 1 and stats.chisquare(found[used], wanted[used]).pvalue < SIGNIFICANCE:
            return False
    return True


def bitmask(allowed):
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view(np.int32)


def requests(rows, classes, seed=0):
    """Every row has options of its own."""
    choose = np.random.default_rng(seed).choice
    return {
        "temperature": choose([0, 0.3, 0.8, 1, 1, 2], rows).astype(np.float32),
        "top_k": choose([0, 0, 0, -1, 1, 5, 50, 700, 1500, classes - 1, classes], rows),
        "top_p": choose([1, 1, 0, 0.05, 0.5, 0.9, 0.999], rows),
        "min_p": choose([0, 0, 0, 1e-4, 0.05, 1], rows),
    }
