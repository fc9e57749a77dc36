"""Fused and online softmax for NumPy, PyTorch, CuPy and JAX arrays."""

from importlib import import_module
from types import ModuleType

from softfuse import _frameworks, _native
from softfuse._ops.attention import attention
from softfuse._ops.divergence import divergence, linear_divergence
from softfuse._ops.linear import linear_log_softmax, linear_softmax, linear_softmax_topk
from softfuse._ops.linear_loss import linear_cross_entropy, linear_token_logprobs
from softfuse._ops.loss import cross_entropy, token_logprobs
from softfuse._ops.matmul import merge_outputs, softmax_matmul
from softfuse._ops.sample import (
    Sample,
    Verified,
    filtered_softmax,
    linear_sample,
    sample,
    verify_draft,
)
from softfuse._ops.softmax import log_softmax, logsumexp, softmax, softmax_state
from softfuse._ops.states import SoftmaxState, merge_states
from softfuse._ops.topk import TopK, softmax_topk
from softfuse._scores import ScoreOptions
from softfuse._threads import get_num_threads, set_num_threads

__version__: str = _native.version()

__all__ = [
    "Sample",
    "ScoreOptions",
    "SoftmaxState",
    "TopK",
    "Verified",
    "attention",
    "cross_entropy",
    "divergence",
    "filtered_softmax",
    "get_num_threads",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_softmax",
    "linear_sample",
    "linear_softmax",
    "linear_softmax_topk",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "merge_outputs",
    "merge_states",
    "sample",
    "set_num_threads",
    "softmax",
    "softmax_matmul",
    "softmax_state",
    "softmax_topk",
    "token_logprobs",
    "verify_draft",
]

_frameworks.load_imported_torch()


def __getattr__(name: str) -> ModuleType:
    if name in ("distributed", "nn", "special", "transformers"):  # Most need other packages.
        return import_module(f"softfuse.{name}")
    raise AttributeError(f"module 'softfuse' has no attribute {name!r}")
