"""Fused and online softmax for NumPy, PyTorch and CuPy arrays."""

from softfuse import _native
from softfuse._rows import log_softmax, logsumexp, softmax, softmax_state
from softfuse._scores import ScoreOptions
from softfuse._states import SoftmaxState, merge_states
from softfuse._threads import get_num_threads, set_num_threads

__version__: str = _native.version()

__all__ = [
    "ScoreOptions",
    "SoftmaxState",
    "get_num_threads",
    "log_softmax",
    "logsumexp",
    "merge_states",
    "set_num_threads",
    "softmax",
    "softmax_state",
]
