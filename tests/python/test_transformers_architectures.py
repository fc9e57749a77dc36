"""A fixed sample of the sweep that `make test-architectures` runs in full."""

import random

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from architectures import models, sweep
from softfuse.transformers import _masks

SAMPLE = sorted(random.Random(0).sample(models.architectures(), 40))


@pytest.mark.parametrize("name", SAMPLE)
def test_an_architecture_does_not_differ(name):
    verdict = sweep.judge(name)
    if verdict.outcome == sweep.NOT_BUILT:
        pytest.skip(verdict.notes[0])
    assert verdict.outcome != sweep.DIFFERS, verdict.notes


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("LlamaForCausalLM", sweep.SERVED),
        ("DeepseekV32ForCausalLM", sweep.SERVED),
        ("MiniMaxM3VLForCausalLM", sweep.LOSS_ONLY),
        ("XGLMForCausalLM", sweep.LOSS_ONLY),
        ("DebertaForMaskedLM", sweep.LOSS_ONLY),
        ("DebertaModel", sweep.REFUSED),
    ],
)
def test_outcomes(name, outcome):
    assert sweep.judge(name).outcome == outcome


def test_the_sweep_notices_a_mask_that_is_left_out(monkeypatch):
    monkeypatch.setattr(
        _masks.Mask, "for_attention", lambda mask: mask.structure._replace(causal=False)
    )
    verdict = sweep.judge("LlamaForCausalLM")
    assert verdict.outcome == sweep.DIFFERS
    assert any(note.startswith("later tokens") for note in verdict.notes)
