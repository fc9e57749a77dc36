"""The trials that need PyTorch: score options, losses, top-k, products, and gradients.

A result's row depends on one row of the first operand, and on operands that many rows share. The
reference is therefore the plain steps in float64, on a few rows at a time.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import softfuse as sf
from softfuse._frameworks.torch.kernels import compute
from softfuse._operator import OPERATORS
from softfuse.bench import torch_peers
from softfuse.bench.score_options import ScoreOptions
from softfuse.bench.trials import Indices, Numbers, Trial, as_tuple, error_norm, on_host, spread
from softfuse.bench.workloads import Call, Workload, as_tensor

_CHECKED_MATRICES = 3
_CHECKED_ROWS = 32  # Of a layer, or of each matrix of a product.
_CHECKED_ENTRIES = 2**19  # Of a shared operand's gradient.
_ENTRIES_AT_ONCE = 2**25
_DROPOUT_SEED = 2
_TF32_EPSILON = 2.0**-10
_EPSILONS = {2: 2, 4: 8, 8: 512}  # By the type's size. A float64 reference has its own error.


class TorchTrial(Trial):
    """A forward pass."""

    def __init__(self, work: Workload) -> None:
        work.inputs = [tuple(map(as_tensor, each)) for each in work.inputs]
        super().__init__(work)
        case, kind = self.case, self.kind
        torch.manual_seed(1)
        self.score = ScoreOptions(case, self.x)
        self.options: dict[str, Any] = {"entropy": True} if "entropy" in kind.parameters else {}
        self.options |= {"beta": case.beta} if kind.has_teacher else {}
        self.names = list(case.arguments)[1:]  # Of the others.
        self.style = "exact" if case.ignored else "usual"
        self.sharing = self.row_count  # How many neighbouring rows share the other operands.
        if kind.is_product:
            self.sharing //= math.prod(self.others[0].shape[:-2])
            queries = case.shape[-2]
            matrices = spread(_CHECKED_MATRICES, self.row_count // queries)
            self.picks = (matrices[:, None] * queries + spread(_CHECKED_ROWS, queries)).ravel()
        elif kind.is_head and not kind.is_step:
            self.picks = np.arange(self.row_count)
        elif kind.is_linear:
            self.picks = spread(_CHECKED_ROWS, self.row_count)
            # A few entries decide a row's error, so a few rows are checked on further inputs.
            further = 0 if kind.is_loss else _CHECKED_ROWS // len(self.picks) - 1
            self.firsts += [torch.randn_like(self.x) for _ in range(further)]
        self.kept = None
        if kind.is_product and case.dropout:  # Every operation drops the same entries for one seed.
            level = self.x.new_zeros((), dtype=torch.bfloat16).expand(case.shape)
            torch.manual_seed(_DROPOUT_SEED)
            self.kept = sf.softmax(level, dropout=case.dropout) != 0

    def softfuse(self) -> Call:
        case, kind = self.case, self.kind
        out = as_tensor(self.work.out) if kind.is_fused else None
        given = {"tf32": case.tf32, "max_workspace": case.max_workspace, "out": out}
        given |= {"dim": case.dim} if kind.any_axis else {}
        options = {name: value for name, value in given.items() if name in kind.parameters}
        options |= self.options | self.score.keywords
        return self.timed(functools.partial(kind.function, **options))

    def peer(self, name: str) -> Call | None:
        function = torch_peers.function_of(name, self.work, self.score, self.unfused())
        if function is None:
            return None
        is_whole = name == "product" and self.kind.is_linear  # It has a step's three products.
        return self.at_precision(function if is_whole else self.timed(function))

    def unfused(self, **options: Any) -> Call:
        """The operation as a PyTorch user writes it."""
        options |= self.options | self.score.keywords
        steps = functools.partial(self.kind.steps, style=self.style, **options)
        return torch_peers.in_place_of_steps(self.case) or steps

    def timed(self, function: Call) -> Call:
        """The call that is timed, for a function of the operation's arguments."""
        return function

    def limit(self) -> Call:
        """A pass over the largest operand, or a write of a layer's result if that is larger."""
        case, kind, sizes = self.case, self.kind, self.case.operand_bytes
        if not (kind.is_fused or kind.is_step):
            return super().limit()
        if kind.is_linear and not kind.is_loss and case.limit_bytes not in sizes:
            target = self.x.new_empty(case.limit_bytes // self.x.itemsize)
            return lambda *_: target.fill_(1)
        largest = int(np.argmax(sizes))
        # In a step, the forward pass reads, and the backward pass reads and writes.
        passes = (lambda x: (x.sum(), x * 2)) if kind.is_step and not kind.is_head else torch.sum
        if kind.is_attention:  # Over a copy of all three, so that the fixed cost counts once.
            inputs = self.work.inputs
            count = sum(sizes) // self.x.itemsize  # Less, beside a float8 cache.
            joined = {id(qkv[0]): torch.cat([*map(torch.flatten, qkv)])[:count] for qkv in inputs}
            return lambda q, *_: passes(joined[id(q)])
        return lambda *arguments: passes(arguments[largest])

    def errors_of(self, call: Call) -> Numbers:
        torch.manual_seed(_DROPOUT_SEED)
        if self.kind.is_topk:  # Of the values, and of the exact probabilities at the indices.
            values, indices = self.sample(call)
            chosen = torch.as_tensor(indices, device=self.x.device).long()
            at_indices = on_host(self.exact(self.picks, indices=chosen)[0])
            return np.array([error_norm(each, self.expected[0]) for each in (values, at_indices)])
        if (rate := self.case.dropout) and not self.kind.is_product:
            # Each contender drops entries of its own choice, but must drop the right share.
            [result], [expected] = self.sample(call), self.expected
            dropped = (result == 0)[expected > 1e-6]
            if abs(dropped.mean() - rate) > 3 / math.sqrt(len(dropped)):
                return np.array([math.inf])
            return np.array([error_norm(result, expected * (result != 0) / (1 - rate))])
        return super().errors_of(call)

    def is_accurate(self, errors: Numbers) -> bool:
        """A fused product is within a few epsilons, or else twice the unfused steps' error."""
        if not self.kind.is_fused:
            return super().is_accurate(errors)
        floor = _EPSILONS[self.x.itemsize] * torch.finfo(self.x.dtype).eps
        if self.case.tf32:  # A logit's absolute error is its probability's relative one.
            floor = _TF32_EPSILON * (8 if self.kind.is_linear else 1)
        if errors.max() <= floor:
            return True
        # On the whole operands, since the order of a product's sums depends on its shape.
        unfused = self.unfused() if self.kept is None else self.unfused(seed=self.kept)
        bounds = 2 * self.errors_of(self.at_precision(self.timed(unfused)))
        bounds = bounds.max() if self.kind.is_linear else bounds
        return bool((errors <= np.fmax(bounds, floor)).all())

    @functools.cached_property
    def expected(self) -> list[Numbers]:
        return self.joined([self.exact(rows) for rows in self.chunks(self.picks)])

    def chunks(self, rows: Indices) -> Iterator[Indices]:
        """Of rows that share their operands, and whose scores are few."""
        size = max(_ENTRIES_AT_ONCE // self.case.length, _CHECKED_ROWS)
        for group in np.split(rows, 1 + np.flatnonzero(np.diff(rows // self.sharing))):
            yield from np.split(group, range(size, len(group), size))

    def shared(self, arrays: Sequence[Any], row: int) -> list[Tensor]:
        """What that row takes of the operands among `arrays`, or of their gradients."""
        operands = [
            each for name, each in zip(self.names, arrays, strict=False) if _is_trained(name, each)
        ]
        if not self.kind.is_product:
            return operands
        return [each.reshape(-1, *each.shape[-2:])[row // self.sharing] for each in operands]

    def exact(self, rows: Indices, operands: Sequence[Tensor] = (), **options: Any) -> Any:
        """The results for a chunk of rows. `operands` are theirs in float64, if made already."""
        x, *shared = operands or self.exact_operands(rows)
        others = list(self.others)
        for place, (name, each) in enumerate(zip(self.names, others, strict=True)):
            if _is_trained(name, each):
                others[place] = shared.pop(0)
            elif torch.is_tensor(each):
                own = each if name == "teacher_weight" else self.rows_of(each, rows)
                others[place] = own.double() if own.is_floating_point() else own
        options |= self.options | {"scale": self.score.scale, "softcap": self.case.softcap}
        if self.case.causal or self.case.mask:  # Rows that are taken out lose their place...
            options["mask"] = self.score.additive_mask(rows)  # ...so the band becomes a mask.
        if self.kept is not None:
            options |= {"dropout": self.case.dropout, "seed": self.rows_of(self.kept, rows)}
        return as_tuple(self.kind.steps(x, *others, style=self.style, **options))

    def exact_operands(self, rows: Indices) -> list[Tensor]:
        x = torch.cat([self.rows_of(each, rows) for each in self.firsts])
        return [each.detach().double() for each in (x, *self.shared(self.others, rows[0]))]

    def at_precision(self, call: Call) -> Call:
        """PyTorch's switch for TF32 is global."""

        def with_tf32(*arguments: Any) -> Any:
            products = torch.backends.cuda.matmul
            before, products.allow_tf32 = products.allow_tf32, True
            try:
                return call(*arguments)
            finally:
                products.allow_tf32 = before

        return with_tf32 if self.case.tf32 and self.work.on_gpu else call


class Step(TorchTrial):
    """A result or a mean loss, and then the gradient of each operand."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        shape = self.case.product_shape if self.kind.is_product else self.case.shape
        self.upstream = None if self.kind.is_loss else self.x.new_empty(shape).normal_()
        self.places: dict[int, list[Tensor]] = {}  # The checked rows of the shared gradients.

    def peer(self, name: str) -> Call | None:
        if (call := super().peer(name)) is None or name != "liger" or self.kind.is_linear:
            return call
        own = self.x.clone()  # Some releases write the gradient over the logits.
        return lambda _, target: call(own, target)

    def timed(self, function: Call) -> Call:
        named = enumerate(zip(self.case.arguments, self.work.inputs[0], strict=True))
        places = [place for place, (name, each) in named if _is_trained(name, each)]

        def step(*given: Any) -> Any:
            arguments = list(given)
            for place in places:
                arguments[place] = given[place].detach().requires_grad_()
            out = _objective(function(*arguments))
            leaves = [arguments[place] for place in places]
            return out.detach(), *torch.autograd.grad(out, leaves, self.upstream)

        return step

    @functools.cached_property
    def expected(self) -> list[Numbers]:
        parts = []
        for picks in self.chunks(self.picks):
            x, *shared = self.exact_operands(picks)
            out = self._backward(picks, x.requires_grad_(), shared)
            start, leaves = picks[0] - picks[0] % self.sharing, [y.requires_grad_() for y in shared]
            loss = sum(
                self._backward(rows, self.rows_of(self.x, rows).double(), leaves).sum()
                for rows in self.chunks(np.arange(start, start + self.sharing))
            )
            gradients: list[Any] = [each.grad for each in shared]
            places = self.places[picks[0]] = [_checked_rows(each) for each in gradients]
            samples = map(Tensor.__getitem__, gradients, places)
            parts.append([loss if self.upstream is None else out, x.grad, *samples])
        return self.joined(parts)

    def sample(self, call: Call) -> list[Numbers]:
        out, of_x, *others = call(*self.work.inputs[0])
        parts = []
        for picks in self.chunks(self.picks):
            samples = map(Tensor.__getitem__, self.shared(others, picks[0]), self.places[picks[0]])
            own = out if self.upstream is None else self.rows_of(out, picks)
            parts.append([own, self.rows_of(of_x, picks), *samples])
        return self.joined(parts)

    def _backward(self, rows: Indices, x: Tensor, shared: list[Tensor]) -> Any:
        """Adds those rows' share to the leaves' gradients, and gives their share of the result."""
        is_summed = {"reduction": "sum"} if self.case.ignored else {}
        out = _objective(self.exact(rows, [x, *shared], **is_summed))
        upstream = None if self.upstream is None else self.rows_of(self.upstream, rows).double()
        if upstream is None:
            out = (
                out / (self.others[1] >= 0).sum() if is_summed else out * len(rows) / self.row_count
            )
        if out.requires_grad:
            out.backward(upstream)
        return out.detach()


class Backward(TorchTrial):
    """The workload's arrays become results, and each gets an upstream gradient."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        results = [self.kind.function(x, self.case.dim, out=x) for [x] in work.inputs]
        work.inputs = [(y, torch.randn_like(y)) for y in results]
        self.others = [work.inputs[0][1]]

    def limit(self) -> Call:
        return torch.mul

    def softfuse(self) -> Call:
        kernel = OPERATORS[self.kind.name].backward
        options = {"dim": self.case.dim, "dtype": self.case.dtype, "from_output": True, "wanted": 1}
        return lambda y, upstream: compute(kernel, {"x": y, "grad_out": upstream} | options)[0]

    @functools.cached_property
    def expected(self) -> list[Numbers]:
        y, upstream = (on_host(self.rows_of(each, self.picks)) for each in self.work.inputs[0])
        is_log = self.kind.name == "log_softmax"
        direct, probabilities = (upstream, np.exp(y)) if is_log else (upstream * y, y)
        return [direct - probabilities * direct.sum(-1, keepdims=True)]


def _is_trained(name: str, argument: Any) -> bool:
    return torch.is_tensor(argument) and argument.is_floating_point() and "teacher" not in name


def _objective(results: Any) -> Any:
    """From log-probabilities and entropies, the targets' mean loss less their rows' entropy."""
    out, *entropy = as_tuple(results)
    return -(out + entropy[0]).mean() if entropy else out


def _checked_rows(gradient: Tensor) -> Any:
    """Evenly spread ones, and the heaviest, which decide the whole's norm."""
    count = min(max(_CHECKED_ENTRIES // gradient.shape[-1], _CHECKED_ROWS), len(gradient))
    evenly = torch.as_tensor(spread(count, len(gradient)), device=gradient.device)
    return torch.cat([evenly, gradient.norm(dim=-1).topk(count).indices]).unique()
