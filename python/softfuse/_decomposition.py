"""A kernel's call as its operation's plain steps, for PyTorch and JAX.

They serve what the kernels do not: forward mode, higher derivatives and export. They compute in
float32 at least, and store every score.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from softfuse._operator import NUMBER_OR_ARRAY, OPERATORS, Given, Kernel, Operator
from softfuse._shapes import reduced_axes, type_name
from softfuse._steps import Rows, cast, constant, namespace
from softfuse._types import as_written

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_RENAMED = {"own_scale": "scale", "logprobs_of": "logprobs"} | {
    f"{name}s": name for name in NUMBER_OR_ARRAY
}
_ONLY_FOR_KERNELS = ("batch_invariant", "dtype", "from_output", "keeps", "max_workspace", "tf32")


def as_keywords(operator: Operator, given: Given) -> Given:
    """A kernel's arguments, as its operation's steps take them."""
    types = operator.forward.types
    return {
        _RENAMED.get(name, name): as_written(types.get(name, ""), each)
        for name, each in given.items()
        if (name in types or name == "indices") and name not in _ONLY_FOR_KERNELS
    }


class Decomposition(NamedTuple):
    operator: Operator
    # Runs a kernel on constants. With it, dropout takes a fraction of the steps' memory.
    run: Callable[[Kernel, Given], Sequence[Any]] | None
    vjp: Callable[..., Any]  # The framework's.

    def results(self, given: Given) -> Given:
        """Those that were asked for, by name. `given` may have the `indices` of a top-k."""
        return self._moved(_widened(given), {})

    def around(self, kept: Given, names: Sequence[str]) -> tuple[Callable[..., Given], list[Any]]:
        """The results as a function of what is added to those arguments, and its origin.

        `kept` is what a backward pass takes, in which a softmax's result may stand for its input.
        """
        wide = _widened(kept)
        origin = [namespace(wide[name]).zeros_like(wide[name]) for name in names]
        return lambda *moves: self._moved(wide, dict(zip(names, moves, strict=True))), origin

    def gradients(self, given: Given) -> Given:
        """What the backward kernel gives, by the names of its results."""
        names = self.operator.backward.differentiated(given["wanted"])
        function, origin = self.around(given, names)
        upstream = {
            name: given[f"grad_{name}"]
            for name in self.operator.differentiable_results
            if f"grad_{name}" in given
        }

        def differentiable(*moves: Any) -> list[Any]:
            results = function(*moves)
            return [results[name].reshape(each.shape) for name, each in upstream.items()]

        results, pull_back = self.vjp(differentiable, *origin)
        found = pull_back([cast(each, results[0].dtype) for each in upstream.values()])
        return {f"grad_{name}": each for name, each in zip(names, found, strict=True)}

    def sources(self, names: Sequence[str]) -> list[str]:
        """Of a backward kernel's arguments. The steps make the kept results again."""
        return [name for name in names if name not in self.operator.keeps]

    def _moved(self, given: Given, moves: Given) -> Given:
        operator = self.operator
        if operator.forward.types.get("dim") == "axes?":
            given, moves = _with_an_axis(given, moves)
        if given.get("from_output"):
            return {"out": _from_output(operator.name == "log_softmax", given, moves)}
        options = self._options(given | {name: given[name] + moves[name] for name in moves})
        if "x" in options:
            results = operator.steps(options.pop("x"), **options)
        elif "max" in operator.forward.results:  # A merge, whose parts are stacked.
            states = list(zip(*options["state"], strict=True))
            parts = zip(options["part"], states, strict=True) if "part" in options else states
            results = operator.steps(list(parts))
        else:
            results = operator.steps(options["state"])
        # Only entropies can be absent before a result that is not.
        names = [n for n in operator.forward.results if n != "entropies" or given["entropy"]]
        return dict(zip(names, _flat(results), strict=False))

    def _options(self, given: Given) -> Given:
        types, options = self.operator.forward.types, as_keywords(self.operator, given)
        if "grad_sum" in given and "return_state" in types:
            options["return_state"] = True
        if "state_max" in options:
            options["state"] = _state(options.pop("state_max"), options.pop("state_sum"))
        if given.get("dropout") and self.run is not None:
            options["seed"] = lambda like, axes: self._dropout_factors(given, like, axes)
        return options

    def _dropout_factors(self, given: Given, like: Any, axes: tuple[int, ...]) -> Any:
        """Under the state (0, 1), they are the softmax of zeros."""
        assert self.run is not None
        zeros = namespace(like).zeros_like(constant(like))
        unit = {"state_max": zeros.sum(), "state_sum": zeros.sum() + 1}
        options = {name: given[name] for name in ("dropout", "seed", "piece") if name in given}
        return self.run(OPERATORS["softmax"].forward, {"x": zeros, "dim": axes} | unit | options)[0]


