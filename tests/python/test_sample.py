"""sample draws from filtered_softmax, whatever else is in the batch."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal
from reference import BFLOAT16
from sampling import bitmask, follows, requests
from softfuse._operator import OPERATORS

FILTERS = [
    {},
    {"top_p": 0.9, "temperature": 0.8},
    {"top_p": 0.03},  # On a flat row, most draws run out of candidates.
    {"min_p": 0.05},
    {"min_p": 0.3, "top_p": 0.7},
    {"top_k": 50},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 1500, "top_p": 0.95, "joint": True},
]


def tokens_of(backend, x, **options):
    return backend.call("sample", x, **options)[0]


def repeated(row, count):
    return np.broadcast_to(row, (count, len(row)))


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize(("classes", "spread"), [(6, 1), (2100, 0), (2100, 0.3), (2100, 3)])
def test_the_draws_follow_the_filtered_softmax(backend, classes, spread, options):
    row = normal(classes, spread=spread)
    tokens = tokens_of(backend, repeated(row, 6000), seed=1, **options)
    assert follows(tokens, sf.filtered_softmax(row, **options))


@pytest.mark.parametrize(
    "bias", [{"temperature": 1.1}, {"top_p": 0.85}, {"top_p": 0.93}, {"top_k": 30}], ids=str
)
def test_the_chi_square_test_finds_a_biased_sampler(bias):
    row = normal(2100, spread=3)
    tokens = sf.sample(repeated(row, 6000), seed=1, **{"top_p": 0.9} | bias).tokens
    assert not follows(tokens, sf.filtered_softmax(row, top_p=0.9))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_neighbouring_seeds_and_positions_are_independent(backend, varied):
    row = normal(6, spread=0.5)
    options = {"seed": np.full(20_000, 7), varied: np.arange(20_000)}
    tokens = tokens_of(backend, repeated(row, 20_000), **options)
    assert follows(6 * tokens[::2] + tokens[1::2], np.outer(*[sf.softmax(row)] * 2).ravel())


@pytest.mark.parametrize("spread", [0, 0.01, 1, 3])
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(3, np.float16), (256, np.float32), (777, float), (9000, BFLOAT16), (140_003, np.float32)],
)
def test_the_tokens_are_those_of_the_plain_steps(backend, classes, dtype, spread):
    rows = 12 if classes > 100_000 else 100
    x, stream = normal((rows, classes), dtype, spread), {"seed": 2**63 + 9, "position": 2**40}
    for options in (requests(rows, classes), {"temperature": 0.9}, {"top_p": 0.9}):
        [expected] = OPERATORS["sample"].steps(x.astype(float), **stream, **options)
        # Rounding moves a running sum, by more than an entry's share of it in a long flat row.
        assert (tokens_of(backend, x, **stream, **options) != expected).sum() <= 1


def test_a_requests_token_never_depends_on_its_batch(backend):
    x, options = normal((300, 4099), spread=2), requests(300, 4099)
    options |= {"seed": np.arange(300) - 4, "position": np.arange(300) % 7}
    whole = tokens_of(backend, x, **options)
    order = np.random.default_rng(0).permutation(300)[:77].reshape(7, 11)
    shuffled = tokens_of(backend, x[order], **{name: e[order] for name, e in options.items()})
    np.testing.assert_array_equal(shuffled, whole[order])
    for row in range(40):  # Numbers, and so the kernel without filters too.
        own = {name: each[row].item() for name, each in options.items()}
        assert tokens_of(backend, x[row], **own) == whole[row]


@pytest.mark.parametrize("options", FILTERS[:3] + FILTERS[-2:], ids=str)
def test_an_entry_of_probability_0_is_never_drawn(backend, options):
    row = np.round(normal(600, spread=1))  # The cuts fall among ties.
    allowed = bitmask(np.arange(600) % 3 > 0)
    tokens = tokens_of(backend, repeated(row, 20_000), seed=3, allowed=allowed, **options)
    assert backend.call("filtered_softmax", row, allowed=allowed, **options)[tokens].all()


@pytest.mark.parametrize(("place", "position"), [(0, 1928571472), (256, 1498094372)])
def test_an_entry_of_probability_1e_9_can_be_drawn(backend, place, position):
    """At these positions, the random share of the chunks, or of a chunk, is under 1e-9."""
    row = np.full(300, -np.inf, np.float32)
    row[place], row[-1] = np.log(1e-9), 0
    assert tokens_of(backend, row, seed=0, position=position) == place
    assert tokens_of(backend, row, seed=0, position=position + 1) == 299


@pytest.mark.parametrize("options", [{}, {"top_p": 0.5}, {"top_k": 2}, {"temperature": 0}], ids=str)
def test_special_rows(backend, options):
    x = np.full((5, 700), -np.inf, np.float32)
    x[1:, 300], x[2, 650], x[3, 5], x[4, 699] = 1, np.nan, np.inf, np.nan
    tokens, logprobs, ranks, _ = backend.call(
        "sample", x, seed=0, lengths=np.array(699), logprobs="scores", **options
    )
    infinite = 5 if "temperature" in options else -1
    assert tokens.tolist() == [-1, 300, -1, infinite, 300]
    np.testing.assert_array_equal(logprobs, [np.nan, 0, np.nan, np.nan, 0])
    assert ranks.tolist() == [0, 1, 0, int(infinite > 0), 1]
    assert tokens_of(backend, x[:, :0], seed=0, **options).tolist() == [-1] * 5
    assert tokens_of(backend, x[:0], seed=0, **options).shape == (0,)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32, float])
@pytest.mark.parametrize("classes", [1, 9, 33, 125, 256])
def test_a_short_row_gets_the_same_token_with_and_without_a_report(backend, classes, dtype):
    x = np.round(normal((90, classes), spread=2)).astype(dtype)  # With ties.
    x[:3], x[3:6, -1], x[6:9, classes // 2] = -np.inf, np.nan, np.inf
    shown = np.random.default_rng(0).random(x.shape) < np.linspace(0, 1, 90)[::-1, None]
    temperature = np.arange(90, dtype=np.float32) % 3 / 2
    for options in ({}, {"mask": shown, "softcap": 3.0}, {"allowed": bitmask(shown), "scale": -1}):
        given = {"seed": 3, "temperature": temperature, **options}
        expected = tokens_of(backend, x, logprobs="scores", **given)
        np.testing.assert_array_equal(tokens_of(backend, x, **given), expected)


@pytest.mark.parametrize("of", ["raw", "scores", "filtered"])
@pytest.mark.parametrize(("classes", "top"), [(9, 9), (5000, 20), (5000, 2500), (40_000, 5)])
def test_logprobs_ranks_and_the_likeliest_entries(backend, of, classes, top):
    x = normal((24, classes), BFLOAT16, 2)
    allowed = np.random.default_rng(0).random(x.shape) < np.linspace(0.01, 1, 24)[:, None]
    allowed[:, 2] = True
    options = requests(*x.shape) | {"seed": 5, "scale": 0.5, "allowed": bitmask(allowed)}
    found = backend.call("sample", x, logprobs=of, top=top, **options)
    np.testing.assert_array_equal(found[0], tokens_of(backend, x, **options))
    with np.errstate(divide="ignore"):
        expected = OPERATORS["sample"].steps(x.astype(float), logprobs=of, top=top, **options)
    for own, wanted in zip((*found[:3], *found[3]), (*expected[:3], *expected[3]), strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-6, atol=2e-6)


def test_what_is_not_asked_for_is_none():
    assert sf.sample([1.0, 2.0], temperature=0) == (1, None, None, None)
    assert sf.sample([1.0, 2.0], seed=0, logprobs="raw").top is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_p": 1.5}, ValueError, "top_p is 1.5; expected 0 to 1"),
        ({"top_p": [0.5, np.nan]}, ValueError, "top_p holds nan; expected 0 to 1"),
        ({"min_p": -0.1}, ValueError, "min_p is -0.1; expected 0 to 1"),
        ({"min_p": [0, 2]}, ValueError, "min_p holds 2; expected 0 to 1"),
        ({"temperature": -1}, ValueError, "temperature is -1; expected 0 or a positive"),
        ({"temperature": [1, -1]}, ValueError, "temperature holds -1; expected 0 or positive"),
        ({"top_k": 2.5}, TypeError, "top_k is of type float; expected an integer"),
        ({"top_k": [1, 2, 3]}, ValueError, r"top_k has shape \(3,\); expected \(2,\)"),
        ({"allowed": [[1], [1]]}, ValueError, r"allowed has shape \(2, 1\); expected \(2, 2\)"),
        ({"allowed": np.ones((2, 40), bool)}, TypeError, "allowed has type bool; expected int32"),
        ({"seed": None}, ValueError, "there is no seed"),
        ({"seed": 2**64}, ValueError, "expected a 64-bit integer"),
        ({"logprobs": True}, ValueError, "logprobs is True; expected one of"),
        ({"allowed": np.array([1 << 40, 0])}, ValueError, "allowed holds 1099511627776; expected"),
        (
            {"top_K": 3},
            TypeError,
            "got the unknown argument 'top_K'; expected one from its signature",
        ),
        ({"top": 3}, ValueError, "top is 3; expected logprobs too"),
        ({"top": 41, "logprobs": "raw"}, ValueError, "top is 41; expected 0 to the row length"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=f"sample: .*{message}"):
        sf.sample(normal((2, 40)), **{"seed": 0} | options)


@pytest.mark.parametrize("name", ["top_p", "min_p", "temperature"])
@pytest.mark.parametrize("bad", [-0.5, np.nan])
def test_on_cuda_a_bad_value_spoils_only_its_row(cuda, name, bad):
    x, values = normal((3, 900)), np.array([0.5, bad, 0.5])
    expected = tokens_of(cuda, x, seed=0, **{name: 0.5})
    assert tokens_of(cuda, x, seed=0, **{name: values}).tolist() == [expected[0], -1, expected[2]]
    found = cuda.call("filtered_softmax", x, **{name: values})
    assert np.isnan(found).all(-1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"temperature": np.arange(70, dtype=np.float32) % 3, "scale": 2.0, "softcap": 20.0},
        {"mask": np.arange(5001) % 3 > 0},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "temperature": np.arange(70) % 3 / 2},
        {"top_k": 20, "top_p": 0.9, "joint": True},
        {"top_p": 0.9, "logprobs": "raw"},
        requests(70, 5001),
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32, float])
def test_linear_sample_draws_the_tokens_of_sample(backend, dtype, options):
    # Small integers, whose products are exact in any order.
    x, weight = (np.round(normal((rows, 40), spread=1, seed=rows)) for rows in (70, 5001))
    weight, bias = weight / 4, np.round(normal(5001, spread=4)) / 8
    if dtype is np.float32:  # A GPU's products of this type are not exact, and would break ties.
        bias += np.arange(5001) * 2**-15
    layer = [each.astype(dtype) for each in (x, weight, bias)]
    found = backend.call("linear_sample", *layer, seed=2, **options)
    expected = backend.call("sample", x @ weight.T + bias, seed=2, **options)
    np.testing.assert_array_equal(found[0], expected[0])
    if "logprobs" in options:
        np.testing.assert_allclose(found[1:3], expected[1:3], rtol=1e-5)


@pytest.mark.parametrize("classes", [64, 700])
def test_linear_sample_of_a_small_layer_with_many_features(backend, classes):
    x, weight = (np.round(normal((rows, 1024), spread=1, seed=rows)) / 4 for rows in (70, classes))
    found = backend.call("linear_sample", x.astype(BFLOAT16), weight.astype(BFLOAT16), seed=2)
    np.testing.assert_array_equal(found[0], tokens_of(backend, x @ weight.T, seed=2))


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.9}], ids=str)
def test_linear_sample_takes_many_rows_in_bounded_memory(backend, options):
    x = np.round(normal((2, 150 if backend.is_cuda else 40, 8), spread=1))
    x[1, 3, 0] = np.nan
    weight = np.round(normal((2**17, 8), spread=2, seed=1)) / 4
    found = backend.call(
        "linear_sample", x.astype(BFLOAT16), weight.astype(BFLOAT16), seed=2, **options
    )
    assert (found[0] != tokens_of(backend, x @ weight.T, seed=2, **options)).sum() <= 1
    assert found[0][1, 3] == -1
