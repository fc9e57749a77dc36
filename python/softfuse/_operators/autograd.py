"""What each operator keeps for its backward operator, and how that is called."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from softfuse._operators import second_order
from softfuse._operators.signatures import SIGNATURES, Signature


class _Flow(NamedTuple):
    upstream: tuple[int, ...]  # The results whose gradients the backward operator takes...
    kept: tuple[int, ...]  # ...and those that it takes themselves.


_FLOWS = {
    "softmax": _Flow((0,), ()),
    "log_softmax": _Flow((0,), ()),
    "logsumexp": _Flow((0,), (1, 2)),
    "softmax_state": _Flow((1,), (0, 1)),
    "cross_entropy": _Flow((0,), (1, 2)),
    "token_logprobs": _Flow((0, 1), (2,)),
    "softmax_topk": _Flow((0,), (1,)),
    "merge_states": _Flow((1,), (0, 1)),
    "state_logsumexp": _Flow((0,), ()),
}
_NORMALISE = ("softmax", "log_softmax")
_functions: dict[str, Any] = {}


def call(name: str, *arguments: Any) -> Sequence[Any]:
    # torch.func can differentiate an autograd.Function, but not an operator's own formula.
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        results = _functions[name].apply(
            *[_Whole(each) if isinstance(each, list | tuple) else each for each in arguments]
        )
    else:
        results = getattr(torch.ops.softfuse, name).default(*arguments)
    return results if isinstance(results, tuple) else (results,)


class _Whole:
    """Keeps torch.func from taking a list of integers for a list of arguments."""

    def __init__(self, value: Sequence[int]) -> None:
        self.value = value

    @staticmethod
    def unwrap(arguments: Sequence[Any]) -> list[Any]:
        return [each.value if isinstance(each, _Whole) else each for each in arguments]


def register(signature: Signature, library: torch.library.Library) -> None:
    name = signature.name
    is_forward = name in _FLOWS
    keep = functools.partial(_keep, signature) if is_forward else lambda ctx, inputs, output: None
    differentiate = functools.partial(_differentiate if is_forward else _refuse_second, signature)
    torch.library.register_autograd(
        f"softfuse::{name}", differentiate, setup_context=keep, lib=library
    )

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return getattr(torch.ops.softfuse, name).default(*_Whole.unwrap(arguments))

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            keep(ctx, _Whole.unwrap(inputs), output)

        @staticmethod
        def jvp(ctx: Any, *tangents: Any) -> Any:
            raise NotImplementedError(f"{name}: softfuse has no forward-mode derivatives")

    _functions[name] = Transformable


def _keep(signature: Signature, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    flow = _FLOWS[signature.name]
    results = output if isinstance(output, tuple) else (output,)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[each for i, each in enumerate(results) if i not in flow.upstream])

    kept = [results[i] for i in flow.kept]
    named = signature.bind(inputs)
    if signature.name in _NORMALISE:
        # The result is usually kept by the next operation anyway, and x can then be freed.
        needs_x = ctx.needs_input_grad[signature.fields.index("temperatures")]
        kept = [not needs_x and named.softcap is None and named.dropout == 0]
        named.dtype = str(named.x.dtype).removeprefix("torch.")
        named.x = output if kept[0] else named.x
    kept += vars(named).values()
    ctx.save_for_backward(*[each if isinstance(each, torch.Tensor) else None for each in kept])
    ctx.others = [None if isinstance(each, torch.Tensor) else each for each in kept]


def _differentiate(signature: Signature, ctx: Any, *grads: Any) -> tuple[Any, ...]:
    name, backward = signature.name, SIGNATURES[f"{signature.name}_backward"]
    upstream = [grads[i] for i in _FLOWS[name].upstream]
    needs = dict(zip(signature.fields, ctx.needs_input_grad, strict=False))
    wanted = [field is not None and needs[field] for field in backward.differentiated]
    if all(each is None for each in upstream) or not any(wanted):
        return (None,) * len(signature.fields)
    if upstream[0] is None:
        upstream[0] = torch.zeros_like(upstream[1])

    kept = zip(ctx.saved_tensors, ctx.others, strict=True)
    arguments = [*upstream, *(other if tensor is None else tensor for tensor, other in kept)]
    if "wanted" in backward.fields:
        arguments.insert(0, sum(each << bit for bit, each in enumerate(wanted)))
    if name in _NORMALISE and torch.is_grad_enabled():
        gradients = second_order.backward(name, backward.bind(arguments), call)
    else:
        gradients = call(backward.name, *arguments)
    found = zip(backward.differentiated, gradients, wanted, strict=True)
    by_field = {field: gradient for field, gradient, is_wanted in found if is_wanted}
    return tuple(by_field.get(field) for field in signature.fields)


def _refuse_second(signature: Signature, ctx: Any, *grads: Any) -> Any:
    operation = signature.name.removesuffix("_backward")
    raise NotImplementedError(
        f"{operation}: softfuse has no second derivative of it; only softmax and log_softmax have"
    )
