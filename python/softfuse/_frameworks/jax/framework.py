"""JAX arrays and tracers. Every call becomes a primitive, so an empty array is only a shape."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from softfuse._frameworks import sharding
from softfuse._frameworks.base import words_of
from softfuse._frameworks.jax.meshes import may_shard
from softfuse._frameworks.jax.primitive import Call
from softfuse._frameworks.numpy import FRAMEWORK as _NUMPY
from softfuse._frameworks.numpy import NumpyFramework, is_float_type, not_real, type_of
from softfuse._operator import Given, Operator, Result
from softfuse._steps import mean_of


class JaxFramework(NumpyFramework):
    array_class = jax.Array
    array_name = "a JAX array"
    namespace = jnp

    def accept(self, operation: str, name: str, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return self.as_float(operation, name, value)
        # To floating point first, since JAX's integers may be too narrow.
        return self.from_host(_NUMPY.accept(operation, name, value), None)

    def require_own(self, operation: str, name: str, value: object) -> None:
        if not isinstance(value, np.ndarray):  # JAX's own functions take those too.
            super().require_own(operation, name, value)

    def readable(self, operation: str, name: str, array: Any) -> Any:
        if isinstance(array, jax.Array):
            return array
        return self.from_host(super().readable(operation, name, array), None)

    def kind_of(self, array: Any) -> str:
        return super().kind_of(array) if isinstance(array.dtype, np.dtype) else "other"

    def as_float(self, operation: str, name: str, array: Any) -> Any:
        kind = self.kind_of(array)
        if kind == "other":
            raise not_real(operation, name, array)
        return array if kind == "f" else self.as_float64(array)

    def as_index(self, array: Any) -> Any:
        if array.dtype in (np.int32, np.int64):
            return array
        widest = jax.dtypes.canonicalize_dtype(np.int64)
        if array.dtype == np.uint32 and widest == np.int32:
            array = jnp.minimum(array, np.iinfo(widest).max)
        return array.astype(widest)

    def accept_seed(self, operation: str, seed: object, like: Any) -> Any:
        """Also a key. 64 bits travel as two uint32, since JAX lacks such integers by default."""
        if isinstance(seed, jax.Array):
            is_raw_key = seed.dtype == np.uint32 and seed.shape == (2,)
            if is_raw_key or jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
                return jax.random.bits(seed, (2,), np.uint32)
            if seed.dtype == np.uint32 and seed.size == 1:
                return jnp.pad(seed.reshape(1), (0, 1))
        return super().accept_seed(operation, seed, like)

    def accept_seeds(self, operation: str, seeds: Any, like: Any) -> Any:
        """Also keys. As from `accept_seed`, 64 bits are two uint32 along a last axis."""
        if not isinstance(seeds, jax.Array):
            words = words_of(operation, "seed", seeds)
            return jnp.asarray(words[..., None].view(np.uint32))
        are_pairs = seeds.dtype == np.uint32 and seeds.shape[-1:] == (2,)
        if are_pairs and (seeds.ndim == 1 or seeds.ndim != like.ndim - 1):  # Raw keys.
            seeds = jax.random.wrap_key_data(seeds)
        if jnp.issubdtype(seeds.dtype, jax.dtypes.prng_key):
            halves = jax.vmap(lambda key: jax.random.bits(key, (2,), np.uint32))(seeds.reshape(-1))
            return halves.reshape(*seeds.shape, 2)
        if seeds.dtype == np.uint32:
            return jnp.stack([seeds, jnp.zeros_like(seeds)], -1)
        return super().accept_seeds(operation, seeds, like)

    def accept_bits(self, operation: str, name: str, words: Any, like: Any) -> Any:
        """Converting a word to JAX's int32 must not clip it."""
        if getattr(words, "dtype", None) in (np.uint32, np.int64, np.uint64):
            words = words.astype(np.int32)
        return super().accept_bits(operation, name, words, like)

    def accept_out(self, operation: str, out: Any) -> None:
        raise TypeError(f"{operation}: got out=, but JAX arrays cannot be written; expected none")

    def float_type(self, operation: str, dtype: Any) -> str:
        name = super().float_type(operation, dtype)
        if jax.dtypes.canonicalize_dtype(name) != name:
            raise TypeError(f"{operation}: dtype is {name}; expected jax_enable_x64 for that")
        return name

    def from_host(self, values: NDArray[Any], like: Any) -> Any:
        """Where JAX lacks the type, what is finite stays so, and what is out of range too."""
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
        if dtype != values.dtype and is_float_type(dtype):
            largest = np.finfo(dtype).max
            values = np.where(np.isinf(values), values, values.clip(-largest, largest))
        elif dtype != values.dtype and dtype.kind in "iu":
            values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return jnp.asarray(values, dtype)

    def empty(self, like: Any, result: Result) -> Any:
        shape = like.shape if result.shape is None else result.shape
        return jax.ShapeDtypeStruct(tuple(shape), np.dtype(type_of(result, like)))

    def records(self, arrays: Sequence[Any]) -> bool:
        return True

    def call(self, operator: Operator, given: Given) -> Sequence[Any]:
        call = Call(self, operator, operator.forward)
        for name in {"seed", "position"} & given.keys() if operator.draws else ():
            if abs(given[name]) < 2**31:  # As an array, a new one needs no new program.
                given[f"{name}s"] = jnp.asarray(given.pop(name), np.int32)
        if not (sharding.is_mean(given) and may_shard()):
            return call.run(given)
        total = call.run(sharding.as_sum(given))[0]  # XLA may yet shard its rows.
        return [mean_of(total, sharding.denominator(given, jax.lax.stop_gradient(total), _take))]


def _take(vector: Any, indices: Any) -> Any:
    placed = jax.typeof(indices).sharding
    return vector.at[indices].get(out_sharding=placed if placed.mesh.explicit_axes else None)


FRAMEWORK = JaxFramework()
