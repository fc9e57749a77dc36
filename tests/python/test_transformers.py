"""Patched models of Transformers, beside unpatched ones."""

import copy
import inspect
from unittest import mock

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers

import softfuse as sf
from language_models import (
    CLASSES,
    KINDS,
    NO_DROPOUT,
    Watcher,
    assert_same_step,
    batch,
    build,
    step,
)
from softfuse.transformers import patch, unpatch

pytestmark = pytest.mark.usefixtures("without_sdpa")


def assert_within_bounds(model, given):
    """Twice the unpatched model's error, or a few epsilons."""
    wide = copy.deepcopy(model).double()
    wide.loss_function = float64_loss
    # The models ask for softmax in float32, in which float64's lowest mask would overflow.
    with mock.patch("torch.nn.functional.softmax", lambda x, dim, dtype=None: x.softmax(dim)):
        exact = step(wide, given)
    peers = step(model, given)
    results = step(patch(model), given)
    floor = torch.finfo(model.dtype).eps * (2 if model.dtype.itemsize == 2 else 8)
    for own, expected, peer in zip(results, exact, peers, strict=True):
        assert (own - expected).norm() <= max(2 * (peer - expected).norm(), floor * expected.norm())


def float64_loss(logits, labels, vocab_size, **_):
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def assert_same_text(model, prompts, **options):
    options |= {"max_new_tokens": 20, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    expected = model.eval().generate(**prompts, **options)
    assert torch.equal(patch(model).generate(**prompts, **options), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_the_loss_and_gradients(best_device, kind, padding):
    for dtype in (torch.float32, torch.bfloat16) if kind != "gpt_oss" else (torch.float32,):
        assert_within_bounds(build(kind, best_device, dtype), batch(best_device, padding))


@pytest.mark.parametrize("kind", KINDS)
def test_training_makes_no_logits(kind):
    with Watcher() as watcher:
        output = patch(build(kind))(**batch())
    assert output.logits.shape == (3, 90, CLASSES)
    assert output[0] is output.loss
    assert {"softfuse::attention", "softfuse::linear_cross_entropy"} <= watcher.operators
    assert not watcher.saw_logits()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left"])
def test_generation(best_device, kind, cache, padding):
    prompts = batch(best_device, padding)
    del prompts["labels"]
    model = build(kind, best_device)
    assert_same_text(model, prompts, cache_implementation=cache, disable_compile=True)


def test_pretrained_gpt2():
    name = "openai-community/gpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT)
    except OSError:
        pytest.skip("GPT-2 could not be downloaded")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The ferry leaves the north quay at six, and", "Bicycles travel"]
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    counts = prompts.attention_mask * prompts.attention_mask.roll(1, -1) > 0
    assert_within_bounds(
        model.train(), {**prompts, "labels": prompts.input_ids.where(counts, -100)}
    )
    assert_same_text(unpatch(model), prompts)


@pytest.mark.parametrize("training", [False, True])
def test_the_arguments_of_the_loss(training):
    model, given = build("llama").train(training), batch(padding="right")
    shifted = given["labels"].flip(0)
    cases = [
        {"num_items_in_batch": 500},
        {"num_items_in_batch": torch.tensor(77), "shift_labels": shifted},
        {"shift_labels": shifted.clamp_min(5), "ignore_index": 5},
        {"shift_labels": shifted[:, -9:].contiguous(), "logits_to_keep": 9},
    ]
    expected = [step(model, given | extra) for extra in cases]
    results = [step(patch(model), given | extra) for extra in cases]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)


class Penalised(transformers.LlamaForCausalLM):
    """It does with its logits what no score option can."""

    def forward(self, input_ids, labels=None):
        logits = 2 * self.lm_head(self.model(input_ids).last_hidden_state)
        with torch.no_grad():
            self.best = (logits / 3).argmax(-1)
        logits[..., 0] = -1
        loss = self.loss_function(logits, labels, CLASSES) + torch.logsumexp(logits, -1).mean()
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def hooked():
    model = build("llama")
    model.lm_head.register_forward_hook(lambda module, arguments, logits: logits.clamp_max(0.5))
    return model


def with_own_loss():
    model = build("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


@pytest.mark.parametrize("make", [lambda: Penalised(build("llama").config), hooked, with_own_loss])
def test_logits_that_the_model_needs_are_made(make):
    model = make()
    expected = step(model, batch())
    torch.testing.assert_close(step(patch(model), batch()), expected, rtol=1e-4, atol=1e-5)
    assert model(**batch()).logits.shape == (3, 90, CLASSES)


@pytest.mark.parametrize("adapted", ["q_proj", "lm_head"])
def test_lora_and_checkpointing(adapted):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=[adapted], init_lora_weights=False
    )
    model = peft.get_peft_model(build("llama", use_cache=False), config)
    model.gradient_checkpointing_enable()
    expected = step(model, batch())
    assert patch(model) is model
    with Watcher() as watcher:
        assert_same_step(model, batch(), expected)
    assert not watcher.saw_logits()


def test_trainer_with_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    given = batch(padding="right", length=30)
    rows = [{name: each[i % 3].long() for name, each in given.items()} for i in range(8)]

    def trained(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        return (
            trainer.train().training_loss,
            trainer.evaluate(rows)["eval_loss"],
            model.state_dict(),
        )

    torch.testing.assert_close(
        trained(patch(build("llama"))), trained(build("llama")), rtol=1e-4, atol=1e-5
    )


def test_encoders_and_position_biases(best_device):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=CLASSES,
        d_model=32,
        d_kv=16,
        d_ff=48,
        num_layers=2,
        num_heads=2,
        dropout_rate=0.0,
    )
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config).to(best_device)
    given = batch(best_device, "right")
    expected = step(model, given)
    with Watcher() as watcher:
        torch.testing.assert_close(step(patch(model), given), expected, rtol=1e-3, atol=1e-4)
    assert "softfuse::attention_backward" in watcher.operators


