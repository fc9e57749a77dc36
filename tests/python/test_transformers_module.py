"""A patched model is an ordinary module: it is copied, wrapped, compiled, exported and freed."""

import copy
import gc
import pickle
import weakref

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers

from language_models import Watcher, assert_close, assert_same_step, batch, build, step
from softfuse.transformers import patch, unpatch

pytestmark = pytest.mark.usefixtures("without_sdpa")


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    torch.compiler.reset()
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def is_fused(model, given):
    with Watcher() as watcher:
        step(model, given)
    return not watcher.saw_logits()


def assert_trains_alone(model, original):
    original.zero_grad()
    model.zero_grad()
    model(**batch(length=9)).loss.backward()
    assert all(each.grad is None for each in original.parameters())
    assert all(each.grad is not None for each in model.parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    model = patch(build("llama"))
    other = clone(model)
    assert_trains_alone(other, model)
    assert is_fused(other, batch())
    assert not is_fused(unpatch(other), batch())
    assert (type(other), other.config._attn_implementation) == (type(build("llama")), "eager")
    assert model.config._attn_implementation == "softfuse"
    assert is_fused(model, batch())


def test_trainer_with_bfloat16_makes_no_logits_and_leaves_a_model_that_copies(tmp_path):
    model, given = patch(build("llama")), batch(length=9)
    rows = [{name: each[i] for name, each in given.items()} for i in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, report_to=[], save_strategy="no"
    )
    with Watcher() as watcher:
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert "softfuse::linear_cross_entropy" in watcher.operators
    assert not watcher.saw_logits()
    assert_trains_alone(copy.deepcopy(model), model)
    assert_trains_alone(copy.deepcopy(unpatch(model)), model)
    assert not is_fused(model, given)


@pytest.mark.parametrize("patches_first", [True, False])
def test_accelerates_wrapper(patches_first):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, mixed_precision="bf16")
    model, given = build("llama"), batch(length=9)
    model = patch(accelerator.prepare(patch(model) if patches_first else model))
    assert is_fused(model, given)
    logits = model(**given).logits
    assert logits.dtype == torch.float32
    assert torch.equal(logits, model(given["input_ids"]).logits)
    assert_trains_alone(copy.deepcopy(model), model)
    assert not is_fused(unpatch(model), given)
    bare = patch(accelerator.unwrap_model(patch(model), keep_fp32_wrapper=False))
    assert is_fused(bare, given)
    other = pickle.loads(pickle.dumps(bare))
    assert_trains_alone(other, model)
    assert is_fused(other, given)


def test_data_parallel(best_device):
    """On a GPU, two replicas share it. On the CPU there are none."""
    model, given = build("llama", best_device, use_cache=False), batch(best_device)
    given = {name: each[:2] for name, each in given.items()}
    expected = model(**given)
    gradients = torch.autograd.grad(expected.loss, list(model.parameters()))
    replica = patch(model)._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica
    if best_device.type == "cuda":
        output = torch.nn.DataParallel(model, [0, 0])(**given)
        assert_close(output.logits, expected.logits)
        assert_close(torch.autograd.grad(output.loss.mean(), list(model.parameters())), gradients)


def test_deleting_it_frees_the_weights():
    model = patch(build("llama"))
    step(model, batch())  # Whatever a first call imports may keep frames.
    gc.collect()
    gc.disable()
    try:
        step(model, batch())
        weights = [weakref.ref(each) for each in model.parameters()]
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def compiled(model, **options):
    return torch.compile(model, backend="aot_eager", **options)


@pytest.mark.parametrize("padding", [None, "left"])
def test_one_graph(best_device, padding):
    model, given = build("gemma2", best_device, use_cache=False), batch(best_device, padding)
    expected, logits = step(model, given), patch(model)(**given).logits.detach()
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        assert not any(
            torch.is_tensor(e) and e.shape == logits.shape and any(e.stride()) for e in values
        )
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    whole = torch.compile(model, backend=backend, fullgraph=True)
    assert_same_step(whole, given, expected)
    assert any("linear_cross_entropy" in each for each in targets)
    assert_close(whole(**given).logits, logits)
    output = whole(**given)
    model.lm_head.weight.data.add_(1)
    with pytest.raises(RuntimeError, match="have changed"):
        output.logits.sum()


def test_one_graph_that_packs_and_uses_the_logits():
    model, given = patch(build("llama", num_hidden_layers=1)), batch(length=9)
    offsets = torch.tensor([0, 4, 9, 18, 27])
    given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": False}

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            output = model(**given)
        return output.loss + output.logits.float().square().mean()

    own, expected = (
        torch.autograd.grad(each(), list(model.parameters()))
        for each in (compiled(loss, fullgraph=True), loss)
    )
    torch.testing.assert_close(own, expected, rtol=0.02, atol=0.002)


def test_graph_breaks_do_not_compile_again_at_each_step():
    model, given = build("cohere", num_hidden_layers=1, use_cache=False), batch(length=9)
    expected = step(model, given)
    model.model.forward = torch.compiler.disable(model.model.forward)
    broken = compiled(patch(model))
    assert_same_step(broken, given, expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(broken, given, expected)
        assert broken(**given).logits.made is None


def test_layers_that_are_compiled_alone():
    model = build("llama", num_hidden_layers=1, use_cache=False)
    batches = [batch(), batch(padding="right"), batch()]
    expected = [step(model, each) for each in batches]
    patch(model).model.layers[0].compile(backend="aot_eager", fullgraph=True)
    for given, wanted in zip(batches, expected, strict=True):
        assert_same_step(model, given, wanted)


def test_a_compiled_decoding_step(best_device):
    model, prompts = build("llama", best_device, num_hidden_layers=1), batch(best_device, "left", 9)
    del prompts["labels"]
    options = {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    expected = model.eval().generate(**prompts, **options)
    patch(model).model.compile(backend="aot_eager", fullgraph=True)
    assert torch.equal(model.generate(**prompts, **options), expected)


@pytest.mark.parametrize(("training", "strict"), [(False, False), (True, False), (True, True)])
def test_export(training, strict):
    model = build("llama", num_hidden_layers=1, use_cache=False).train(training)
    example, given = batch(padding="right"), batch(padding="right")
    given = {name: each.flip(0) for name, each in given.items()}
    expected = model(**given)
    program = torch.export.export(patch(model), (), example, strict=strict)
    assert "softfuse.attention" in str(program.graph)
    assert_close(program.module()(**given)[:2], expected[:2])


def test_functional_gradients():
    model, given = build("llama", use_cache=False), batch(length=9)
    weights = dict(model.named_parameters())
    gradient = torch.func.grad(lambda each: torch.func.functional_call(model, each, (), given).loss)
    expected = gradient(weights)
    patch(model)
    assert_close(gradient(weights), expected)
