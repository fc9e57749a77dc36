"""With batch_invariant=True, a sequence or a row gets the bits that it gets alone."""

import functools
import math

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from caches import dense, expected_apart, in_pages, packed  # noqa: E402
from unfused import assert_near, head, randn  # noqa: E402

two_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
attend = functools.partial(sf.attention, causal="lower_right", batch_invariant=True)

COUNTS, LENGTHS = [1, 150, 1, 5, 390, 1, 30], [5000, 700, 30, 1100, 390, 601, 45]
OPTIONS = [{}, {"window": (200, 0), "softcap": 4.0}, {"scale": 1.0}]


def sequences(device, dtype, options):
    q, k, v = dense(device, dtype, LENGTHS, max(COUNTS))
    if "scale" in options:  # Large scores make a kernel round otherwise.
        q[1::2] *= 50
    return q, k, v


@two_types
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_paged_attention(device, dtype, options):
    q, k, v = sequences(device, dtype, options)
    (tokens, offsets), (pools, paged) = packed(q, COUNTS, 3), in_pages(k, v, LENGTHS, 16)
    together = attend(tokens, *pools, cu_seqlens=offsets, **paged, **options)
    expected = expected_apart(q, k, v, COUNTS, LENGTHS, causal="lower_right", **options)
    if "scale" not in options:  # Those scores magnify their own rounding.
        assert_near([together[:, 3:]], [expected])
    for i, (count, length) in enumerate(zip(COUNTS, LENGTHS, strict=True)):
        for page_size in (1, 24, 256):
            pools, paged = in_pages(
                k[i, None, :, :length], v[i, None, :, :length], [length], page_size
            )
            alone = attend(q[i, None, :, :count], *pools, **paged, **options)
            assert torch.equal(alone[0], together[:, offsets[i] : offsets[i + 1]]), (i, page_size)


@two_types
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_packed_attention(device, dtype, options):
    q, k, v = sequences(device, dtype, options)
    v[2] = math.nan
    (tokens, offsets), (keys, of_keys) = packed(q, COUNTS), packed(k, LENGTHS, 7)
    values, _ = packed(v, LENGTHS, 7)
    together = attend(tokens, keys, values, cu_seqlens=offsets, cu_seqlens_k=of_keys, **options)
    for i, (count, length) in enumerate(zip(COUNTS, LENGTHS, strict=True)):
        alone = attend(q[i, :, :count], k[i, :, :length], v[i, :, :length], **options)
        own = together[:, offsets[i] : offsets[i + 1]]
        torch.testing.assert_close(own, alone, rtol=0, atol=0, equal_nan=True)


@two_types
@pytest.mark.parametrize("queries", [1, 4, 130])
@pytest.mark.parametrize("has_mask", [False, True])
def test_dense_attention(device, dtype, queries, has_mask):
    lengths = [3000, 50, 700] * 4
    q, k, v = dense(device, dtype, lengths, queries, size=32)
    mask = randn((queries, 3000), device) > -1
    filled = torch.tensor(lengths, device=device)[:, None, None]
    together = attend(q, k, v, lengths=filled, mask=mask if has_mask else None)
    for i, length in enumerate(lengths[:3]):
        own = mask[:, :length] if has_mask else None
        assert torch.equal(together[i], attend(q[i], k[i, :, :length], v[i, :, :length], mask=own))


@two_types
@pytest.mark.parametrize("length", [1, 5, 70])
def test_a_prompt_that_is_padded_on_the_right(device, dtype, length):
    q, k, v = dense(device, dtype, [300], 300)
    q[:, :, length:] *= 1000
    alone, *padded = (
        attend(q[:, :, :n], k[:, :, :n], v[:, :, :n], causal=True)[:, :, :length]
        for n in (length, 80, 300)
    )
    assert all(torch.equal(each, alone) for each in padded)


@two_types
def test_attention_keeps_its_gradients(device, dtype):
    operands = [each[0].requires_grad_() for each in dense(device, dtype, [200], 200)]
    options = {"cu_seqlens": [0, 2, 70, 200], "causal": True}
    found, expected = (
        torch.autograd.grad(sf.attention(*operands, **options, **more).square().sum(), operands)
        for more in ({"batch_invariant": True}, {})
    )
    assert_near(found, expected)


def test_dropout_is_refused():
    x = torch.ones(2, 4, 8)
    with pytest.raises(ValueError, match="dropout is given with batch_invariant"):
        attend(x, x, x, dropout=0.1)


def assert_same_in_any_batch(function, rows):
    """`function` takes a slice of the rows, and returns arrays with a row for each."""
    whole = function(slice(rows))
    for some in (slice(3, 4), slice(1, 8), slice(50, 90), slice(rows - 270, rows)):
        for own, all_rows in zip(function(some), whole, strict=True):
            assert torch.equal(own, all_rows[some]), some


LAYERS = [(256, 9001), (50, 77), (2048, 1024)]


@two_types
@pytest.mark.parametrize(("features", "classes"), LAYERS)
@pytest.mark.parametrize("more", ["nothing", "bias", "targets"])
def test_linear_token_logprobs(device, dtype, features, classes, more):
    x, weight, target, bias = (
        each.detach() for each in head(device, dtype, (600,), features, classes)
    )
    target = torch.stack([target, target.flip(0)], -1) if more == "targets" else target
    options = {"bias": bias, "softcap": 9.0} if more == "bias" else {}

    def logprobs(some, batch_invariant=True):
        return sf.linear_token_logprobs(
            x[some], weight, target[some], entropy=True, batch_invariant=batch_invariant, **options
        )

    assert_same_in_any_batch(logprobs, 600)
    torch.testing.assert_close(logprobs(slice(9)), logprobs(slice(9), False), rtol=1e-5, atol=1e-5)


@two_types
@pytest.mark.parametrize(("features", "classes"), LAYERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 20}, {"top_p": 0.9, "logprobs": "filtered"}, {"logprobs": "raw"}],
    ids=str,
)
def test_linear_sample(device, dtype, features, classes, options):
    x, weight, _, _ = (each.detach() for each in head(device, dtype, (600,), features, classes))
    seeds = torch.arange(600, device=device)

    def draw(some):
        found = sf.linear_sample(x[some], weight, seed=seeds[some], batch_invariant=True, **options)
        return [each for each in found if each is not None]

    assert_same_in_any_batch(draw, 600)
