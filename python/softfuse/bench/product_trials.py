"""softmax_matmul and its training step, beside the same steps in PyTorch and the product alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import softfuse as sf
from softfuse.bench.cases import STEPS
from softfuse.bench.torch_trials import (
    TF32_EPSILON,
    ScoredTrial,
    error_norm,
    memory_passes_of_step,
    product_error_floor,
)
from softfuse.bench.trials import spread
from softfuse.bench.workloads import Call, Workload, as_tensor

_CHECKED_MATRICES = 3
_CHECKED_ROWS = 32  # Of each matrix.
_ENTRIES_AT_ONCE = 2**22
_DROPOUT_SEED = 2


class Product(ScoredTrial):
    """Every call gives a tuple: the result, and in a step the operands' gradients."""

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.v: Tensor = as_tensor(work.inputs[0][-1])
        self.out: Tensor | None = as_tensor(work.out)
        is_step = self.case.operation in STEPS
        self.upstream = self.x.new_empty(self.case.product_shape).normal_() if is_step else None
        self.matrices = spread(_CHECKED_MATRICES, math.prod(self.case.shape[:-2])).tolist()
        self.queries = self._indices(spread(_CHECKED_ROWS, self.case.shape[-2]))
        self.kept = self._kept_by_softfuse() if self.case.dropout else None

    def softfuse(self) -> Call:
        options = self.options | {"tf32": self.case.tf32, "out": self.out}
        return self.calling(functools.partial(sf.softmax_matmul, **options))

    def factors(self, *operands: Tensor) -> Sequence[Tensor]:
        """What the scores are made from, and what their softmax multiplies."""
        return operands

    def steps(self, *arguments: Any) -> Any:
        a, v = self.factors(*arguments)
        return self.dropped(torch.softmax(self.scores(a), -1)) @ v

    def peer(self, name: str) -> Call | None:
        if name == "product":
            call: Call | None = self.calling(functools.partial(torch.matmul, out=self.out))
        elif name == "eager" and self.out is not None:
            call = self.calling(functools.partial(self._steps_into, torch.ones_like(self.x)))
        else:
            call = super().peer(name)
        return call and self.at_precision(call)

    def calling(self, function: Callable[..., Any]) -> Call:
        return lambda operands: self.results_of(function, *map(as_tensor, operands))

    def results_of(self, function: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        if self.upstream is None:
            return (function(*operands),)
        leaves = [each.detach().requires_grad_() for each in operands]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, self.upstream)

    def limit(self) -> Call:
        larger = int(np.argmax(self.case.operand_bytes))
        passes = memory_passes_of_step if self.case.operation in STEPS else torch.sum
        return lambda operands: passes(as_tensor(operands[larger]))

    def checks(self, peer: str) -> bool:
        # Which entries a peer has dropped cannot be told from a product.
        return peer != "product" and not self.case.dropout

    def error_of(self, call: Call) -> float:
        return float(self._errors(call).max())

    def is_accurate(self, call: Call, error: float) -> bool:
        """Each result is within a few epsilons, or else twice the unfused steps' error."""
        floor = TF32_EPSILON if self.case.tf32 else product_error_floor(self.x.dtype)
        if error <= floor:
            return True
        # On the whole operands, since the order of a product's sums depends on its shape.
        unfused = self.at_precision(self.calling(self._steps_dropping_alike))
        return bool((self._errors(call) <= np.fmax(2 * self._errors(unfused), floor)).all())

    def sample(self, results: tuple[Tensor, ...], matrix: int) -> list[Tensor]:
        """The checked rows of one matrix of each result."""
        return [matrices_of(results[0])[matrix, self.queries]]

    def exact_sample(self, matrix: int) -> list[Tensor]:
        return [self.exact_rows(matrix)[1]]

    def exact_rows(self, matrix: int) -> tuple[Tensor, Tensor]:
        """The checked rows of `a`, and their results, which are differentiable."""
        rows = matrices_of(self.x)[matrix, self.queries].double().requires_grad_()
        weights = self.weights(rows, matrix, self.queries)
        return rows, weights @ matrices_of(self.v)[matrix].double()

    def weights(self, rows: Tensor, matrix: int, queries: Tensor) -> Tensor:
        """What multiplies `v` in those rows of a matrix."""
        return self._dropped_alike(self.scores_of_rows(rows, queries).softmax(-1), matrix, queries)

    def every_query(self) -> Sequence[Tensor]:
        """In chunks whose scores are small."""
        queries = self._indices(np.arange(self.case.shape[-2]))
        return queries.tensor_split(-(-len(queries) * self.case.length // _ENTRIES_AT_ONCE))

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        return _joined([self.exact_sample(matrix) for matrix in self.matrices])

    def _errors(self, call: Call) -> Any:
        if self.out is not None:
            self.out.fill_(torch.nan)  # So that a contender cannot pass on another's result.
        torch.manual_seed(_DROPOUT_SEED)
        results = call(self.work.inputs[0])
        samples = _joined([self.sample(results, matrix) for matrix in self.matrices])
        return np.array(list(map(error_norm, samples, self._expected)))

    def _indices(self, indices: Any) -> Tensor:
        return torch.as_tensor(indices, device=self.x.device)

    def _kept_by_softfuse(self) -> Tensor:
        """Every operation drops the same entries for one seed."""
        level = self.x.new_zeros((), dtype=torch.bfloat16).expand(self.case.shape)
        torch.manual_seed(_DROPOUT_SEED)
        kept: Tensor = sf.softmax(level, dropout=self.case.dropout) != 0
        return kept

    def _dropped_alike(self, probabilities: Tensor, *place: int | Tensor) -> Tensor:
        """With softfuse's dropout. `place` is a matrix and its rows, if these are not all."""
        if self.kept is None:
            return probabilities
        kept = matrices_of(self.kept)[place] if place else self.kept
        return probabilities * kept / (1 - self.case.dropout)

    def _steps_dropping_alike(self, *operands: Tensor) -> Tensor:
        a, v = self.factors(*operands)
        return self._dropped_alike(self.scores(a).softmax(-1)) @ v

    def _steps_into(self, probabilities: Tensor, a: Tensor, v: Tensor) -> Tensor:
        torch.softmax(self.scores(a), -1, out=probabilities)
        return torch.matmul(self.dropped(probabilities), v, out=self.out)


class ProductStep(Product):
    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        # The rows of v's gradient that are checked. The heaviest keys decide the whole's norm.
        weights = [
            self.weights(matrices_of(self.x)[matrix, self.queries].double(), matrix, self.queries)
            for matrix in self.matrices
        ]
        evenly = self._indices(spread(_CHECKED_ROWS, self.case.length))
        self.keys = torch.cat([evenly, *(rows.argmax(-1) for rows in weights)]).unique()

    def sample(self, results: tuple[Tensor, ...], matrix: int) -> list[Tensor]:
        places = self.queries, self.queries, self.keys
        return [matrices_of(each)[matrix, rows] for each, rows in zip(results, places, strict=True)]

    def exact_sample(self, matrix: int) -> list[Tensor]:
        assert self.upstream is not None
        a, upstream = matrices_of(self.x)[matrix], matrices_of(self.upstream)[matrix]
        rows, out = self.exact_rows(matrix)
        [a_gradient] = torch.autograd.grad(out, rows, upstream[self.queries].double())
        v_gradient = out.new_zeros(len(self.keys), self.case.width)
        for queries in self.every_query():
            weights = self.weights(a[queries].double(), matrix, queries)
            v_gradient += weights[:, self.keys].T @ upstream[queries].double()
        return [out, a_gradient, v_gradient]


def matrices_of(array: Tensor) -> Tensor:
    return array.reshape(-1, *array.shape[-2:])


def _joined(samples: list[list[Tensor]]) -> list[Tensor]:
    """One tensor for each result, from one list for each matrix."""
    return [torch.cat(parts).detach() for parts in zip(*samples, strict=True)]


def trial_for(work: Workload) -> Product:
    return ProductStep(work) if work.case.operation in STEPS else Product(work)
