"""Scores keep their order where an option overflows them, or rounds them together."""

import numpy as np
import pytest

import softfuse as sf
from reference import DTYPES

torch = pytest.importorskip("torch")

LENGTHS = [3, 300, 20_000]


def row_of(length, dtype):
    """Its second entry is the largest."""
    x = np.full((2, length), -5, dtype)
    x[:, :3] = [10, 30, 20]
    return x


def overflowing_options(dtype):
    tiny = 1e-308 if dtype == np.float64 else 1e-38
    kind = np.float64 if dtype == np.float64 else np.float32
    return [
        {"temperature": tiny},
        {"temperature": 5e-324},
        {"temperature": np.array([tiny, np.finfo(kind).smallest_subnormal], kind)},
        {"scale": 1 / tiny},
        {"scale": 1e300, "temperature": 1e200},
        {"softcap": 50.0, "temperature": tiny, "lengths": np.array([3, 3])},
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", LENGTHS)
def test_the_largest_score_takes_all_of_the_weight(backend, dtype, length):
    x = row_of(length, dtype)
    expected = (x == 30).astype(np.float64)
    identity = np.eye(length, 3, dtype=dtype)
    features = np.ones((2, 1), dtype), x[:1].T
    for options in overflowing_options(dtype):

        def call(operation, *arguments, options=options, **others):
            return backend.call(operation, *arguments, **options, **others)

        state = call("softmax_state", x)
        for result in (
            call("softmax", x),
            call("softmax", x, state=state),
            np.exp(call("log_softmax", x)),
            call("linear_softmax", *features),
            call("softmax_matmul", x, identity),
            call("attention", *features, identity),
        ):
            np.testing.assert_array_equal(result, expected[:, : result.shape[1]], str(options))
        for values, indices in (
            call("softmax_topk", x, 3),
            call("linear_softmax_topk", *features, 3),
        ):
            assert (values.tolist(), indices.tolist()) == ([[1, 0, 0]] * 2, [[1, 2, 0]] * 2)
        target = np.array([1, 2])
        for losses in (
            call("cross_entropy", x, target, reduction="none"),
            -call("linear_token_logprobs", *features, target),
        ):
            assert losses[0] == 0
            assert losses[1] > 1e30


@pytest.mark.parametrize("length", LENGTHS)
def test_an_extreme_number_tells_neighbouring_floats_apart(backend, length):
    x = row_of(length, np.float32)
    x[:, 2] = np.nextafter(np.float32(30), 0)
    np.testing.assert_array_equal(backend.call("softmax", x, temperature=1e-38), x == 30)
    logs = backend.call("log_softmax", x, temperature=1e-38)
    np.testing.assert_allclose(logs[0, :3], [-np.inf, 0, (float(x[0, 2]) - 30) * 1e38], 1e-6)


def test_the_gradient_goes_to_the_largest_score_too(device):
    a = torch.tensor([[10.0, 30.0, 20.0]], device=device)
    v = torch.eye(3, device=device, requires_grad=True)
    for temperature in (1e-38, torch.full((1,), 1e-38, device=device)):
        for out in (
            sf.softmax_matmul(a, v, temperature=temperature),
            sf.attention(a[:, :1], a.T, v, temperature=temperature),
        ):
            assert torch.autograd.grad(out.sum(), v)[0].tolist() == [[0] * 3, [1] * 3, [0] * 3]


def neighbours(length):
    """Consecutive float32 numbers below 16, shuffled. Most factors round some of them together."""
    ranks = np.random.default_rng(length).permutation(length).astype(np.int32)
    return (np.float32(16).view(np.int32) - 1 - ranks).view(np.float32)[None], np.argsort(ranks)


def tying_options(length):
    return [
        {"temperature": 0.7},
        {"temperature": np.float32([0.7])},
        {"scale": 0.3},
        {"softcap": 0.5},
        {"scale": 1e-44, "mask": np.ones(length, bool)},
        {"temperature": 0.7, "mask": np.zeros(length, np.float32)},
    ]


def test_scaling_makes_no_tie(backend):
    x = np.float32([15.999998, 15.999999])
    assert backend.call("softmax_topk", x, 1, temperature=0.7)[1].tolist() == [1]


@pytest.mark.parametrize("length", [16, 300, 20_000])
def test_top_k_ranks_exact_scores(backend, length):
    x, order = neighbours(length)
    layer = np.ones((1, 1), np.float32), np.zeros((length, 1), np.float32)
    for k in (16, min(length, 100)):
        expected = order[:k].tolist()
        for options in tying_options(length):
            assert backend.call("softmax_topk", x, k, **options)[1].tolist() == [expected]
            found = backend.call("linear_softmax_topk", *layer, k, x[0], **options)[1]
            assert found.tolist() == [expected]
        assert backend.call("softmax_topk", -x, k, scale=-0.3)[1].tolist() == [expected]
        added = np.ones(length, np.float32)
        assert backend.call("softmax_topk", x, k, scale=0.3, mask=added)[1].tolist() == [expected]


@pytest.mark.parametrize("length", [16, 20_000])
def test_the_gradient_finds_entries_whose_scores_round_together(device, length):
    x = torch.from_numpy(neighbours(length)[0]).to(device).requires_grad_()
    upstream = torch.linspace(-1, 1, 16, device=device)[None]
    mask = torch.ones(length, device=device)
    for options in ({"temperature": 0.7}, {"scale": -0.3}, {"scale": 0.3, "mask": mask}):
        values, indices = sf.softmax_topk(x, 16, log=True, **options)
        [found] = torch.autograd.grad(values, x, upstream)
        slope = options.get("scale", 1) / options.get("temperature", 1)
        torch.testing.assert_close(found, torch.zeros_like(x).scatter(1, indices, upstream * slope))
