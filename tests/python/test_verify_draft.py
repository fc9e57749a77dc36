"""verify_draft gives tokens with the distribution of sample."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal
from sampling import bitmask, follows, requests
from softfuse._operator import OPERATORS


def test_padding_is_not_a_token(backend):
    x, draft = normal((1, 6, 3), spread=1), np.array([[1, 0, 1, -1, -1]])
    probabilities = sf.softmax(x[:, :5])
    tokens, counts = backend.call("verify_draft", x, draft, draft_probs=probabilities, seed=0)
    assert tokens[0, :3].tolist() == [1, 0, 1]
    assert tokens[0, 3] >= 0
    assert tokens[0, 4:].tolist() == [-1, -1]
    assert counts.tolist() == [4]


@pytest.mark.parametrize("options", [{}, {"top_k": 40, "top_p": 0.9, "temperature": 1.5}], ids=str)
@pytest.mark.parametrize("is_certain", [False, True])
def test_every_token_has_the_distribution_of_sample(backend, is_certain, options):
    """The drafts are drawn with the very seed and positions that verify them."""
    count, x = 12_000, normal((3, 600), spread=4)
    guess = x[:2] + normal((2, 600), spread=0.3, seed=1)
    guess = sf.filtered_softmax(guess, log=True, **options)
    many = np.broadcast_to(guess, (count, 2, 600))
    draft = sf.sample(many, seed=np.arange(count)[:, None].repeat(2, 1), position=[[0, 1]]).tokens
    given = {} if is_certain else {"draft_probs": np.broadcast_to(sf.softmax(guess), many.shape)}
    tokens, counts = backend.call(
        "verify_draft",
        np.broadcast_to(x, (count, 3, 600)),
        draft,
        seed=np.arange(count),
        **given,
        **options,
    )
    np.testing.assert_array_equal(counts, (tokens >= 0).sum(-1))
    for step, expected in enumerate(sf.filtered_softmax(x, **options)):
        assert (counts > step).sum() > 100
        assert follows(tokens[counts > step, step], expected)


def test_certain_drafts_give_the_very_tokens_of_sample(backend):
    x, options = normal((60, 4, 900)), requests(60, 900) | {"seed": 8}
    position = np.arange(60)
    plain = [backend.call("sample", x[:, i], position=position + i, **options)[0] for i in range(4)]
    expected, wrong = np.stack(plain, -1), position % 4
    draft = np.where(np.arange(3) == wrong[:, None], (expected[:, :3] + 1) % 900, expected[:, :3])
    tokens, counts = backend.call("verify_draft", x, draft, position=position, **options)
    np.testing.assert_array_equal(counts, wrong + 1)
    np.testing.assert_array_equal(tokens, np.where(np.arange(4) <= wrong[:, None], expected, -1))


@pytest.mark.parametrize("drafts", [0, 1, 4])
@pytest.mark.parametrize("classes", [5, 3000])
def test_the_tokens_are_those_of_the_plain_steps(backend, classes, drafts):
    x = normal((80, drafts + 1, classes), spread=2)
    x[7, -1, 1] = np.nan
    probabilities = sf.softmax(x[:, :-1] + normal(x[:, :-1].shape, spread=0.3, seed=1))
    draft = sf.sample(np.log(probabilities), seed=1).tokens
    draft[::5, drafts // 2 :] = -1
    options = requests(80, classes) | {"seed": 2, "position": 3, "draft_probs": probabilities}
    options["allowed"] = bitmask(np.arange(classes) % 50 > 0)
    expected = OPERATORS["verify_draft"].steps(x.astype(float), draft, **options)
    for own, wanted in zip(
        backend.call("verify_draft", x, draft, **options), expected, strict=True
    ):
        np.testing.assert_array_equal(own, wanted)


@pytest.mark.parametrize(
    ("draft", "options", "message"),
    [
        ([[0, 5]], {}, "draft holds 5; expected 0 to 4, or -1 for padding"),
        ([[0, 1, 2]], {}, r"draft has shape \(1, 3\); expected \(1, 2\)"),
        ([[0, 1]], {"draft_probs": np.ones((1, 3, 5))}, r"draft_probs has shape \(1, 3, 5\)"),
        ([[0, 1]], {"draft_probs": np.full((1, 2, 5), -1.5)}, "draft_probs holds -1.5; expected"),
        ([[0, 1]], {"draft_probs": np.full((1, 2, 5), 7.0)}, "draft_probs holds 7; expected"),
    ],
)
def test_a_bad_argument_is_named(draft, options, message):
    with pytest.raises(ValueError, match=f"verify_draft: {message}"):
        sf.verify_draft(normal((1, 3, 5)), draft, seed=0, **options)


def test_on_cuda_a_draft_out_of_range_counts_as_padding(cuda):
    x, options = normal((2, 3, 5)), {"seed": 0, "draft_probs": np.full((2, 2, 5), 0.2, np.float32)}
    bad, padded = np.array([[2**40, 0], [-7, 0]]), np.array([[-1, 0], [-1, 0]])
    found, expected = (cuda.call("verify_draft", x, each, **options) for each in (bad, padded))
    np.testing.assert_array_equal(found[0], expected[0])
