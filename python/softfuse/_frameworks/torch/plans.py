"""What an eager call does, worked out once for all calls with the same sizes, types and options.

A plan knows each result's layout and each value's place. To follow it takes no names, and no Python
but its `run`, `forward` and `backward`.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from softfuse._frameworks.base import allocate
from softfuse._frameworks.torch import autograd, kernels
from softfuse._frameworks.torch.modes import REFUSALS, is_readable
from softfuse._native import FROM_FRAMEWORK, bind
from softfuse._operator import OPERATORS, Given, Kernel, Operator

Pick: TypeAlias = Callable[[Sequence[Any]], Any]
Run: TypeAlias = Callable[..., Sequence[Tensor] | None]  # None for a call that is in error.

MOST_PLANS = 4096

# Inductor's allocators skip the dispatcher, which takes longer than they do.
_guards: Any = torch._C._dynamo.guards
empty_on_cpu, empty_on_current_gpu = _guards._empty_strided_cpu, _guards._empty_strided_cuda
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def picker(places: Sequence[int]) -> Pick:
    """Of the items at those places, as a sequence."""
    if len(places) == 1:
        return itemgetter(slice(places[0], places[0] + 1 or None))
    return itemgetter(*places)


class Launch:
    """One kernel's call. Each time it takes the values that `passed` names, in that order."""

    def __init__(self, kernel: Kernel, given: Given, passed: Sequence[str], saves: bool) -> None:
        start = int(kernel.results[0] in given)  # The caller's `out`.
        results = kernel.computed(
            [None] * start + allocate(kernels.empty, kernel, given, saves, start)
        )
        constants = {name: each for name, each in given.items() if name not in passed}
        self.results = tuple(results)
        self._layouts = [(tuple(r.shape), r.stride(), r.dtype) for r in results.values()]
        function = bind(kernel.name, *constants, *results, *passed)
        self._call = functools.partial(function, None, FROM_FRAMEWORK, *constants.values())
        self._device: torch.device = given[kernel.first].device
        self._gpu = self._device.index if self._device.type == "cuda" else None
        is_small = all(each.nbytes < kernels.FRESH_PAGES_BYTES for each in results.values())
        self._empty = empty_on_cpu if self._gpu is None and is_small else self._empty_anywhere

    def run(self, *values: Any) -> tuple[Tensor, ...]:
        is_current = self._gpu is not None and self._gpu == current_gpu()
        results = tuple(starmap(empty_on_current_gpu if is_current else self._empty, self._layouts))
        try:
            self._call(*results, *values)
        except MemoryError as error:
            raise kernels.out_of_memory(error, results) from None
        return results

    def _empty_anywhere(self, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        fresh = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
        return kernels.on_huge_pages(fresh)


class _Backward(NamedTuple):
    launch: Launch
    pick_grads: Pick  # Of the upstream gradients, those that are not None.
    pick_gradients: Pick  # For each input, from the launch's results and then None.


class Step:
    """A forward pass under autograd, and the backward passes that have followed it.

    Its values are the tensors among `given`, and then any numbers.
    """

    def __init__(self, operator: Operator, given: Given, passed: Sequence[str]) -> None:
        tensors = [name for name in passed if isinstance(given[name], Tensor)]
        wanted = autograd.wanted_for(operator, [n for n in tensors if given[n].requires_grad])
        # Each is an object of its own, even if the caller has passed one tensor twice.
        given = autograd.before_backward(operator, given) | {n: given[n].detach() for n in tensors}
        self._operator, self._inputs = operator, ("", *passed)
        self._tensor_count, self._numbers = len(tensors), passed[len(tensors) :]
        self._forward = Launch(operator.forward, given, passed, saves=True)
        self._outputs = self._forward.results[: len(operator.shapes(given, False))]
        self._without_gradient = [
            i for i, name in enumerate(self._outputs) if name not in operator.differentiable_results
        ]

        results = operator.forward.computed(allocate(kernels.empty, operator.forward, given, True))
        kept = operator.kept(given, results, wanted)
        known = [id(each) for each in (*map(given.get, passed), *results.values())]
        self._saved = [name for name, each in kept.items() if isinstance(each, Tensor)]
        self._pick_saved = picker([known.index(id(kept[name])) for name in self._saved])
        self._saved_kinds = [_kind_of(kept[name]) for name in self._saved]
        self._constants = {name: each for name, each in kept.items() if name not in self._saved}
        self._backward: dict[Any, _Backward] = {}

    @staticmethod
    def forward(ctx: Any, step: "Step", *values: Any) -> tuple[Tensor, ...]:
        results = step._forward.run(*values)
        ctx.step, ctx.numbers = step, values[step._tensor_count :]
        saved = step._pick_saved(values + results)
        if any(map(Tensor.is_inference, saved)):
            saved = map(autograd.savable, saved)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if step._without_gradient:
            ctx.mark_non_differentiable(*[results[i] for i in step._without_gradient])
        return results[: len(step._outputs)]

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        step: Step = ctx.step
        saved = ctx.saved_tensors
        is_derived = torch.is_grad_enabled() or forward_ad._current_level >= 0
        if not (is_derived or is_dynamo_compiling() or _len_torch_dispatch_stack()):
            key = (ctx.needs_input_grad, *map(type, upstream))
            plan = step._backward.get(key) or step._plan_backward(key, ctx, saved, upstream)
            if plan is not None:
                launch, pick_grads, pick_gradients = plan
                grads = pick_grads(upstream)
                try:
                    if not any(map(Tensor.is_neg, grads)):
                        return pick_gradients((*launch.run(*saved, *grads, *ctx.numbers), None))
                except REFUSALS:
                    if all(map(is_readable, (*saved, *grads))):
                        raise
        found = autograd.differentiate(step._operator, *step._by_name(ctx, saved, upstream))
        return tuple(map(found.get, step._inputs))

    def _by_name(
        self, ctx: Any, saved: Sequence[Tensor], upstream: Sequence[Any]
    ) -> tuple[Given, Given, list[str]]:
        """What was kept, the results' gradients, and the arguments that need one."""
        kept = self._constants | dict(zip(self._saved, saved, strict=True))
        kept.update(zip(self._numbers, ctx.numbers, strict=True))
        grads = zip(self._outputs, upstream, strict=True)
        present = {name: each for name, each in grads if each is not None}
        return kept, present, autograd.needed(ctx, self._inputs)

    def _plan_backward(
        self, key: Any, ctx: Any, saved: Sequence[Tensor], upstream: Sequence[Any]
    ) -> _Backward | None:
        """None if one launch is not enough."""
        operator = self._operator
        kept, grads, wanted = self._by_name(ctx, saved, upstream)
        is_enough = (
            wanted and "state_max" not in wanted and operator.differentiable_results[0] in grads
        )
        if not (is_enough and all(map(is_readable, (*saved, *grads.values())))):
            return None
        if list(map(_kind_of, saved)) != self._saved_kinds:  # As after a hook, or a new `data`.
            return None
        given = operator.backward_arguments(kept, grads, wanted, torch.zeros_like)
        passed = [*self._saved, *[f"grad_{name}" for name in grads], *self._numbers]
        launch = Launch(operator.backward, given, passed, saves=False)
        places = {name.removeprefix("grad_"): i for i, name in enumerate(launch.results)}
        self._backward[key] = _Backward(
            launch,
            picker([self._outputs.index(name) for name in grads]),
            picker([places.get(name, -1) for name in self._inputs]),
        )
        return self._backward[key]


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def with_autograd(operator: Operator, given: Given, passed: Sequence[str]) -> Run:
    return functools.partial(_APPLY[operator.name], Step(operator, given, passed))


def without_autograd(operator: Operator, given: Given, passed: Sequence[str]) -> Run:
    run = Launch(operator.forward, given, passed, saves=False).run
    if "out" not in passed:
        return run
    place = passed.index("out")

    def into_out(*values: Any) -> Sequence[Tensor] | None:
        out = values[place]
        if out.is_inference() and not torch.is_inference_mode_enabled():
            return None
        others = run(*values)
        torch.autograd.graph.increment_version(out)
        return out, *others

    return into_out


def _apply(operator: Operator) -> Callable[..., Any]:
    function = autograd.named_function(
        operator.forward, forward=Step.forward, backward=Step.backward
    )
    # Function.apply only adds what torch.func needs.
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


_APPLY = {name: _apply(operator) for name, operator in OPERATORS.items()}
