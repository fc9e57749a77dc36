"""A kernel and its backward pass on one rank's slice, with the exchanges between their steps."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from softfuse._frameworks.base import Framework, allocate
from softfuse._frameworks.torch import autograd, flops, kernels
from softfuse._frameworks.torch.sharded import choices, keys
from softfuse._frameworks.torch.sharded.exchange import Exchange, Group
from softfuse._operator import OPERATORS, REDUCED, Given, Operator, Result
from softfuse._scores import scores_of
from softfuse._shapes import class_dim, reduced_axes, reduced_shape

NORMALISE = ("softmax", "log_softmax")
_LOSSES: tuple[str, ...] = ("cross_entropy", "token_logprobs", "divergence")
_LOSSES += tuple(f"linear_{name}" for name in _LOSSES)
CHOICES = {"softmax_topk": choices.softmax_topk, "sample": choices.sample}
SERVED = (*NORMALISE, "logsumexp", "attention", *_LOSSES, *CHOICES)
_MEASURE, _FINISH, _COMPARE = range(3)  # Shard::Step in losses.h...
_TOTALS_PER_ROW = 11  # ...and kTotalsPerRow.

_Function = TypeVar("_Function", bound=Callable[..., Any])
outside_graphs: Callable[[_Function], _Function] = torch.compiler.disable


@outside_graphs
def call(
    local: Framework,
    operator: Operator,
    given: Given,
    group: Group,
    out: Any = None,
) -> Sequence[Any]:
    """With the forward kernel's arguments. `local` makes the calls that need no other rank."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            f"{operator.name}: slices on several ranks do not work under torch.func"
        )
    exchange = Exchange(operator.name, group, given["x"].device)
    given = _placed(operator, given, exchange)

    if operator.name in CHOICES:
        return _choose(local, operator, given, exchange, group)
    if operator.name == "attention" and out is not None:
        return [*keys.attend(operator, given, exchange, out).values()][:3]
    if operator.name in NORMALISE:
        has_state = "state_max" in given
        if given.get("dtype") == "float64" and not has_state:
            given["x"] = given["x"].double()  # A float32 state would limit the result.
        if out is not None:
            state = {} if has_state else _whole_state(given, exchange)
            return local.call_into(operator, out, given | state)
        if has_state:
            for name in ("state_max", "state_sum", "temperatures"):
                if name in given:
                    given[name] = _OnEveryRank.apply(given[name], exchange)
            return local.call(operator, given)
    results: Sequence[Any] = _OnSlice.apply(operator, exchange, tuple(given), *given.values())
    return results


def _placed(operator: Operator, given: Given, exchange: Exchange) -> Given:
    """With a `piece`, and the class weights of that alone."""
    if operator.name == "attention":
        return keys.placed(operator, given, exchange)
    x, dim, given = given["x"], class_dim(operator.forward.types, given), dict(given)
    length = math.prod(x.shape[axis] for axis in reduced_axes(x.ndim, dim))
    if "weight" in given:
        length = len(given["weight"])
    if "piece" not in given:
        given["piece"] = exchange.locate(math.prod(reduced_shape(x.shape, dim)), length)
    start, total = given["piece"]
    if "class_weight" in given and given["class_weight"].shape == (total,):
        given["class_weight"] = given["class_weight"][start : start + length]
    return given


def _choose(
    local: Framework, operator: Operator, given: Given, exchange: Exchange, group: Group
) -> list[Tensor]:
    x, (_, total) = given["x"], given["piece"]
    whole = {"x": x.new_empty(()).expand(*x.shape[:-1], total)}
    assert operator.check is not None
    operator.check(operator.name, given | whole)
    with exchange.failing_together():
        choices.check(operator, given)
    return CHOICES[operator.name](
        given,
        exchange,
        lambda name, arguments: local.call(OPERATORS[name], arguments),
        lambda name, arguments: call(local, OPERATORS[name], arguments, group),
    )


def _whole_state(given: Given, exchange: Exchange) -> Given:
    def halves(rows: Tensor, prefix: str = "") -> Given:
        return {f"{prefix}max": rows[..., 0], f"{prefix}sum": rows[..., 1]}

    def merge(merged: Tensor, parts: Tensor) -> None:
        kernels.run("merge_states", halves(parts, "state_"), halves(merged))

    x, dim = given["x"], given.get("dim")
    own = kernels.empty(x, Result([*reduced_shape(x.shape, dim), 2], REDUCED))
    with exchange.failing_together():
        kernels.run("softmax_state", {"x": x, "dim": dim} | scores_of(given), halves(own))
    return halves(exchange.merge_rows(own, merge), "state_")


