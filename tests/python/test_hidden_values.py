"""What a masking option hides reaches no result and no gradient, wherever the tiles' edges lie."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import heads, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
two_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
NAN, INF = torch.nan, torch.inf


def with_gradients(function, operands, upstream=None, **options):
    leaves = [each.detach().clone().requires_grad_() for each in operands]
    out = function(*leaves, **options)
    if upstream is None:
        upstream = randn(out.shape, out.device, out.dtype, seed=9, grad=False)
    return out, *torch.autograd.grad(out, leaves, upstream)


def assert_alike(found, clean):
    """Spoiled rows are computed again, and so round otherwise."""
    for own, expected in zip(found, clean, strict=True):
        eps = torch.finfo(own.dtype).eps * (2 if own.itemsize == 2 else 16)
        assert (own.double() - expected.double()).norm() <= eps * expected.double().norm()


@every_type
@pytest.mark.parametrize("key", [0, 270, 294])
def test_a_value_just_outside_a_window(device, dtype, key):
    q, k, v = (each.detach() for each in heads(device, dtype, 1, 300, 64))
    options = {"causal": "lower_right", "window": (4, 0)}
    clean = sf.attention(q, k, v, **options), sf.softmax_matmul(q @ k.mT, v, **options)
    v[:, key] = NAN
    found = sf.attention(q, k, v, **options), sf.softmax_matmul(q @ k.mT, v, **options)
    assert_alike(found, clean)


def padding_options(device, dtype, hidden):
    added = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -INF)
    return [
        {"mask": ~hidden},
        {"mask": added, "causal": "lower_right"},
        {"mask": ~hidden, "softcap": 5.0, "dropout": 0.25, "seed": 3},
        {"mask": ~hidden, "temperature": 0.7},
    ]


@every_type
@pytest.mark.parametrize(
    ("m", "n", "size", "width"), [(70, 200, 64, 64), (20, 130, 136, 200), (2, 9000, 8, 5)]
)
def test_keys_that_a_mask_hides_may_hold_anything(device, dtype, m, n, size, width):
    q, k, v = (each.detach() for each in heads(device, dtype, m, n, size, width, (2,), (1,)))
    hidden = torch.arange(n, device=device) % 29 < 3
    garbage = torch.tensor([NAN, INF, -INF], dtype=dtype, device=device).repeat(n)[:n, None]
    spoiled_k, spoiled_v = (torch.where(hidden[:, None], garbage, each) for each in (k, v))
    a = q @ k.mT / size**0.5
    sinks = randn((2,), device, grad=False)
    for options in padding_options(device, dtype, hidden):
        assert_alike(
            with_gradients(sf.softmax_matmul, (a, spoiled_v), **options),
            with_gradients(sf.softmax_matmul, (a, v), **options),
        )
        options["sinks"] = sinks if "softcap" in options else None
        assert_alike(
            with_gradients(sf.attention, (q, spoiled_k, spoiled_v), **options),
            with_gradients(sf.attention, (q, k, v), **options),
        )


@two_types
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("q_heads", [(2,), (1,)], ids=["own queries", "shared queries"])
def test_a_token_of_nan_reaches_only_the_queries_that_see_it(device, dtype, operand, q_heads):
    operands = [each.detach() for each in heads(device, dtype, 200, 200, 64, 64, q_heads, (2,))]
    options = {"causal": True, "window": (20, 0)}
    clean = with_gradients(sf.attention, operands, **options)
    operands[operand][:, 100] = NAN
    out, of_q, of_k, _ = with_gradients(sf.attention, operands, **options)
    tokens = torch.arange(200, device=device)
    sees = (tokens >= 100) & (tokens <= 120)
    is_seen_with_it = (tokens >= 80) & (tokens <= 120)
    assert out[:, sees].isnan().all()
    assert of_q[:, sees].isnan().all()
    assert_alike(
        (out[:, ~sees], of_q[:, ~sees], of_k[:, ~is_seen_with_it]),
        (clean[0][:, ~sees], clean[1][:, ~sees], clean[2][:, ~is_seen_with_it]),
    )


@two_types
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_bad_upstream_reaches_only_the_keys_that_its_row_sees(device, dtype, bad):
    q, k, v = (each.detach() for each in heads(device, dtype, 200, 200, 64))
    upstream = torch.ones_like(v)
    upstream[:, 100, 7] = bad
    expected = [[head, key] for head in range(2) for key in range(80, 101)]
    for function, operands in ((sf.attention, (q, k, v)), (sf.softmax_matmul, (q @ k.mT / 8, v))):
        of_v = with_gradients(function, operands, upstream, causal=True, window=(20, 0))[-1]
        assert (~of_v.isfinite()).any(-1).nonzero().tolist() == expected


@every_type
@pytest.mark.parametrize("length", [5, 200, 3001, 300_001])
@pytest.mark.parametrize("cause", ["score", "infinity", "upstream"])
@pytest.mark.parametrize("function", [sf.softmax, sf.log_softmax], ids=["softmax", "log_softmax"])
def test_a_hidden_entry_of_a_row_of_nan_has_no_gradient(device, dtype, length, cause, function):
    x = randn((3, length), device, dtype, grad=False)
    upstream = torch.ones_like(x)
    (upstream if cause == "upstream" else x)[1, 1] = INF if cause == "infinity" else NAN
    entries = torch.arange(length, device=device)
    keep = entries % 3 == 1
    added = torch.zeros_like(x).masked_fill(~keep, -INF)
    for options, hidden in (
        ({"mask": keep}, ~keep),
        ({"mask": added}, ~keep),
        ({"lengths": 3}, entries >= 3),
    ):
        for lay_out in (lambda each: each, lambda each: each.T.contiguous().T):
            of_x = with_gradients(function, [lay_out(x)], lay_out(upstream), **options)[1]
            assert not of_x[:, hidden].any()
            assert of_x[1, ~hidden].isnan().all()
            assert of_x[::2].isfinite().all()
    of_mask = with_gradients(lambda mask: function(x, mask=mask), [added], upstream)[1]
    assert not of_mask[:, ~keep].any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **o: sf.softmax(x, softcap=9.0, **o),
        lambda x, **o: sf.softmax(x, state=sf.softmax_state(x, **o), **o),
        lambda x, **o: sf.logsumexp(x, **o),
        lambda x, **o: sf.softmax_topk(x, 2, **o).values,
        lambda x, **o: sf.cross_entropy(x, [1] * 40, label_smoothing=0.1, **o),
        lambda x, **o: sum(sf.token_logprobs(x, [1] * 40, entropy=True, **o)),
        lambda x, **o: sf.softmax_matmul(x, x.new_ones(9, 8), **o),
        lambda x, **o: sf.linear_softmax(x.new_ones(40, 8), x.new_ones(9, 8), residual=x, **o),
    ],
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_same_holds_in_every_operation(device, call, create_graph):
    x = randn((40, 9), device, grad=False)
    x[0, 1] = NAN
    keep = torch.arange(9, device=device) % 3 != 0
    out = call(x.requires_grad_(), mask=keep)
    [of_x] = torch.autograd.grad(out, x, torch.ones_like(out), create_graph=create_graph)
    assert not of_x[:, ~keep].any()
    assert of_x[0, keep].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("m", "n", "width"), [(1, 4096, 1), (130, 600, 64), (2, 40_000, 8)])
def test_large_values_do_not_overflow_before_they_are_normalised(device, dtype, m, n, width):
    q, k, v = (each.detach() for each in heads(device, dtype, m, n, 64, width, (1,)))
    q /= 8
    size = 2.0 ** (1020 if dtype == torch.float64 else 124)
    v = v.abs().clamp(max=7)
    for function, operands in ((sf.attention, (q, k)), (sf.softmax_matmul, (q @ k.mT / 8,))):
        scores = operands[0].double() @ k.double().mT / 8 if len(operands) == 2 else operands[0]
        # Some PyTorch versions add a long float64 product in order, and so lose digits.
        exact = (scores.double().softmax(-1)[..., None] * v.double()[:, None]).sum(-2)
        assert_alike([function(*operands, v * size) / size], [exact])


def test_the_mean_of_equal_large_values(device):
    values = torch.full((4096, 1), 1e35, device=device)
    mean = sf.softmax_matmul(torch.zeros(1, 4096, device=device), values)
    torch.testing.assert_close(mean, values[:1], rtol=1e-6, atol=0)
