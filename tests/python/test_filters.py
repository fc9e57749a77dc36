"""filtered_softmax keeps what a float64 sort keeps."""

import numpy as np
import pytest

import softfuse as sf
from backends import bits, normal
from reference import BFLOAT16
from sampling import assert_filtered, bitmask, requests


def filtered(backend, x, **options):
    return backend.call("filtered_softmax", x, **options)


def logs_of(*probabilities):
    with np.errstate(divide="ignore"):
        return np.log(np.array(probabilities, np.float32))


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (logs_of(1, 1, 1, 1), {"top_p": 0.5}, [0.5, 0.5, 0, 0]),
        (logs_of(1, 1, 1, 1, 1), {"top_p": np.array(0.8, np.float32)}, [0.25] * 4 + [0]),
        (logs_of(0.4, 0.3, 0.2, 0.1), {"top_p": 0.8}, [0.4444, 0.3333, 0.2222, 0]),
        (logs_of(0.4, 0.3, 0.3, 0), {"top_k": 2}, [0.5714, 0.4286, 0, 0]),
        (logs_of(0.8, 0.18, 0.02), {"min_p": 0.05, "temperature": 2}, [0.6126, 0.2906, 0.0969]),
        (logs_of(0.4, 0.3, 0.2, 0.1), {"top_k": 2, "top_p": 0.5}, [1, 0, 0, 0]),
        (logs_of(4, 3, 2, 1), {"top_k": 2, "top_p": 0.5, "joint": True}, [0.5714, 0.4286, 0, 0]),
        (logs_of(1, 3, 3), {"temperature": 0}, [0, 1, 0]),
        (logs_of(1, 3, 3), {"top_p": 0}, [0, 1, 0]),
        (logs_of(1, 3, 3), {"min_p": 1}, [0, 0.5, 0.5]),
        (logs_of(1, 3, 2), {"temperature": 1e-38, "top_p": 0.9}, [0, 1, 0]),
        (logs_of(1, 3, 2), {"scale": -1.0, "top_k": 2}, [0.6667, 0, 0.3333]),
        (logs_of(1, 3, 2), {"allowed": [0b101], "top_k": 1}, [0, 0, 1]),
        (logs_of(1, 3, 2), {"allowed": [0]}, [0, 0, 0]),
        (logs_of(1, np.nan, 3), {"allowed": [0b101]}, [0.25, 0, 0.75]),
        (logs_of(1, np.nan, 3), {"top_k": 1}, [np.nan] * 3),
        (logs_of(0, 0), {"top_p": 0.5}, [np.nan] * 2),
        (np.array([15.999998, 15.999999], np.float32), {"top_k": 1, "temperature": 0.7}, [0, 1]),
    ],
)
def test_known_rows(backend, x, options, expected):
    np.testing.assert_allclose(filtered(backend, x, **options), expected, atol=1e-4)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("spread", [0, 0.01, 3])
@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        (1, np.float32),
        (7, np.float16),
        (257, float),
        (1031, np.float32),
        (20_000, BFLOAT16),
        (9001, float),
        (140_003, np.float32),
    ],
)
def test_every_row_has_its_own_filters(backend, classes, dtype, spread, joint):
    rows = 12 if classes > 100_000 else 48
    x, options = normal((rows, classes), dtype, spread), requests(rows, classes, classes + joint)
    wide = float if dtype is float else np.float32
    logs = filtered(backend, x, log=True, dtype=wide, joint=joint, **options)
    assert_filtered(logs, x, joint=joint, **options)
    found = filtered(backend, x, dtype=wide, joint=joint, **options)
    np.testing.assert_allclose(found, np.exp(logs), rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("order", [1, -1])
def test_a_sorted_row_has_its_best_entries_in_few_chunks(backend, order):
    x = np.sort(normal((24, 40_000)))[:, ::order]
    options = requests(*x.shape)
    assert_filtered(filtered(backend, x, log=True, **options), x, **options)


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("scale", [0.5, -2.0])
def test_allowed_and_the_score_options_come_first(backend, scale, added):
    generator, x = np.random.default_rng(0), normal((24, 3001))
    allowed, lengths = generator.random(x.shape) < 0.3, generator.integers(100, 3001, 24)
    mask = normal(3001, spread=1, seed=1) if added else generator.random(3001) < 0.9
    scores = 9 * np.tanh(x.astype(float) * scale / 9) + (
        mask if added else np.where(mask, 0, -np.inf)
    )
    scores[~allowed | (np.arange(3001) >= lengths[:, None])] = -np.inf
    x[~allowed] = np.nan
    options = requests(*x.shape) | {"temperature": 4.0}
    given = {"scale": scale, "softcap": 9.0, "mask": mask, "lengths": lengths}
    logs = filtered(backend, x, log=True, allowed=bitmask(allowed), **given, **options)
    assert_filtered(logs, scores, **options)


def test_a_rows_bits_depend_on_neither_its_batch_nor_its_layout(backend):
    x, options = normal((40, 5003)), requests(40, 5003)
    whole = filtered(backend, x, **options)
    assert bits(filtered(backend, np.asfortranarray(x), **options)) == bits(whole)
    for row in range(0, 40, 7):
        own = {name: np.array(each[row]) for name, each in options.items()}
        assert bits(filtered(backend, x[row], **own)) == bits(whole[row])


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_the_gradient_is_that_of_a_softmax_over_the_kept_entries(device, log, softcap):
    torch = pytest.importorskip("torch")
    options = {n: torch.tensor(each, device=device) for n, each in requests(30, 700).items()}
    x, mask, upstream = (
        torch.tensor(normal((30, 700), float, seed=i), device=device) for i in range(3)
    )
    leaves = [each.requires_grad_() for each in (x, mask, options.pop("temperature").double())]
    score = {"mask": mask, "temperature": leaves[2], "softcap": softcap}
    found = sf.filtered_softmax(x, log=log, **score, **options)
    kept = sf.filtered_softmax(x, log=True, **score, **options) > -torch.inf
    scores = (x if softcap is None else softcap * (x / softcap).tanh()) + mask
    scores = (scores / (leaves[2] + (leaves[2] == 0))[:, None]).where(kept, -torch.inf)
    expected = scores.log_softmax(-1).where(kept, 0) if log else scores.softmax(-1)
    torch.testing.assert_close(
        *[torch.autograd.grad(y, leaves, upstream) for y in (found, expected)]
    )


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7},
        {"temperature": 1e-38},
        {"scale": -2.0, "softcap": 5.0, "lengths": np.arange(6) * 60},
    ],
    ids=lambda options: "-".join(options),
)
def test_no_filter_keeps_what_one_that_is_off_keeps(backend, log, options):
    x = normal((6, 300), spread=3)
    x[1], x[2, 7], x[3, 9], x[4, 100:] = -np.inf, np.nan, np.inf, -np.inf
    expected = filtered(backend, x, top_p=np.ones(6), log=log, **options)
    np.testing.assert_allclose(filtered(backend, x, log=log, **options), expected, rtol=1e-5)
