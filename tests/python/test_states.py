"""Rows that arrive in pieces."""

import numpy as np
import pytest

import softfuse as sf
from backends import bits, normal
from reference import DTYPES, Reference

INF = np.inf


def state_of(largest, total, dtype=np.float32):
    return sf.SoftmaxState(np.array(largest, dtype), np.array(total, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "softcap": 8.0}], ids=["plain", "scored"])
def test_pieces_give_the_whole_row(backend, dtype, dim, options):
    x = normal((5, 90_000), dtype)
    x[1, :3000] = -INF
    x[2, 10] = np.nan
    x[3, 4000] = INF
    x = np.ascontiguousarray(x if dim == 1 else x.T)
    pieces = np.split(x, [0, 3, 200, 1224, 5000], axis=dim)
    state = backend.call(
        "merge_states", [backend.call("softmax_state", p, dim, **options) for p in pieces]
    )

    reference = Reference(x, dim, **options)
    reference.check_softmax_state(state)
    reference.check_logsumexp(backend.get(sf.SoftmaxState(*map(backend.put, state)).logsumexp))
    for operation in ["softmax", "log_softmax"]:
        results = [backend.call(operation, p, dim, state=state, **options) for p in pieces]
        reference.check(operation, np.concatenate(results, dim))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 9, 1000])
def test_any_number_of_states(backend, dtype, count):
    x = np.sort(normal((3, count), dtype, spread=1))
    states = [state_of(column, [1, 1, 1], dtype) for column in x.T]
    Reference(x).check_softmax_state(backend.call("merge_states", states))


def test_the_empty_state_is_the_identity(backend):
    empty = state_of(-INF, 0)
    assert bits(backend.call("merge_states", [empty, empty])) == bits(empty)
    state = backend.call("softmax_state", normal((2, 3, 50)))
    for identity in (empty, sf.SoftmaxState(-INF, 0)):
        assert bits(backend.call("merge_states", [identity, state, identity])) == bits(state)


def test_states_of_two_types_merge_in_float64(backend):
    merged = backend.call("merge_states", [state_of(0, 1), state_of(0.1, 1, np.float64)])
    assert merged.max == 0.1
    np.testing.assert_allclose(merged.sum, 1 + np.exp(-0.1), rtol=1e-15)


def test_states_from_plain_numbers():
    assert sf.SoftmaxState(1.0, 2.0).logsumexp == pytest.approx(1 + np.log(2), rel=1e-15)
    assert sf.merge_states(iter([(-INF, 0), (-INF, 0)])) == (-INF, 0)
    np.testing.assert_array_equal(sf.softmax([0, 0], state=sf.SoftmaxState(0, 8)), [1 / 8, 1 / 8])


@pytest.mark.parametrize("length", [3, 100, 3000])
def test_states_that_a_caller_made(backend, length):
    x = normal((3, length), spread=1)
    result = backend.call("softmax", x, state=state_of([0, INF, -INF], [10, 1, 0]))
    np.testing.assert_allclose(result[0], np.exp(x[0]) / 10, rtol=2e-6)
    assert np.isnan(result[1]).all()
    assert not np.isfinite(result[2]).any()


def test_a_float64_state_keeps_its_precision(backend):
    x = np.full(20, 1e8, np.float32)
    result = backend.call("log_softmax", x, state=state_of(1e8 + 1, 1, np.float64))
    np.testing.assert_array_equal(result, -1)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, {"scale": 2.3, "softcap": 1e11}, {"scale": 1e-20}], ids=str
)
@pytest.mark.parametrize("length", [1, 50, 3000])
def test_a_state_fits_its_scores_in_any_precision(backend, options, length):
    x = np.full((200, length), -INF, np.float32)
    x[:, 0] = np.geomspace(1, 3e38, 200)
    state = backend.call("softmax_state", x, **options)
    wide = sf.SoftmaxState(*(half.astype(np.float64) for half in state))
    for given, dtype in [(state, np.float64), (wide, np.float32)]:
        assert (backend.call("softmax", x, state=given, dtype=dtype, **options)[:, 0] == 1).all()


def test_numbers_that_float32_cannot_hold_are_not_rounded(backend):
    state = (1e6 + 0.03, float(np.exp(-0.03)))
    assert backend.call("softmax", np.float32([1e6]), state=state) == 1
    assert backend.call("merge_states", [state_of(0, 1), (np.float64(1e300), 1)]) == (1e300, 1)


@pytest.mark.parametrize("length", [4, 16, 5000])
@pytest.mark.parametrize("above", [80, 100])
def test_a_score_far_above_the_given_max_spoils_no_other(cpu, length, above):
    x = np.zeros(length, np.float32)
    x[:4] = above, -10, -np.inf, 10
    state = sf.SoftmaxState(np.zeros((), np.float32), np.ones((), np.float32))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(cpu.call("softmax", x, state=state), np.exp(x), rtol=1e-5)
