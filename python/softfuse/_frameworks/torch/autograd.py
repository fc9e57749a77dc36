"""The kernels under autograd and torch.func, by their arguments' names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse._frameworks.torch import kernels, steps, transformable
from softfuse._frameworks.torch.modes import is_watched, needs_gradient
from softfuse._frameworks.torch.transformable import Whole
from softfuse._operator import OPERATORS, Given, Kernel, Operator


def call(kernel: Kernel, given: Given) -> Sequence[Any]:
    if steps.has_tangents(given) and "tokens" not in kernel.results:
        return steps.with_tangents(kernel, given, _fused)
    return steps.without_kernels(kernel, given) if steps.is_for_onnx() else _fused(kernel, given)


def _fused(kernel: Kernel, given: Given) -> Sequence[Any]:
    """Past the dispatcher where that serves, since it outlasts a small kernel."""
    if is_watched(given.values()) or needs_gradient(given.values()):
        return _dispatch(kernel, given)
    return kernels.compute(kernel, given)


def _dispatch(kernel: Kernel, given: Given) -> Sequence[Any]:
    if kernel.types.get("dim") == "axes?" and isinstance(given.get("dim"), int):
        given = given | {"dim": [given["dim"]]}
    arguments: list[Any] = [given.get(name) for name in kernel.types]
    if not torch._C._are_functorch_transforms_active():
        results = getattr(torch.ops.softfuse, kernel.name).default(*arguments)
    elif torch.compiler.is_dynamo_compiling():
        from softfuse._frameworks.torch import in_graph

        results = in_graph.apply(kernel.name, *arguments)
    else:
        results = transformable.apply(kernel.name, *arguments)
    return results if isinstance(results, tuple) else (results,)


def by_name(kernel: Kernel, arguments: Sequence[Any]) -> Given:
    """From an operator's arguments. PyTorch drops the last ones if they have their defaults."""
    pairs = zip(kernel.types, map(Whole.unwrap, arguments), strict=False)
    return {name: each for name, each in pairs if each is not None}


def before_backward(operator: Operator, given: Given) -> Given:
    # An exported program serves every size, so nothing in it may depend on what fits.
    if operator.before_backward and torch.is_grad_enabled() and not torch.compiler.is_exporting():
        tensors = [name for name, each in given.items() if isinstance(each, Tensor)]
        if wanted := [name for name in tensors if given[name].requires_grad]:
            return given | operator.before_backward(given, wanted, given["x"].is_cuda)
    return given


def save(ctx: Any, kept: Given) -> None:
    tensors = {name: each for name, each in kept.items() if isinstance(each, Tensor)}
    ctx.saved_names, ctx.constants = tuple(tensors), kept | dict.fromkeys(tensors)
    ctx.save_for_backward(*map(savable, tensors.values()))


def saved(ctx: Any) -> Given:
    kept: Given = ctx.constants | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    return kept


def savable(tensor: Tensor) -> Tensor:
    """A copy of one that was made in inference mode, since autograd could not see it change."""
    if not tensor.is_inference():
        return tensor
    unexpanded = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    return tensor[unexpanded].clone().expand(tensor.shape)


def needed(ctx: Any, inputs: Sequence[Any]) -> list[str]:
    """The names of the inputs that need a gradient. An operator has one more, of PyTorch's own."""
    return [name for name, needs in zip(inputs, ctx.needs_input_grad, strict=False) if needs]


def wanted_for(operator: Operator, names: Sequence[str]) -> list[str]:
    """The kernel's gradients that give those. A state acts through sum * exp(max) alone."""
    wanted = ["state_sum" if name == "state_max" else name for name in names]
    operator.require_differentiable(wanted, "a detached tensor")
    return wanted


def differentiate(operator: Operator, kept: Given, grads: Given, names: Sequence[str]) -> Given:
    """From the results' gradients, those of the arguments with these names."""
    wanted = wanted_for(operator, names)
    if not (grads and wanted):
        return {}
    given = operator.backward_arguments(kept, grads, wanted, torch.zeros_like)
    gradients = call(operator.backward, given)
    found = dict(zip(operator.differentiable_arguments, gradients, strict=True))
    if "state_max" in names:
        found["state_max"] = found["state_sum"] * given["state_sum"]
    return {name: found[name] for name in names}


def named_function(kernel: Kernel, **methods: Callable[..., Any]) -> Any:
    """An autograd.Function, whose name is also that of its node and of the profiler's row."""
    name = f"softfuse_{kernel.name}".title().replace("_", "")
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), {"generate_vmap_rule": True, **members})


class Formula:
    """The derivative of one kernel's operator."""

    def __init__(self, operator: Operator, kernel: Kernel) -> None:
        self.operator, self.kernel = operator, kernel

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        operator, kernel = self.operator, self.kernel
        given = by_name(kernel, inputs)
        outputs = kernel.computed(output if isinstance(output, tuple) else [output])
        # The other outputs are empty stand-ins.
        results = {name: outputs[name] for name in kernel.shapes(given, True)}
        ctx.differentiable = {*results}
        if not kernel.is_backward:
            ctx.differentiable &= {*operator.differentiable_results}
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[outputs[name] for name in outputs.keys() - ctx.differentiable]
        )
        if not kernel.is_backward:
            wanted = wanted_for(operator, needed(ctx, tuple(kernel.types)))
            given = operator.kept(given, results, wanted)
        save(ctx, given)

    def backward(self, ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        operator, kernel = self.operator, self.kernel
        grads = {
            n: each for n, each in kernel.computed(upstream).items() if n in ctx.differentiable
        }
        given, names = saved(ctx), needed(ctx, tuple(kernel.types))
        if kernel.is_backward:
            found = steps.second_derivatives(kernel, given, names, grads, _fused)
        else:
            found = differentiate(operator, given, grads, names)
        return tuple(map(found.get, kernel.types))

    def function(self) -> Any:
        name = self.kernel.name

        def forward(*arguments: Any) -> Any:
            return getattr(torch.ops.softfuse, name).default(*map(Whole.unwrap, arguments))

        return named_function(
            self.kernel,
            forward=forward,
            setup_context=self.setup_context,
            backward=self.backward,
        )


FORMULAS = {
    kernel.name: Formula(operator, kernel)
    for operator in OPERATORS.values()
    for kernel in (operator.forward, operator.backward)[: 1 + operator.has_backward]
}
transformable.FUNCTIONS.update({name: formula.function() for name, formula in FORMULAS.items()})
