"""Dropout's mask, rate and independence."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal
from reference import BFLOAT16, DTYPES, kept_by_dropout, philox

SEED = 0x9A3F_1234_5678_0BCD


def test_the_reference_is_philox():
    """Known answers of the Random123 library."""
    assert philox((0, 0, 0, 0), (0, 0)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 2**32 - 1
    assert philox([ones] * 4, [ones] * 2).tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


def check(backend, x, dim, start=0, **options):
    plain = backend.call("softmax", x, dim, **options).astype(np.float64)
    result = backend.call("softmax", x, dim, dropout=0.3, seed=SEED, **options)
    expected = kept_by_dropout(x.shape, dim, 0.3, SEED, start) * plain / 0.7
    tolerance = {2: 1.6e-2, 4: 2e-6, 8: 1e-14}[result.itemsize]
    np.testing.assert_allclose(
        result.astype(np.float64), expected, tolerance, 2e-7 * (result.dtype == np.float16)
    )
    assert not result[expected == 0].any() or result.dtype == np.float16


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [3, 16, 33, 197, 512, 1025, 4096, 70_001])
def test_the_mask_follows_from_the_seed_and_the_position(backend, dtype, length):
    x = normal((2, 37 if length < 600 else 2, length), dtype, spread=1)
    check(backend, x, -1)
    check(backend, x, -1, 2**40 + 5, piece=(2**40 + 5, 2**41), mask=np.ones(x.shape[1:], bool))


@pytest.mark.parametrize("dim", [0, 1, 2, (0, 2), None])
def test_positions_are_logical_whatever_the_layout(backend, dim):
    x = normal((9, 70, 11), spread=1)
    for view in (x, np.asfortranarray(x), x[::-1, :, ::2]):
        check(backend, view, dim)


def test_with_causal_a_state_and_another_type(backend):
    x = normal((2, 50, 50), BFLOAT16, spread=1)
    check(backend, x, -1, causal=True, dtype=np.float32)
    check(backend, x, -1, state=sf.SoftmaxState(1.0, 100.0))


def test_a_seed_may_be_an_array(backend):
    x = normal((3, 100))
    expected = backend.call("softmax", x, dropout=0.5, seed=7)
    for dtype in (np.int32, np.int64, np.uint32, np.uint64):
        result = backend.call("softmax", x, dropout=0.5, seed=np.array(7, dtype))
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_rate_and_independence(backend, rate):
    x = np.zeros((512, 2048), np.float32)
    first, second = (backend.call("softmax", x, dropout=rate, seed=seed) == 0 for seed in (0, 1))

    def assert_share(events, share):
        assert abs(events.mean() - share) < 5 * np.sqrt(3 * share / events.size)

    assert_share(first, rate)
    for slot in range(8):
        assert_share(first[:, slot::8], rate)
    assert_share(first & second, rate**2)
    for lag in (1, 2, 4, 8, 256):
        assert_share(first[:, lag:] & first[:, :-lag], rate**2)
        assert_share(first[lag:] & first[:-lag], rate**2)
    assert_share(first[:256, 256:512] & first[256:, :256].T, rate**2)


@pytest.mark.parametrize("rate", [0.99, 0.99997, 0.999999])
def test_a_rate_near_1_keeps_the_mean(backend, rate):
    x = np.zeros((256, 65536), np.float16)
    sums = backend.call("softmax", x, dropout=rate, seed=SEED, dtype=np.float32).sum(-1)
    assert abs(sums.mean() - 1) < 4 * sums.std() / np.sqrt(len(sums)) < 0.3


@pytest.mark.parametrize("length", [8, 33, 3000])
def test_the_ends_of_the_range_and_special_rows(backend, length):
    x = normal((3, length))
    np.testing.assert_array_equal(
        backend.call("softmax", x, dropout=0.0, seed=1), backend.call("softmax", x)
    )
    assert not backend.call("softmax", x, dropout=1.0, seed=1).any()
    x[0, 1] = np.nan
    result = backend.call("softmax", x, dropout=0.5, seed=1, lengths=[length, 0, length])
    assert np.isnan(result[0]).all()
    assert not result[1].any()
    assert np.isfinite(result[2]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": 0.1}, ValueError, "there is no seed"),
        ({"dropout": -0.1, "seed": 1}, ValueError, "dropout is -0.1; expected 0 to 1"),
        ({"dropout": np.nan, "seed": 1}, ValueError, "dropout is nan"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "seed is of type float"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "seed is 18446744073709551616"),
        ({"dropout": 0.1, "seed": np.arange(2)}, ValueError, r"seed has shape \(2,\)"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"softmax: .*{message}"):
        sf.softmax([1.0, 2.0], **options)
