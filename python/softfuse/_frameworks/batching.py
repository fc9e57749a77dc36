"""vmap: the batch becomes one more axis of rows.

`given` has a kernel's arguments, and `stacked` its arrays with the batch as their first axis.
"""

from collections.abc import Callable, Collection
from typing import Any

from softfuse._operator import PER_ROW, Given, Kernel
from softfuse._scores import has_band
from softfuse._shapes import reduced_axes, type_name
from softfuse._types import REDUCTIONS

OF_REQUESTS = tuple(f"{name}s" for name in PER_ROW)
_PER_ROW = ("counted", "lengths", "state_max", "state_sum", *OF_REQUESTS)
_MERGED = ("part", "state_max", "state_sum")
_OPERANDS = ("x", "k", "v")
LAYERS = ("weight", "bias", "teacher_weight", "teacher_bias")
_SHARED = ("class_weight", "denominator", *LAYERS)
BROADCAST: tuple[str, ...] = (
    "k",
    "v",
    "mask",
    "residual",
    "counted",
    "lengths",
    "allowed",
    *_SHARED,
)
# Broadcast seeds would give each sample another stream than it has alone.
BROADCAST += tuple(name for name in OF_REQUESTS if name != "seeds")


def in_one_call(
    namespace: Any, kernel: Kernel, given: Given, stacked: Given, run: Callable[[Given], list[Any]]
) -> list[Any]:
    """`run` calls the kernel with some of its arguments changed."""

    # States and parts meet position by position. The first axis of a merge counts its parts.
    def place(name: str) -> int:
        return int(kernel.name.startswith("merge") and name in _MERGED)

    if "x" in stacked:
        results = run(_with_batch_axis(kernel, given, stacked))
    else:
        results = run(
            {name: namespace.moveaxis(each, 0, place(name)) for name, each in stacked.items()}
        )
    for name in _wanted(kernel, given):
        i = kernel.results.index(f"grad_{name}")
        results[i] = namespace.moveaxis(results[i], place(name), 0).reshape(stacked[name].shape)
    return results


def names_that_broadcast(kernel: Kernel, given: Given) -> set[str]:
    """Those that may have a batch of one, as no sample wants its own gradient of them."""
    return {*BROADCAST} - {*_wanted(kernel, given)}


def is_one_call(kernel: Kernel, given: Given, stacked: Given, batched: Collection[str]) -> bool:
    """Not where samples must be told apart, nor where the batch would hide an error."""
    if "x" not in stacked:
        return True
    rank = stacked["x"].ndim - 1
    dim = given.get("dim") if "dim" in kernel.types else -1
    listed = [] if dim is None else [dim] if isinstance(dim, int) else dim
    is_loss = "reduction" in kernel.types
    # One weight and bias must serve all samples, and no sample may want its own gradient of them.
    has_own_layer = {*LAYERS} & {*batched, *_wanted(kernel, given)}
    return not (
        given.get("dropout")
        or ("k" in stacked and given.get("batch_invariant"))  # One more axis changes the kernel.
        or "draft" in stacked
        or "seed" in given  # A number would count rows through the whole batch.
        or (is_loss and REDUCTIONS[given["reduction"]] != "none")
        or (is_loss and ("class_weight" in batched or (dim is None and rank > 2)))
        or rank < (2 if has_band(given) else 1)
        or has_own_layer
        or ("v" in stacked and min(_ranks_of_operands(stacked)) < 2)
        or {"sinks", "cu_seqlens", "key_lengths", "k_scales", "v_scales"} & stacked.keys()
        or not all(-rank <= axis < rank for axis in listed)
        or len(listed) != len(reduced_axes(rank, listed))
    )


def is_in_halves(array: Any) -> bool:
    """JAX's seeds have one more axis."""
    return type_name(array.dtype) == "uint32"


def _wanted(kernel: Kernel, given: Given) -> list[str]:
    return kernel.differentiated(given.get("wanted", 0))


def _ranks_of_operands(stacked: Given) -> list[int]:
    return [stacked[name].ndim - 1 for name in _OPERANDS if name in stacked]


def _with_batch_axis(kernel: Kernel, given: Given, stacked: Given) -> Given:
    rank = max(_ranks_of_operands(stacked))
    changed = {name: given[name] if name in _SHARED else each for name, each in stacked.items()}
    axes = [rank - 1]
    if kernel.types.get("dim") == "int?":  # A loss's, which is the last by default.
        axes = reduced_axes(rank, given.get("dim", -1))
        changed["dim"] = axes[0] + 1
    elif "dim" in kernel.types:
        axes = reduced_axes(rank, given.get("dim"))
        changed["dim"] = [axis + 1 for axis in axes]

    for name, each in stacked.items():
        if name in (*_OPERANDS, "mask", "residual", "allowed"):
            changed[name] = each[(slice(None), *[None] * (rank + 1 - each.ndim))]
        elif name in _PER_ROW and each.ndim == 1 + is_in_halves(each):
            changed[name] = each[(slice(None), *[None] * (rank - len(axes)))]
    return changed
