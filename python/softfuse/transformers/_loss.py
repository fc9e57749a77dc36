"""A causal language model's loss. The model's own `forward` runs, and its logits are put off."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

import softfuse as sf
from softfuse.transformers._lazy import can_be_lazy
from softfuse.transformers._logits import HeadCall, Logits


def is_causal_language_model(model: PreTrainedModel) -> bool:
    """With the library's usual loss, which a model of no known kind gets too."""
    usual = LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)
    own = getattr(model, "_loss_function", usual)
    is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    return is_decoder and own in (ForCausalLMLoss, causal_loss)


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Has the arguments and the meaning of Transformers' ForCausalLMLoss."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    if logits.shape[-1] != vocab_size:
        logits = logits.reshape(-1, vocab_size)
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    reduction = "mean" if num_items_in_batch is None else "sum"
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction}
    if isinstance(logits, Logits):
        loss = logits.cross_entropy(target, **options)
    else:
        loss = sf.cross_entropy(logits, target, dim=-1, **options)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


class _LazyHead:
    """Stands in for the output layer during one call of the model."""

    def __init__(self, head: nn.Linear, max_workspace: int | None) -> None:
        self.head, self.max_workspace = head, max_workspace
        self.calls: list[HeadCall] = []

    def __call__(self, x: Tensor) -> Tensor:
        call = HeadCall(x, self.head, self.max_workspace)
        self.calls.append(call)
        return Logits.of(call, call.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


def with_lazy_logits(
    model: PreTrainedModel, forward: Callable[[], Any], max_workspace: int | None
) -> Any:
    """Nothing stays on the output layer, so the model may get a new one at any time."""
    head = model.get_output_embeddings()
    if vars(model).get("_loss_function") is not causal_loss or not _is_plain(head):
        return forward()
    place = _place_of(head, model)
    if place is None or getattr(model, "_is_replica", False):  # DataParallel gathers the logits.
        return forward()
    siblings, name = place
    siblings[name] = lazy = _LazyHead(head, max_workspace)
    try:
        output = forward()
    finally:
        siblings[name] = head
    for call in lazy.calls:
        call.seal()
    return output


def _place_of(head: nn.Module, model: nn.Module) -> tuple[dict[str, Any], str] | None:
    for parent in model.modules():
        for name, child in parent._modules.items():
            if child is head:
                return parent._modules, name
    return None


def _is_plain(head: nn.Module | None) -> bool:
    """A layer that is wrapped, quantised, sharded or watched must run when it is called."""
    if type(head) is not nn.Linear or "forward" in vars(head) or not can_be_lazy():
        return False
    hooks = (
        head._forward_pre_hooks,
        head._forward_hooks,
        head._backward_pre_hooks,
        head._backward_hooks,
        nn.modules.module._global_forward_hooks,
    )
    return type(head.weight) in (nn.Parameter, Tensor) and not any(len(each) for each in hooks)
