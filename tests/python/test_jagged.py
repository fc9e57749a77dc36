"""A jagged tensor gives what each of its sequences gives alone."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import randn  # noqa: E402

SIZES = [3, 0, 7, 1]


def jagged(values, sizes=SIZES):
    offsets = torch.tensor([0, *sizes], device=values.device).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def assert_same(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    upstream = torch.rand_like(expected)
    gradients = [torch.autograd.grad(each, leaves, upstream) for each in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("function", [sf.softmax, sf.log_softmax])
@pytest.mark.parametrize("dim", [1, 2, -1])
@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "softcap": 2.0, "lengths": 2}], ids=str)
def test_softmax(best_device, function, dim, options):
    values = randn((11, 4, 5), best_device)
    x = jagged(values)
    result = function(x, dim, **options)
    alone = [function(each[None], dim, **options)[0] for each in values.split(SIZES)]
    assert result.shape == x.shape
    assert_same(result.values(), torch.cat(alone), values)


def test_a_ragged_axis_that_has_been_moved():
    values = randn((11, 4, 5), "cpu")
    x = jagged(values)
    for dim, before in [(1, 2), (2, 1), (3, 3)]:
        found = sf.softmax(x.transpose(1, 2), dim).transpose(1, 2)
        assert_same(found.values(), sf.softmax(x, before).values(), values)


def attend(q, k, v, **options):
    return sf.attention(*[each.transpose(1, 2) for each in (q, k, v)], **options).transpose(1, 2)


@pytest.mark.parametrize(
    ("of_keys", "options"),
    [(SIZES, {"causal": True}), ([5, 2, 1, 3], {}), ([5, 2, 1, 3], {"causal": "lower_right"})],
    ids=str,
)
def test_attention(best_device, of_keys, options):
    leaves = [randn((11, heads, 8), best_device, seed=seed) for seed, heads in enumerate((4, 2, 2))]
    sinks = randn(4, best_device)
    q = jagged(leaves[0])
    offsets = (q if of_keys is SIZES else jagged(leaves[1], of_keys)).offsets()
    k, v = torch.nested.nested_tensor_from_jagged(leaves[1], offsets), jagged(leaves[2], of_keys)
    result = attend(q, k, v, sinks=sinks, **options)
    parts = zip(leaves[0].split(SIZES), *[each.split(of_keys) for each in leaves[1:]], strict=True)
    alone = [attend(*[each[None] for each in part], sinks=sinks, **options)[0] for part in parts]
    assert result.shape == q.shape
    assert_same(result.values(), torch.cat(alone), [*leaves, sinks])


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1, 1)}], ids=str)
def test_equal_offsets_need_not_be_one_tensor(best_device, options):
    values = randn((11, 2, 8), best_device)
    q, k = jagged(values), jagged(values)
    assert attend(q, k, k, **options).values().equal(attend(q, q, q, **options).values())


def test_attention_gives_its_state():
    x = jagged(randn((11, 2, 8), "cpu")).transpose(1, 2)
    _, state = sf.attention(x, x, x, return_state=True)
    expected = [(each @ each.mT / 8**0.5).logsumexp(-1) for each in x.unbind()]
    torch.testing.assert_close(state.logsumexp.values(), torch.cat(expected, 1))


def test_one_graph():
    def function(x):
        return sf.softmax(attend(x, x, x, causal=True), -1).values()

    values = randn((11, 2, 8), "cpu")
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(compiled(jagged(values)), function(jagged(values)), values)


def test_what_has_no_meaning_is_refused():
    x = jagged(torch.ones(11, 2, 4))
    heads_first = x.transpose(1, 2)
    other = jagged(torch.ones(11, 2, 4), [1, 2, 3, 5]).transpose(1, 2)
    fewer = jagged(torch.ones(11, 2, 4), [5, 6]).transpose(1, 2)
    holes = torch.nested.narrow(torch.ones(2, 5, 4), 1, 0, torch.tensor([2, 3]), torch.jagged)
    for error, message, function in [
        (ValueError, "dim is 0; expected one axis", lambda: sf.softmax(x, 0)),
        (ValueError, "dim is None; expected one axis", lambda: sf.softmax(x, None)),
        (ValueError, "got causal", lambda: sf.softmax(x, causal="upper_left")),
        (TypeError, "got the array mask", lambda: sf.softmax(x, mask=torch.ones(4))),
        (TypeError, "x has holes", lambda: sf.softmax(holes)),
        (TypeError, "logsumexp: got a jagged tensor", lambda: sf.logsumexp(x)),
        (ValueError, r"expected \(batch, heads, ragged, size\)", lambda: sf.attention(x, x, x)),
        (ValueError, "different offsets", lambda: sf.attention(heads_first, heads_first, other)),
        (ValueError, "ambiguous", lambda: sf.attention(heads_first, other, other, causal=True)),
        (ValueError, "q has 4 sequences and k has 2", lambda: sf.attention(other, fewer, fewer)),
        (TypeError, "k is dense", lambda: sf.attention(heads_first, *torch.ones(2, 4, 2, 3, 4))),
    ]:
        with pytest.raises(error, match=message):
            function()
