"""A kernel and its backward pass on one rank's slice, with the exchanges between their steps."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from softfuse._arrays.base import Adapter, reduced_type
from softfuse._arrays.torch import ADAPTER
from softfuse._kernels import RESULTS, reduced_axes, reduced_shape
from softfuse._operators.signatures import SIGNATURES
from softfuse._scores import Scores
from softfuse.distributed import _exchange
from softfuse.distributed._exchange import Group

_NORMALISE = ("softmax", "log_softmax")
_MEASURE, _FINISH = range(2)  # Shard::Step in losses.h...
_TOTALS_PER_ROW = 8  # ...and kTotalsPerRow.

_Function = TypeVar("_Function", bound=Callable[..., Any])
outside_graphs: Callable[[_Function], _Function] = torch.compiler.disable


def class_dim(name: str, given: SimpleNamespace) -> Any:
    """That of x, whose last axis stands for a layer's classes."""
    dim = getattr(given, "dim", -1)
    return -1 if dim is None and name == "cross_entropy" else dim


@outside_graphs
def call(name: str, arguments: Sequence[Any], group: Group, out: Any = None) -> Sequence[Any]:
    """With the arguments of the kernel of that name."""
    _exchange.require_member(name, group)
    given = SIGNATURES[name].bind(arguments)
    x, dim = given.x, class_dim(name, given)
    is_linear = hasattr(given, "weight")
    length = (
        len(given.weight)
        if is_linear
        else math.prod(x.shape[axis] for axis in reduced_axes(x.ndim, dim))
    )
    if given.piece is None:
        given.piece = _exchange.locate(
            name, x, math.prod(reduced_shape(x.shape, dim)), length, group
        )
    start, total = given.piece
    if getattr(given, "class_weight", None) is not None and given.class_weight.shape == (total,):
        given.class_weight = given.class_weight[start : start + length]
    if hasattr(given, "keeps"):
        given.keeps = 0  # No gradient is known before the exchange.

    if name in _NORMALISE:
        has_state = given.state_max is not None
        if given.dtype == "float64" and not has_state:
            given.x = x.double()  # A float32 state would limit the result.
        if out is not None:
            if not has_state:
                given.state_max, given.state_sum = _whole_state(given, group)
            return ADAPTER.call_into(name, out, *vars(given).values())
        if has_state:
            return ADAPTER.call(name, *vars(given).values())
    results: Sequence[Any] = _OnSlice.apply(name, group, *vars(given).values())
    return results


def _run(kernel: str, like: Tensor, results: Sequence[Any], *arguments: Any) -> None:
    ADAPTER.run(kernel, like, results, arguments)


def _whole_state(given: SimpleNamespace, group: Group) -> tuple[Tensor, ...]:
    def merge(merged: Tensor, parts: Tensor) -> None:
        halves = [half for part in parts for half in part.unbind(-1)]
        _run("merge_states", merged, merged.unbind(-1), *halves)

    x = given.x
    own = ADAPTER.empty(x, [*reduced_shape(x.shape, given.dim), 2], reduced_type(x))
    scores = (getattr(given, field) for field in Scores._fields)
    _run("softmax_state", x, own.unbind(-1), x, given.dim, *scores)
    return _exchange.merge_rows(own, merge, group).unbind(-1)


def _exchange_bytes(name: str, given: SimpleNamespace, of_x: bool) -> int:
    """The arrays of merge_rows(), or a layer's gradient of x before it is rounded."""
    x = given.x
    rows = math.prod(reduced_shape(x.shape, class_dim(name, given)))
    return int(max(4 * 8 * _TOTALS_PER_ROW * rows, 4 * x.numel() * (of_x and x.itemsize == 2)))


def _loss(name: str, given: SimpleNamespace, group: Group, reserved: int) -> list[Any]:
    def merge(merged: Tensor, parts: Tensor) -> None:
        _run("merge_loss_totals", merged, [merged], parts)

    x, arguments = given.x, vars(given).values()
    results = ADAPTER.allocate(x, RESULTS[name](True, *arguments))
    rows = reduced_shape(x.shape, class_dim(name, given))
    totals = ADAPTER.empty(x, [*rows, _TOTALS_PER_ROW], "float64")
    _run(name, x, results, *arguments, _MEASURE, totals, reserved)
    totals = _exchange.merge_rows(totals, merge, group)
    _run(name, x, results, *arguments, _FINISH, totals, reserved)
    return results


class _OnSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, group: Group, *arguments: Any) -> tuple[Any, ...]:
        given = SIGNATURES[name].bind(arguments)
        kept: Sequence[Any]
        if name in _NORMALISE:
            given.state_max, given.state_sum = _whole_state(given, group)
            results, kept = Adapter.call(ADAPTER, name, *vars(given).values()), [False]
        elif name == "logsumexp":
            kept = _whole_state(given, group)
            results = Adapter.call(ADAPTER, "state_logsumexp", *kept)
        else:
            ctx.reserved = _exchange_bytes(name, given, ctx.needs_input_grad[2])
            outputs = _loss(name, given, group, ctx.reserved)
            count = 2 if hasattr(given, "entropy") else 1
            results, kept = outputs[:count], outputs[count:]

        ctx.name, ctx.group = name, group
        everything = [*kept, *vars(given).values()]
        ctx.others = [None if isinstance(each, Tensor) else each for each in everything]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in everything])
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        signature = SIGNATURES[f"{ctx.name}_backward"]
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        arguments = [
            0,
            *upstream,
            *[other if tensor is None else tensor for tensor, other in saved],
        ]
        given = signature.bind(arguments)
        needs = dict(zip(SIGNATURES[ctx.name].fields, ctx.needs_input_grad[2:], strict=True))
        # Every rank has these whole, and finds its own terms of their gradients.
        shared = ("temperatures", "x") if hasattr(given, "weight") else ("temperatures",)

        def allocate(field: str) -> Any:
            array = getattr(given, field)
            return ADAPTER.empty_like(array, reduced_type(array) if field in shared else None)

        def run(gradients: dict[str, Any], *last: Any) -> None:
            results = [gradients.get(str(field)) for field in signature.differentiated]
            _run(signature.name, given.x, results, *arguments, *last)

        gradients = {
            field: allocate(field) for field in signature.differentiated if field and needs[field]
        }
        if ctx.name in _NORMALISE:
            of_sum = allocate("state_sum")
            run({"state_sum": of_sum})
            run(gradients, _exchange.add_up(of_sum, ctx.group))
        elif ctx.name == "logsumexp":
            run(gradients)
        else:
            run(gradients, _FINISH, None, ctx.reserved)
        for field in shared:
            if field in gradients:
                whole = _exchange.add_up(gradients[field], ctx.group)
                gradients[field] = whole.to(getattr(given, field).dtype)
        return (None, None, *[gradients.get(field) for field in needs])
