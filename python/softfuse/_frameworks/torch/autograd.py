"""The kernels under autograd, and the cheapest way to call one."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse._frameworks.torch import kernels, second_order
from softfuse._frameworks.torch.kernels import NOT_TENSORS
from softfuse._operator import OPERATORS, Given, Kernel, Operator

PLAIN = (Tensor, torch.nn.Parameter)


def is_watched(values: Collection[Any]) -> bool:
    """Whether anything but eager autograd must see the call, through the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return True
    for each in values:
        if type(each) in PLAIN:
            if each.is_meta or not torch._C._has_storage(each) or each._is_zerotensor():
                return True
        elif type(each) not in NOT_TENSORS and isinstance(each, Tensor):
            return True
    return False


def needs_gradient(values: Collection[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*values)


def call(kernel: Kernel, given: Given) -> Sequence[Any]:
    """By the cheapest way that serves: the dispatcher outlasts a small kernel."""
    if is_watched(given.values()):
        return dispatch(kernel, given)
    if needs_gradient(given.values()):
        return record(kernel, given)
    return kernels.compute(kernel, given)


def record(kernel: Kernel, given: Given) -> Sequence[Any]:
    """For eager autograd alone."""
    tensors = {name: each for name, each in given.items() if type(each) in PLAIN}
    results: Sequence[Any] = _APPLY_EAGER[kernel.name](given, tuple(tensors), *tensors.values())
    return results


def dispatch(kernel: Kernel, given: Given) -> Sequence[Any]:
    if kernel.types.get("dim") == "axes?" and isinstance(given.get("dim"), int):
        given = given | {"dim": [given["dim"]]}
    arguments: list[Any] = [given.get(name) for name in kernel.types]
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        # torch.func can differentiate an autograd.Function, but not an operator's own formula.
        wrapped: list[Any] = [
            _Whole(each) if isinstance(each, list | tuple) else each for each in arguments
        ]
        if torch.is_grad_enabled():
            wrapped = [each.clone() if _wraps_inference(each) else each for each in wrapped]
        results = _TRANSFORMABLE[kernel.name].apply(*wrapped)
    else:
        results = getattr(torch.ops.softfuse, kernel.name).default(*arguments)
    return results if isinstance(results, tuple) else (results,)


def by_name(kernel: Kernel, arguments: Sequence[Any]) -> Given:
    """From an operator's arguments."""
    pairs = zip(kernel.types, map(_Whole.unwrap, arguments), strict=True)
    return {name: each for name, each in pairs if each is not None}


def _wraps_inference(argument: object) -> bool:
    """vmap's wrapper hides that from `save`."""
    if not isinstance(argument, Tensor) or argument.is_inference():
        return False
    return torch.func.debug_unwrap(argument).is_inference()


class _Whole:
    """Keeps torch.func from taking a list of integers for a list of arguments."""

    def __init__(self, value: Sequence[int]) -> None:
        self.value = value

    @staticmethod
    def unwrap(argument: Any) -> Any:
        return argument.value if isinstance(argument, _Whole) else argument


def save(ctx: Any, kept: Given) -> None:
    tensors = {name: each for name, each in kept.items() if isinstance(each, Tensor)}
    ctx.saved_names, ctx.constants = tuple(tensors), kept | dict.fromkeys(tensors)
    ctx.save_for_backward(
        *[_copy(each) if each.is_inference() else each for each in tensors.values()]
    )


def saved(ctx: Any) -> Given:
    kept: Given = ctx.constants | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    return kept


def _copy(tensor: Tensor) -> Tensor:
    """Of one that was made in inference mode, since autograd could not see it change."""
    unexpanded = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    return tensor[unexpanded].clone().expand(tensor.shape)


class Node:
    """What autograd does for one kernel. `ctx.inputs` names the arguments that it sees."""

    def __init__(self, operator: Operator, kernel: Kernel) -> None:
        self.operator, self.kernel = operator, kernel

    def keep(self, ctx: Any, given: Given, results: Sequence[Any]) -> None:
        """`results` has None for those that were not computed."""
        if self.kernel.is_backward:
            return
        operator, computed = self.operator, self.kernel.computed(results)
        ctx.set_materialize_grads(False)
        differentiable = operator.differentiable_results
        ctx.mark_non_differentiable(
            *[each for name, each in computed.items() if name not in differentiable]
        )
        save(ctx, operator.kept(given, computed, self._wanted(ctx)))

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """For an operator, which gives empty tensors in place of None."""
        kernel, given = self.kernel, by_name(self.kernel, inputs)
        ctx.inputs = tuple(kernel.types)
        if kernel.is_backward:
            return
        named = dict(
            zip(kernel.results, output if isinstance(output, tuple) else [output], strict=True)
        )
        computed = kernel.shapes(given, True)
        self.keep(ctx, given, [each if name in computed else None for name, each in named.items()])
        differentiable = {*computed} & {*self.operator.differentiable_results}
        ctx.mark_non_differentiable(
            *[each for name, each in named.items() if name not in differentiable]
        )

    def backward(self, ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        operator = self.operator
        if self.kernel.is_backward:
            raise NotImplementedError(
                f"{operator.name}: softfuse has no second derivative of it; "
                "only softmax and log_softmax have"
            )
        grads, wanted = self.kernel.computed(upstream), self._wanted(ctx)
        if not (grads and wanted):
            return (None,) * len(ctx.inputs)
        given = operator.backward_arguments(saved(ctx), grads, wanted, torch.zeros_like)
        if operator.name in second_order.OPERATIONS and torch.is_grad_enabled():
            found = second_order.backward(operator, given, call)
        else:
            results = zip(
                operator.differentiable_arguments, call(operator.backward, given), strict=True
            )
            found = {name: each for name, each in results if name in wanted}
        if "state_sum" in found and ctx.needs_input_grad[ctx.inputs.index("state_max")]:
            # A state acts through sum * exp(max) alone.
            found["state_max"] = found["state_sum"] * given["state_sum"]
        return tuple(map(found.get, ctx.inputs))

    def _wanted(self, ctx: Any) -> list[str]:
        pairs = zip(ctx.inputs, ctx.needs_input_grad, strict=False)  # An operator adds one.
        wanted = ["state_sum" if name == "state_max" else name for name, needs in pairs if needs]
        self.operator.require_differentiable(wanted, "a detached tensor")
        return wanted

    def function(self, **members: Any) -> Any:
        """Its name is that of autograd's node, and of the profiler's row."""
        name = f"softfuse_{self.kernel.name}".title().replace("_", "")
        return type(name, (torch.autograd.Function,), members | {"backward": self.backward})

    def eager(self) -> Any:
        def forward(ctx: Any, given: Given, names: tuple[str, ...], *tensors: Tensor) -> Any:
            results = kernels.compute(self.kernel, given, saves=True)
            ctx.inputs = (None, None, *names)
            self.keep(ctx, given, results)
            return tuple(results)

        function = self.function(forward=staticmethod(forward))
        # Function.apply only adds what torch.func needs.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def transformable(self) -> Any:
        name = self.kernel.name

        def forward(*arguments: Any) -> Any:
            return getattr(torch.ops.softfuse, name).default(*map(_Whole.unwrap, arguments))

        def jvp(ctx: Any, *tangents: Any) -> Any:
            raise NotImplementedError(f"{name}: softfuse has no forward-mode derivatives")

        return self.function(
            generate_vmap_rule=True,
            forward=staticmethod(forward),
            setup_context=self.setup_context,
            jvp=staticmethod(jvp),
        )


NODES = {
    kernel.name: Node(operator, kernel)
    for operator in OPERATORS.values()
    for kernel in (operator.forward, operator.backward)
}
_APPLY_EAGER = {name: node.eager() for name, node in NODES.items()}
_TRANSFORMABLE = {name: node.transformable() for name, node in NODES.items()}
