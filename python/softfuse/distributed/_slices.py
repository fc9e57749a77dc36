"""A kernel and its backward pass on one rank's slice, with the exchanges between their steps."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from softfuse._arrays.base import Adapter, reduced_type
from softfuse._arrays.torch import ADAPTER
from softfuse._kernels import RESULTS, reduced_axes, reduced_shape
from softfuse._operators.signatures import SIGNATURES
from softfuse._operators.torch.autograd import savable
from softfuse._scores import Scores
from softfuse.distributed._exchange import Exchange, Group

_NORMALISE = ("softmax", "log_softmax")
_MEASURE, _FINISH = range(2)  # Shard::Step in losses.h...
_TOTALS_PER_ROW = 8  # ...and kTotalsPerRow.

_Function = TypeVar("_Function", bound=Callable[..., Any])
outside_graphs: Callable[[_Function], _Function] = torch.compiler.disable


def class_dim(name: str, given: SimpleNamespace) -> Any:
    """That of x, whose last axis stands for a layer's classes."""
    dim = getattr(given, "dim", -1)
    return -1 if dim is None and name == "cross_entropy" else dim


def refuse_transforms(name: str) -> None:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"{name}: slices on several ranks do not work under torch.func")


@outside_graphs
def call(name: str, arguments: Sequence[Any], group: Group, out: Any = None) -> Sequence[Any]:
    """With the arguments of the kernel of that name."""
    refuse_transforms(name)
    given = SIGNATURES[name].bind(arguments)
    exchange = Exchange(name, group, given.x.device)
    _place_slice(name, given, exchange)
    if hasattr(given, "keeps"):
        given.keeps = 0  # No gradient is known before the exchange.

    if name in _NORMALISE:
        has_state = given.state_max is not None
        if given.dtype == "float64" and not has_state:
            given.x = given.x.double()  # A float32 state would limit the result.
        if out is not None:
            if not has_state:
                given.state_max, given.state_sum = _whole_state(given, exchange)
            return ADAPTER.call_into(name, out, *vars(given).values())
        if has_state:
            for field in ("state_max", "state_sum", "temperatures"):
                if (array := getattr(given, field)) is not None:
                    setattr(given, field, _OnEveryRank.apply(array, exchange))
            return ADAPTER.call(name, *vars(given).values())
    results: Sequence[Any] = _OnSlice.apply(name, exchange, *vars(given).values())
    return results


def _place_slice(name: str, given: SimpleNamespace, exchange: Exchange) -> None:
    x, dim = given.x, class_dim(name, given)
    length = math.prod(x.shape[axis] for axis in reduced_axes(x.ndim, dim))
    if hasattr(given, "weight"):
        length = len(given.weight)
    if given.piece is None:
        given.piece = exchange.locate(math.prod(reduced_shape(x.shape, dim)), length)
    start, total = given.piece
    if getattr(given, "class_weight", None) is not None and given.class_weight.shape == (total,):
        given.class_weight = given.class_weight[start : start + length]


def _run(kernel: str, like: Tensor, results: Sequence[Any], *arguments: Any) -> None:
    ADAPTER.run(kernel, like, results, arguments)


def _whole_state(given: SimpleNamespace, exchange: Exchange) -> tuple[Tensor, ...]:
    def merge(merged: Tensor, parts: Tensor) -> None:
        halves = [half for part in parts for half in part.unbind(-1)]
        _run("merge_states", merged, merged.unbind(-1), *halves)

    x = given.x
    own = ADAPTER.empty(x, [*reduced_shape(x.shape, given.dim), 2], reduced_type(x))
    scores = (getattr(given, field) for field in Scores._fields)
    with exchange.failing_together():
        _run("softmax_state", x, own.unbind(-1), x, given.dim, *scores)
    return exchange.merge_rows(own, merge).unbind(-1)


