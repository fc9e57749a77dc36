"""The kernels as a JAX primitive.

Not `custom_vjp`, which under `grad(vmap(f))` would make a shared weight's gradient once for each
sample. A primitive is batched first, and then differentiated as one call.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax._src.config import use_shardy_partitioner
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters import batching as jax_batching

from softfuse import _native
from softfuse._decomposition import Decomposition
from softfuse._frameworks import batching
from softfuse._frameworks.base import Framework, allocate
from softfuse._frameworks.jax import meshes, xla
from softfuse._frameworks.sharding import Axes
from softfuse._operator import OPERATORS, Given, Kernel, Operator

_operator = Primitive("softfuse")
# An operator's derivative. Its transpose is the backward operator, and all else takes plain steps.
_derivative = Primitive("softfuse_derivative")
_operator.multiple_results = _derivative.multiple_results = True

_Function = TypeVar("_Function")
_in_full_precision: Callable[[_Function], _Function] = jax.default_matmul_precision("highest")


@dataclass(frozen=True)
class Call:
    """All of a call but its arrays. It has `...` in their places."""

    framework: Framework
    operator: Operator
    kernel: Kernel
    statics: tuple[tuple[str, Any], ...] = ()
    saves: bool = False  # What a backward pass needs.
    repeats: bool = False  # In a loop, every turn of which would keep its own gradients.

    def split(self, given: Given) -> tuple["Call", list[Any]]:
        statics = tuple(
            (name, ... if xla.is_array(each) else tuple(each) if isinstance(each, list) else each)
            for name, each in given.items()
        )
        return replace(self, statics=statics), list(filter(xla.is_array, given.values()))

    def join(self, arrays: Sequence[Any]) -> Given:
        return dict(self.statics) | self.by_name(arrays)

    def by_name(self, values: Sequence[Any]) -> Given:
        """`values` go with the arrays."""
        return dict(zip([name for name, each in self.statics if each is ...], values, strict=True))

    def results(self, given: Given) -> list[Any]:
        """Their shapes and types."""
        return allocate(self.framework.empty, self.kernel, given, self.saves)

    def run(self, given: Given) -> list[Any]:
        """None stands for a result that is not computed."""
        call, arrays = self.split(given)
        if any(any(jax.typeof(each).sharding.spec) for each in arrays):
            computed = iter(meshes.on_explicit_axes(call.bind, *call.on_a_mesh(arrays)))
        else:
            computed = iter(call.bind(*arrays))
        return [None if each is None else next(computed) for each in self.results(given)]

    def bind(self, *arrays: Any) -> Any:
        return _operator.bind(*_varying_alike(arrays), call=self)

    def on_a_mesh(self, arrays: Sequence[Any]) -> tuple[Axes, Given, Given]:
        given = self.join(arrays)
        results = self.kernel.computed(self.results(given))
        return Axes(self.kernel, given), self.by_name(arrays), results

    def __repr__(self) -> str:
        return self.kernel.name


def _present(results: Sequence[Any]) -> list[Any]:
    return [each for each in results if each is not None]


def _as_arrays(values: Sequence[Any]) -> list[Any]:
    """Outside jit, a Python number that is differentiated reaches the rules as it is."""
    return [jnp.asarray(each) for each in values]


def _whole(array: Any) -> Any:
    """A loop cannot run along a sharded axis."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under shard_map, so that the gradient of what devices share is summed over them."""
    axes = [jax.typeof(each).manual_axis_type.varying for each in arrays]
    every = frozenset().union(*axes)
    return [
        each if own == every else jax.lax.pcast(each, tuple(every - own), to="varying")
        for each, own in zip(arrays, axes, strict=True)
    ]


def _expects_cuda() -> bool:
    """A trace does not know its device."""
    return jax.default_backend() == "gpu" and bool(_native.cuda_devices())


