"""Tells the user where a patched model has to make its logits after all."""

import warnings

import torch

_said: set[str] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def say_once(model_name: str, why: str) -> bool:
    """Run, not traced: a warning would break a compiled graph."""
    message = f"softfuse: {model_name} makes its logits, since {why}"
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=2)
    return True
