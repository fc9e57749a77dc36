"""The frameworks of arrays. Each is found from an array's type, and imported at first use."""

import sys
from collections.abc import Iterable
from importlib import import_module

import numpy as np

from softfuse._arguments import wrong_type
from softfuse._frameworks.base import EAGER, SHORTCUTS, Framework, WithFramework, is_numbers

__all__ = [
    "EAGER",
    "SHORTCUTS",
    "Framework",
    "WithFramework",
    "framework_for",
    "is_numbers",
    "load_imported_torch",
]

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_frameworks: dict[type, Framework] = {}
_torch: Framework | None = None


def framework_for(operation: str, name: str, value: object, *others: object) -> Framework:
    """That of `value`, but JAX's for NumPy data beside a JAX array, as in JAX's own functions.

    `others` are the call's further values.
    """
    # torch.compile traces this, and can follow neither an import nor a cache that grows.
    if _torch is not None and isinstance(value, _torch.array_class):
        return _torch
    framework = _frameworks.get(type(value))
    if framework is None:
        if isinstance(value, WithFramework):
            return value.framework
        module = _module_of(value)
        if module is None:
            raise wrong_type(
                operation, name, value, "a NumPy, PyTorch, CuPy or JAX array, or a list"
            )
        framework = _frameworks[type(value)] = import_module(f"{__name__}.{module}").FRAMEWORK
    if framework.array_class is np.ndarray and (jax := sys.modules.get("jax")):
        leader = _first_of(jax.Array, others)
        if leader is not None:
            return framework_for(operation, name, leader)
    return framework


def _first_of(kind: type, values: Iterable[object]) -> object:
    for each in values:
        if each is None or type(each) is np.ndarray:
            continue
        if isinstance(each, tuple):  # A state.
            found = _first_of(kind, each[:2])
        else:
            found = each if isinstance(each, kind) else None
        if found is not None:
            return found
    return None


def load_imported_torch() -> None:
    """Registers the operators, which a traced program needs before its first call."""
    global _torch
    if sys.modules.get("torch"):
        _torch = import_module(f"{__name__}.torch").FRAMEWORK


def _module_of(value: object) -> str | None:
    for framework, name in _ARRAY_CLASSES.items():
        module = sys.modules.get(framework)
        if module and isinstance(value, getattr(module, name)):
            return framework
    return "numpy" if is_numbers(value) else None
