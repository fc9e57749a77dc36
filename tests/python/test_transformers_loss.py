"""Where a patched model reaches the fused loss, with which terms, and what it says if not."""

import copy
import pickle
import warnings

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers

from language_models import (
    CLASSES,
    Watcher,
    assert_close,
    assert_same_step,
    batch,
    build,
    other_kind,
    step,
)
from softfuse.transformers import explain, patch, unpatch

TERMS = {"label_smoothing": 0.1, "z_loss": 0.01}


@pytest.fixture(autouse=True)
def _nothing_has_been_said(monkeypatch):
    monkeypatch.setattr("softfuse.transformers._report._said", set())


def small(**changes):
    return build("llama", num_hidden_layers=1, use_cache=False, **changes)


def loss_with_terms(logits, target):
    logits, target = logits.flatten(0, 1), target.flatten()
    loss = torch.nn.functional.cross_entropy(logits, target, label_smoothing=0.1)
    return loss + 0.01 * logits.logsumexp(-1)[target != -100].square().mean()


def step_with_terms(model, given):
    model = copy.deepcopy(model)
    model.loss_function = lambda logits, labels, *_, **__: loss_with_terms(
        logits[:, :-1], labels[:, 1:]
    )
    return step(model, given)


def assert_fused_step(model, given, expected):
    with Watcher() as watcher, warnings.catch_warnings():
        warnings.filterwarnings("error", "softfuse")
        assert_same_step(model, given, expected)
    assert "softfuse::linear_cross_entropy" in watcher.operators
    assert not watcher.saw_logits()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_label_smoothing_and_z_loss(kind):
    model, given = build(kind), batch(padding="right", length=12)
    plain, expected = step(model, given), step_with_terms(model, given)
    assert_fused_step(patch(model, **TERMS), given, expected)
    assert_fused_step(pickle.loads(pickle.dumps(model)), given, expected)
    assert_same_step(model.eval(), given, expected)
    assert_same_step(patch(model), given, plain)
    assert_same_step(unpatch(patch(model, **TERMS)), given, plain)


@pytest.mark.filterwarnings("ignore:softfuse")
def test_the_terms_count_where_the_logits_are_made():
    model, given = small(), batch(length=9)
    model.lm_head.register_forward_hook(lambda module, arguments, logits: logits.clamp_max(0.5))
    expected = step_with_terms(model, given)
    assert_same_step(patch(model, **TERMS), given, expected)


@pytest.mark.filterwarnings("ignore:softfuse")
def test_the_terms_count_in_a_graph():
    model, given = small(), batch(length=9)
    expected = step_with_terms(model, given)
    whole = torch.compile(patch(model, **TERMS), backend="aot_eager", fullgraph=True)
    assert_same_step(whole, given, expected)
    torch.compiler.reset()
    assert_close(torch.export.export(model, (), given).module()(**given).loss.double(), expected[0])


class WithItsOwnLoss(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return transformers.modeling_outputs.CausalLMOutput(logits.square().mean(), logits)


@pytest.mark.filterwarnings("ignore:softfuse")
def test_the_terms_are_never_dropped():
    with pytest.raises(ValueError, match="need softfuse's loss, but loss is False"):
        patch(small(), loss=False, z_loss=0.1)
    with pytest.raises(ValueError, match="LlamaModel does not have a language model's loss"):
        patch(small().model, label_smoothing=0.1)
    with pytest.raises(RuntimeError, match="a loss of its own, without label_smoothing"):
        patch(WithItsOwnLoss(small().config), **TERMS)(**batch(length=4))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("label_smoothing", 1.5, ValueError),
        ("z_loss", -1, ValueError),
        ("z_loss", float("nan"), ValueError),
        ("label_smoothing", "0.1", TypeError),
    ],
)
def test_a_bad_term_changes_nothing(name, value, error):
    model = small()
    with pytest.raises(error, match=f"patch: {name} is"):
        patch(model, **{name: value})
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_makes_logits_only_for_a_reader(best_device, mode):
    model, given = build("gemma2", best_device).eval(), batch(best_device)
    expected = model(**given)
    with mode(), Watcher() as watcher:
        output = patch(model)(**given)
    assert not watcher.saw_logits()
    assert_close(output[:2], expected[:2])
    assert not output.logits.requires_grad


def adapted(device="cpu", dtype=torch.float32, **options):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 20} | options
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(build("gemma2", device, dtype, tie_word_embeddings=False), config)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_dropout": 0.3, "lora_bias": True, "r": 3},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_peft_on_the_output_layer(best_device, options):
    model, given = adapted(best_device, **options), batch(best_device, length=12)
    torch.manual_seed(0)
    expected, logits = step(model, given), model.eval()(**given).logits
    with model.disable_adapter():
        of_base = model(**given).loss
    torch.manual_seed(0)
    assert_fused_step(patch(model).train(), given, expected)
    assert_close(model.eval()(**given).logits, logits)
    with model.disable_adapter():
        assert_close(model(**given).loss, of_base)


