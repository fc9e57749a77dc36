"""The trial of a draw. A token is right if the filters keep it."""

import functools
from typing import Any

import numpy as np
import torch

import softfuse as sf
from softfuse._ops.linear import logits_steps
from softfuse._ops.sample_steps import filtered_softmax_steps
from softfuse.bench.cases import REQUESTS
from softfuse.bench.torch_trials import TorchTrial
from softfuse.bench.trials import Numbers
from softfuse.bench.workloads import Call, Workload

_OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


class SampleTrial(TorchTrial):
    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self.firsts = [self.x]
        rows = torch.arange(self.row_count, device=self.x.device).view(self.case.shape[:-1])
        self.options = REQUESTS.get(self.case.requests) or {}
        if self.case.requests == "mixed":  # The rows take the other kinds in turn.
            for name, off in _OFF.items():
                kinds = torch.tensor([each.get(name, off) for each in REQUESTS.values()])
                self.options[name] = kinds.to(rows.device)[rows % len(kinds)]
        self.options = self.options | ({"seed": rows} if self.kind.draws else {})

    def softfuse(self) -> Call:
        return functools.partial(self.kind.function, **self.options)

    def peer(self, name: str) -> Call | None:
        return (
            sf.logsumexp if name == "logsumexp" and not self.kind.is_linear else super().peer(name)
        )

    def errors_of(self, call: Call) -> Numbers:
        """The share of tokens that the filters drop, or of entries on which they disagree."""
        results = call(self.x, *self.others)
        found = self.rows_of(results[0] if self.kind.draws else results, self.picks)
        if self.kind.draws:
            return np.array(
                [(~self.kept_entries.gather(-1, found[:, None])).double().mean().item()]
            )
        return np.array([((found > 0) & ~self.kept_entries).double().mean().item()])

    def is_accurate(self, errors: Numbers) -> bool:
        """Rounding may move a boundary, and with it one token of many."""
        if not self.kind.draws:
            return bool(errors.max() <= 1 / self.case.length)
        tokens = self.rows_of(self.softfuse()(self.x, *self.others)[0], self.picks)
        [expected] = self.kind.steps(*self._exact_arguments(), **self._exact_options())
        return bool(errors.max() == 0 and (tokens != expected).sum() <= len(tokens) // 10)

    @functools.cached_property
    def kept_entries(self) -> Any:
        x, *layer = self._exact_arguments()
        options = {name: each for name, each in self._exact_options().items() if name != "seed"}
        return filtered_softmax_steps(logits_steps(x, *layer) if layer else x, **options) > 0

    def _exact_arguments(self) -> list[Any]:
        return [each.double() for each in (self.rows_of(self.x, self.picks), *self.others)]

    def _exact_options(self) -> dict[str, Any]:
        return {
            name: self.rows_of(each, self.picks) if torch.is_tensor(each) else each
            for name, each in self.options.items()
        }
