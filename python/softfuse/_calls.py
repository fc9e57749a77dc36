"""From a public function's arguments to its results."""

from collections.abc import Sequence
from typing import Any

from softfuse import _scores
from softfuse._accept import accept
from softfuse._frameworks import EAGER
from softfuse._operator import Given, Operator

_SCORE_NAMES = frozenset(_scores.NAMES)


def call(
    operator: Operator, given: Given, score: _scores.ScoreOptions, out: Any = None
) -> Sequence[Any]:
    """The forward kernel's results. Those that were asked for come first, in order."""
    if score:
        add_scores(operator, given, score)
    if out is not None:
        given["out"] = out
    eager = EAGER.get(type(given["x"]))
    results = None if eager is None else eager(operator, given, accept)
    if results is not None:
        return results
    framework, accepted = accept(operator, given)
    if out is None:
        return framework.call(operator, accepted)
    return framework.call_into(operator, accepted.pop("out"), accepted)


def add_scores(operator: Operator, given: Given, score: _scores.ScoreOptions) -> Given:
    if not _SCORE_NAMES.issuperset(score):
        unknown = next(name for name in score if name not in _SCORE_NAMES)
        raise TypeError(
            f"{operator.name}: got the unknown argument {unknown!r}; "
            f"expected one from its signature, or a score option: {', '.join(_scores.NAMES)}"
        )
    given.update(score)
    return given
