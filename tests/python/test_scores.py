"""scale, softcap and temperature."""

import numpy as np
import pytest

from backends import OPERATIONS, normal
from reference import DTYPES, Reference

INF = np.inf
LAYOUTS = [((9, 5), 1), ((9, 200), 1), ((9, 3001), 1), ((2, 70_001), 1), ((300, 9), 0)]
OPTIONS = [
    {"scale": 0.125},
    {"scale": -2.0},
    {"scale": 0.0},
    {"softcap": 3.0},
    {"temperature": 0.7},
    {"scale": -1.7, "softcap": 30.0, "temperature": 2.5},
    {"scale": 1e-60, "temperature": 1e-60},
    {"softcap": 1e200},
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options_keep_minus_infinity(backend, dtype, options):
    for shape, dim in LAYOUTS:
        x = normal(shape, dtype)
        x[::2, ::3] = -INF
        reference = Reference(x, dim, **options)
        for operation in OPERATIONS:
            reference.check(operation, backend.call(operation, x, dim, **options))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", OPTIONS[:6], ids=str)
def test_scores_are_within_4_eps(backend, dtype, options):
    values = np.r_[np.linspace(-40, 40, 5001), np.geomspace(1e-20, 1e20, 1001)].astype(dtype)
    x = np.repeat(values[:, None], 16, axis=1)
    Reference(x, **options).check_softmax_state(backend.call("softmax_state", x, **options))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_temperature_for_each_row(backend, dtype):
    for shape, dim in LAYOUTS:
        x = normal(shape, dtype)
        for kind in {dtype, np.dtype(np.float32)}:
            temperature = np.linspace(0.5, 2, shape[1 - dim]).astype(kind)
            reference = Reference(x, dim, temperature=temperature)
            for operation in OPERATIONS:
                reference.check(operation, backend.call(operation, x, dim, temperature=temperature))


@pytest.mark.parametrize("shape", [(), (1, 1), (3, 1), (1, 3), (3, 3)])
def test_a_temperature_broadcasts_over_row_axes(backend, shape):
    x = normal((3, 20, 3))
    temperature = np.asarray(1.1 + np.abs(normal(shape)))
    result = backend.call("softmax", x, 1, temperature=temperature)
    Reference(x, 1, temperature=temperature).check_softmax(result)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [4, 64, 3000])
def test_overflow_keeps_the_order_and_logsumexp_saturates(backend, dtype, length):
    top = np.finfo(dtype).max
    x = np.full((1, length), -INF, dtype)
    x[0, :3] = [top / 2, top / 4, -top / 2]
    tiniest = np.array([np.finfo(dtype).smallest_subnormal])
    for options in [
        {"scale": 8.0},
        {"scale": 1e300},
        {"temperature": 0.1},
        {"temperature": tiniest},
    ]:
        np.testing.assert_array_equal(backend.call("softmax", x, **options)[0, :4], [1, 0, 0, 0])
        assert backend.call("logsumexp", x, **options) == top
    assert backend.call("logsumexp", x[:, 2:], scale=8.0) == -top


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [4, 64, 3000])
def test_any_temperature_in_an_array_on_any_value(backend, dtype, length):
    limits = np.finfo(dtype)
    values = [limits.smallest_subnormal, 3e-42, 1e-35, -1e-20, 0, 1.3, -1e20, limits.max]
    temperatures = np.r_[5e-324, 1e-300, np.geomspace(1e-90, 1e90, 61), 1e300]
    value, temperature = (grid.ravel() for grid in np.meshgrid(dtype(values), temperatures))
    x = np.repeat(value[:, None], length, axis=1)
    scores = np.clip(value.astype(np.longdouble) / temperature, limits.min, limits.max)
    is_ranked = np.abs(scores) > limits.max / 4
    largest = backend.call("softmax_state", x, temperature=temperature).max
    total = backend.call("logsumexp", x, temperature=temperature)
    np.testing.assert_allclose(
        np.where(is_ranked, total, largest),
        scores.astype(dtype),
        rtol=4 * limits.eps,
        atol=limits.smallest_normal,
    )
    assert (largest[is_ranked] * np.sign(value[is_ranked]) > limits.max / 4).all()


@pytest.mark.parametrize("length", [4, 64, 3000])
def test_softcap_bounds_infinity_and_keeps_nan(backend, length):
    x = np.zeros((2, length), np.float32)
    x[:, 1] = [INF, np.nan]
    np.testing.assert_array_equal(backend.call("softmax_state", x, softcap=5.0).max, [5, np.nan])
    assert backend.call("logsumexp", x[0], softcap=1e300) == np.finfo(np.float32).max


@pytest.mark.parametrize("bad", [0.0, -1.0, np.nan, INF])
@pytest.mark.parametrize("length", [5, 64, 3000])
def test_a_bad_temperature_in_an_array(backend, bad, length):
    x = normal((3, length))
    temperature = np.float32([1, bad, 1])
    out = np.full_like(x, 7)
    if backend.is_cuda:
        backend.call("softmax", x, temperature=temperature, out=out)
        assert np.isnan(out[1]).all()
        Reference(x[::2]).check_softmax(out[::2])
    else:
        with pytest.raises(ValueError, match=r"softmax: temperature holds .*; expected positive"):
            backend.call("softmax", x, temperature=temperature, out=out)
        assert (out == 7).all()
