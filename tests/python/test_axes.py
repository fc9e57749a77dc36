"""`dim` and `axis` in the operations whose kernels work along the last axis."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal

X = normal((3, 4, 5))


@pytest.mark.parametrize("name", ["dim", "axis"])
@pytest.mark.parametrize("axis", [-1, 2, 0, np.int64(1), -2])
def test_any_axis(backend, name, axis):
    options = {"mask": normal((4, 1), seed=1), "temperature": abs(X).sum(axis)}
    logs = sf.log_softmax(X, axis, **options)
    order = np.argsort(-logs, axis, kind="stable").take([0, 1], axis)
    values, indices = backend.call("softmax_topk", X, 2, log=True, **{name: axis}, **options)
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_allclose(values, np.take_along_axis(logs, order, axis), rtol=1e-5)
    chosen = backend.call("token_logprobs", X, order.take(1, axis), **{name: axis}, **options)
    np.testing.assert_allclose(chosen, values.take(1, axis), rtol=1e-5)


def test_top_k_of_tensors_is_pytorchs(best_device):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, device=best_device, requires_grad=True)
    compiled = torch.compile(sf.softmax_topk, backend="eager", fullgraph=True)
    for function in (sf.softmax_topk, compiled):
        ours, theirs = function(x, 2, 1, mask=x[0, 0]), (x + x[0, 0]).softmax(1).topk(2, 1)
        torch.testing.assert_close(tuple(ours), tuple(theirs))
        assert ours.values.is_contiguous()
        torch.testing.assert_close(
            *[torch.autograd.grad(each[0].sum(), x) for each in (ours, theirs)]
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 3}, IndexError, r"dim is 3; expected -3 to 2 for shape \(3, 4, 5\)"),
        ({"dim": None}, TypeError, "dim is of type NoneType; expected an integer"),
        ({"dim": 0, "axis": 1}, TypeError, "got dim=0 and axis=1"),
        ({"dim": 1, "causal": "upper_left"}, ValueError, "dim is 1; expected the last axis"),
        ({"dim": 0, "mask": X[:2]}, ValueError, r"mask has shape \(2, 4, 5\)"),
    ],
)
def test_mistakes_are_named(options, error, message):
    for operation in (sf.softmax_topk, sf.token_logprobs):
        with pytest.raises(error, match=f"{operation.__name__}: {message}"):
            operation(X, 1, **options)
