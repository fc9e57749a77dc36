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
from softfuse._arrays.base import Adapter
from softfuse._linear_losses import choose_kept
from softfuse._operators import batching, calls, gradients
from softfuse._operators.jax import xla
from softfuse._operators.signatures import SIGNATURES, Signature

_operator = Primitive("softfuse")
# An operator's derivative, which exists only to be transposed into its backward operator.
_derivative = Primitive("softfuse_derivative")
_operator.multiple_results = _derivative.multiple_results = True


@dataclass(frozen=True)
class Call:
    """All of a call but its arrays. It has `...` in their places."""

    adapter: Adapter
    name: str
    statics: tuple[Any, ...] = ()
    saves: bool = False  # What a backward pass needs.
    repeats: bool = False  # In a loop, every turn of which would keep its own gradients.

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.name]

    def split(self, arguments: Sequence[Any]) -> tuple["Call", list[Any]]:
        statics = tuple(
            ... if xla.is_array(each) else tuple(each) if isinstance(each, list) else each
            for each in arguments
        )
        return replace(self, statics=statics), list(filter(xla.is_array, arguments))

    def join(self, arrays: Sequence[Any]) -> list[Any]:
        remaining = iter(arrays)
        return [next(remaining) if each is ... else each for each in self.statics]

    def by_field(self, values: Sequence[Any]) -> dict[str, Any]:
        """`values` go with the arrays."""
        pairs = zip(self.signature.fields, self.statics, strict=True)
        return dict(zip([field for field, each in pairs if each is ...], values, strict=True))

    def results(self, arguments: Sequence[Any]) -> list[Any]:
        """Their shapes and types."""
        return calls.allocate(self.adapter, self.signature, arguments, self.saves)

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """None stands for a result that is not computed."""
        call, arrays = self.split(arguments)
        computed = iter(_operator.bind(*_varying_alike(list(map(_whole, arrays))), call=call))
        return [None if each is None else next(computed) for each in self.results(arguments)]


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
    arguments = call.join(avals)
    results = call.results(arguments)
    xla.workspace_size(xla.describe(call.signature, arguments, results), _expects_cuda())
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
    arguments = call.join(arrays)
    return xla.emit(call.signature, arguments, call.results(arguments), is_cuda)


def _vmap(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    signature, given = call.signature, call.signature.bind(call.join(arrays))
    dims: dict[str, Any] = dict.fromkeys(signature.fields) | call.by_field(axes)
    named = call.by_field(arrays)
    batched = {
        field: jnp.moveaxis(each, dims[field], 0)
        for field, each in named.items()
        if dims[field] is not None
    }
    size = len(next(iter(batched.values())))

    def run(changed: dict[str, Any], call: Call = call) -> list[Any]:
        return call.run(list((vars(given) | changed).values()))

    shapes = {
        field: jax.ShapeDtypeStruct((size, *each.shape), each.dtype)
        for field, each in named.items()
    }
    if batching.is_one_call(given, shapes | batched, dims):
        # JAX has no strides of 0, so what the library can broadcast is left to it.
        lean = batching.fields_that_broadcast(signature, given)
        shared = {
            field: each[None] if field in lean else jnp.broadcast_to(each, shapes[field].shape)
            for field, each in named.items()
            if field not in batched
        }
        results = batching.in_one_call(jnp, signature, given, shared | batched, run)
    else:
        results = jax.lax.map(functools.partial(run, call=replace(call, repeats=True)), batched)
    return _present(results), [0] * len(_present(results))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    arrays = _as_arrays(arrays)
    signature, named = call.signature, call.signature.bind(call.join(arrays))
    if signature.differentiated:
        operation = call.name.removesuffix("_backward")
        raise NotImplementedError(f"{operation}: softfuse has no second derivatives in JAX")
    moving = {
        field: tangent
        for field, tangent in call.by_field(tangents).items()
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if "class_weight" in moving:
        raise ValueError(
            f"{call.name}: class_weight needs a gradient, which softfuse does not compute; "
            "expected a constant, or jax.lax.stop_gradient"
        )
    if "state_max" in moving:  # A state acts through sum * exp(max) alone.
        of_sum = (moving.pop("state_max") * named.state_sum).astype(named.state_sum.dtype)
        moving["state_sum"] = of_sum + moving["state_sum"] if "state_sum" in moving else of_sum
    if hasattr(named, "keeps") and not call.repeats and named.reduction != 0:
        is_cuda = _expects_cuda()
        named.keeps = choose_kept(named.x, named.weight, moving, named.max_workspace, is_cuda)
        if named.keeps and named.max_workspace is None:
            # What is kept fits this limit, though the call may run on a device with a lower one.
            named.max_workspace = _native.default_max_workspace(is_cuda)

    arguments = list(vars(named).values())
    results = replace(call, saves=True).run(arguments)
    derivatives = {}
    if moving:
        places = gradients.differentiable_results(signature, named)
        kept = gradients.kept_for_backward(signature, named, results, "temperatures" in moving)
        backward, residuals = call.split(kept)
        outputs = tuple((i, jax.typeof(results[i])) for i in places)
        parameters = {"kept": backward, "fields": tuple(moving), "outputs": outputs}
        found = _derivative.bind(*residuals, *moving.values(), **parameters)
        derivatives = dict(zip(places, found, strict=True))
    asked = [i for i, each in enumerate(call.results(call.join(arrays))) if each is not None]
    return [results[i] for i in asked], [
        derivatives.get(i, ad.Zero(jax.typeof(results[i]).to_tangent_aval())) for i in asked
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, kept: Call, fields: Sequence[str], outputs: Any
) -> list[Any]:
    residuals, tangents = _as_arrays(operands[: -len(fields)]), operands[-len(fields) :]
    pairs = zip(fields, tangents, strict=True)
    linear = {field for field, tangent in pairs if ad.is_undefined_primal(tangent)}
    grads = {
        place: jnp.asarray(cotangent)
        for (place, _), cotangent in zip(outputs, cotangents, strict=True)
        if type(cotangent) is not ad.Zero
    }
    if not (grads and linear):
        return [None] * len(operands)
    backward = gradients.backward_of(kept.signature)
    wanted = [field in linear for field in backward.differentiated]
    arguments = gradients.backward_arguments(
        kept.signature, wanted, grads, kept.join(residuals), jnp.zeros_like
    )
    results = replace(kept, name=backward.name).run(arguments)
    found = dict(zip(backward.differentiated, results, strict=True))
    return [None] * len(residuals) + [found[field] if field in linear else None for field in fields]


def _refuse_forward_mode(*_: Any, kept: Call, **__: Any) -> NoReturn:
    raise NotImplementedError(f"{kept.name}: softfuse has no forward-mode derivatives")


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
