"""The kernels as a JAX primitive.

Not `custom_vjp`, which under `grad(vmap(f))` would make a shared weight's gradient once for each
sample. A primitive is batched first, and then differentiated as one call.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters import batching as jax_batching

from softfuse import _native
from softfuse._frameworks import batching
from softfuse._frameworks.base import Framework, allocate
from softfuse._frameworks.jax import xla
from softfuse._operator import Given, Kernel, Operator

_operator = Primitive("softfuse")
# An operator's derivative, which exists only to be transposed into its backward operator.
_derivative = Primitive("softfuse_derivative")
_operator.multiple_results = _derivative.multiple_results = True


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
        computed = iter(_operator.bind(*_varying_alike(list(map(_whole, arrays))), call=call))
        return [None if each is None else next(computed) for each in self.results(given)]

    def __repr__(self) -> str:
        return self.kernel.name


def _present(results: Sequence[Any]) -> list[Any]:
    return [each for each in results if each is not None]


def _as_arrays(values: Sequence[Any]) -> list[Any]:
    """Outside jit, a Python number that is differentiated reaches the rules as it is."""
    return [jnp.asarray(each) for each in values]


def _whole(array: Any) -> Any:
    """Outside shard_map, every device runs the whole call."""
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


def _lowered(is_cuda: bool, *arrays: Any, call: Call) -> list[Any]:
    given = call.join(arrays)
    return xla.emit(call.kernel, given, call.results(given), is_cuda)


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
        results = jax.lax.map(functools.partial(run, call=replace(call, repeats=True)), batched)
    return _present(results), [0] * len(_present(results))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    operator, given = call.operator, call.join(_as_arrays(arrays))
    if call.kernel.is_backward:
        raise NotImplementedError(f"{operator.name}: softfuse has no second derivatives in JAX")
    moving = {
        name: tangent
        for name, tangent in call.by_name(tangents).items()
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if "state_max" in moving:  # A state acts through sum * exp(max) alone.
        of_sum = (moving.pop("state_max") * given["state_sum"]).astype(given["state_sum"].dtype)
        moving["state_sum"] = of_sum + moving["state_sum"] if "state_sum" in moving else of_sum
    operator.require_differentiable(moving, "a constant, or jax.lax.stop_gradient")
    asked = call.kernel.shapes(given, call.saves)
    if moving and operator.before_backward is not None and not call.repeats:
        is_cuda = _expects_cuda()
        given |= operator.before_backward(given, moving, is_cuda)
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


def _refuse_forward_mode(*_: Any, kept: Call, **__: Any) -> NoReturn:
    raise NotImplementedError(f"{kept.operator.name}: softfuse has no forward-mode derivatives")


_operator.def_abstract_eval(_abstract)
_operator.def_impl(_eager)
for _platform in ("cpu", "cuda"):
    _rule = mlir.lower_fun(functools.partial(_lowered, _platform == "cuda"), multiple_results=True)
    mlir.register_lowering(_operator, _rule, _platform)
jax_batching.primitive_batchers[_operator] = _vmap
ad.primitive_jvps[_operator] = _jvp

_derivative.def_abstract_eval(lambda *_, outputs, **__: [aval for _, aval in outputs])
ad.primitive_transposes[_derivative] = _transpose
_derivative.def_impl(_refuse_forward_mode)
mlir.register_lowering(_derivative, _refuse_forward_mode)
jax_batching.primitive_batchers[_derivative] = _refuse_forward_mode
