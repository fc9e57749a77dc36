"""Sampling under PyTorch's and JAX's transformations, in `generate`, and from files."""

import numpy as np
import pytest
import torch

import softfuse as sf
from backends import normal, require_gpu
from messages import error_line
from sampling import bitmask, follows, requests
from softfuse._frameworks.torch import eager
from softfuse.cli import blocks, main

X, WEIGHT = normal((6, 4, 70), spread=2), normal((90, 70), spread=0.2, seed=1)
SEEDS = np.arange(24).reshape(6, 4) - 3
ALLOWED = bitmask(np.arange(70) % 7 > 0)


def every_draw(x, weight, seeds, allowed):
    """On a matrix, or a stack of them."""
    options = {"top_p": 0.9, "temperature": abs(x[..., 0]), "allowed": allowed}
    tokens, logprobs, ranks, top = sf.sample(x, seed=seeds, logprobs="raw", top=2, **options)
    draft = tokens[..., 1:]
    return (
        *(tokens, logprobs, ranks, *top),
        sf.sample(x, seed=seeds, position=seeds, top_k=seeds).tokens,
        sf.linear_sample(x, weight, seed=seeds, position=2**40).tokens,
        sf.filtered_softmax(x, min_p=0.1, **options),
        *sf.verify_draft(x, draft, seed=seeds[..., 0], temperature=5.0),
        *sf.verify_draft(x, draft, draft_probs=sf.softmax(x[..., 1:, :]), seed=seeds[..., 0]),
    )


def assert_as_in_numpy(results):
    for own, wanted in zip(results, every_draw(X, WEIGHT, SEEDS, ALLOWED), strict=True):
        np.testing.assert_allclose(own.cpu() if torch.is_tensor(own) else own, wanted, 1e-4, 1e-6)


@pytest.mark.parametrize("way", ["eager", "compile", "vmap"])
def test_pytorch_draws_numpys_tokens(best_device, way):
    function = {
        "eager": every_draw,
        "compile": torch.compile(every_draw, fullgraph=True, backend="aot_eager"),
        "vmap": torch.vmap(every_draw, (0, None, 0, None)),
    }[way]
    arrays = [torch.tensor(each, device=best_device) for each in (X, WEIGHT, SEEDS, ALLOWED)]
    assert_as_in_numpy(function(*arrays))


@pytest.mark.parametrize("way", ["eager", "jit", "vmap", "sharded"])
def test_jax_draws_numpys_tokens(way):
    jax = pytest.importorskip("jax")
    arrays = [jax.numpy.asarray(each) for each in (X, WEIGHT, SEEDS, ALLOWED.view(np.uint32))]
    function = {"eager": every_draw, "vmap": jax.vmap(every_draw, (0, None, 0, None))}
    if way == "sharded":
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
        specs = [jax.P("rows"), jax.P()] * 2
        arrays = jax.device_put(arrays, [jax.NamedSharding(mesh, each) for each in specs])
        assert "all-gather" not in jax.jit(every_draw).lower(*arrays).compile().as_text()
    assert_as_in_numpy(function.get(way, jax.jit(every_draw))(*arrays))


def test_jax_takes_keys_and_wide_seeds():
    jax = pytest.importorskip("jax")
    x, keys = jax.numpy.zeros((300, 5)), jax.random.split(jax.random.key(0), 300)
    tokens = sf.sample(x, seed=keys).tokens
    assert follows(np.asarray(tokens), np.ones(5))
    assert (jax.vmap(lambda row, key: sf.sample(row, seed=key).tokens)(x, keys) == tokens).all()
    assert (sf.sample(x, seed=jax.random.key_data(keys)).tokens == tokens).all()
    assert follows(np.asarray(sf.sample(x, seed=keys[0]).tokens), np.ones(5))
    for seed in (np.arange(300) << 40, 2**40, 7):
        assert (sf.sample(x, seed=seed).tokens == sf.sample(np.asarray(x), seed=seed).tokens).all()
    drawn = jax.grad(lambda y: y[0, sf.sample(y, seed=1).tokens[0]])(x)
    assert drawn.sum() == 1


def test_under_vmap_one_seed_gives_each_sample_its_own_tokens(best_device):
    x = torch.zeros(3, 50, 9, device=best_device)
    for seed in (5, torch.tensor(5, device=best_device)):
        found = torch.vmap(lambda rows, seed=seed: sf.sample(rows, seed=seed).tokens)(x)
        assert (found == sf.sample(x[0], seed=5).tokens).all()


