"""From a public function's arguments to its results."""

from collections.abc import Sequence
from typing import Any

from softfuse import _scores
from softfuse._accept import accept, accept_out
from softfuse._frameworks import EAGER
from softfuse._operator import Given, Operator


def call(
    operator: Operator, given: Given, score: _scores.ScoreOptions, out: Any = None
) -> Sequence[Any]:
    """The forward kernel's results. Those that were asked for come first, in order."""
    if score:
        add_scores(operator, given, score)
    if out is not None:
        framework, accepted = accept(operator, given)
        accept_out(operator, framework, out, given, accepted)
        return framework.call_into(operator, out, accepted)
    eager = EAGER.get(type(given["x"]))
    results = None if eager is None else eager(operator, given, accept)
    if results is None:
        framework, accepted = accept(operator, given)
        return framework.call(operator, accepted)
    return results


def add_scores(operator: Operator, given: Given, score: _scores.ScoreOptions) -> Given:
    for name in score:
        if name not in _scores.NAMES:
            raise TypeError(
                f"{operator.name}: got the unknown argument {name!r}; "
                f"the score options are {', '.join(_scores.NAMES)}"
            )
    given.update(score)
    return given
