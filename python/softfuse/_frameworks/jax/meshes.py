"""A kernel on each device of a mesh, for that device's rows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.backend import backends
from jax.sharding import NamedSharding, PartitionSpec

from softfuse._frameworks.sharding import Axes, Cut, Split, is_summed

Named: TypeAlias = Mapping[str, Any]  # Arrays, or their shapes and types.
Kernel: TypeAlias = Callable[..., Sequence[Any]]  # From the arguments' arrays to the results.


def may_shard() -> bool:
    """Not `jax.device_count()`, which misses a mesh of CPUs beside one GPU."""
    return any(each.device_count() > 1 for each in backends().values())


def on_explicit_axes(kernel: Kernel, axes: Axes, arrays: Named, results: Named) -> Sequence[Any]:
    """Where the arrays' types say how they are sharded."""
    shardings = {name: jax.typeof(each).sharding for name, each in arrays.items()}
    cuts = _cuts(shardings)
    mesh, split = shardings[cuts[0].name].mesh, axes.split(cuts, classes=False, evenly=True)

    def placed(name: str, array: Any, split: Split) -> Any:
        [spec] = _specs(axes, split, {name: array})
        return jax.sharding.reshard(array, NamedSharding(mesh, spec))

    if split:
        kernel = jax.shard_map(
            functools.partial(_on_shards, kernel, axes, split, arrays, results),
            mesh=mesh,
            in_specs=tuple(_specs(axes, split, arrays)),
            out_specs=_specs(axes, split, results),
            axis_names=set(split),
        )
    found = kernel(*[placed(name, each, split) for name, each in arrays.items()])
    return [
        placed(name, each, axes.of_result(axes.of(name, each.shape), cuts, split))
        for name, each in zip(results, found, strict=True)
    ]


def on_automatic_axes(kernel: Kernel, axes: Axes, arrays: Named, results: Named) -> Sequence[Any]:
    """Where XLA chooses the shardings, after the program has been traced."""
    has_x64 = jax.enable_x64.value  # XLA calls back on a thread of its own.

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        shardings = {name: each.sharding for name, each in zip(arrays, operands, strict=True)}
        split = axes.split(_cuts(shardings), classes=False, evenly=True)
        of_results, of_arrays = (
            [NamedSharding(mesh, spec) for spec in _specs(axes, split, named)]
            for named in (results, arrays)
        )
        local = functools.partial(_on_shards, kernel, axes, split, arrays, results)
        return mesh, jax.enable_x64(has_x64)(local), of_results, tuple(of_arrays)

    whole = custom_partitioning(lambda *values: list(kernel(*values)))
    whole.def_partition(partition, sharding_rule=_rule(axes, arrays, results))
    return whole(*arrays.values())  # type: ignore[no-any-return]


def _on_shards(
    kernel: Kernel, axes: Axes, split: Split, arrays: Named, results: Named, *shards: Any
) -> list[Any]:
    """A result without an axis that is cut, such as a weight's gradient, is a sum over it."""
    found = []
    for (name, whole), own in zip(results.items(), kernel(*shards), strict=True):
        labels = axes.of(name, whole.shape)
        along = tuple(each for each, label in split.items() if label not in labels)
        found.append(jax.lax.psum(own, along) if along and not is_summed(name, arrays) else own)
    return found


def _cuts(shardings: Named) -> list[Cut]:
    return [
        Cut(name, axis, along, sharding.mesh.shape[along])
        for name, sharding in shardings.items()
        for axis, entry in enumerate(getattr(sharding, "spec", ()))
        for along in (entry if isinstance(entry, tuple) else [entry])
        if along is not None
    ]


def _specs(axes: Axes, split: Split, named: Named) -> list[PartitionSpec]:
    def entry(label: Any) -> Any:
        return tuple(along for along, own in split.items() if own == label) or None

    return [PartitionSpec(*map(entry, axes.of(name, each.shape))) for name, each in named.items()]


def _rule(axes: Axes, arrays: Named, results: Named) -> SdyShardingRule:
    """Lets shardings spread between the axes that have the same label and size."""

    def mapping(name: str, shape: Sequence[int]) -> ArrayMapping:
        pairs = enumerate(zip(axes.of(name, shape), shape, strict=True))
        factors = [
            f"{name}_{axis}" if label is None else f"axis_{label}_{size}"
            for axis, (label, size) in pairs
        ]
        return ArrayMapping(*factors)

    of_arrays, of_results = (
        tuple(mapping(name, each.shape) for name, each in named.items())
        for named in (arrays, results)
    )
    return SdyShardingRule(of_arrays, of_results)
