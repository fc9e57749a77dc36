"""The calls that a patched model leaves to PyTorch's attention."""

import itertools

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

import softfuse as sf
from language_models import Watcher, assert_close, assert_same_step, batch, build, step
from softfuse.transformers import _sdpa, patch
from softfuse.transformers._attention import attend
from softfuse.transformers._structure import Structure


@pytest.fixture
def sdpa_is_faster(monkeypatch):
    monkeypatch.setattr(_sdpa, "is_faster", lambda *_: True)


def uses_ours(model, given):
    with Watcher() as watcher:
        step(model, given)
    return "softfuse::attention" in watcher.operators


def test_it_gives_our_result_wherever_it_is_taken_for_equivalent(best_device):
    torch.manual_seed(0)
    taken = 0
    kinds = False, "upper_left", "lower_right"
    for causal, queries, keys in itertools.product(kinds, (1, 5, 9), (1, 5, 9)):
        query, key, value = (
            torch.randn(2, 4, count, 16, device=best_device) for count in (queries, keys, keys)
        )
        if _sdpa.is_equivalent(Structure(causal), query, key, value):
            expected = sf.attention(query, key, value, causal=causal, scale=0.3)
            assert_close(_sdpa.attention(query, key, value, causal, 0.3, 0.0), expected)
            taken += 1
    assert taken == 23


@pytest.mark.parametrize(("queries", "causal"), [(9, False), (9, True), (5, "upper_left")])
def test_a_small_16_bit_step_has_our_gradients(best_device, queries, causal):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, heads, count, 16).to(best_device, torch.float16).requires_grad_()
        for heads, count in [(4, queries), (2, 9), (2, 9)]
    ]
    outs = (
        _sdpa.attention(*inputs, causal, 0.3, 0.0),
        sf.attention(*inputs, causal=causal, scale=0.3),
    )
    found, expected = ((out, *torch.autograd.grad(out.sin().sum(), inputs)) for out in outs)
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.usefixtures("sdpa_is_faster")
@pytest.mark.parametrize(
    ("kind", "padding", "is_ours"),
    [
        ("gpt2", None, False),
        ("gpt2", "right", True),
        ("mistral", None, True),
        ("gemma2", None, True),
        ("gpt_oss", None, True),
    ],
)
def test_only_plain_calls_go_there(best_device, kind, padding, is_ours):
    model, given = build(kind, best_device), batch(best_device, padding)
    expected = step(model, given)
    assert uses_ours(patch(model), given) == is_ours
    assert_same_step(model, given, expected)


@pytest.mark.usefixtures("sdpa_is_faster")
def test_generation(best_device):
    model, tokens = build("gpt2", best_device).eval(), batch(best_device, length=9)["input_ids"]
    expected = model.generate(tokens, max_new_tokens=9)
    assert torch.equal(patch(model).generate(tokens, max_new_tokens=9), expected)


def test_deterministic_mode_keeps_ours(best_device):
    model, given = patch(build("llama", best_device, torch.float16)), batch(best_device)
    assert not uses_ours(model, given)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert uses_ours(model, given)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_choice_is_part_of_one_graph(best_device):
    x, graphs = torch.randn(2, 4, 9, 16, device=best_device, dtype=torch.float16), []
    layer = torch.nn.Identity()
    whole = torch.compile(
        attend, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert torch.equal(whole(layer, x, x, x, None)[0], attend(layer, x, x, x, None)[0])
    assert "scaled_dot_product_attention" in graphs[0].code
    torch.compiler.reset()


def test_bfloat16_is_ours_on_a_cpu_that_multiplies_it(cpu):
    x, graphs = torch.randn(2, 4, 9, 16, dtype=torch.bfloat16), []
    torch.compile(attend, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        torch.nn.Identity(), x, x, x, None
    )
    torch.compiler.reset()
    is_ours = sf._native.cpu_instruction_set() in ("avx512bf16", "amx")
    assert ("scaled_dot_product_attention" in graphs[0].code) != is_ours


def test_long_sequences_are_ours_on_hopper(cuda, monkeypatch):
    monkeypatch.setattr(_sdpa, "_devices", sf._native.cuda_devices)
    query = torch.empty(1, 8, 4096, 128, device="cuda", dtype=torch.bfloat16)
    is_hopper = sf._native.cuda_devices()[0][-1] == "hopper"
    assert _sdpa.is_faster(query, 4096, True, 0.0) != is_hopper