def _loss(operator: Operator, given: Given, exchange: Exchange) -> Given:
    def merge(merged: Tensor, parts: Tensor) -> None:
        kernels.run("merge_loss_totals", {"totals": parts}, {"merged": merged})

    x, kernel = given["x"], operator.forward
    results = kernel.computed(allocate(kernels.empty, kernel, given, saves=True))
    rows = reduced_shape(x.shape, class_dim(kernel.types, given))
    is_divergence = "beta" in kernel.types
    shape = (
        [2, *rows] if is_divergence else results["logprobs"].shape if "entropy" in given else rows
    )
    totals = kernels.empty(x, Result([*shape, _TOTALS_PER_ROW], "float64"))
    given = given | {"reserved": 4 * totals.nbytes}  # With the arrays of the exchange.
    for step in (_MEASURE, _COMPARE)[: 1 + is_divergence]:
        with exchange.failing_together():
            kernels.run(kernel.name, given | {"step": step, "totals": totals}, results)
        totals = exchange.merge_rows(totals, merge)
    kernels.run(kernel.name, given | {"step": _FINISH, "totals": totals}, results)
    return results


def _gradients(operator: Operator, given: Given, wanted: list[str], exchange: Exchange) -> Given:
    """With the backward kernel's arguments."""

    def run(gradients: Given, **more: Any) -> None:
        results = {f"grad_{name}": each for name, each in gradients.items()}
        kernels.run(operator.backward.name, given | more, results)

    def empty(name: str) -> Tensor:
        # The ranks' terms of a temperature's gradient cancel, so they are not rounded.
        return kernels.empty(given[name], Result(None, REDUCED if name == "temperatures" else None))

    if operator.name == "attention":
        given = keys.before_the_merge(given, exchange)
    gradients = {name: empty(name) for name in wanted}
    flops.report(operator.backward, given | {"wanted": operator.wanted_bits(wanted)})
    if operator.name in NORMALISE:
        of_sum = empty("state_sum")
        run({"state_sum": of_sum})
        run(gradients, grad_whole_sum=exchange.add_up(of_sum))
    elif operator.name in _LOSSES:
        run(gradients, step=_FINISH)
    else:
        run(gradients)

    # Every rank has these whole, and has found its own terms of their gradients.
    if "temperatures" in gradients:
        whole = exchange.add_up(gradients["temperatures"])
        gradients["temperatures"] = whole.to(given["temperatures"].dtype)
    if "x" in gradients and ("weight" in given or "k" in given):
        exchange.add_up(gradients["x"], given.get("max_workspace"))
    if "sinks" in gradients:
        exchange.add_up(gradients["sinks"])
    return gradients


class _OnSlice(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operator: Operator, exchange: Exchange, names: tuple[str, ...], *values: Any
    ) -> tuple[Any, ...]:
        given = dict(zip(names, values, strict=True))
        flops.report(operator.forward, given)
        if operator.name in NORMALISE:
            given |= _whole_state(given, exchange)
            results = {"out": kernels.compute(operator.forward, given)[0]}
        elif operator.name == "logsumexp":
            state = _whole_state(given, exchange)
            [out] = kernels.compute(OPERATORS["state_logsumexp"].forward, state)
            results = {"out": out, "max": state["state_max"], "sum": state["state_sum"]}
        elif operator.name == "attention":
            results = keys.attend(operator, given, exchange)
        else:
            results = _loss(operator, given, exchange)

        ctx.operator, ctx.exchange, ctx.names = operator, exchange, names
        kept = {name: each for name, each in results.items() if name in (*operator.keeps, "own")}
        autograd.save(ctx, given | kept)
        outputs = {name: results[name] for name in operator.shapes(given, False)}
        ctx.outputs = tuple(outputs)
        ctx.mark_non_differentiable(*[outputs[name] for name in outputs.keys() & {"max"}])
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        results = zip(ctx.outputs, upstream, strict=True)
        grads = {f"grad_{n}": each for n, each in results if n not in ("max", "predicted")}
        given = autograd.saved(ctx) | grads
        wanted = list(itertools.compress(ctx.names, ctx.needs_input_grad[3:]))
        found = _Backward.apply(ctx.operator, wanted, ctx.exchange, tuple(given), *given.values())
        return (None, None, None, *map(dict(zip(wanted, found, strict=True)).get, ctx.names))


class _Backward(torch.autograd.Function):
    """A step of its own, so that a second derivative is refused and not left out."""

    @staticmethod
    def forward(
        ctx: Any,
        operator: Operator,
        wanted: list[str],
        exchange: Exchange,
        names: tuple[str, ...],
        *values: Any,
    ) -> tuple[Tensor, ...]:
        ctx.name, given = operator.name, dict(zip(names, values, strict=True))
        return tuple(_gradients(operator, given, wanted, exchange).values())

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        raise NotImplementedError(f"{ctx.name}: slices on several ranks have no second derivative")


class _OnEveryRank(torch.autograd.Function):
    """An array that every rank has whole, and whose gradient is the sum of all their terms."""

    @staticmethod
    def forward(ctx: Any, array: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return array.view_as(array)

    @staticmethod
    def backward(ctx: Any, terms: Tensor) -> tuple[Any, None]:
        return ctx.exchange.add_up(terms.clone(memory_format=torch.contiguous_format)), None
