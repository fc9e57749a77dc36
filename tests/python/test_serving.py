"""Continuous batching, by Transformers and by the example, draws the tokens of `generate`."""

import importlib
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers

import softfuse as sf
from language_models import CLASSES, build
from softfuse.transformers import _batching, patch

NEW_TOKENS = 12
PROMPTS = [
    torch.randint(2, CLASSES, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in (5, 70, 1, 31, 18)
]


def greedy(model, prompt):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    found = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return found[0, len(prompt) :].tolist()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch(best_device, kind):
    if not _batching.MODELS_UPDATE_THE_CACHE and kind != "llama":
        pytest.skip("this release of Transformers attends for itself")
    model = build(kind, best_device).eval()
    expected = [greedy(model, prompt) for prompt in PROMPTS]
    settings = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=32)
    if kind == "gpt_oss":  # Its experts' loop waits for the device.
        batching.use_cuda_graph = False
    with mock.patch.object(sf, "attention", wraps=sf.attention) as attention:
        found = patch(model).generate_batch(PROMPTS, settings, batching, progress_bar=False)
    assert [each.generated_tokens for each in found.values()] == expected
    assert model.config._attn_implementation == "softfuse"
    if _batching.MODELS_UPDATE_THE_CACHE:
        are_paged = {"page_table" in each.kwargs for each in attention.call_args_list}
        assert are_paged == {False, kind in ("llama", "gpt2")}


def test_the_example(best_device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("continuous_batching")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL)
    except OSError:  # Without a network, random weights have to do.
        model = build("gpt2", scale_attn_by_inverse_layer_idx=False)
    model = model.to(best_device).eval()
    requests = [example.Request(list(each), len(each) + NEW_TOKENS) for each in PROMPTS]
    engine = example.Engine(model, pages=9)
    engine.cache.fill_(torch.nan)
    engine.serve(requests)
    assert [each.tokens[-NEW_TOKENS:] for each in requests] == [greedy(model, p) for p in PROMPTS]
