"""The kernels as PyTorch operators, `torch.ops.softfuse.*`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from softfuse._arrays.base import Adapter
from softfuse._kernels import RESULTS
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
        if operation == "merge_states":
            arguments = _stacked(arguments)
        elif operation in _TAKE_AXES and isinstance(arguments[1], int):
            arguments = (arguments[0], [arguments[1]], *arguments[2:])
        return autograd.call(operation, *arguments, watched=watched)

    def _kernel(self, signature: Signature, *, runs: bool) -> Any:
        def kernel(*arguments: Any, bare: bool = False) -> Any:
            results = self._allocate(signature, arguments)
            like = arguments[signature.first_tensor]
            if runs:
                self._adapter.run(signature.name, like, results, _as_native(signature, arguments))
            if not bare:  # An operator's results are always tensors.
                results = [like.new_empty(0) if each is None else each for each in results]
            return results[0] if len(results) == 1 else tuple(results)

        return kernel

    def _allocate(self, signature: Signature, arguments: Sequence[Any]) -> list[Any]:
        name, adapter = signature.name, self._adapter
        if name == "merge_states":
            return [half.new_empty(half.shape[1:]) for half in arguments]
        if name in FORWARDS:
            return adapter.allocate(arguments[0], RESULTS[name](True, *arguments))
        named = signature.bind(arguments)
        gradients = []
        for bit, field in enumerate(signature.differentiated):
            is_wanted = field is not None and getattr(named, "wanted", 1) >> bit & 1
            # Where `x` is the result, `dtype` names the type of the input.
            dtype = getattr(named, "dtype", None) if bit == 0 else None
            gradients.append(
                adapter.empty_like(getattr(named, str(field)), dtype) if is_wanted else None
            )
        return gradients


_TAKE_AXES = ("softmax", "log_softmax", "logsumexp", "softmax_state")


def _stacked(halves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The maxima and the sums of some states, along a new first axis."""
    shape = next((half.shape for half in halves if half.ndim > 0), ())
    for half in halves:
        if half.ndim > 0 and half.shape != shape:
            raise ValueError(
                f"merge_states: a state has shape {tuple(half.shape)}; expected {tuple(shape)}"
            )
    return [torch.stack([half.expand(shape) for half in halves[first::2]]) for first in (0, 1)]


def _as_native(signature: Signature, arguments: Sequence[Any]) -> Sequence[Any]:
    if signature.name == "merge_states":
        return [half for state in zip(*arguments, strict=True) for half in state]
    if signature.name == "merge_states_backward":
        return [each.expand_as(arguments[-1]) for each in arguments]
    return arguments
