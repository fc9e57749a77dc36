"""The operators' arguments. A backward operator's are its own and then the forward operator's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

_SCORES = (
    "Tensor? mask, Tensor? lengths, Tensor? temperatures, float temperature, float scale, "
    "float? softcap, int causal, SymInt[]? window, SymInt[]? piece"
)
_NORMALISE = (
    "Tensor x, int[]? dim, str? dtype, Tensor? state_max, Tensor? state_sum, float dropout, "
    f"Tensor? seed, {_SCORES}"
)
_REDUCE = f"Tensor x, int[]? dim, {_SCORES}"
_OF_LOSS = (
    "Tensor? class_weight, SymInt ignore_index, int reduction, float label_smoothing, "
    f"float z_loss, {_SCORES}"
)
_OF_TOKENS = f"SymInt ignore_index, bool entropy, {_SCORES}"
_LOSS = f"Tensor x, Tensor target, int? dim, {_OF_LOSS}"
_TOKENS = f"Tensor x, Tensor target, {_OF_TOKENS}"
_HEAD = "Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt? max_workspace, bool tf32"
_INTO_LOSS = "Tensor grad, Tensor saved, Tensor denominator"
_INTO_TOKENS = "Tensor grad, Tensor? grad_entropy, Tensor saved"
_KEPT = "Tensor kept_logits, Tensor kept_x, Tensor kept_weight, Tensor kept_bias"
_TOP_K = f"Tensor x, SymInt k, bool log, bool renormalize, {_SCORES}"
_OF_PRODUCT = f"bool return_state, bool tf32, float dropout, Tensor? seed, {_SCORES}"
_MATMUL = f"Tensor x, Tensor v, {_OF_PRODUCT}"
_ATTENTION = f"Tensor x, Tensor k, Tensor v, Tensor? sinks, float? own_scale, {_OF_PRODUCT}"
_LAYER = "Tensor x, Tensor weight, Tensor? bias, Tensor? residual"
_LINEAR = f"{_LAYER}, str? dtype, bool tf32, float dropout, Tensor? seed, {_SCORES}"
_LINEAR_TOP_K = f"{_LAYER}, SymInt k, bool log, bool renormalize, bool tf32, {_SCORES}"
_OF_LAYER = ("weight", "bias", "residual")
_STATE = "Tensor state_max, Tensor state_sum"
_PART = f"Tensor part, {_STATE}"
_INTO_PART = "Tensor grad, Tensor? grad_sum, Tensor out, Tensor max, Tensor sum"


@dataclass(frozen=True)
class Signature:
    name: str
    arguments: str
    results: int
    # For a backward operator, the argument whose gradient each result is. Bit i of its argument
    # `wanted` asks for result i.
    differentiated: tuple[str | None, ...] = ()

    @property
    def schema(self) -> str:
        results = "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"
        return f"{self.name}({self.arguments}) -> {results}"

    @cached_property
    def fields(self) -> list[str]:
        return [each.split()[-1] for each in self.arguments.split(",")]

    @cached_property
    def places(self) -> dict[str | None, int]:
        return {field: place for place, field in enumerate(self.fields)}

    @cached_property
    def first_tensor(self) -> int:
        return 1 if self.fields[0] == "wanted" else 0

    def bind(self, arguments: Sequence[Any]) -> SimpleNamespace:
        return SimpleNamespace(**dict(zip(self.fields, arguments, strict=True)))


def _over_rows(
    name: str, arguments: str, results: int, backward: str, *others: str
) -> list[Signature]:
    differentiated = ("x", "mask", "temperatures", *(others or [None]))
    given = f"int wanted, {backward}, {arguments}"
    return [
        Signature(name, arguments, results),
        Signature(f"{name}_backward", given, len(differentiated), differentiated),
    ]


def _over_states(name: str, results: int, backward: str) -> list[Signature]:
    return [
        Signature(name, _STATE, results),
        Signature(f"{name}_backward", f"{backward}, {_STATE}", 1, ("state_sum",)),
    ]


SIGNATURES = {
    signature.name: signature
    for signature in [
        *_over_rows("softmax", _NORMALISE, 1, "Tensor grad, bool from_output", "state_sum"),
        *_over_rows("log_softmax", _NORMALISE, 1, "Tensor grad, bool from_output", "state_sum"),
        *_over_rows("logsumexp", _REDUCE, 3, "Tensor grad, Tensor max, Tensor sum"),
        *_over_rows("softmax_state", _REDUCE, 2, "Tensor grad, Tensor max, Tensor sum"),
        *_over_rows("cross_entropy", _LOSS, 3, _INTO_LOSS, "target"),
        *_over_rows("token_logprobs", _TOKENS, 3, _INTO_TOKENS),
        *_over_rows("softmax_topk", _TOP_K, 2, "Tensor grad, Tensor indices"),
        *_over_rows("softmax_matmul", _MATMUL, 3, _INTO_PART, "v"),
        *_over_rows("attention", _ATTENTION, 3, _INTO_PART, "k", "v", "sinks"),
        *_over_rows("linear_softmax", _LINEAR, 1, "Tensor grad, Tensor out", *_OF_LAYER),
        *_over_rows("linear_log_softmax", _LINEAR, 1, "Tensor grad, Tensor out", *_OF_LAYER),
        *_over_rows(
            "linear_softmax_topk", _LINEAR_TOP_K, 2, "Tensor grad, Tensor indices", *_OF_LAYER
        ),
        *_over_rows(
            "linear_cross_entropy",
            f"{_HEAD}, int keeps, {_OF_LOSS}",
            7,
            f"{_INTO_LOSS}, {_KEPT}",
            *_OF_LAYER[:2],
        ),
        *_over_rows(
            "linear_token_logprobs", f"{_HEAD}, {_OF_TOKENS}", 3, _INTO_TOKENS, *_OF_LAYER[:2]
        ),
        # The parts of a merge are stacked along a first axis.
        Signature("merge_outputs", _PART, 3),
        Signature("merge_outputs_backward", f"{_INTO_PART}, {_PART}", 2, ("part", "state_sum")),
        *_over_states("merge_states", 2, "Tensor grad, Tensor max, Tensor sum"),
        *_over_states("state_logsumexp", 1, "Tensor grad"),
    ]
}
