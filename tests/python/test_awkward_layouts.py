"""Short, sliced and transposed rows, for which CUDA has kernels or copies of their own."""

import functools
import itertools

import pytest

import softfuse as sf
from backends import sized

torch = pytest.importorskip("torch")

from unfused import assert_accurate, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def check_gradients(x, dim):
    target = x.argmin(dim).contiguous()
    target.view(-1)[::5] = -100
    for operation in ("softmax", "log_softmax", "logsumexp"):
        assert_accurate(operation, x, dim)
    assert_accurate("softmax", x, dim, scale=0.5)
    assert_accurate("cross_entropy", x, target, dim=dim, label_smoothing=0.1, reduction="sum")
    if dim == -1:
        assert_accurate("token_logprobs", x, target, entropy=True)


def swapped(x):
    return x.mT.contiguous().mT


@every_type
def test_gradients_of_short_rows(device, dtype):
    for length in [2, 3, 7, 8, 16, 17, 21, 32, 48, 61, 63, 64, 129, 255, 260, 513, 1025, 1150]:
        check_gradients(randn((sized(device, gpu=1000, cpu=100), length), device, dtype), -1)
    check_gradients(randn((sized(device, gpu=150_001, cpu=15_001), 5), device, dtype), -1)


def gradient_of(function, x, upstream):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, upstream)[0]


@every_type
@pytest.mark.parametrize("length", [3, 21, 60, 64, 132, 217, 509, 545, 1000, 1025, 1176, 4096])
def test_a_short_row_has_the_same_bits_in_a_small_batch_and_a_large_one(device, dtype, length):
    entries = sized(device, gpu=5_000_000, cpu=200_000)
    x, upstream = randn((2, entries // length, length), device, dtype, grad=False)
    for function in (sf.softmax, sf.log_softmax, functools.partial(sf.softmax, temperature=0.8)):
        whole, gradient = function(x), gradient_of(function, x, upstream)
        for rows in (slice(1), slice(3, 40), slice(-700, None)):
            assert function(x[rows]).equal(whole[rows])
            assert gradient_of(function, x[rows], upstream[rows]).equal(gradient[rows])


@every_type
@pytest.mark.parametrize("length", [131_136, 262_147, 500_001, 1_100_000])
def test_gradients_of_rows_that_a_cluster_takes_in_turns(device, dtype, length):
    x = randn((sized(device, gpu=3, cpu=1), length), device, dtype)
    assert_accurate("softmax", x)
    assert_accurate("log_softmax", x, lengths=length - 1000)


SIDE_BY_SIDE = [(2, 3, 2500), (2, 2, 2501), (3, 21, 600), (3, 21, 1203), (2, 150, 72)]
SIDE_BY_SIDE += [(1, 132, 1001), (1, 513, 35), (2, 4100, 40), (1, 2101, 251)]


@every_type
@pytest.mark.parametrize("shape", SIDE_BY_SIDE, ids=str)
def test_gradients_of_rows_side_by_side(device, dtype, shape):
    check_gradients(randn(shape, device, dtype), 1)


@every_type
@pytest.mark.parametrize(("start", "gap"), [(1, 0), (3, 5), (8, 3)])
def test_rows_side_by_side_ignore_their_neighbours(device, dtype, start, gap):
    x = randn((2, 45, start + 299 + gap), device, dtype, grad=False)
    x[..., :start] = x[..., start + 299 :] = torch.nan
    check_gradients(x[..., start : start + 299].requires_grad_(), 1)


@every_type
@pytest.mark.parametrize("length", [5, 8, 61, 64, 100, 128, 197, 264, 1000, 1025])
def test_sliced_rows_have_the_bits_of_dense_ones(device, dtype, length):
    for gap, start in itertools.product([1, 8, 64, length], [0, 1]):
        x = randn((300, length + gap), device, dtype, grad=False)
        sliced = x[:, start : start + length]
        dense, upstream = sliced.contiguous().requires_grad_(), sliced.flip(0)
        x[:, :start] = x[:, start + length :] = torch.nan
        for function in (sf.softmax, sf.log_softmax, sf.logsumexp):
            assert function(sliced).equal(function(dense))
        out = sf.softmax(dense)
        sliced.copy_(upstream)
        gradients = [
            torch.autograd.grad(out, dense, each, retain_graph=True)[0]
            for each in (sliced, upstream)
        ]
        assert torch.equal(*gradients)


@every_type
@pytest.mark.parametrize("shape", [(70, 16), (3, 2, 65, 129), (17, 5001), (16, 270_001)], ids=str)
def test_transposed_rows(device, dtype, shape):
    shape = sized(device, gpu=shape, cpu=(*shape[:-1], min(shape[-1], 17_001)))
    x = swapped(randn(shape, device, dtype, grad=False)).requires_grad_()
    assert sf.softmax(x).is_contiguous()
    assert_accurate("softmax", x, lengths=shape[-1] - 3)
    assert_accurate("cross_entropy", x, x.argmin(-1), dim=-1, reduction="sum")
    assert_accurate("log_softmax", x)
    assert_accurate("softmax", x, temperature=0.7)
    assert_accurate("log_softmax", x, scale=0.3, temperature=2.0)
    assert_accurate("softmax", x, scale=-1.0)

    def with_swapped_upstream(x):
        out = sf.softmax(x)
        out.register_hook(swapped)
        return out

    assert_accurate("softmax", x.detach().contiguous().requires_grad_(), ours=with_swapped_upstream)


@every_type
@pytest.mark.parametrize("length", [64, 264, 1000])
def test_many_rows_that_lie_far_apart(cuda, dtype, length):
    x = randn((5_000_000 // length, length + 72), "cuda", dtype, grad=False)
    x[:, length:] = torch.nan
    sliced = x[:, :length]
    target = sliced.argmin(-1)
    target[::5] = -100
    for function in (
        sf.softmax,
        sf.logsumexp,
        functools.partial(sf.log_softmax, temperature=0.8),
        functools.partial(sf.cross_entropy, target=target, reduction="none"),
    ):
        assert function(sliced).equal(function(sliced.contiguous()))


@every_type
@pytest.mark.parametrize("shape", [(1100, 1001), (3, 40, 9000)], ids=str)
def test_transposed_rows_that_are_copied_first(cuda, dtype, shape):
    x, teacher = randn((2, *shape), "cuda", dtype, grad=False)
    for options in ({}, {"temperature": 0.7, "top_k": 20}):
        tokens = [sf.sample(each, seed=3, **options).tokens for each in (x, swapped(x))]
        assert torch.equal(*tokens)
    student = swapped(x).requires_grad_()
    for own in (teacher, swapped(teacher)):
        assert_accurate("divergence", student, own, reduction="none")
    assert_accurate("divergence", x.requires_grad_(), swapped(teacher), beta=0.5, temperature=2.0)


@every_type
def test_transposed_rows_whose_scores_overflow_keep_their_order(device, dtype):
    x = swapped(randn((40, 1500), device, dtype, grad=False).clamp(max=5))
    x[:, 77], x[:, 1400] = 7, 6
    found = sf.softmax(x, scale=1e30, temperature=1e-30)
    assert found[:, 77].eq(1).all()
    assert found.count_nonzero() == len(x)


@every_type
def test_channels_last(device, dtype):
    x = randn((2, 21, 9, 10), device, dtype, grad=False).to(memory_format=torch.channels_last)
    check_gradients(x.requires_grad_(), 1)
