"""The kernels as PyTorch operators, `torch.ops.softfuse.*`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from softfuse._arrays.base import Adapter
from softfuse._kernels import RESULTS, state_type
from softfuse._operators import autograd, batching
from softfuse._operators.signatures import FORWARDS, SIGNATURES, Signature


class Operators:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._library = library = torch.library.Library("softfuse", "DEF")
        for name, signature in SIGNATURES.items():
            library.define(signature.schema, tags=(torch.Tag.pt2_compliant_tag,))
            kernel = self._kernel(signature, runs=True)
            library.impl(name, kernel, "CompositeExplicitAutograd")
            qualified = f"softfuse::{name}"
            torch.library.register_fake(qualified, self._kernel(signature, runs=False), lib=library)
            torch.library.register_vmap(
                qualified, functools.partial(batching.rule, signature), lib=library
            )
            autograd.register(signature, library, kernel)

    @staticmethod
    def call(operation: str, arguments: Sequence[Any], watched: bool) -> Sequence[Any]:
        """With the arguments of the kernel of that name."""
        if operation in _MERGES:
            arguments = _stacked(operation, arguments)
        elif operation in _TAKE_AXES and isinstance(arguments[1], int):
            arguments = (arguments[0], [arguments[1]], *arguments[2:])
        return autograd.call(operation, *arguments, watched=watched)

    def _kernel(self, signature: Signature, *, runs: bool) -> Any:
        def kernel(*arguments: Any, bare: bool = False) -> Any:
            results = self._allocate(signature, arguments)
            like = arguments[signature.first_tensor]
            if runs:
                for outputs, inputs in _native_calls(signature.name, results, arguments):
                    self._adapter.run(signature.name, like, outputs, inputs)
            if not bare:  # An operator's results are always tensors.
                results = [like.new_empty(0) if each is None else each for each in results]
            return results[0] if len(results) == 1 else tuple(results)

        return kernel

    def _allocate(self, signature: Signature, arguments: Sequence[Any]) -> list[Any]:
        name, adapter = signature.name, self._adapter
        if name in _MERGES:
            *outs, maxima, _ = arguments
            of_state = state_type(arguments)
            halves = [adapter.empty(maxima, maxima.shape[1:], of_state) for _ in range(2)]
            return [*(out.new_empty(out.shape[1:]) for out in outs), *halves]
        if name in FORWARDS:
            return adapter.allocate(arguments[0], RESULTS[name](True, *arguments))
        named = signature.bind(arguments)
        gradients = []
        for bit, field in enumerate(signature.differentiated):
            is_wanted = field is not None and getattr(named, "wanted", -1) >> bit & 1
            # Where `x` is the result, `dtype` names the type of the input.
            dtype = named.dtype if bit == 0 and hasattr(named, "from_output") else None
            gradients.append(
                adapter.empty_like(getattr(named, str(field)), dtype) if is_wanted else None
            )
        return gradients


_TAKE_AXES = ("softmax", "log_softmax", "logsumexp", "softmax_state")
_MERGES = {"merge_states": 2, "merge_outputs": 3}  # The arrays in each part.


def _stacked(operation: str, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parts' outputs if they have any, their maxima and their sums, along a new first axis."""
    count = _MERGES[operation]
    *outs, maxima, sums = (arrays[first::count] for first in range(count))
    shape = next((half.shape for half in (*maxima, *sums) if half.ndim > 0), ())
    for out in outs[0] if outs else ():
        first, shape = arrays[0], arrays[0].shape[:-1]
        if out.shape != first.shape:
            raise ValueError(
                f"{operation}: a part has shape {tuple(out.shape)}; expected {tuple(first.shape)}"
            )
        if out.dtype != first.dtype:
            raise TypeError(f"{operation}: a part has type {out.dtype}; expected {first.dtype}")
    for half in (*maxima, *sums):
        if half.ndim > 0 and half.shape != shape:
            raise ValueError(
                f"{operation}: a state has shape {tuple(half.shape)}; expected {tuple(shape)}"
            )
    halves = [[half.expand(shape) for half in each] for each in (maxima, sums)]
    return [torch.stack(list(each)) for each in (*outs, *halves)]


def _native_calls(
    name: str, results: Sequence[Any], arguments: Sequence[Any]
) -> list[tuple[Sequence[Any], Sequence[Any]]]:
    """The results and arguments of each call that an operator makes to the library."""
    if name in _MERGES:
        return [(results, [each for part in zip(*arguments, strict=True) for each in part])]
    if name == "merge_states_backward":
        return [(results, [each.expand_as(arguments[-1]) for each in arguments])]
    if name == "merge_outputs_backward":
        parts = zip(zip(*results, strict=True), zip(*arguments[-3:], strict=True), strict=True)
        return [(gradients, [*arguments[:-3], *part]) for gradients, part in parts]
    return [(results, arguments)]
