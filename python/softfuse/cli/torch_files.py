"""Opens the tensors of a `torch.save` file, without running any code that it holds."""

import pickle
import re
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from softfuse._errors import CommandError
from softfuse.cli.array_types import BFLOAT16, Array
from softfuse.cli.locations import Location


def load_tensors(path: Path, mmap: bool) -> dict[str, Any]:
    """By their keys. Those of nested dicts and lists are joined with dots."""
    if not find_spec("torch"):
        raise CommandError(f"{path} is a torch.save file, which needs PyTorch; install it")
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are advice for a caller of torch.load.
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise CommandError(
            f"{path} holds {culprit[1] if culprit else 'a pickle'}, which PyTorch's weights-only "
            "loader refuses; expected tensors, or dicts and lists of them, saved with the defaults"
        ) from error
    except Exception as error:  # A damaged pickle can raise anything.
        cause = str(error).partition(". ")[0] or "it is truncated"
        raise CommandError(f"PyTorch cannot load {path}: {cause}") from error
    tensors: dict[str, Any] = {}
    for key, leaf in _leaves(saved):
        if isinstance(leaf, torch.Tensor) and tensors.setdefault(key, leaf) is not leaf:
            raise CommandError(f"{path} holds two tensors whose key is {key!r}; rename one")
    return tensors


def as_array(tensor: Any, location: Location) -> Array:
    import torch

    try:
        if tensor.dtype == torch.bfloat16:  # NumPy gets it from ml_dtypes, which PyTorch ignores.
            array: Array = tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
        else:
            array = tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise CommandError(f"cannot read {location}: {error}") from error
    return array


def _leaves(node: Any, *names: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict | list | tuple):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, *names, str(name))
    else:
        yield ".".join(names), node
