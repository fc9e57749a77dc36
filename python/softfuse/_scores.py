"""The score options that every operation takes as keywords."""

from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from softfuse._arguments import integer, is_real, real, wrong_type
from softfuse._arrays import Adapter, Array, Numbers

_DIAGONALS = ("upper_left", "lower_right")
_OPEN = 2**62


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


_NAMES = tuple(ScoreOptions.__annotations__)


class Scores(NamedTuple):
    """The options as every kernel's last arguments."""

    mask: Any = None
    lengths: Any = None
    temperatures: Any = None  # In place of `temperature`.
    temperature: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    causal: int = 0  # A value of Causal in scores.h.
    window: list[int] | None = None
    piece: list[int] | None = None


_NO_OPTIONS = Scores()


def accept_scores(operation: str, adapter: Adapter, x: Any, score: ScoreOptions) -> Scores:
    if not score:
        return _NO_OPTIONS
    for name in score:
        if name not in _NAMES:
            raise TypeError(
                f"{operation}: got the unknown argument {name!r}; "
                f"the score options are {', '.join(_NAMES)}"
            )
    mask, lengths, softcap = score.get("mask"), score.get("lengths"), score.get("softcap")
    temperature: Any = score.get("temperature", 1.0)
    temperatures = None
    if not is_real(temperature) or isinstance(temperature, adapter.array_class):
        [temperatures] = adapter.companions(operation, {"temperature": temperature}, x)
        temperature = 1.0
    return Scores(
        None if mask is None else adapter.accept_kind(operation, "mask", mask, x, "bf"),
        None if lengths is None else adapter.accept_kind(operation, "lengths", lengths, x, "i"),
        temperatures,
        real(operation, "temperature", temperature),
        real(operation, "scale", score.get("scale", 1.0)),
        None if softcap is None else real(operation, "softcap", softcap),
        _causal(operation, score.get("causal", False)),
        _pair(operation, "window", score.get("window"), "(left, right)", open_side=_OPEN),
        _pair(operation, "piece", score.get("piece"), "(start, total)"),
    )


def accept_dropout(
    operation: str, adapter: Adapter, x: Any, dropout: object, seed: object
) -> tuple[float, Any]:
    rate = real(operation, "dropout", dropout)
    return rate, adapter.accept_seed(operation, seed, x) if 0 < rate <= 1 else None


def _causal(operation: str, causal: object) -> int:
    expected = 'True, False, "upper_left" or "lower_right"'
    if isinstance(causal, (bool, np.bool_)):
        return 1 if causal else 0
    if not isinstance(causal, str):
        raise wrong_type(operation, "causal", causal, expected)
    if causal not in _DIAGONALS:
        raise ValueError(f"{operation}: causal is {causal!r}; expected {expected}")
    return 2 + _DIAGONALS.index(causal)


def _pair(
    operation: str, name: str, pair: object, expected: str, open_side: int | None = None
) -> list[int] | None:
    if pair is None:
        return None
    if not isinstance(pair, (tuple, list)):
        raise wrong_type(operation, name, pair, expected)
    if len(pair) != 2 or (open_side is None and (pair[0] is None or pair[1] is None)):
        raise ValueError(f"{operation}: {name} is {pair}; expected {expected}")
    return [
        integer(operation, name, open_side if each is None else each, f"integers {expected}", 64)
        for each in pair
    ]
