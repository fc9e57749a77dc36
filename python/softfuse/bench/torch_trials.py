"""Masks, dropout, gradients, losses and top-k, beside the same steps in PyTorch."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softfuse as sf
from softfuse._frameworks.torch.kernels import compute
from softfuse._operator import OPERATORS
from softfuse.bench.cases import BACKWARD, LOSSES
from softfuse.bench.trials import Trial
from softfuse.bench.workloads import Call, Workload, as_tensor

TF32_EPSILON = 2.0**-10
_FLOAT64_EPSILONS = 512  # The reference has the same precision, and its own error.


class TorchTrial(Trial):
    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        sf.set_num_threads(work.threads)
        torch.manual_seed(1)
        self.x: Tensor = as_tensor(work.x)

    @abstractmethod
    def steps(self, *arguments: Any) -> Any:
        """The operation as a PyTorch user writes it."""

    def calling(self, function: Callable[..., Any]) -> Call:
        """`function` takes the arguments of steps()."""
        return lambda x: function(as_tensor(x))

    def peer(self, name: str) -> Call | None:
        if name == "compile":
            torch.compiler.reset()
            return self.calling(torch.compile(self.steps, dynamic=False, fullgraph=True))
        return self.calling(self.steps) if name == "eager" else None

    def rows_of(self, array: Tensor) -> Tensor:
        rows = array.detach().movedim(self.case.dim, -1)
        return rows.reshape(-1, rows.shape[-1])[self.picks].double()

    def at_precision(self, call: Call) -> Call:
        """PyTorch's switch for TF32 is global."""

        def with_tf32(operands: Any) -> Any:
            products = torch.backends.cuda.matmul
            before, products.allow_tf32 = products.allow_tf32, True
            try:
                return call(operands)
            finally:
                products.allow_tf32 = before

        return with_tf32 if self.case.tf32 and self.work.on_gpu else call


def error_norm(result: Tensor, expected: Tensor) -> float:
    return float((result.detach() - expected).norm() / expected.norm().clamp_min(1e-300))


def product_error_floor(dtype: torch.dtype) -> float:
    """What a product's error may be, however small the unfused steps' is."""
    return {2: 2, 4: 8, 8: _FLOAT64_EPSILONS}[dtype.itemsize] * torch.finfo(dtype).eps


def topk_error(exact: Tensor, values: Tensor, indices: Tensor) -> float:
    """The larger of the values' error, and that of the exact probabilities at the indices."""
    expected = exact.topk(values.shape[-1]).values
    return max(error_norm(values, expected), error_norm(exact.gather(-1, indices.long()), expected))


def memory_passes_of_step(x: Tensor) -> Any:
    """The forward pass reads, and the backward pass reads and writes."""
    return x.sum(), x * 2


class ScoredTrial(TorchTrial):
    """With the case's score options and dropout."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.mask = None
        if self.case.mask:
            values = torch.randn(self.case.shape[-2:], device=self.x.device)
            hides = values < -1
            hides[..., 0] = False
            if self.case.window:  # Every row sees something.
                hides.fill_diagonal_(False)
            added = values.masked_fill(hides, -math.inf).to(self.x.dtype)
            self.mask = ~hides if self.case.mask == "boolean" else added

    @property
    def options(self) -> dict[str, Any]:
        """As softfuse takes them."""
        case = self.case
        return {
            "scale": case.scale,
            "softcap": case.softcap,
            "mask": self.mask,
            "causal": case.causal and "upper_left",
            "window": case.window and (case.window, 0),
            "dropout": case.dropout,
        }

    def scores(self, x: Tensor) -> Tensor:
        queries = torch.arange(x.shape[-2], device=x.device)[:, None] if self.case.causal else None
        return self._scores(x, self.mask, queries)

    def scores_of_rows(self, rows: Tensor, queries: Tensor) -> Tensor:
        """`queries` has each row's place in its matrix."""
        mask = None if self.mask is None else self.mask.view(-1, self.case.length)[queries]
        return self._scores(rows, mask, queries[:, None] if self.case.causal else None)

    def dropped(self, probabilities: Tensor) -> Tensor:
        rate = self.case.dropout
        return functional.dropout(probabilities, rate) if rate else probabilities

    def capped(self, scores: Tensor) -> Tensor:
        cap = self.case.softcap
        return cap * torch.tanh(scores / cap) if cap else scores

    def is_in_band(self, queries: Tensor, keys: Tensor) -> Tensor:
        window = self.case.window
        return (keys <= queries) & (queries - keys <= window) if window else keys <= queries

    def _scores(self, x: Tensor, mask: Tensor | None, queries: Tensor | None) -> Tensor:
        scores = self.capped(x if self.case.scale == 1 else x * self.case.scale)
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
        if queries is not None:
            keys = torch.arange(x.shape[-1], device=x.device)
            scores = scores.where(self.is_in_band(queries, keys), -math.inf)
        return scores


class MaskedSoftmax(ScoredTrial):
    def softfuse(self) -> Call:
        return self.calling(functools.partial(sf.softmax, **self.options))

    def steps(self, *arguments: Any) -> Any:
        return self.dropped(self.scores(*arguments).softmax(-1))

    def error_of(self, call: Call) -> float:
        case = self.case
        queries = torch.as_tensor(self.picks % self.row_shape[-1], device=self.x.device)
        expected = self.scores_of_rows(self.rows_of(self.x), queries).softmax(-1)
        result = self.rows_of(call(self.work.x))
        if case.dropout:
            # Each contender drops entries of its own choice, but must drop the right share.
            dropped = (result == 0)[expected > 1e-6].double()
            if abs(dropped.mean() - case.dropout) > 3 / math.sqrt(len(dropped)):
                return math.inf
            expected = expected * (result != 0) / (1 - case.dropout)
        return error_norm(result, expected)


