"""A patched model's logits, which are made at their first use."""

import copy
import pickle

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import softfuse as sf
from language_models import CLASSES, Watcher, assert_close, assert_same_step, batch, build, step
from softfuse.transformers import patch

CHANGED = "the output layer's weights or input have changed"


@pytest.mark.parametrize("kind", ["llama", "gemma2", "cohere", "phi"])
@pytest.mark.parametrize("return_dict", [True, False])
def test_outputs_keep_their_places(best_device, kind, return_dict):
    model, given = build(kind, best_device), batch(best_device) | {"return_dict": return_dict}
    expected = model(**given)
    output = patch(model)(**given)
    assert len(output) == len(expected)
    assert isinstance(output[1], torch.Tensor)
    assert_close(output[:2], expected[:2])


def test_other_calls_get_plain_logits():
    model, given = build("llama"), batch()
    expected = model(**given).logits
    for output in (
        patch(model, loss=False)(**given),
        patch(model)(given["input_ids"]),
        model.eval()(given["input_ids"]),
    ):
        assert type(output.logits) is torch.Tensor
        assert_close(output.logits, expected)


def test_they_are_as_the_forward_pass_would_have_made_them(best_device):
    model, given = build("gemma2", best_device), batch(best_device)
    with torch.autocast(best_device.type, torch.bfloat16):
        expected = patch(model)(given["input_ids"]).logits
        logits = model(**given).logits
    with torch.no_grad():
        assert logits.dtype == torch.bfloat16
        assert torch.equal(logits, expected)
    assert logits.sum().requires_grad


def after_a_look(logits):
    with torch.inference_mode():
        logits.argmax(-1)
    return logits.square().mean()


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    "use",
    [
        lambda logits: logits[:, 3:].square().mean(),
        lambda logits: logits.float().mul_(3).logsumexp(-1).mean(),
        lambda logits: sf.logsumexp(logits, dim=-1).mean(),
        lambda logits: Doubled.apply(logits).square().mean(),
        lambda logits: torch.as_tensor(logits, dtype=torch.float64).square().mean(),
        after_a_look,
    ],
)
def test_a_second_loss_gets_its_gradient(best_device, use):
    def gradients(model):
        output = model(**batch(best_device))
        return torch.autograd.grad(output.loss + use(output.logits), list(model.parameters()))

    model = build("gemma2", best_device)
    expected = gradients(model)
    assert_close(gradients(patch(model)), expected)


def test_they_can_be_written_printed_and_saved():
    model = build("llama")
    expected = model(**batch(length=4)).logits.detach()
    with torch.no_grad():
        fresh = [patch(model)(**batch(length=4)).logits for _ in range(5)]
    assert_close(torch.tensor(fresh[0].tolist()), expected)
    assert_close(pickle.loads(pickle.dumps(fresh[1])), expected)
    assert_close(copy.deepcopy(fresh[2]), expected)
    assert "nan" not in repr(fresh[3])
    fresh[4][0] = expected[0] = 7
    assert_close(torch.from_numpy(fresh[4].numpy()), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda head: torch.optim.SGD(head.parameters(), 1e-3).step(),
        lambda head: torch.optim.AdamW(head.parameters(), 1e-6, fused=True).step(),
        lambda head: head.weight.data.mul_(2),
        lambda head: head.weight.data[7, 5].add_(1e-6),
        lambda head: head.bias.data[9].add_(1),
        lambda head: head.half(),
        lambda head: head.weight.untyped_storage().resize_(0),
    ],
)
def test_they_are_never_those_of_newer_weights(best_device, change):
    model, given = patch(build("phi", best_device)), batch(best_device, length=9)
    unread, read = model(**given), model(**given)
    unread.loss.backward()
    expected = read.logits.detach().clone()
    change(model.lm_head)
    assert torch.equal(read.logits, expected)
    with pytest.raises(RuntimeError, match=CHANGED):
        unread.logits.argmax(-1)


def test_a_new_output_layer_is_fused_too():
    model = patch(build("llama"))
    model.resize_token_embeddings(CLASSES + 5, mean_resizing=False)
    with Watcher() as watcher:
        assert model(**batch()).logits.shape == (3, 90, CLASSES + 5)
    assert "softfuse::linear_cross_entropy" in watcher.operators


def test_an_error_in_forward_leaves_the_model_as_it_was():
    model, given = patch(build("llama")), batch()
    expected = step(model, given)
    with pytest.raises(RuntimeError, match="invalid for input"):
        model(given["input_ids"], labels=given["labels"][:1])
    assert type(model(given["input_ids"]).logits) is torch.Tensor
    assert_same_step(model, given, expected)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    address = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", address, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("option", ["broadcast_buffers", "find_unused_parameters", "static_graph"])
def test_ddp_makes_none(option):
    model, given = build("llama", use_cache=False), batch()
    expected, logits = step(model, given), model(**given).logits
    wrapped = torch.nn.parallel.DistributedDataParallel(patch(model), **{option: True})
    with Watcher() as watcher:
        for _ in range(2):
            assert_same_step(wrapped, given, expected)
    assert not watcher.saw_logits()
    assert_close(wrapped(**given).logits, logits)


@pytest.mark.usefixtures("process_group")
@pytest.mark.filterwarnings("error:FSDP2")
def test_fsdp_makes_none_and_they_outlive_its_weights():
    model, given = build("llama", use_cache=False), batch(length=9)
    expected = model(**given)
    fully_shard(patch(model), mesh=init_device_mesh("cpu", (1,)))
    with Watcher() as watcher:
        output = model(**given)
        output.loss.backward()
    assert not watcher.saw_logits()
    assert_close(output.loss, expected.loss)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    assert_close(output.logits, expected.logits)


@pytest.mark.parametrize("use", [torch.sum, lambda logits: Doubled.apply(logits).sum() / 2])
def test_a_wrappers_hook_makes_none_and_gets_their_gradient(use):
    logits, seen = patch(build("llama"))(**batch(length=4)).logits, []

    def hook(gradient):
        seen.append(gradient)

    hook.__module__ = fully_shard.__module__
    with Watcher() as watcher:
        logits.register_hook(hook)
        logits.register_hook(hook).remove()
    assert not watcher.saw_logits()
    use(logits).backward()
    assert_close(seen, [torch.ones(3, 4, CLASSES)])


@pytest.mark.parametrize("watch", [lambda x: x.register_hook(torch.neg), lambda x: x.retain_grad()])
def test_a_hook_that_would_miss_the_loss_is_refused(watch):
    logits = patch(build("llama"))(**batch(length=4)).logits
    for _ in ("before their first use", "after it"):
        with pytest.raises(RuntimeError, match=r"would miss the fused loss's.*loss=False"):
            watch(logits)
        logits.sum()


def test_a_model_without_memory():
    with torch.device("meta"):
        model = patch(build("llama", "meta"))
        tokens = torch.zeros(2, 9, dtype=torch.long)
    assert model(tokens, labels=tokens).logits.argmax(-1).shape == (2, 9)
