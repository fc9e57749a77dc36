"""The operations of `softfuse demo`, `run` and `bench`.

What is not in the table follows from an operation's signature, plain steps and example.
"""

import inspect
import typing
from typing import Any, Literal

import numpy as np

import softfuse as sf
from softfuse._operator import OPERATORS
from softfuse._ops.examples import Sizes, draw


class Operation:
    def __init__(
        self,
        name: str,
        passes: int = 0,
        *,
        timed: Literal["forward", "backward", "step"] = "forward",
        any_axis: bool = False,
    ) -> None:
        """`passes` counts the naive steps' reads and writes of an array the size of the scores.
        A step is a forward and a backward pass. `any_axis` lets the commands take `--dim`."""
        self.name, self.passes, self.timed, self.any_axis = name, passes, timed, any_axis
        declaration: Any = OPERATORS[name]
        self.steps, self.example = declaration.steps, declaration.example
        signature = inspect.signature(self.function)
        self.parameters = signature.parameters
        returned = typing.get_origin(signature.return_annotation)
        self.results: tuple[str, ...] = getattr(returned, "_fields", ())  # If there are several.

        arguments = self.example(Sizes((2, 3), k=1))
        sample = self.steps(*draw(arguments, np.random.default_rng(0)))
        self.inputs = [name for name, each in arguments.items() if not isinstance(each, int)]
        self.is_attention = "q" in arguments
        self.is_product = "v" in arguments  # Attention is one too.
        self.is_linear = "weight" in arguments
        self.has_teacher = "beta" in self.parameters
        self.is_loss = "target" in arguments or self.has_teacher
        self.is_topk = isinstance(arguments.get("k"), int)
        self.has_filters = "top_p" in self.parameters
        self.draws = "position" in self.parameters
        self.is_head = self.is_linear and self.is_loss
        self.is_fused = self.is_linear or self.is_product
        self.is_step = timed == "step"
        self.counts_flops = self.is_linear or self.is_attention
        self.normalises = np.shape(sample) == (2, 3)  # Its result has the scores' shape.
        self.takes_pieces = name in ("softmax", "log_softmax", "logsumexp", "softmax_state")

    @property
    def function(self) -> Any:
        return getattr(sf, self.name)


# By the name of the benchmark. Those that have the name of a function are also in `demo` and `run`.
OPERATIONS = {
    "softmax": Operation("softmax", 8, any_axis=True),
    "log_softmax": Operation("log_softmax", 8, any_axis=True),
    "logsumexp": Operation("logsumexp", 6, any_axis=True),
    "softmax_state": Operation("softmax_state", 6, any_axis=True),
    "softmax_backward": Operation("softmax", timed="backward", any_axis=True),
    "log_softmax_backward": Operation("log_softmax", timed="backward", any_axis=True),
    "softmax_step": Operation("softmax", timed="step", any_axis=True),
    "cross_entropy": Operation("cross_entropy", 8, timed="step", any_axis=True),
    "token_logprobs": Operation("token_logprobs", 8, timed="step"),
    "divergence": Operation("divergence", 21, timed="step"),
    "softmax_topk": Operation("softmax_topk", 9),
    "sample": Operation("sample", 24),
    "filtered_softmax": Operation("filtered_softmax", 8),
    "softmax_matmul": Operation("softmax_matmul", 9),
    "softmax_matmul_step": Operation("softmax_matmul", timed="step"),
    "attention": Operation("attention", 10),
    "attention_step": Operation("attention", timed="step"),
    "linear_softmax": Operation("linear_softmax", 11),
    "linear_log_softmax": Operation("linear_log_softmax", 11),
    "linear_softmax_topk": Operation("linear_softmax_topk", 12),
    "linear_sample": Operation("linear_sample", 12),
    "linear_cross_entropy": Operation("linear_cross_entropy", 11, timed="step"),
    "linear_token_logprobs": Operation("linear_token_logprobs", 11),
    "linear_token_logprobs_step": Operation("linear_token_logprobs", timed="step"),
    "linear_divergence": Operation("linear_divergence", 25, timed="step"),
}
FUNCTIONS = {name: each for name, each in OPERATIONS.items() if name == each.name}
