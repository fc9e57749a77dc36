"""Results for pieces of the keys merge into the whole row's, with their gradients."""

import itertools

import numpy as np
import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

import unfused  # noqa: E402
from unfused import randn  # noqa: E402


def in_pieces(a, v, count, **options):
    total = a.shape[-1]
    edges = np.linspace(0, total, count + 1).astype(int).tolist()
    return sf.merge_outputs(
        sf.softmax_matmul(
            a[..., first:last],
            v[..., first:last, :],
            piece=(first, total),
            return_state=True,
            **options,
        )
        for first, last in itertools.pairwise(edges)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 2, 5, 6, 9, 10, 14, 45])
def test_pieces_give_the_whole(device, dtype, count):
    a, v = randn((2, 43, 40), device, dtype), randn((40, 21), device, dtype, seed=1)
    options = {"causal": "lower_right", "dropout": 0.2, "seed": 3}
    upstream = randn((2, 43, 21), device, dtype, seed=2, grad=False)

    def with_gradients(out, total):
        loss = (out * upstream).sum() + total[:, 3:].sum()
        return out, total[:, 3:], *torch.autograd.grad(loss, (a, v))

    out, state = in_pieces(a, v, count, **options)
    exact = unfused.softmax_matmul(a.double(), v.double(), **options)
    expected = with_gradients(exact, unfused.logsumexp(a.double(), causal="lower_right"))
    for own, wanted in zip(with_gradients(out, state.logsumexp), expected, strict=True):
        bound = torch.finfo(own.dtype).eps * (2 if own.itemsize == 2 else 8)
        assert (own.double() - wanted).norm() <= bound * wanted.norm()
    assert not out[:, :3].any()
    with torch.no_grad():
        torch.testing.assert_close(in_pieces(a, v, count, **options), (out, state), rtol=0, atol=0)


def test_gradcheck(best_device):
    def merged(outs, sums):
        states = map(sf.SoftmaxState, maxima, sums)
        out, state = sf.merge_outputs(zip(outs, states, strict=True))
        return out, state.sum

    maxima = randn((3, 4), best_device, torch.float64, grad=False)
    sums = (1 + maxima.flip(0).abs()).requires_grad_()
    assert torch.autograd.gradcheck(merged, (randn((3, 4, 5), best_device, torch.float64), sums))


def test_an_empty_part_counts_for_nothing(device):
    """Without a masking option, a piece of -inf has the result NaN."""
    a, v = randn((2, 16), device, grad=False), randn((16, 8), device, seed=1)
    a[0, :8] = -torch.inf
    out, _ = in_pieces(a.requires_grad_(), v, 2)
    whole = sf.softmax_matmul(a, v)
    torch.testing.assert_close(out, whole)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (a, v)) for each in (out, whole)))

    nothing = (torch.full_like(out, torch.nan), sf.SoftmaxState(-torch.inf, 0))
    out, state = sf.merge_outputs([nothing, nothing])
    assert not out.any()
    assert [half.tolist() for half in state] == [[-torch.inf] * 2, [0, 0]]


def test_nan_stays_in_its_row(device):
    a, v = randn((3, 16), device, grad=False), randn((16, 8), device, grad=False)
    a[1, 12] = torch.nan
    out, state = in_pieces(a, v, 2)
    assert out.isnan().all(-1).tolist() == state.sum.isnan().tolist() == [False, True, False]


def test_the_types_do_not_depend_on_autograd():
    for grad in (False, True):
        part = randn((2, 3), "cpu", torch.float64, grad=grad), sf.SoftmaxState(*torch.ones(2, 2))
        out, state = sf.merge_outputs([part, part])
        assert {out.dtype, state.max.dtype, state.sum.dtype} == {torch.float64}


def test_numpy_parts_of_any_strides():
    outs = np.arange(24.0).reshape(2, 4, 3).transpose(0, 2, 1)[:, ::-1]
    out, state = sf.merge_outputs([(outs[0], (0.0, 3.0)), (outs[1], (np.zeros(3), np.ones(3)))])
    np.testing.assert_allclose(out, 0.75 * outs[0] + 0.25 * outs[1])
    assert state.sum.tolist() == [4] * 3


OUT, STATE = np.zeros((2, 3), np.float32), sf.SoftmaxState(*np.ones((2, 2), np.float32))


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([], ValueError, "parts is empty"),
        (3, TypeError, "parts is of type int"),
        ([OUT], TypeError, "a part is of type numpy.ndarray; expected a pair"),
        ([(OUT, OUT)], TypeError, "state is of type numpy.ndarray"),
        ([(np.float32(1), (np.zeros(2), np.ones(2)))], ValueError, "out is 0-d"),
        ([(OUT, STATE), (OUT[:, :2], STATE)], ValueError, r"a part has shape \(2, 2\); expected"),
        ([(OUT, STATE), (OUT.astype(np.float16), STATE)], TypeError, "a part has type float16"),
        ([(OUT.T, STATE)], ValueError, r"has shape \(2,\); expected \(3,\)"),
        ([(OUT, STATE), (torch.zeros(2, 3), STATE)], TypeError, "a part is of type torch.Tensor"),
    ],
)
def test_bad_arguments(parts, error, message):
    with pytest.raises(error, match=f"merge_outputs: .*{message}"):
        sf.merge_outputs(parts)
