"""Small language models of Transformers, their batches, and a training step."""

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

CLASSES = 203
SMALL = {
    "vocab_size": CLASSES,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# Each has something that the others lack.
KINDS = {
    "llama": {},
    "gpt2": NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 20},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.4},
    "phi": {},
}


def build(kind, device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | KINDS.get(kind, {}) | changes)
    config._experts_implementation = "eager"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device, dtype).train()


def batch(device="cpu", padding=None, length=90):
    tokens = torch.randint(2, CLASSES, (3, length), generator=torch.Generator().manual_seed(1))
    if padding is None:
        return {"input_ids": tokens.to(device), "labels": tokens.to(device)}
    is_text = torch.arange(length) < torch.tensor([[length], [length - 7], [length // 3]])
    is_text = is_text.flip(-1) if padding == "left" else is_text
    # No loss is asked of a position that sees nothing.
    counts = is_text & is_text.roll(1, -1)
    given = {"input_ids": tokens, "attention_mask": is_text, "labels": tokens.where(counts, -100)}
    return {name: each.to(device) for name, each in given.items()}


def step(model, given):
    """The loss, and all gradients as one vector."""
    model.zero_grad()
    loss = model(**given).loss
    loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return loss.detach().double(), torch.cat(gradients).double()


def assert_same_step(model, given, expected):
    torch.testing.assert_close(step(model, given), expected, rtol=1e-4, atol=1e-5)


def assert_close(own, expected):
    torch.testing.assert_close(own, expected, rtol=1e-4, atol=1e-4)


class Watcher(TorchDispatchMode):
    """Notes operators, and the shapes of results that are more than one broadcast number."""

    def __init__(self):
        super().__init__()
        self.operators, self.shapes, self.waits = set(), set(), 0

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        result = operator(*arguments, **keywords or {})
        self.operators.add(operator.name())
        self.waits += operator.name() in ("aten::_local_scalar_dense", "aten::equal")
        if isinstance(result, torch.Tensor) and any(result.stride()):
            self.shapes.add(result.shape)
        return result

    def saw_logits(self):
        return any(shape[-1:] == (CLASSES,) and len(shape) == 3 for shape in self.shapes)


def other_kind(kind, device="cpu", **sizes):
    """A masked or an encoder-decoder model."""
    sizes |= {"vocab_size": CLASSES, "hidden_size": 32, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "pad_token_id": 0, "decoder_start_token_id": 1}
    sizes |= {"intermediate_size": 48, "decoder_layers": 1, "decoder_attention_heads": 2}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    sizes |= {"num_decoder_layers": 1, "use_cache": False}
    auto = "AutoModelForSeq2SeqLM" if kind in ("t5", "bart") else "AutoModelForMaskedLM"
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    )
    if kind == "bart":
        model.final_logits_bias.normal_()
    return model.to(device).eval()
