"""States that a user builds, such as `SoftmaxState(logsumexp, 1)` from another library's result."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_number_serves_as_either_half(backend, dtype):
    first, second = normal((2, 5), dtype)
    second[0] = -np.inf
    for other, logarithm in [
        (sf.SoftmaxState(second, 1), second),
        (sf.SoftmaxState(second, 0.1), second + np.log(0.1)),
        (sf.SoftmaxState(0, np.exp(second)), second),
    ]:
        merged = backend.call("merge_states", [sf.SoftmaxState(first, 1), other])
        np.testing.assert_allclose(merged.logsumexp, np.logaddexp(first, logarithm), rtol=1e-5)
    x = normal((5, 9), dtype)
    result = backend.call("softmax", x, state=sf.SoftmaxState(sf.logsumexp(x), 1))
    np.testing.assert_allclose(result, sf.softmax(x), rtol=1e-5)


def test_a_logsumexp_of_minus_infinity_is_the_empty_state(best_device):
    torch = pytest.importorskip("torch")
    total = torch.tensor([-np.inf, 0], device=best_device, requires_grad=True)
    out = torch.tensor([[np.nan, np.nan], [1, 2]], device=best_device)
    merged, state = sf.merge_outputs([(out, sf.SoftmaxState(total, 1))] * 2)
    assert merged.tolist() == [[0, 0], [1, 2]]
    assert state.sum.tolist() == [0, 2]
    assert torch.autograd.grad(merged.sum() + state.logsumexp[1], total)[0].tolist() == [0, 1]


def merged_outputs(x, state_of):
    halves = x.split(3, -1)
    return sf.merge_outputs([(each.softmax(-1) @ each.T, state_of(each)) for each in halves])[0]


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x, state_of: state_of(x).logsumexp, lambda x: x.logsumexp(-1)),
        (
            lambda x, state_of: sf.merge_states(map(state_of, x.split(3, -1))).logsumexp,
            lambda x: x.logsumexp(-1),
        ),
        (lambda x, state_of: sf.softmax(x, state=state_of(x)), lambda x: x.softmax(-1)),
        (lambda x, state_of: sf.log_softmax(x, state=state_of(x)), lambda x: x.log_softmax(-1)),
        (merged_outputs, lambda x: x.softmax(-1) @ x.T),
    ],
)
@pytest.mark.parametrize(
    "state_of",
    [
        lambda x: sf.SoftmaxState(x.logsumexp(-1), 1),
        lambda x: sf.SoftmaxState(x.amax(-1), (x - x.amax(-1, keepdim=True)).exp().sum(-1)),
    ],
    ids=["logsumexp", "max and sum"],
)
def test_the_gradient_reaches_both_halves(best_device, ours, plain, state_of):
    torch = pytest.importorskip("torch")
    x = torch.tensor(normal((4, 5), np.float64, spread=1), device=best_device, requires_grad=True)
    results = ours(x, state_of), plain(x)
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each.sin().sum(), x)) for each in results]
    )
