"""The number of threads that CPU calls use."""

from softfuse import _native
from softfuse._arguments import integer


def set_num_threads(n: int) -> None:
    """Sets the most threads that a CPU call uses. Results do not depend on it."""
    _native.set_num_threads(integer("set_num_threads", "n", n, "an integer"))


def get_num_threads() -> int:
    """The most threads that a CPU call uses; OpenMP's default until it is set."""
    return int(_native.get_num_threads())
