"""Infinities, NaN, extreme and empty rows, in every kernel."""

import ml_dtypes
import numpy as np
import pytest

import softfuse as sf
from backends import OPERATIONS, bits, normal
from reference import BFLOAT16, DTYPES, Reference

INF = np.inf
LENGTHS = [2, 13, 64, 197, 1024, 3001, 100_000, 1_050_000]


@pytest.fixture(params=["rows", "columns"])
def run(request, backend):
    """Calls an operation on the rows of a matrix, laid out along or across memory."""

    def call(operation, x):
        return backend.call(operation, x if request.param == "rows" else np.asfortranarray(x))

    return call


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", LENGTHS)
def test_special_rows(run, dtype, length):
    x = normal((8, length), dtype)
    clean = x.copy()
    x[0, : length // 2] = -INF
    x[1, -1] = np.nan
    x[2, 0] = INF
    x[3] = -INF
    x[4, 0], x[4, -1] = np.nan, INF
    x[5], x[5, length // 2] = -INF, np.nan

    probabilities, logs, logsumexp, state = results = [run(op, x) for op in OPERATIONS]
    assert (probabilities[0, : length // 2] == 0).all()
    assert (logs[0, : length // 2] == -INF).all()
    assert np.isnan(probabilities[1:6]).all()
    assert np.isnan(logs[1:6]).all()
    np.testing.assert_array_equal(logsumexp[1:6], [np.nan, INF, -INF, np.nan, np.nan])
    np.testing.assert_array_equal(state.max[1:6], [np.nan, INF, -INF, np.nan, np.nan])
    np.testing.assert_array_equal(state.sum[1:6], [np.nan, np.nan, 0, np.nan, np.nan])
    np.testing.assert_array_equal(state.logsumexp[1:6], logsumexp[1:6])

    first = Reference(x[:1])
    for operation, result in zip(OPERATIONS[:3], results, strict=False):
        first.check(operation, result[:1])
        assert bits(result[6:]) == bits(run(operation, clean)[6:]), "a special row leaked"


@pytest.mark.parametrize("length", [17, 70, 1030])
def test_a_nan_is_seen_at_every_position(run, length):
    x = normal((length, length))
    np.fill_diagonal(x, np.nan)
    x[::2, 5] = np.where(np.isnan(x[::2, 5]), np.nan, INF)
    assert np.isnan(run("softmax", x)).all()
    assert np.isnan(run("logsumexp", x)).all()


def test_a_leading_block_of_minus_infinity(backend):
    x = np.full(100_000, -INF, np.float32)
    x[50_000] = 10
    np.testing.assert_array_equal(backend.call("softmax", x), x == 10)
    np.testing.assert_array_equal(backend.call("log_softmax", x), x - 10)
    assert backend.call("logsumexp", x) == 10


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [4, 64, 4096])
def test_the_lowest_and_highest_values_are_finite(run, dtype, length):
    info = ml_dtypes.finfo(dtype)
    x = np.empty((4, length), dtype)
    x[0], x[1], x[2], x[3] = info.min, info.max, info.min, -INF
    x[2, -1], x[3, -1] = info.max, info.min
    last_only = np.arange(length) == length - 1
    expected = np.array([np.full(length, 1 / length)] * 2 + [last_only] * 2)
    np.testing.assert_array_equal(run("softmax", x).astype(np.float64), expected)
    reference = Reference(x)
    for operation in OPERATIONS:
        reference.check(operation, run(operation, x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_without_entries(backend, dtype):
    x = np.empty((3, 0), dtype)
    assert backend.call("softmax", x).shape == backend.call("log_softmax", x).shape == (3, 0)
    np.testing.assert_array_equal(backend.call("logsumexp", x), [-INF] * 3)
    np.testing.assert_array_equal(backend.call("softmax_state", x), [[-INF] * 3, [0] * 3])
    assert backend.call("logsumexp", x, None) == -INF


def test_arrays_without_rows(backend):
    x = np.empty((0, 4, 5), np.float32)
    assert backend.call("softmax", x).shape == (0, 4, 5)
    assert (
        backend.call("logsumexp", x).shape == backend.call("softmax_state", x).sum.shape == (0, 4)
    )


@pytest.mark.parametrize("length", [40, 3000])
def test_a_nan_of_all_ones_stays_nan_in_bfloat16(backend, length):
    x = normal((2, length), BFLOAT16)
    ones = np.full(2, -1, np.int32).view(np.float32)
    assert np.isnan(backend.call("softmax", x, state=sf.SoftmaxState(ones, ones))).all()
    x.view(np.int16)[:, 7] = [-1, 0x7FFF]
    assert np.isnan(backend.call("softmax", x)).all()
