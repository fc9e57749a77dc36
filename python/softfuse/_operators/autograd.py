"""What each operator keeps for its backward operator, and how that is called."""

import functools
from collections.abc import Callable, Sequence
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
    "softmax_matmul": _Flow((0, 2), (0, 1, 2)),
    "attention": _Flow((0, 2), (0, 1, 2)),
    "linear_softmax": _Flow((0,), (0,)),
    "linear_log_softmax": _Flow((0,), (0,)),
    "linear_softmax_topk": _Flow((0,), (1,)),
    "linear_cross_entropy": _Flow((0,), (1, 2, 3, 4, 5, 6)),
    "linear_token_logprobs": _Flow((0, 1), (2,)),
    "merge_outputs": _Flow((0, 2), (0, 1, 2)),
    "merge_states": _Flow((1,), (0, 1)),
    "state_logsumexp": _Flow((0,), ()),
}
_NORMALISE = ("softmax", "log_softmax")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOT_TENSORS = frozenset((type(None), bool, int, float, str, list, tuple))
_kernels: dict[str, Callable[..., Any]] = {}
_eager: dict[str, Any] = {}
_transformable: dict[str, Any] = {}


def is_watched(arguments: Sequence[Any]) -> bool:
    """Whether anything but eager autograd must see the call, through the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    return not all([_is_plain(each) for each in arguments if type(each) not in _NOT_TENSORS])  # noqa: C419


def _is_plain(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return True
    has_data = torch._C._has_storage(tensor) and not (tensor.is_meta or tensor._is_zerotensor())
    return type(tensor) in _PLAIN and has_data


def call(name: str, *arguments: Any, watched: bool | None = None) -> Sequence[Any]:
    """Calls an operator by the cheapest way that serves: the dispatcher outlasts a small kernel."""
    if not (is_watched(arguments) if watched is None else watched):
        if torch.is_grad_enabled():
            results = _eager[name].apply(*arguments)
        else:
            results = _kernels[name](*arguments, bare=True)
    elif not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        # torch.func can differentiate an autograd.Function, but not an operator's own formula.
        wrapped = [_Whole(each) if isinstance(each, list | tuple) else each for each in arguments]
        results = _transformable[name].apply(*wrapped)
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


def register(
    signature: Signature, library: torch.library.Library, kernel: Callable[..., Any]
) -> None:
    name = signature.name
    is_forward = name in _FLOWS
    keep: Callable[..., None] = (
        functools.partial(_keep, signature) if is_forward else lambda ctx, inputs, output: None
    )
    differentiate = functools.partial(_differentiate if is_forward else _refuse_second, signature)
    torch.library.register_autograd(
        f"softfuse::{name}", differentiate, setup_context=keep, lib=library
    )

    class Eager(torch.autograd.Function):
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            output = kernel(*arguments)
            keep(ctx, arguments, output)
            return output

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

    _kernels[name], _eager[name], _transformable[name] = kernel, Eager, Transformable


def _keep(signature: Signature, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    flow = _FLOWS[signature.name]
    results = output if isinstance(output, tuple) else (output,)
    named = signature.bind(inputs)
    ctx.upstream = flow.upstream if getattr(named, "entropy", True) else flow.upstream[:1]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[each for i, each in enumerate(results) if i not in ctx.upstream])

    kept = [results[i] for i in flow.kept]
    if signature.name in _NORMALISE:
        # The result is usually kept by the next operation anyway, and x can then be freed.
        needs_x = ctx.needs_input_grad[signature.fields.index("temperatures")]
        # In float16, a visible entry's logarithm may overflow to the -inf of a hidden one.
        if signature.name == "log_softmax" and output.dtype == torch.float16:
            needs_x = needs_x or second_order.is_masked(named)
        kept = [not needs_x and named.softcap is None and named.dropout == 0]
        named.dtype = str(named.x.dtype).removeprefix("torch.")
        named.x = output if kept[0] else named.x
    kept += vars(named).values()
    ctx.places = [
        place
        for place, each in enumerate(kept)
        if type(each) not in _NOT_TENSORS and isinstance(each, torch.Tensor)
    ]
    ctx.save_for_backward(*[kept[place] for place in ctx.places])
    for place in ctx.places:
        kept[place] = None
    ctx.others = kept


def _differentiate(signature: Signature, ctx: Any, *grads: Any) -> tuple[Any, ...]:
    name, backward = signature.name, SIGNATURES[f"{signature.name}_backward"]
    upstream: list[Any] = [grads[i] if i in ctx.upstream else None for i in _FLOWS[name].upstream]
    needs = dict(zip(signature.fields, ctx.needs_input_grad, strict=False))
    wanted = [field is not None and needs[field] for field in backward.differentiated]
    if all(each is None for each in upstream) or not any(wanted):
        return (None,) * len(signature.fields)

    kept = list(ctx.others)
    for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        kept[place] = tensor
    if upstream[0] is None:
        upstream[0] = torch.zeros_like(kept[0] if 0 in _FLOWS[name].kept else upstream[1])
    arguments = [*upstream, *kept]
    if "wanted" in backward.fields:
        arguments.insert(0, sum(each << bit for bit, each in enumerate(wanted)))
    gradients: Sequence[Any]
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
