"""The operations where each rank of a `torch.distributed` group holds a slice of the classes.

Slices follow each other in the order of the ranks, and may be uneven or empty. Every rank has the
same rows, and makes the same calls and backward passes. Targets are indices among all classes.
Results and gradients are those of one process: whole where they have no axis of classes, and
otherwise the rank's slice. Each function takes the keywords of its namesake in `softfuse`.

Ranks first tell each other their sizes, for which the host waits. `piece=(start, total)` spares
that. A `DTensor` that is sharded along its classes needs neither that nor `group`.
"""

from typing import Any

from torch import Tensor

import softfuse
from softfuse._arguments import Dim
from softfuse._frameworks import WithFramework
from softfuse._frameworks.torch.sharded.exchange import Group
from softfuse.distributed._framework import SliceFramework

__all__ = [
    "attention",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "sample",
    "softmax",
    "softmax_topk",
    "token_logprobs",
]


def _on(array: Tensor, group: Group) -> Any:
    return WithFramework(array, SliceFramework(group))


def softmax(x: Tensor, dim: Dim = -1, *, group: Group = None, **options: Any) -> Tensor:
    """This rank's slice of the softmax of whole rows."""
    result: Tensor = softfuse.softmax(_on(x, group), dim, **options)
    return result


def log_softmax(x: Tensor, dim: Dim = -1, *, group: Group = None, **options: Any) -> Tensor:
    """This rank's slice of the log-probabilities of whole rows."""
    result: Tensor = softfuse.log_softmax(_on(x, group), dim, **options)
    return result


def logsumexp(x: Tensor, dim: Dim = -1, *, group: Group = None, **options: Any) -> Tensor:
    """That of whole rows, on every rank."""
    result: Tensor = softfuse.logsumexp(_on(x, group), dim, **options)
    return result


def softmax_topk(
    x: Tensor, k: int, *, group: Group = None, **options: Any
) -> softfuse.TopK[Tensor]:
    """The best of all classes along the last axis, on every rank."""
    return softfuse.softmax_topk(_on(x, group), k, **options)


def sample(x: Tensor, *, group: Group = None, **options: Any) -> softfuse.Sample:
    """The same tokens on every rank. `allowed` has the words of all classes."""
    return softfuse.sample(_on(x, group), **options)


def cross_entropy(logits: Tensor, target: Tensor, *, group: Group = None, **options: Any) -> Tensor:
    """The loss, on every rank. `class_weight` is that of the rank's classes, or of all."""
    result: Tensor = softfuse.cross_entropy(_on(logits, group), target, **options)
    return result


def token_logprobs(logits: Tensor, target: Tensor, *, group: Group = None, **options: Any) -> Any:
    """The log-probabilities, and any entropies and predictions, on every rank."""
    return softfuse.token_logprobs(_on(logits, group), target, **options)


def divergence(student: Tensor, teacher: Tensor, *, group: Group = None, **options: Any) -> Tensor:
    """The divergence, on every rank, from the same slice of both models' logits."""
    result: Tensor = softfuse.divergence(_on(student, group), teacher, **options)
    return result


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    **options: Any,
) -> Tensor:
    """`weight` and `bias` are the rank's slices. Every rank has all of `x`, and of its gradient."""
    result: Tensor = softfuse.linear_cross_entropy(_on(x, group), weight, target, bias, **options)
    return result


def linear_token_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    **options: Any,
) -> Any:
    """As `token_logprobs`, for a layer that is sliced as in `linear_cross_entropy`."""
    return softfuse.linear_token_logprobs(_on(x, group), weight, target, bias, **options)


def linear_divergence(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    group: Group = None,
    **options: Any,
) -> Tensor:
    """As `divergence`, for two layers that are sliced alike, as in `linear_cross_entropy`."""
    layers = weight, teacher_x, teacher_weight, bias, teacher_bias
    result: Tensor = softfuse.linear_divergence(_on(x, group), *layers, **options)
    return result


def attention(q: Tensor, k: Tensor, v: Tensor, *, group: Group = None, **options: Any) -> Any:
    """`k` and `v` are the rank's slices of the keys. Every rank has all of `q` and the result."""
    return softfuse.attention(_on(q, group), k, v, **options)
