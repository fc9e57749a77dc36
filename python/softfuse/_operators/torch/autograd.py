"""The operators under autograd, and the cheapest way to call one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from softfuse._operators import gradients
from softfuse._operators.signatures import Signature
from softfuse._operators.torch import second_order

_PLAIN = (torch.Tensor, torch.nn.Parameter)
NOT_TENSORS = frozenset((type(None), bool, int, float, str, list, tuple))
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
    for each in arguments:
        if type(each) in _PLAIN:
            if each.is_meta or not torch._C._has_storage(each) or each._is_zerotensor():
                return True
        elif type(each) not in NOT_TENSORS and isinstance(each, torch.Tensor):
            return True
    return False


def call(name: str, *arguments: Any, watched: bool | None = None) -> Sequence[Any]:
    """Calls an operator by the cheapest way that serves: the dispatcher outlasts a small kernel."""
    if not (is_watched(arguments) if watched is None else watched):
        if torch.is_grad_enabled():
            results = _eager[name].apply(*arguments)
        else:
            results = _kernels[name](*arguments, bare=True)
    elif not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        # torch.func can differentiate an autograd.Function, but not an operator's own formula.
        wrapped: list[Any] = [
            _Whole(each) if isinstance(each, list | tuple) else each for each in arguments
        ]
        if torch.is_grad_enabled():
            wrapped = [each.clone() if _wraps_inference(each) else each for each in wrapped]
        results = _transformable[name].apply(*wrapped)
    else:
        results = getattr(torch.ops.softfuse, name).default(*arguments)
    return results if isinstance(results, tuple) else (results,)


def _wraps_inference(argument: object) -> bool:
    """vmap's wrapper hides that from `savable`."""
    if not isinstance(argument, torch.Tensor) or argument.is_inference():
        return False
    return torch.func.debug_unwrap(argument).is_inference()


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
    is_forward = not signature.differentiated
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
    results = output if isinstance(output, tuple) else (output,)
    named = signature.bind(inputs)
    ctx.upstream = gradients.differentiable_results(signature, named)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[each for i, each in enumerate(results) if i not in ctx.upstream])

    of_temperature = (
        getattr(named, "temperatures", None) is not None
        and ctx.needs_input_grad[signature.places["temperatures"]]
    )
    kept = gradients.kept_for_backward(signature, named, results, of_temperature)
    ctx.places = [
        place
        for place, each in enumerate(kept)
        if type(each) not in NOT_TENSORS and isinstance(each, torch.Tensor)
    ]
    ctx.save_for_backward(*[savable(kept[place]) for place in ctx.places])
    for place in ctx.places:
        kept[place] = None
    ctx.others = kept


def savable(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of one that was made in inference mode, since autograd could not see it change."""
    if not tensor.is_inference():
        return tensor
    unexpanded = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    return tensor[unexpanded].clone().expand(tensor.shape)


def _differentiate(signature: Signature, ctx: Any, *grads: Any) -> tuple[Any, ...]:
    name, backward = signature.name, gradients.backward_of(signature)
    upstream = {i: grads[i] for i in ctx.upstream if grads[i] is not None}
    needs, places = ctx.needs_input_grad, signature.places
    wanted = [field is not None and needs[places[field]] for field in backward.differentiated]
    if "class_weight" in places and needs[places["class_weight"]]:  # vmap hid it from the call.
        raise ValueError(
            f"{name}: class_weight needs a gradient, which softfuse does not compute; "
            "expected a detached tensor"
        )
    of_max = "state_max" in places and needs[places["state_max"]]
    if of_max:
        wanted[backward.differentiated.index("state_sum")] = True
    found: list[Any] = [None] * len(places)
    if not (upstream and any(wanted)):
        return tuple(found)

    kept, saved = list(ctx.others), ctx.saved_tensors
    for place, tensor in zip(ctx.places, saved, strict=True):
        kept[place] = tensor
    arguments = gradients.backward_arguments(signature, wanted, upstream, kept, torch.zeros_like)
    results: Sequence[Any]
    if name in gradients.NORMALISE and torch.is_grad_enabled():
        results = second_order.backward(name, backward.bind(arguments), call)
    else:
        results = call(backward.name, *arguments, watched=is_watched((*grads, *saved)))
    for field, gradient, is_wanted in zip(backward.differentiated, results, wanted, strict=True):
        if is_wanted:
            found[places[field]] = gradient
    if of_max:  # A state acts through sum * exp(max) alone.
        total = arguments[backward.places["state_sum"]]
        found[places["state_max"]] = found[places["state_sum"]] * total
    return tuple(found)


def _refuse_second(signature: Signature, ctx: Any, *grads: Any) -> Any:
    operation = signature.name.removesuffix("_backward")
    raise NotImplementedError(
        f"{operation}: softfuse has no second derivative of it; only softmax and log_softmax have"
    )
