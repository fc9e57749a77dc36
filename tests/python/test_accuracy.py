"""Results are within the documented bounds at lengths around every kernel's edges."""

import ml_dtypes
import mpmath
import numpy as np
import pytest

from backends import OPERATIONS, normal
from reference import BFLOAT16, DTYPES, Reference

SHORT = [*range(1, 42), 47, 48, 49, 63, 64, 65, 96, 97, 127, 128, 129, 160, 161, 192, 197]
SHORT += [255, 256, 257, 384, 511, 512, 513, 640, 641, 768, 769, 776, 1000, 1023, 1024]
LONG = [
    1025,
    1032,
    1057,
    1279,
    1280,
    1281,
    1537,
    1793,
    2047,
    2048,
    2049,
    4096,
    5000,
    16384,
    17409,
    34817,
    50257,
]
VERY_LONG = [131073, 262144, 262145, 524288, 524289, 1_100_003]


def check_all(backend, x, dim=-1, **options):
    reference = Reference(x, dim, **options)
    for operation in OPERATIONS:
        reference.check(operation, backend.call(operation, x, dim, **options))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"scale": 0.7}], ids=["plain", "scaled"])
def test_every_length(backend, dtype, options):
    for length in SHORT + LONG:
        check_all(backend, normal((max(3, 9000 // length), length), dtype, seed=length), **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_very_long_rows(backend, dtype):
    for length in VERY_LONG[:: 3 if dtype == np.float64 else 1]:
        check_all(backend, normal(length, dtype, seed=length))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("length", [3, 40, 197, 1024, 1100, 3000, 50257, 151936, 262144, 600_001])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=["plain", "capped"])
def test_enough_rows_to_fill_the_gpu(cuda, dtype, length, options):
    rows = normal((3, length), dtype)
    copies = 36 * 2**20 // rows.nbytes + 1
    x = np.tile(rows, (copies, 1))
    reference = Reference(rows, **options)
    for operation in ["softmax", "log_softmax", "logsumexp"]:
        result = cuda.call(operation, x, **options)
        reference.check(operation, result[:3])
        assert result.tobytes() == result[:3].tobytes() * copies


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strided_axis(backend, dtype):
    for shape in [
        (2, 1, 70),
        (2, 3, 600),
        (3, 16, 65),
        (3, 17, 64),
        (2, 150, 258),
        (2, 257, 33),
        (1, 512, 66),
        (1, 513, 66),
        (2, 3000, 6),
        (1, 70_001, 2),
    ]:
        check_all(backend, normal(shape, dtype), 1)


def test_a_long_float32_sum(backend):
    x = normal(2**24)
    Reference(x).check_softmax(backend.call("softmax", x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [32, 64, 128, 143, 256, 1024, 2048, 300_000])
def test_sums_that_round_badly(backend, dtype, length):
    just_lost = np.log(np.finfo(dtype).eps / 2.01)
    one_large = np.r_[0, np.full(length - 1, just_lost)]
    lost_in_pairs = np.r_[0, np.full(length - 1, just_lost - np.log(2))]
    rising = np.linspace(0, 3, length)
    equal = np.r_[0, np.full(length - 1, -0.3)]
    x = np.stack([one_large, lost_in_pairs, rising, equal, one_large[::-1]]).astype(dtype)
    check_all(backend, x)
    check_all(backend, np.ascontiguousarray(x.T), 0)


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -110), (np.float64, -760)])
def test_exp_over_its_whole_range(backend, dtype, lowest):
    x = np.linspace(0, lowest, 100_000).astype(dtype)
    check_all(backend, np.stack([np.zeros_like(x), x], axis=1))
    check_all(backend, x)


@pytest.mark.parametrize("length", [2, 100, 5000, 300_000])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_dominant_float64_entry_loses_nothing(backend, length, dim):
    x = np.full((4, length), -60.0)
    x[:, length // 2] = 0
    x = np.ascontiguousarray(x if dim == 1 else x.T)
    expected = float(mpmath.log1p((length - 1) * mpmath.exp(-60)))
    np.testing.assert_allclose(backend.call("logsumexp", x, dim), expected, rtol=1e-14)
    np.testing.assert_allclose(backend.call("log_softmax", x, dim).max(dim), -expected, rtol=1e-14)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)], ids=str)
def test_every_16_bit_value_is_read_exactly(backend, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = np.full((values.size, 16), -np.inf, dtype)
    x[:, 9] = values
    np.testing.assert_array_equal(backend.call("softmax_state", x).max, values.astype(np.float32))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)], ids=str)
def test_16_bit_results_round_to_nearest(backend, dtype):
    x = normal((50, 333))
    for operation in ["softmax", "log_softmax"]:
        expected = backend.call(operation, x).astype(dtype)
        assert backend.call(operation, x, dtype=dtype).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)], ids=str)
@pytest.mark.parametrize("length", [2, 16, 197, 5000])
def test_16_bit_probabilities_lose_little_beyond_rounding(backend, dtype, length):
    x = normal((100_000 // length, length), dtype, spread=2)
    expected = Reference(x).softmax
    info = ml_dtypes.finfo(dtype)
    last_place = 2.0 ** np.floor(np.log2(np.maximum(expected, float(info.tiny)))) * float(info.eps)
    error = np.abs(backend.call("softmax", x).astype(np.float64) - expected)
    assert (error / last_place).max() < 0.56


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_results_of_another_type(backend, source, target):
    for shape, dim in [((9, 5), 1), ((9, 64), 1), ((9, 197), 1), ((3, 2501), 1), ((40, 70), 0)]:
        x = normal(shape, source)
        reference = Reference(x.astype(np.float32 if target.itemsize < 8 else np.float64), dim)
        if source == np.float64:
            reference = Reference(x, dim)
            reference.arithmetic = np.finfo(np.float32 if target.itemsize < 8 else np.float64)
            reference.eps = float(reference.arithmetic.eps)
        for operation in ["softmax", "log_softmax"]:
            result = backend.call(operation, x, dim, dtype=target)
            assert result.dtype == target
            reference.check(operation, result)


@pytest.mark.parametrize(
    ("operation", "x", "expected"),
    [
        ("softmax", np.float32([[0, 2], [3, 1]]), [[0.1192, 0.8808], [0.8808, 0.1192]]),
        ("log_softmax", np.float32([1e8, 1e8]), -0.693147),
        ("log_softmax", np.zeros(70_000, np.float16), -11.156),
    ],
)
def test_known_values(backend, operation, x, expected):
    np.testing.assert_allclose(backend.call(operation, x), expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_odd_row_starts(backend, dtype):
    result = backend.call("softmax", np.zeros((2, 513), dtype))
    np.testing.assert_array_equal(result, np.full((2, 513), 1 / 513).astype(dtype))