def test_unpatch_leaves_no_trace(tmp_path):
    model = build("llama")
    model.set_attn_implementation("sdpa")
    before = set(vars(model)), model.config.to_dict(), inspect.signature(model.forward)
    expected = model(**batch()).logits
    assert sf.transformers.patch(patch(model)) is model
    assert inspect.signature(model.forward) == before[2]
    model(**batch())
    model.save_pretrained(tmp_path)
    assert "softfuse" not in (tmp_path / "config.json").read_text()
    model.config.architectures = model.config.dtype = before[1]["architectures"]

    assert unpatch(unpatch(model)) is model
    assert type(model) is transformers.LlamaForCausalLM
    assert (set(vars(model)), model.config._attn_implementation) == (before[0], "sdpa")
    assert torch.equal(model(**batch()).logits, expected)


def test_a_model_that_keeps_its_attention_gets_the_loss():
    model = build("bloom")
    expected = step(model, batch())
    with pytest.warns(
        UserWarning, match="keeps its own attention, since BloomForCausalLM does not"
    ):
        assert patch(model) is model
    with Watcher() as watcher:
        assert_same_step(model, batch(), expected)
    assert model.config._attn_implementation == "eager"
    assert not watcher.saw_logits()


def test_gemma_4_gets_both():
    model = build("gemma4_text", vocab_size_per_layer_input=CLASSES, hidden_size_per_layer_input=8)
    model.config.final_logit_softcapping = 3.0
    expected = step(model, batch())
    with Watcher() as watcher:
        own = step(patch(model), batch())
    assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(own, expected, strict=True))
    assert {"softfuse::attention", "softfuse::linear_cross_entropy"} <= watcher.operators
    assert not watcher.saw_logits()


def test_a_model_that_gets_nothing_is_left_alone():
    model = build("bloom").transformer
    before = dict(vars(model))
    with pytest.warns(UserWarning, match="left as it is, since BloomModel does not take its"):
        patch(model)
    with pytest.warns(UserWarning, match="BloomModel does not have a language model's loss"):
        patch(model, attention=False)
    assert vars(model) == before
    with pytest.raises(TypeError, match=r"patch: model is of type torch\.Linear"):
        patch(torch.nn.Linear(2, 2))