def _abstract(*avals: Any, call: Call) -> list[Any]:
    given = call.join(avals)
    results = call.results(given)
    xla.workspace_size(xla.describe(call.kernel, given, results), _expects_cuda())
    whole = avals[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        avals[0].update(
            each.shape, jax.dtypes.canonicalize_dtype(each.dtype), False, sharding=whole
        )
        for each in _present(results)
    ]


_compiled = jax.jit(lambda call, *arrays: _operator.bind(*arrays, call=call), static_argnums=0)


def _eager(*arrays: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call, *arrays)


def _lower(is_cuda: bool, context: Any, *operands: Any, call: Call) -> Any:
    def local(*arrays: Any) -> list[Any]:
        given = call.join(arrays)
        return xla.emit(call.kernel, given, call.results(given), is_cuda)

    def shared(*arrays: Any) -> Any:
        return meshes.on_automatic_axes(local, *call.on_a_mesh(arrays))

    mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)  # None in shard_map.
    is_shared = mesh is not None and mesh.auto_axes and use_shardy_partitioner.value
    return mlir.lower_fun(shared if is_shared else local)(context, *operands)


def _vmap(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    kernel, given, named = call.kernel, call.join(arrays), call.by_name(arrays)
    batched = {
        name: jnp.moveaxis(named[name], axis, 0)
        for name, axis in call.by_name(axes).items()
        if axis is not None
    }
    size = len(next(iter(batched.values())))

    def run(changed: Given, call: Call = call) -> list[Any]:
        return call.run(given | changed)

    shapes = {
        name: jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for name, each in named.items()
    }
    if batching.is_one_call(kernel, given, shapes | batched, batched):
        # JAX has no strides of 0, so what the library can broadcast is left to it.
        lean = batching.names_that_broadcast(kernel, given)
        shared = {
            name: each[None] if name in lean else jnp.broadcast_to(each, shapes[name].shape)
            for name, each in named.items()
            if name not in batched
        }
        results = batching.in_one_call(jnp, kernel, given, shared | batched, run)
    else:
        each_sample = functools.partial(run, call=replace(call, repeats=True))
        results = jax.lax.map(each_sample, jax.tree.map(_whole, batched))
    return _present(results), [0] * len(_present(results))


def _moves(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    operator, given = call.operator, call.join(_as_arrays(arrays))
    if call.kernel.is_backward:
        return _second_derivatives(call, given, call.by_name(tangents))
    moving = {name: each for name, each in call.by_name(tangents).items() if _moves(each)}
    if "state_max" in moving:  # A state acts through sum * exp(max) alone.
        of_sum = (moving.pop("state_max") * given["state_sum"]).astype(given["state_sum"].dtype)
        moving["state_sum"] = of_sum + moving["state_sum"] if "state_sum" in moving else of_sum
    operator.require_differentiable(moving, "a constant, or jax.lax.stop_gradient")
    asked = call.kernel.shapes(given, call.saves)
    if moving and operator.before_backward is not None and not (call.repeats or call.saves):
        is_cuda = _expects_cuda()
        given |= operator.before_backward(
            given | {"may_shard": meshes.may_shard()}, moving, is_cuda
        )
        if given.get("keeps") and given.get("max_workspace") is None:
            # What is kept fits this limit, though the call may run on a device with a lower one.
            given["max_workspace"] = _native.default_max_workspace(is_cuda)

    results = call.kernel.computed(replace(call, saves=True).run(given))
    derivatives = {}
    if moving:
        kept, residuals = call.split(operator.kept(given, results, moving))
        names = [name for name in operator.differentiable_results if name in results]
        outputs = tuple((name, jax.typeof(results[name])) for name in names)
        parameters = {"kept": kept, "names": tuple(moving), "outputs": outputs}
        found = _derivative.bind(*residuals, *moving.values(), **parameters)
        derivatives = dict(zip(names, found, strict=True))
    primals = {name: each for name, each in results.items() if name in asked}
    return list(primals.values()), [
        derivatives.get(name, ad.Zero(jax.typeof(each).to_tangent_aval()))
        for name, each in primals.items()
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, kept: Call, names: Sequence[str], outputs: Any
) -> list[Any]:
    residuals, tangents = _as_arrays(operands[: -len(names)]), operands[-len(names) :]
    pairs = zip(names, tangents, strict=True)
    wanted = {name for name, tangent in pairs if ad.is_undefined_primal(tangent)}
    grads = {
        name: jnp.asarray(cotangent)
        for (name, _), cotangent in zip(outputs, cotangents, strict=True)
        if type(cotangent) is not ad.Zero
    }
    if not (grads and wanted):
        return [None] * len(operands)
    operator = kept.operator
    given = operator.backward_arguments(kept.join(residuals), grads, wanted, jnp.zeros_like)
    found = operator.backward.computed(replace(kept, kernel=operator.backward).run(given))
    return [None] * len(residuals) + [found.get(f"grad_{name}") for name in names]


def _decomposition(call: Call) -> Decomposition:
    def run(kernel: Kernel, given: Given) -> list[Any]:
        return Call(call.framework, OPERATORS[kernel.name], kernel).run(given)

    return Decomposition(call.operator, run, jax.vjp)


@_in_full_precision
def _second_derivatives(call: Call, given: Given, tangents: Given) -> tuple[Any, Any]:
    steps, fused = _decomposition(call), call.kernel.computed(call.run(given))
    names = steps.sources([name for name, each in tangents.items() if _moves(each)])

    def first(*moving: Any) -> list[Any]:
        found = steps.gradients(given | dict(zip(names, moving, strict=True)))
        return [found[name].reshape(each.shape).astype(each.dtype) for name, each in fused.items()]

    _, derivatives = jax.jvp(first, [given[name] for name in names], [tangents[n] for n in names])
    return list(fused.values()), derivatives


@_in_full_precision
def _forward_mode(*operands: Any, kept: Call, names: Sequence[str], outputs: Any) -> list[Any]:
    residuals, tangents = _as_arrays(operands[: -len(names)]), _as_arrays(operands[-len(names) :])
    given = kept.join(residuals)
    if "return_state" in given:  # The kernel has saved one in any case.
        given["return_state"] = True
    function, origin = _decomposition(kept).around(given, names)
    moves = [each.astype(zero.dtype) for each, zero in zip(tangents, origin, strict=True)]
    _, found = jax.jvp(function, origin, moves)
    return [found[name].reshape(aval.shape).astype(aval.dtype) for name, aval in outputs]


def _vmap_forward_mode(operands: Sequence[Any], axes: Sequence[Any], **parameters: Any) -> Any:
    results = jax.vmap(functools.partial(_forward_mode, **parameters), tuple(axes))(*operands)
    return results, [0] * len(results)


def _jvp_forward_mode(operands: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    function = functools.partial(_forward_mode, **parameters)
    return jax.jvp(function, list(operands), list(map(ad.instantiate_zeros, tangents)))


_operator.def_abstract_eval(_abstract)
_operator.def_impl(_eager)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_operator, functools.partial(_lower, _platform == "cuda"), _platform)
prim_requires_devices_during_lowering.add(_operator)  # As its custom_partitioning does.
jax_batching.primitive_batchers[_operator] = _vmap
ad.primitive_jvps[_operator] = _jvp

_derivative.def_abstract_eval(lambda *_, outputs, **__: [aval for _, aval in outputs])
ad.primitive_transposes[_derivative] = _transpose
_derivative.def_impl(_forward_mode)
mlir.register_lowering(_derivative, mlir.lower_fun(_forward_mode, multiple_results=True))
jax_batching.primitive_batchers[_derivative] = _vmap_forward_mode
ad.primitive_jvps[_derivative] = _jvp_forward_mode
