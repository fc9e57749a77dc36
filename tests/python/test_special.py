"""`softfuse.special`, beside SciPy."""

import inspect
import itertools

import mpmath
import numpy as np
import pytest

from backends import normal
from softfuse import special

scipy = pytest.importorskip("scipy.special")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAMES = ["softmax", "log_softmax", "logsumexp"]
AXES = [None, 0, -1, (0, 2), (2, 1), ()]
INF, NAN = np.inf, np.nan


def check(name, *arguments, **options):
    results, expected = (getattr(each, name)(*arguments, **options) for each in (special, scipy))
    pairs = (
        zip(results, expected, strict=True) if options.get("return_sign") else [(results, expected)]
    )
    for own, other in pairs:
        assert (type(own), own.shape, own.dtype) == (type(other), other.shape, other.dtype)
        tolerance = 64 * np.finfo(own.dtype).eps
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_the_signature_is_scipys(name):
    own, other = (inspect.signature(getattr(each, name)).parameters for each in (special, scipy))
    assert [(each.name, each.default, each.kind) for each in own.values()] == [
        (each.name, each.default, each.kind) for each in other.values()
    ]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_axes_and_types(name, dtype):
    for axis in AXES:
        check(name, normal((3, 4, 5), dtype, spread=1), axis)


@pytest.mark.parametrize("name", NAMES)
def test_what_is_not_an_array_of_floats(name):
    class Table:
        def __array__(self, dtype=None, copy=None):
            return np.eye(2)

    for x in ([[1, 2], [3, 5]], np.arange(4), 2.5, np.float32(2), range(3)):
        check(name, x)
    np.testing.assert_array_equal(*map(getattr(special, name), [Table(), np.eye(2)]))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("return_sign", [False, True])
def test_weights(keepdims, return_sign):
    a, options = normal((3, 4, 5), np.float64), {"keepdims": keepdims, "return_sign": return_sign}
    signed = normal((4, 5), np.float64, seed=1).round()
    for axis, b in itertools.product(
        AXES, [None, 2, -0.5, signed, abs(signed), signed.astype(int)]
    ):
        check("logsumexp", a, axis, b, **options)
    check("logsumexp", a[0, 0], 0, signed, **options)
    check("logsumexp", 3.0, None, 2, **options)
    for b in (2, 0.5, abs(signed), abs(signed).astype(np.float32)):
        check("logsumexp", a.astype(np.float32), -1, b, **options)


@pytest.mark.parametrize("return_sign", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1, 1], [1, -1]),
        ([1, 2], [0, 0]),
        ([1, INF, NAN], [1, 0, 0]),
        ([1, 1e4], [1, 0]),
        ([-INF, -INF], None),
        ([-INF, -INF], [1, -1]),
        ([-INF, 3], [5, -1]),
        ([INF, 1], None),
        ([INF, 1], [-2, 1]),
        ([INF, INF], [2, 1]),
        ([INF, INF], [2, -1]),
        ([NAN, 1], None),
        ([NAN, 1], [1, 1]),
        ([1, 2], [INF, 1]),
        ([1, INF], [-INF, -1]),
        ([1, 2], [NAN, 1]),
    ],
)
def test_special_values(a, b, return_sign):
    check("logsumexp", np.array(a, float), b=b, return_sign=return_sign)


def test_no_entries():
    assert special.logsumexp([], return_sign=True) == (-INF, 0)
    assert special.softmax([]).shape == (0,)


def test_small_terms_survive():
    for b in (None, [1, 1], [1, 3]):
        expected = (1 if b is None else b[1]) * np.exp(-40)
        assert special.logsumexp([0, -40], b=b) == pytest.approx(expected, rel=1e-13, abs=0)
    assert special.logsumexp([1e3, 1e3], b=[1, 2**-30 - 1]) == pytest.approx(1e3 - 30 * np.log(2))
    assert special.logsumexp([0, -800], b=[1e-300, 1e300]) == pytest.approx(np.log(1e300) - 800)


def exact(a, b):
    with mpmath.workdps(1000):
        total = mpmath.fsum(
            mpmath.mpf(float(weight)) * mpmath.exp(float(score))
            for score, weight in zip(a, b, strict=True)
        )
        return float(mpmath.log(abs(total))), mpmath.sign(total)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([0, -40], [1, -1]),
        ([0, -40], [-1, 1]),
        ([0, -20], None),
        ([0, -20], [1, 1]),
        ([0, 0, -40], [0.5, 0.5, 1]),
        ([0, 0, -40], [2, -1, -1]),
        ([0, -40, 0], [1, 1, -1]),
        ([0, -1e-10], [1, -1]),
        ([1e-10], [1]),
        ([1000, 1000, 1, 1, -900], [1, -1, -3, 3, 2]),
        ([5, 5, 4], [1e30, -1e30, 1]),
    ],
)
def test_cancellation_keeps_the_digits(a, b, dtype):
    a, weights = np.array(a, dtype), np.array(b or [1] * len(a), dtype)
    expected, sign = exact(a, weights)
    # Beside a row that needs no such care.
    rows = np.stack([a, np.full_like(a, 3)], 1), b and np.stack([weights, abs(weights)], 1)
    results, signs = special.logsumexp(rows[0], 0, rows[1], return_sign=True)
    tolerance = 8 * float(np.finfo(dtype).eps)
    assert results[0] == pytest.approx(expected, rel=tolerance, abs=0)
    assert results[1] == pytest.approx(3 + np.log(abs(weights).sum()), rel=tolerance)
    assert signs.tolist() == [sign, 1]


def test_signed_weights_of_any_size():
    for a, b in [([0, 0, 0], [1e308, 1e308, -1]), ([0, -800], [-1e-300, 1e300])]:
        assert special.logsumexp(a, b=b) == pytest.approx(exact(a, b)[0], rel=1e-14)


def test_types_are_promoted_as_in_scipy():
    result = special.logsumexp(np.int64([2**24 + 1, 0]), b=np.float32([1, 1]))
    assert (result, result.dtype) == (2**24 + 1, np.float64)
    types = "?", "i1", "u1", "i2", "i4", "u4", "i8", "f2", "f4", ">f4", "f8"
    given = [*[np.array([1, 2], each) for each in types], 2, 2.5, np.float32(2), [1, 2], [1.5, 2]]
    for a, b in itertools.product(given, repeat=2):
        check("logsumexp", a, b=b)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_integers_that_float64_would_round(name):
    function, small = getattr(special, name), np.array([[1, 0], [0, 3]])
    for large in (small + 2**60, small - 2**60, small.astype("u8") + 2**63):
        np.testing.assert_array_equal(function(large, 1), function(small, 1))
    np.testing.assert_array_equal(function([2**63 - 1, -(2**63)]), function([0.0, -(2.0**64)]))


@pytest.mark.parametrize("name", NAMES)
def test_an_axis_may_be_a_numpy_integer(name):
    x = normal((3, 4, 5))
    for axis in (np.int64(1), (np.int32(0), np.int64(-1))):
        check(name, x, axis)
    check("logsumexp", x, np.int64(1), x, keepdims=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: special.softmax([1j]), TypeError, "softmax: x holds complex128"),
        (lambda: special.logsumexp([1], b=np.array([1j])), TypeError, "b has type complex128"),
        (lambda: special.logsumexp([1, 2], b=[1, 2, 3]), ValueError, r"b has shape \(3,\)"),
        (lambda: special.logsumexp([1, 2], 1, b=2), IndexError, "logsumexp: dim is 1"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
