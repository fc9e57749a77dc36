"""float32 heads of 129 to 256, which Hopper shares between the two blocks of a cluster."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from unfused import assert_accurate, assert_near, attention_step, heads, randn  # noqa: E402

every_size = pytest.mark.parametrize(("size", "width"), [(256, 256), (130, 250), (200, 129)])


@every_size
def test_work_that_is_split_or_takes_turns(cuda, size, width):
    for m, n, count, key_count in [(17, 33, 3, 3), (70, 5000, 2, 1), (3000, 40, 1, 1)]:
        operands = heads("cuda", torch.float32, m, n, size, width, (count,), (key_count,))
        assert_accurate("attention", *operands)
        assert_accurate("attention", *operands, causal="lower_right", window=(n // 2, None))


@every_size
def test_more_work_tiles_than_clusters_give_the_same_bits_every_time(cuda, size, width):
    operands = heads("cuda", torch.float32, 300, 300, size, width, (40,), (20,))
    upstream = randn((40, 300, width), "cuda", seed=5, grad=False)
    packed = {"cu_seqlens": torch.tensor([0, 5, 100, 100, 230], device="cuda")}
    for options in ({}, {"causal": True}, packed):
        assert_accurate("attention", *operands, **options)
        first, again = (attention_step(operands, upstream, **options) for _ in range(2))
        assert all(map(torch.equal, first, again))


@every_size
def test_gradients_that_take_a_mainloop_each(cuda, size, width):
    q, k, v = heads("cuda", torch.float32, 100, 72, size, width, (2, 6), (2, 1))
    assert_accurate("attention", q, k, randn((2, 3, 72, width), "cuda", seed=1))
    assert_accurate("attention", q, k, v, sinks=randn(6, "cuda", seed=9) + 5)
    for wanted in ("q", "k", "v", "qv"):
        operands = zip("qkv", (q, k, v), strict=True)
        own = (each.detach().requires_grad_(name in wanted) for name, each in operands)
        assert_accurate("attention", *own, causal="lower_right")


@every_size
def test_what_is_hidden_in_either_half_never_shows(cuda, size, width):
    keep = torch.arange(200, device="cuda") % 7 != 3
    upstream = randn((2, 90, width), "cuda", seed=5, grad=False)
    for operand, column in itertools.product((1, 2), (0, -1)):
        operands = [each.detach() for each in heads("cuda", torch.float32, 90, 200, size, width)]
        clean = attention_step(operands, upstream, mask=keep)
        operands[operand][:, 3::7, column] = torch.nan
        assert_near(attention_step(operands, upstream, mask=keep), clean)
