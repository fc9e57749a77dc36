"""The fine-tuning examples beside TRL's trainers, and a patched model under those."""

import copy
import importlib
import sys
from pathlib import Path

import pytest

pytest.importorskip("trl")

import torch
import transformers
import trl
from datasets import Dataset

from language_models import Watcher
from softfuse.transformers import patch

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture(scope="module")
def pretrained():
    name = "openai-community/gpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("GPT-2 could not be downloaded")


def loss_of(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    with torch.no_grad():
        return trainer.compute_loss(trainer.model.eval(), batch)


def test_packed_fine_tuning_has_its_loss(example, pretrained, tmp_path):
    sft, (model, tokenizer) = example("sft_packed"), pretrained

    def trainer(model, **more):
        settings = trl.SFTConfig(str(tmp_path), max_length=None, **SETTINGS, **more)
        data = Dataset.from_list(sft.EXAMPLES)
        return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)

    expected = loss_of(trainer(copy.deepcopy(model)))
    patched = patch(copy.deepcopy(model))
    torch.testing.assert_close(patched(**sft.packed(tokenizer, sft.EXAMPLES)).loss, expected)
    with Watcher() as watcher:
        torch.testing.assert_close(loss_of(trainer(patched, padding_free=True)), expected)
    assert "softfuse::attention" in watcher.operators
    assert "softfuse::linear_cross_entropy" not in watcher.operators


def test_dpo_has_its_loss(example, pretrained, tmp_path):
    dpo, (reference, tokenizer) = example("dpo"), copy.deepcopy(pretrained)
    model = copy.deepcopy(reference)
    model.transformer.h[0].ln_1.weight.data *= 1.5
    batch = dpo.padded(tokenizer, dpo.PAIRS)
    with torch.no_grad():
        own = dpo.dpo_loss(*(dpo.answer_logprobs(each, *batch) for each in (model, reference)))
    settings = trl.DPOConfig(str(tmp_path), beta=dpo.BETA, **SETTINGS)
    data = Dataset.from_list(dpo.PAIRS)
    trainer = trl.DPOTrainer(
        model, reference, settings, train_dataset=data, processing_class=tokenizer
    )
    assert abs(own - torch.tensor(2.0).log()) > 1e-3
    torch.testing.assert_close(own, loss_of(trainer), rtol=1e-4, atol=0)


@pytest.mark.parametrize("beta", [0.0, 0.5, 0.9, 1.0])
def test_distillation_has_its_loss(example, pretrained, beta, monkeypatch):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    distil, (teacher, tokenizer) = example("distil"), pretrained
    monkeypatch.setattr(distil, "BETA", beta)
    models = distil.student_of(teacher), teacher
    tokens, is_text = distil.padded(copy.deepcopy(tokenizer), distil.TEXTS)
    assert not is_text.all()
    with torch.no_grad():
        hidden = [each.transformer(tokens, use_cache=False).last_hidden_state for each in models]
        weights = [each.lm_head.weight for each in models]
        expected, *_ = _chunked_divergence_loss(*hidden, *weights, is_text, beta)
        torch.testing.assert_close(distil.distillation_loss(*models, tokens, is_text), expected)


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize("name", ["sft_packed", "dpo", "distil"])
def test_the_loops_learn(example, name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--steps", "3", "--device", "cpu"])
    example(name).main()
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[:3]]
    assert losses[-1] < 0.9 * losses[0]
