"""The peers of the trials that need PyTorch, as functions of an operation's arguments."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softfuse._steps import Rows, widened
from softfuse.bench import attention_peers
from softfuse.bench.cases import Case
from softfuse.bench.score_options import ScoreOptions
from softfuse.bench.workloads import Call, Workload, as_tensor


def function_of(name: str, work: Workload, score: ScoreOptions, unfused: Call) -> Call | None:
    """None if the peer has no such operation, and ImportError if it is not installed."""
    case, kind = work.case, work.case.kind
    if name in ("eager", "compile"):
        if kind.is_attention and math.prod(case.shape) > attention_peers.MOST_STORED_SCORES:
            return None
        if name == "eager":
            allocates = work.on_gpu or case.host_time
            return (None if allocates else _preallocated_steps(work, score)) or unfused
        torch.compiler.reset()
        return torch.compile(lambda *arguments: unfused(*arguments), dynamic=False, fullgraph=True)
    if kind.is_attention:
        return attention_peers.function_of(name, score)
    if name == "product" and kind.is_fused:
        return _products(work)
    if name == "chunked" and case.operation == "linear_cross_entropy" and not case.has_options:
        if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
            raise ImportError("this PyTorch has no linear_cross_entropy")
        options = torch.nn.LinearCrossEntropyOptions()  # Without them, it makes all logits.
        return _on_a_matrix(lambda *each: functional.linear_cross_entropy(*each, options=options))
    if name == "trl" and work.on_gpu and not case.has_options:
        return _trl(case)
    return _liger(work) if name == "liger" and work.on_gpu else None


def in_place_of_steps(case: Case) -> Call | None:
    """Where a PyTorch user would call something else than the plain steps."""
    if case.kind.timed == "backward":
        backward = getattr(torch, f"_{case.operation}_data")
        return lambda y, upstream: backward(upstream, y, case.dim, y.dtype)

    normalise: Any = getattr(torch, case.kind.name.removeprefix("linear_"), None)
    if normalise and case.kind.normalises and not case.has_options:  # The steps cost host time.
        if case.kind.is_linear:
            return lambda *layer: normalise(functional.linear(*layer), -1)
        return lambda x: normalise(x, case.dim)

    def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
        logits = logits.float() if logits.itemsize == 2 else logits
        is_usual = logits.ndim == 1 or case.dim % logits.ndim == 1
        return functional.cross_entropy(logits if is_usual else logits.movedim(case.dim, 1), target)

    def loss_less_entropy(logits: Tensor, target: Tensor) -> Any:
        logs = widened(logits, torch.float32).log_softmax(-1)
        return ((logs.exp() * logs).sum(-1) - logs.gather(-1, target[..., None])[..., 0]).mean()

    if case.operation == "linear_cross_entropy" and not case.has_options:
        return _on_a_matrix(lambda x, w, target: cross_entropy(functional.linear(x, w), target))
    return {"cross_entropy": cross_entropy, "token_logprobs": loss_less_entropy}.get(case.operation)


def _preallocated_steps(work: Workload, score: ScoreOptions) -> Call | None:
    """On the CPU, where every contender that can take an output gets one."""
    case, kind, out = work.case, work.case.kind, as_tensor(work.out)
    if case.operation == "softmax_matmul":
        probabilities = torch.ones_like(as_tensor(work.x))

        def product(a: Tensor, v: Tensor) -> Tensor:
            rows = Rows(a, style="usual", **score.of_scores)
            torch.softmax(rows.scores, -1, out=probabilities)
            return torch.matmul(rows.dropped(probabilities, case.dropout, None), v, out=out)

        return product
    if not kind.is_linear or not (kind.normalises or kind.is_topk):
        return None
    logits = _logits(work)
    normalise: Any = torch.log_softmax if "log_" in kind.name else torch.softmax

    def layer(x: Tensor, weight: Tensor, *others: Any) -> Any:
        """In one array, which is kinder to the caches than two."""
        torch.addmm(others[-1], _matrix(x), weight.T, out=_matrix(logits))
        normalise(logits, -1, out=logits)
        return logits.topk(case.k) if kind.is_topk else logits

    return layer


def _products(work: Workload) -> Call:
    """The matrix products alone, over the counted rows."""
    kind = work.case.kind
    if kind.is_product:
        values_out = as_tensor(work.out)
        return lambda a, v: torch.matmul(a, v, out=values_out)
    out = None if work.on_gpu or kind.is_loss else _matrix(_logits(work))

    counted = int((work.inputs[0][2] >= 0).sum()) if work.case.ignored else None

    def products(x: Tensor, weight: Tensor, *others: Any) -> Any:
        if kind.has_teacher:
            torch.mm(_matrix(others[0]), others[1].T)
        x = _matrix(x)[:counted]
        logits = torch.mm(x, weight.T, out=out)
        return (logits @ weight, logits.T @ x) if kind.is_step else logits

    return products


def _liger(work: Workload) -> Call | None:
    case = work.case
    if case.operation == "linear_cross_entropy" and case.scale == 1:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        loss = LigerFusedLinearCrossEntropyLoss(softcap=case.softcap)
        return _on_a_matrix(lambda x, weight, target: loss(weight, x, target))
    if case.operation == "linear_divergence" and not case.has_options:
        from liger_kernel.transformers import LigerFusedLinearJSD

        jsd = LigerFusedLinearJSD(jsd_beta=case.beta)
        return lambda x, weight, other, of_other: jsd(
            _matrix(x), weight, _matrix(other), of_other, None
        )
    if case.operation != "cross_entropy" or not work.x.movedim(case.dim, -1).is_contiguous():
        return None
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    apply = LigerCrossEntropyFunction.apply
    return lambda logits, target: apply(logits.view(-1, case.length), target.view(-1), None)[0]


def _trl(case: Case) -> Call | None:
    if case.kind.name == "linear_token_logprobs":
        from trl.kernels import ChunkedLogProbFunction

        options = 1.0, 32_768, None, 1.0, ("entropy",)  # As its trainers call it.
        logprobs = ChunkedLogProbFunction.apply
        return _on_a_matrix(lambda x, w, target: logprobs(x, w, None, target, *options)[:2])
    if case.kind.name != "linear_divergence":
        return None
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def divergence(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> Any:
        layers = _matrix(x), weight, None, _matrix(teacher_x), teacher_weight, None
        return ChunkedDivergenceFunction.apply(*layers, case.beta)[0].mean()

    return divergence


def _on_a_matrix(loss: Call) -> Call:
    return lambda x, weight, target: loss(_matrix(x), weight, target.view(-1))


def _logits(work: Workload) -> Tensor:
    logits: Tensor = as_tensor(work.out)
    return as_tensor(work.x).new_ones(work.case.shape) if logits is None else logits


def _matrix(array: Tensor) -> Tensor:
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])