class Backward(TorchTrial):
    """The workload's arrays become results, and each gets an upstream gradient."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.logs = self.case.operation.startswith("log")
        self.upstream = {}
        for each in work.inputs:
            result = as_tensor(each)
            (sf.log_softmax if self.logs else sf.softmax)(result, self.case.dim, out=result)
            self.upstream[id(each)] = torch.randn_like(result)

    def calling(self, function: Callable[..., Any]) -> Call:
        return lambda y: function(as_tensor(y), self.upstream[id(y)])

    def limit(self) -> Call:
        return self.calling(torch.mul)

    def softfuse(self) -> Call:
        kernel = OPERATORS[self.case.operation.removesuffix("_backward")].backward
        options = {"dim": self.case.dim, "dtype": self.case.dtype, "from_output": True, "wanted": 1}
        return self.calling(lambda y, up: compute(kernel, {"x": y, "grad_out": up} | options)[0])

    def steps(self, *arguments: Any) -> Any:
        y, upstream = arguments
        backward = torch._log_softmax_backward_data if self.logs else torch._softmax_backward_data
        return backward(upstream, y, self.case.dim, y.dtype)

    def error_of(self, call: Call) -> float:
        y, upstream = self.rows_of(self.x), self.rows_of(self.upstream[id(self.work.x)])
        direct, probabilities = (upstream, y.exp()) if self.logs else (upstream * y, y)
        expected = direct - probabilities * direct.sum(-1, keepdim=True)
        return error_norm(self.rows_of(call(self.work.x)), expected)


class TrainingStep(TorchTrial):
    """A mean loss and its gradient: of the targets alone, or less their rows' entropy."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.has_entropy = self.case.operation == "token_logprobs"
        shape = self.x.select(self.case.dim, 0).shape
        self.target = torch.randint(self.case.length, shape, device=self.x.device)

    def calling(self, function: Callable[..., Any]) -> Call:
        def step(x: Any) -> Any:
            logits = as_tensor(x).detach().requires_grad_()
            loss = function(logits, self.target)
            return loss, torch.autograd.grad(loss, logits)[0]

        return step

    def limit(self) -> Call:
        return lambda x: memory_passes_of_step(as_tensor(x))

    def softfuse(self) -> Call:
        def loss(logits: Tensor, target: Tensor) -> Tensor:
            if not self.has_entropy:
                return sf.cross_entropy(logits, target, dim=self.case.dim)
            logprobs, entropy = sf.token_logprobs(logits, target, entropy=True)
            return -(logprobs + entropy).mean()

        return self.calling(loss)

    def steps(self, *arguments: Any) -> Any:
        logits, target = arguments
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if not self.has_entropy:
            return functional.cross_entropy(
                logits.movedim(self.case.dim, min(logits.ndim - 1, 1)), target
            )
        logs = logits.log_softmax(-1)
        return ((logs.exp() * logs).sum(-1) - logs.gather(-1, target[..., None])[..., 0]).mean()

    def peer(self, name: str) -> Call | None:
        if (
            name != "liger"
            or self.has_entropy
            or not self.work.on_gpu
            or not self.x.movedim(self.case.dim, -1).is_contiguous()
        ):
            return super().peer(name)
        from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

        step = self.calling(
            lambda logits, target: LigerCrossEntropyFunction.apply(
                logits.view(-1, self.case.length), target.view(-1), None
            )[0]
        )
        own = self.x.clone()  # Some releases write the gradient over the logits.
        return lambda _: step(own)

    def error_of(self, call: Call) -> float:
        """The larger of the loss's, over every row, and the gradient's."""
        rows = self.x.movedim(self.case.dim, -1).reshape(-1, self.case.length)
        targets = self.target.view(-1)

        def share_of_loss(logits: Tensor, target: Tensor) -> Any:
            logs = logits.double().log_softmax(-1)
            entropy = -(logs.exp() * logs).sum() if self.has_entropy else 0
            return -(logs.gather(-1, target[:, None]).sum() + entropy) / len(targets)

        size = max(2**24 // self.case.length, 1)
        expected_loss: Any = sum(map(share_of_loss, rows.split(size), targets.split(size)))
        picked = self.rows_of(self.x).requires_grad_()
        [expected] = torch.autograd.grad(share_of_loss(picked, targets[self.picks]), picked)
        loss, gradient = call(self.work.x)
        return max(error_norm(self.rows_of(gradient), expected), error_norm(loss, expected_loss))


class TopK(TorchTrial):
    def softfuse(self) -> Call:
        return self.calling(lambda x: sf.softmax_topk(x, self.case.k))

    def steps(self, *arguments: Any) -> Any:
        return arguments[0].softmax(-1).topk(self.case.k)

    def error_of(self, call: Call) -> float:
        exact = self.rows_of(self.x).softmax(-1)
        return topk_error(exact, *map(self.rows_of, call(self.work.x)))


def trial_for(work: Workload) -> TorchTrial:
    operation = work.case.operation
    if operation in BACKWARD:
        return Backward(work)
    if operation in LOSSES:
        return TrainingStep(work)
    return TopK(work) if operation == "softmax_topk" else MaskedSoftmax(work)