def _loss(name: str, given: SimpleNamespace, exchange: Exchange) -> list[Any]:
    def merge(merged: Tensor, parts: Tensor) -> None:
        _run("merge_loss_totals", merged, [merged], parts)

    x, arguments = given.x, vars(given).values()
    results = ADAPTER.allocate(x, RESULTS[name](True, *arguments))
    rows = reduced_shape(x.shape, class_dim(name, given))
    totals = ADAPTER.empty(x, [*rows, _TOTALS_PER_ROW], "float64")
    reserved = 4 * totals.nbytes  # With the arrays of the exchange.
    with exchange.failing_together():
        _run(name, x, results, *arguments, _MEASURE, totals, reserved)
    _run(name, x, results, *arguments, _FINISH, exchange.merge_rows(totals, merge), reserved)
    return results


def _gradients(
    name: str, arguments: list[Any], wanted: list[str], exchange: Exchange
) -> dict[str, Tensor]:
    """With the arguments of the backward kernel."""
    signature = SIGNATURES[f"{name}_backward"]
    given = signature.bind(arguments)

    def run(gradients: dict[str, Any], *last: Any) -> None:
        results = [gradients.get(str(field)) for field in signature.differentiated]
        _run(signature.name, given.x, results, *arguments, *last)

    def allocate(field: str) -> Any:
        array = getattr(given, field)
        # The ranks' terms of a temperature's gradient cancel, so they are not rounded.
        return ADAPTER.empty_like(array, reduced_type(array) if field == "temperatures" else None)

    gradients = {field: allocate(field) for field in wanted}
    if name in _NORMALISE:
        of_sum = allocate("state_sum")
        run({"state_sum": of_sum})
        run(gradients, exchange.add_up(of_sum))
    elif name == "logsumexp":
        run(gradients)
    else:
        run(gradients, _FINISH, None, 0)

    # Every rank has these whole, and has found its own terms of their gradients.
    if "temperatures" in gradients:
        whole = exchange.add_up(gradients["temperatures"])
        gradients["temperatures"] = whole.to(given.temperatures.dtype)
    if "x" in gradients and hasattr(given, "weight"):
        exchange.add_up(gradients["x"], given.max_workspace)
    return gradients


class _OnSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, exchange: Exchange, *arguments: Any) -> tuple[Any, ...]:
        given = SIGNATURES[name].bind(arguments)
        kept: Sequence[Any]
        if name in _NORMALISE:
            given.state_max, given.state_sum = _whole_state(given, exchange)
            results, kept = Adapter.call(ADAPTER, name, *vars(given).values()), [False]
        elif name == "logsumexp":
            kept = _whole_state(given, exchange)
            results = Adapter.call(ADAPTER, "state_logsumexp", *kept)
        else:
            outputs = _loss(name, given, exchange)
            count = 2 if hasattr(given, "entropy") else 1
            results, kept = outputs[:count], outputs[count:]

        ctx.name, ctx.exchange = name, exchange
        everything = [*kept, *vars(given).values()]
        ctx.others = [None if isinstance(each, Tensor) else each for each in everything]
        tensors = [savable(each) if isinstance(each, Tensor) else None for each in everything]
        ctx.save_for_backward(*tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        kept = [other if tensor is None else tensor for tensor, other in saved]
        fields = SIGNATURES[ctx.name].fields
        wanted = list(itertools.compress(fields, ctx.needs_input_grad[2:]))
        found = _Backward.apply(ctx.name, wanted, ctx.exchange, 0, *upstream, *kept)
        gradients = dict(zip(wanted, found, strict=True))
        return (None, None, *[gradients.get(field) for field in fields])


class _Backward(torch.autograd.Function):
    """A step of its own, so that a second derivative is refused and not left out."""

    @staticmethod
    def forward(
        ctx: Any, name: str, wanted: list[str], exchange: Exchange, *arguments: Any
    ) -> tuple[Tensor, ...]:
        ctx.name = name
        return tuple(_gradients(name, list(arguments), wanted, exchange).values())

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