def test_two_adapters_in_float32_beside_bfloat16_weights(best_device):
    model, given = adapted(best_device, torch.bfloat16), batch(best_device)
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    exact, peer = step(copy.deepcopy(model).float(), given)[1], step(model, given)[1]
    with Watcher() as watcher:
        own = step(patch(model, attention=False), given)[1]
    assert not watcher.saw_logits()
    assert (own - exact).norm() <= 1.5 * (peer - exact).norm()
    assert model(**given).logits.sum().dtype == torch.bfloat16


def test_lora_in_one_graph():
    model, given = adapted(), batch(length=9) | {"use_cache": False}
    expected = step(model, given)
    whole = torch.compile(patch(model), backend="aot_eager", fullgraph=True)
    assert_same_step(whole, given, expected)
    torch.compiler.reset()


def test_an_adapter_that_needs_the_logits_gets_them():
    model, given = adapted(use_dora=True), batch(length=9)
    expected = step(model, given)
    with pytest.warns(UserWarning, match="makes its logits, since its forward pass uses them"):
        assert_same_step(patch(model), given, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Lora", {"target_modules": ["q_proj"], "trainable_token_indices": [1, 5, 7]}),
        ("Lora", {"target_modules": [], "target_parameters": ["lm_head.weight"]}),
        ("Lora", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("Lora", {"target_modules": ["lm_head"], "alora_invocation_tokens": [3]}),
        ("HRA", {"target_modules": ["lm_head"]}),
        ("Shira", {"target_modules": ["lm_head"], "r": 2}),
        ("IA3", {"target_modules": ["lm_head"], "feedforward_modules": []}),
    ],
    ids=str,
)
def test_any_other_adapter_keeps_its_result(kind, options):
    peft = pytest.importorskip("peft")
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **options)
    model, given = peft.get_peft_model(small(tie_word_embeddings=True), config), batch(length=9)
    given["input_ids"][:, 4] = 3
    for each in model.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each, std=0.1)
    expected, logits = step(model, given), model(**given).logits
    assert_same_step(patch(model), given, expected)
    assert_close(model(**given).logits, logits)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "t5", "bart"])
def test_masked_and_encoder_decoder_models(best_device, kind):
    model, given = other_kind(kind, best_device), batch(best_device, "right", 30)
    expected, logits = step(model, given), model(**given).logits
    assert_fused_step(patch(model), given, expected)
    assert_close(model(**given).logits, logits)
    smoothed = patch(model, **TERMS)(**given).loss
    assert_close(smoothed, loss_with_terms(logits, given["labels"]))


def test_a_compiled_masked_model_says_that_it_makes_its_logits():
    model, given = other_kind("bert"), batch(length=9)
    expected = step(model, given)
    whole = torch.compile(patch(model), backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="makes its logits, since it is compiled, and reshapes"):
        assert_same_step(whole, given, expected)
    torch.compiler.reset()


class WritesThroughAView(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        first, second = logits.view(-1, CLASSES), logits.view(-1, CLASSES)
        first[:, :100] = 0
        loss = torch.nn.functional.cross_entropy(second, labels.flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def test_views_of_the_logits_share_them():
    model, given = WritesThroughAView(small().config), batch(length=9)
    expected = step(model, given)
    patch(model)
    with pytest.warns(UserWarning, match="uses them in __setitem__"):
        assert_same_step(model, given, expected)
    assert not model(**given).logits[..., :100].any()
    assert explain(model).endswith("not fused, since its forward pass uses them in __setitem__")


def test_it_says_why_once():
    model = patch(small())
    hook = model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="LlamaForCausalLM makes its logits") as said:
        [step(model, batch(length=4)) for _ in range(3)]
    assert [str(each.message).partition("since ")[2] for each in said] == [
        "its output layer has hooks"
    ]
    hook.remove()
    step(model, batch(length=4))
    assert explain(model) == "attention: fused\nloss: fused"


def test_explain():
    unasked = "not fused, since patch was not asked for it"
    assert explain(small()) == f"attention: {unasked}\nloss: {unasked}"
    assert explain(patch(small(), loss=False)) == f"attention: fused\nloss: {unasked}"
    assert explain(patch(small().model)).endswith("does not have a language model's loss")
    assert explain(patch(build("bloom"), attention=False)).splitlines() == [
        "attention: not fused, since BloomForCausalLM does not take its attention from "
        "AttentionInterface",
        "loss: fused only in calls with labels, and there has been none",
    ]
    step(model := patch(small(), **TERMS), batch(length=4))
    assert explain(model).endswith("loss: fused; label_smoothing=0.1; z_loss=0.01")


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_and_a_gradient_penalty():
    model, given = small(), batch(length=5)
    embedded = model.get_input_embeddings()(given.pop("input_ids")).detach().requires_grad_()

    def derivatives():
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(embedded, embedded.detach().cos())
            slope = torch.autograd.forward_ad.unpack_dual(model(inputs_embeds=dual, **given).loss)
        loss = model(inputs_embeds=embedded, **given).loss
        [first] = torch.autograd.grad(loss, embedded, create_graph=True)
        return slope.tangent, torch.autograd.grad(first.square().sum(), embedded)

    expected = derivatives()
    patch(model)
    assert_close(derivatives(), expected)
