"""The score options that every operation takes as keywords."""

from typing import Literal, TypedDict

from softfuse._arguments import Array, Numbers
from softfuse._operator import Given


class ScoreOptions(TypedDict, total=False):
    """How a raw value becomes a score.

    That is `(softcap * tanh(x * scale / softcap) + mask) / temperature`, or -inf where a boolean
    `mask`, `lengths`, `causal` or `window` hides the entry. `piece` places the entries in a longer
    row.
    """

    scale: float
    softcap: float | None
    temperature: Array | Numbers
    mask: Array | Numbers | None
    lengths: Array | Numbers | None
    causal: bool | Literal["upper_left", "lower_right"]
    window: tuple[int | None, int | None] | None
    piece: tuple[int, int] | None


NAMES = tuple(ScoreOptions.__annotations__)


def scores_of(given: Given) -> Given:
    """Those among a kernel's arguments, where an array of temperatures has a name of its own."""
    return {name: given[name] for name in (*NAMES, "temperatures") if name in given}


def has_band(given: Given) -> bool:
    return bool(given.get("causal")) or given.get("window") is not None


def is_masked(given: Given) -> bool:
    arrays = "mask", "lengths", "cu_seqlens", "key_lengths"
    return has_band(given) or any(given.get(name) is not None for name in arrays)