def test_without_a_seed_tensors_follow_pytorchs_generator(best_device):
    x = torch.zeros(500, 9, device=best_device)
    torch.manual_seed(0)
    first, second = (sf.sample(x).tokens for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(sf.sample(x).tokens, first)
    assert not torch.equal(first, second)


def test_a_new_position_needs_no_new_plan(best_device):
    x = torch.tensor(X, device=best_device)
    eager._plans.clear()
    for step in range(5):
        found = sf.sample(x, seed=step, position=step, top_p=0.5 + step / 10).tokens
        expected = sf.sample(X, seed=step, position=step, top_p=0.5 + step / 10).tokens
        np.testing.assert_array_equal(found.cpu(), expected)
    assert len(eager._plans) == 1
    assert None not in eager._plans.values()


def test_tokens_need_no_gradient_but_their_logprobs_would():
    x = torch.tensor(X, requires_grad=True)
    np.testing.assert_array_equal(sf.sample(x, seed=0).tokens, sf.sample(X, seed=0).tokens)
    with pytest.raises(ValueError, match="x needs a gradient, which only token_logprobs"):
        sf.sample(x, seed=0, logprobs="raw")
    with torch.no_grad():
        assert sf.sample(x, seed=0, logprobs="raw").logprobs.shape == (6, 4)


def test_one_captured_graph_serves_any_requests():
    require_gpu()
    x, graph = normal((40, 3000)), torch.cuda.CUDAGraph()
    options = [requests(40, 3000, i) | {"seed": np.arange(40) + i} for i in range(3)]
    static = {name: torch.tensor(each).cuda() for name, each in (options[0] | {"x": x}).items()}
    with torch.cuda.graph(graph):
        tokens, unseeded = (sf.sample(**static | each).tokens for each in ({}, {"seed": None}))
    seen = set()
    for own in options:
        for name, each in own.items():
            static[name].copy_(torch.tensor(each))
        for _ in range(2):
            graph.replay()
            seen.add(tuple(unseeded.tolist()))
        assert torch.equal(tokens, sf.sample(**static).tokens)
    assert len(seen) == 6


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_draws_with_a_sampler(best_device, do_sample):
    pytest.importorskip("transformers")
    from language_models import build

    model, prompts = build("llama", best_device).eval(), torch.arange(12).view(3, 4).to(best_device)
    options = {"top_p": 0.9, "temperature": 0.7, "seed": torch.arange(3, device=best_device)}
    sampler = sf.transformers.Sampler(**options)
    tokens = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=6,
        eos_token_id=None,
        do_sample=do_sample,
        logits_processor=[sampler],
    )
    logits = model(tokens).logits[:, 3:-1]
    for step in range(6):
        assert torch.equal(
            sf.sample(logits[:, step], position=step, **options)[0], tokens[:, 4 + step]
        )
    sampler = sf.transformers.Sampler(position=[0, 1, 2], **options)
    scores = logits.diagonal(dim1=0, dim2=1).T
    assert torch.equal(sampler(prompts, scores).argmax(-1), tokens[:, 4:].diagonal())
    with pytest.raises(RuntimeError, match="a row of scores has a NaN"):
        sf.transformers.Sampler(seed=0)(prompts, torch.full((1, 3), torch.nan))


def test_run_draws_the_same_tokens_in_any_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    inputs, out = tmp_path / "in.npz", tmp_path / "out.npz"
    options = {name: each.reshape(6, 4) for name, each in requests(24, 70).items()}
    np.savez(inputs, x=X, allowed=ALLOWED, **options)
    flags = [f"--{name.replace('_', '-')}={inputs}:{name}" for name in (*options, "allowed")]
    flags += ["--seed=3", "--position=9", "--logprobs=scores", "--top=2", "--device=cpu"]
    assert main(["run", "sample", f"{inputs}:x", *flags, "-o", str(out)]) == 0
    seeds = (3 << 32) + np.arange(24).reshape(6, 4)
    *expected, top = sf.sample(
        X, seed=seeds, position=9, allowed=ALLOWED, logprobs="scores", top=2, **options
    )
    with np.load(out) as results:
        assert [*results] == ["tokens", "logprobs", "ranks", "values", "indices"]
        for own, wanted in zip(results.values(), (*expected, *top), strict=True):
            np.testing.assert_array_equal(own, wanted)


@pytest.mark.parametrize(
    ("operation", "flags", "message"),
    [
        ("sample", [], "sample needs --seed, or --temperature 0"),
        ("sample", ["--seed=1", "--top-p=2"], "top_p is 2; expected 0 to 1"),
        ("sample", ["--seed=1", "--min-p=X"], "holds a number outside 0 to 1"),
        ("sample", ["--seed=1", "--allowed=X"], "expected 3 words"),
        ("softmax", ["--seed=1"], "--seed does not apply to softmax"),
    ],
)
def test_run_names_a_bad_flag(tmp_path, capsys, operation, flags, message):
    np.save(path := tmp_path / "x.npy", X)
    flags = [each.replace("X", str(path)) for each in flags]
    assert main(["run", operation, str(path), *flags, "-o", str(tmp_path / "out.npy")]) != 0
    assert message in error_line(capsys)
    assert not (tmp_path / "out.npy").exists()
