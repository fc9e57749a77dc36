"""Patched models under FSDP2, on two processes."""

import copy
import warnings
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("peft")

import peft
import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_prepare_model
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from language_models import Watcher, assert_close, batch, build, other_kind
from ranks import Ranks
from softfuse.transformers import explain, patch


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(2, "gloo", tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


def as_accelerate(model, mesh, policy):
    """An Accelerator takes FSDP only on a GPU, but its wrapping works anywhere."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", mixed_precision_policy=policy
    )
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=mesh,
        parallelism_config=SimpleNamespace(fsdp_dim_names=mesh.mesh_dim_names),
        device=torch.device("cpu"),
        mixed_precision="no",
    )
    return fsdp2_prepare_model(accelerator, model)


def with_the_head_freed(model, mesh, policy):
    fully_shard(model.get_output_embeddings(), mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def with_all_freed(model, mesh, policy):
    return fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def train_and_evaluate(model, given):
    """Two steps of two batches each, since FSDP's state outlasts both."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    with Watcher() as watcher:
        for turn in range(4):
            losses.append(model(**given).loss.float())
            losses[-1].backward()
            if turn % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()
        weights = torch.cat([each.full_tensor().flatten() for each in model.parameters()])
        with torch.no_grad():
            output = model.eval()(**given)
    # One rank alone may read them.
    logits = output.logits.float() if dist.get_rank() == 0 else torch.zeros(1)
    return (torch.stack([*losses, output.loss.float()]), weights, logits), watcher.saw_logits()


def compare(_, shard, kind, dtype):
    model = build("llama", use_cache=False, num_hidden_layers=1, tie_word_embeddings=kind == "tied")
    if kind == "lora":
        config = peft.LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    policy = MixedPrecisionPolicy(param_dtype=dtype, output_dtype=dtype)
    given = {name: each[dist.get_rank()][None] for name, each in batch(length=40).items()}

    expected, peers = (
        train_and_evaluate(shard(copy.deepcopy(model), mesh, each), given)[0]
        for each in (MixedPrecisionPolicy(), policy)
    )
    model = shard(patch(model), mesh, policy)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "softfuse|FSDP2")
        own, saw_logits = train_and_evaluate(model, given)
    assert not saw_logits
    assert explain(model) == "attention: fused\nloss: fused"
    for each, peer, wanted in zip(own, peers, expected, strict=True):
        assert (each - wanted).norm() <= max(2 * (peer - wanted).norm(), 1e-5 * wanted.norm())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["untied", "tied", "lora"])
def test_as_accelerate_wraps_it(ranks, kind, dtype):
    ranks.run(compare, as_accelerate, kind, dtype)


@pytest.mark.parametrize("kind", ["untied", "lora"])
@pytest.mark.parametrize("shard", [with_the_head_freed, with_all_freed])
def test_weights_that_are_freed_after_the_forward_pass(ranks, shard, kind):
    ranks.run(compare, shard, kind, None)


def logits_outlast_the_weights(_, kind):
    """FSDP frees them in the backward pass, and a masked model's around its head even sooner."""
    mesh, given = init_device_mesh("cpu", (2,)), batch(length=9)
    untied = {"tie_word_embeddings": False}
    plain = other_kind("bert", **untied) if kind == "masked" else build("llama", **untied)
    model = patch(copy.deepcopy(plain))
    if kind == "masked":
        fully_shard(model.cls, mesh=mesh)
    output = fully_shard(model, mesh=mesh)(**given)
    output.loss.backward()
    assert_close(output[:2], plain(**given)[:2])


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_logits_that_are_read_after_the_backward_pass(ranks, kind):
    ranks.run(logits_outlast_the_weights, kind)
