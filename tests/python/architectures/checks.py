"""What a patched model must have in common with the eager one."""

import functools

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from architectures.inputs import BATCH, accepts
from architectures.models import LENGTH
from architectures.quirks import WITHOUT_LABELS

# Of float32 results through a few layers, relative to their norm. A wrong mask costs over 1e-2.
TOLERANCE = 2e-4
FIRST = 5  # The length of a packed row's first document.


class DiffersError(AssertionError):
    pass


def run(model, given):
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002  Speech models draw their masks from it.
    return model(**given)


def results(output):
    """The first few arrays: logits or states, and not what is kept of every layer."""
    values = output.values() if isinstance(output, dict) else [output]
    arrays = [each for each in values if isinstance(each, torch.Tensor)] or tree_leaves(output)
    arrays = [each for each in arrays if isinstance(each, torch.Tensor) and each.ndim]
    return [each for each in arrays if each.is_floating_point()][:3]


def is_close(own, expected):
    # Some logits are hidden by the lowest number, which would swamp the norm.
    own, expected = (each.detach().where(each.abs() < 1e15, 0) for each in (own, expected))
    return own.shape == expected.shape and (own - expected).norm() <= TOLERANCE * expected.norm()


def compare(own, expected):
    if own.keys() != expected.keys():
        raise DiffersError(f"only one has {sorted(own.keys() ^ expected.keys())}")
    for name, each in expected.items():
        if not is_close(own[name], each) or not torch.equal(own[name].isnan(), each.isnan()):
            raise DiffersError(f"{name} differs")


def step(model, given, is_text=None):
    """The outputs where there is text, the loss, and all gradients."""
    model.train().zero_grad()
    output = run(model, given)
    found = {}
    for place, each in enumerate(results(output)):
        has_tokens = is_text is not None and each.shape[:2] == is_text.shape
        found[f"output {place}"] = each[is_text] if has_tokens else each
    loss = output.get("loss") if isinstance(output, dict) and "labels" in given else None
    if loss is None:
        loss = sum(
            (each.where(each.abs() < 1e15, 0) * _pattern(each)).sum() for each in found.values()
        )
    else:
        found["the loss"] = loss
    if loss.requires_grad:
        loss.sum().backward()
        gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        found["the gradient"] = torch.cat(gradients)
        if found["the gradient"].isnan().any():
            raise FloatingPointError("the gradient has a NaN")
    return found


def _pattern(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0))


def with_labels(model, given, counts=None):
    targets = given.get("decoder_input_ids", given.get("input_ids"))
    takes_labels = accepts(model, "labels") and model.config.model_type not in WITHOUT_LABELS
    has_head = model.can_generate() or model.get_output_embeddings() is not None
    if targets is None or not takes_labels or not has_head:
        return given
    is_masked = counts is not None and "decoder_input_ids" not in given
    return given | {"labels": targets.where(counts, -100) if is_masked else targets}


def training(model, given):
    return step(model, with_labels(model, given))


def evaluation(model, given):
    with torch.no_grad():
        output = run(model.eval(), given)
    return {f"output {place}": each for place, each in enumerate(results(output))}


def _is_text(side):
    is_text = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 4]])
    return is_text.flip(-1) if side == "left" else is_text


def padded(model, given, side):
    is_text = _is_text(side)
    given = with_labels(model, given, is_text & is_text.roll(1, -1))
    return step(model, given | {"attention_mask": is_text.long()}, is_text)


def packed(given):
    positions = torch.cat([torch.arange(FIRST), torch.arange(LENGTH - FIRST)])
    return given | {"position_ids": positions.repeat(BATCH, 1)}


def packing(model, given):
    return training(model, packed(given) | {"use_cache": False})


def generation(model, given, padding=None, **options):
    given = {name: each for name, each in given.items() if name != "decoder_input_ids"}
    if padding is not None:
        given["attention_mask"] = _is_text(padding).long()
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        options["decoder_start_token_id"] = 2
    torch.manual_seed(0)
    output = model.eval().generate(
        **given,
        **options,
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    return {"the logits": torch.stack(output.logits)}


def _moved(model, given, changed, watched):
    """Whether the outputs at some places depend on the tokens at others."""
    # BLIP-2 takes a decoder's tokens even if its language model has no encoder, and ignores them.
    has_decoder = model.config.is_encoder_decoder or "input_ids" not in given
    name = "decoder_input_ids" if has_decoder and "decoder_input_ids" in given else "input_ids"
    other = given[name].clone()
    other[:, changed] += 1
    before, after = (evaluation(model, given | {name: each}) for each in (given[name], other))
    return not is_close(before["output 0"][:, watched], after["output 0"][:, watched])


def later_tokens(model, given):
    sees_ahead = _moved(model, given, slice(-1, None), slice(None, -1))
    return {"the dependence on a later token": torch.tensor(float(sees_ahead))}


def _offsets():
    offsets = torch.tensor([0, FIRST, LENGTH, LENGTH + FIRST, 2 * LENGTH], dtype=torch.int32)
    lengths = dict.fromkeys(("max_length_q", "max_length_k"), LENGTH - FIRST)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets} | lengths


def mixes_documents(model, given, collated):
    """`collated` is as DataCollatorWithFlattening gives it, with the model's default cache."""
    given = packed(given) | (_offsets() if collated else {"use_cache": False})
    return _moved(model, given, slice(None, FIRST), slice(FIRST, None))


def applicable(model, given):
    """By name, functions of a model and its inputs."""
    checks = {"training": training, "evaluation": evaluation}
    has_text = "input_ids" in given
    if has_text or "decoder_input_ids" in given:
        checks["later tokens"] = later_tokens
    if has_text:
        checks["left padding"] = functools.partial(padded, side="left")
        checks["right padding"] = functools.partial(padded, side="right")
        checks["packing"] = packing
    if model.can_generate():
        padding = "left" if has_text else None
        checks["generation"] = generation
        checks["padded generation"] = functools.partial(generation, padding=padding)
        checks["static cache"] = functools.partial(generation, cache_implementation="static")
    return checks
