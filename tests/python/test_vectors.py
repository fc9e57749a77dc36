"""Vectors in `softmax_matmul`, which treats them as `matmul` does."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal

SHAPES = [((6,), (6,)), ((6,), (6, 3)), ((6,), (2, 6, 3)), ((4, 6), (6,)), ((2, 4, 6), (6,))]
CLOSE = {"rtol": 1e-5, "atol": 1e-5, "strict": True}


@pytest.mark.parametrize(("of_a", "of_v"), SHAPES)
def test_results_states_and_out(backend, of_a, of_v):
    a, v = normal(of_a), normal(of_v, seed=1)
    options = {"mask": np.arange(6) != 1, "lengths": 5, "temperature": 2, "dropout": 0}
    expected = sf.softmax(a, **options) @ v
    result, state = backend.call("softmax_matmul", a, v, return_state=True, **options)
    np.testing.assert_allclose(result, expected, **CLOSE)
    assert state.max.shape == of_a[:-1] + of_v[:-2]
    out = backend.call("softmax_matmul", a, v, out=np.empty_like(expected), **options)
    np.testing.assert_allclose(out, expected, **CLOSE)


def test_options_go_by_the_scores_of_a_vector(backend):
    a, v, mask = normal(6), normal((2, 6, 3), seed=1), normal((2, 6), seed=2)
    options = {"mask": mask, "lengths": np.array([3, 5]), "temperature": [1, 2]}
    options |= {"dropout": 0.25, "seed": 1}
    expected = np.einsum("bn,bnd->bd", sf.softmax(np.stack([a, a]), **options), v)
    np.testing.assert_allclose(backend.call("softmax_matmul", a, v, **options), expected, **CLOSE)


@pytest.mark.parametrize(("of_a", "of_v"), SHAPES)
def test_pieces_merge_and_have_gradients(best_device, of_a, of_v):
    torch = pytest.importorskip("torch")
    a, v = (
        torch.tensor(normal(shape, np.float64, seed=seed), device=best_device, requires_grad=True)
        for seed, shape in enumerate((of_a, of_v))
    )
    pieces = zip(a.split(4, -1), v.split(4, -min(v.ndim, 2)), strict=True)
    merged, _ = sf.merge_outputs([sf.softmax_matmul(*each, return_state=True) for each in pieces])
    results = merged, a.softmax(-1) @ v
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each.sin().sum(), (a, v))) for each in results]
    )


def test_mistakes_are_named():
    a, v = normal(6), normal((6, 3))
    with pytest.raises(ValueError, match=r"a is a vector; expected \(\.\.\., m, n\) with causal"):
        sf.softmax_matmul(a, v, causal="upper_left")
    with pytest.raises(ValueError, match=r"out has shape \(1, 3\); expected 1 axes"):
        sf.softmax_matmul(a, v, out=np.empty((1, 3), np.float32))
    with pytest.raises(ValueError, match="softmax_matmul: v has shape"):
        sf.softmax_matmul(a, a[:5])