def _widened(given: Given) -> Given:
    given = {name: each for name, each in given.items() if each is not None}
    types = {name: type_name(each.dtype) for name, each in given.items() if hasattr(each, "dtype")}
    floats = [name for name, own in types.items() if own in _FLOATS]
    real = "float64" if "float64" in (*types.values(), given.get("dtype")) else "float32"
    dtype = getattr(namespace(given[floats[0]]), real)
    return given | {name: cast(given[name], dtype) for name in floats}


def _with_an_axis(given: Given, moves: Given) -> tuple[Given, Given]:
    """Along no axes, each entry is a row of its own."""
    if axes := reduced_axes(given["x"].ndim, given.get("dim")):
        return given | {"dim": tuple(axes)}, moves
    given, moves = (
        each | {name: each[name][..., None] for name in ("x", "mask") if name in each}
        for each in (given, moves)
    )
    return given | {"dim": (-1,)}, moves


def _state(largest: Any, total: Any) -> tuple[Any, Any]:
    """The steps take a max for a constant, so the sum gets its derivative: a factor of exp(0)."""
    xp = namespace(largest)
    finite = xp.where(xp.isfinite(largest), largest, 0)
    return constant(largest), total * xp.exp(finite - constant(finite))


def _from_output(are_logs: bool, given: Given, moves: Given) -> Any:
    """A result's logarithms are its scores but for a shift, so the moves can be added to those."""
    result, axes = given["x"], given["dim"]
    xp = namespace(result)
    types = OPERATORS["softmax"].forward.types
    hiding = ("mask", "lengths", "causal", "window", "piece")
    options = {name: as_written(types[name], given[name]) for name in hiding if name in given}
    shown = Rows(result, axes, **options).keep  # In a row of NaN, the result does not tell.
    is_zero = result == (-math.inf if are_logs else 0)
    logs = xp.where(is_zero, 1, result)
    logs = xp.where(is_zero, -math.inf, logs if are_logs else xp.log(logs))

    temperature = given.get("temperatures", given.get("temperature", 1.0))
    move = moves.get("x", xp.zeros_like(result)) * given.get("scale", 1.0) + moves.get("mask", 0)
    scores = logs + Rows(move, axes, temperature=temperature).scores
    if not are_logs:  # What has underflowed is as good as hidden.
        shown = ~is_zero if shown is None else shown & ~is_zero
    elif shown is not None:
        shown = shown & ~is_zero
    state = None
    if "state_sum" in given:
        total = xp.where(given["state_sum"] == 0, 1, given["state_sum"])
        state = xp.zeros_like(total), 1 + moves.get("state_sum", 0) / total
    rows = Rows(scores, axes, mask=shown)
    return rows.log_softmax(state) if are_logs else rows.softmax(state)


def _flat(results: Any) -> list[Any]:
    return (
        [leaf for each in results for leaf in _flat(each)]
        if isinstance(results, tuple)
        else [results]
    )
