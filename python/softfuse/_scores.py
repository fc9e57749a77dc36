"""The score options that every operation takes as keywords."""

import numbers
from typing import Any, TypedDict

from softfuse._arguments import real
from softfuse._arrays import Adapter, Array, Numbers


class ScoreOptions(TypedDict, total=False):
    """How a raw value becomes a score: `softcap * tanh(x * scale / softcap) / temperature`."""

    scale: float
    softcap: float | None
    temperature: Array | Numbers


def pack_scores(operation: str, adapter: Adapter, x: Any, score: ScoreOptions) -> tuple[Any, ...]:
    for name in score.keys() - ScoreOptions.__optional_keys__:
        raise TypeError(
            f"{operation}: got the unknown argument {name!r}; "
            f"the score options are {', '.join(ScoreOptions.__annotations__)}"
        )
    softcap = score.get("softcap")
    temperature = score.get("temperature", 1.0)
    return (
        real(operation, "scale", score.get("scale", 1.0)),
        None if softcap is None else real(operation, "softcap", softcap),
        real(operation, "temperature", temperature)
        if isinstance(temperature, numbers.Real)
        else adapter.export(*adapter.companions(operation, {"temperature": temperature}, x)),
    )
