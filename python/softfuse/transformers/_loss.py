"""Which models have a loss to fuse, and the `loss_function` that causal ones get."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

import softfuse as sf
from softfuse.transformers._head_call import ForwardPass
from softfuse.transformers._logits import Logits


def refusal(model: PreTrainedModel) -> str | None:
    """Why the model has no loss that could be fused."""
    own = vars(model).get("_loss_function", ForCausalLMLoss)
    if own is not ForCausalLMLoss and not isinstance(own, CausalLoss):
        return f"{type(model).__name__} has a loss_function of its own"
    if model.get_output_embeddings() is None and not is_causal(model):
        return f"{type(model).__name__} does not have a language model's loss"
    return None


def is_causal(model: PreTrainedModel) -> bool:
    """With the library's usual loss, which a model of no known kind gets too."""
    usual = LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)
    is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    return is_decoder and usual is ForCausalLMLoss


class CausalLoss:
    """Has the arguments and the meaning of Transformers' ForCausalLMLoss."""

    def __init__(self, during: ForwardPass) -> None:
        self.during = during

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if logits.shape[-1] != vocab_size:
            logits = logits.reshape(-1, vocab_size)
        target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "reduction": "mean" if num_items_in_batch is None else "sum",
            **self.during.loss_options(),
        }
        if isinstance(logits, Logits):
            loss = logits.cross_entropy(target, **options)
        else:
            loss = sf.cross_entropy(logits, target, dim=-1, **options)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch
