"""How an operation describes typical arguments, for the tests, `demo` and `bench`."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

SPREAD = 4.0  # Of the scores. Wide enough that probabilities span many orders of magnitude.


class Sizes(NamedTuple):
    shape: tuple[int, ...]  # Of the scores.
    dim: int = -1
    k: int = 50  # Of top-k.
    width: int = 64  # Of the values, queries and keys.
    key_heads: int | None = None  # Of attention, if fewer than its heads.
    features: int = 256  # Of a linear layer.


class Normal(NamedTuple):
    """Normally distributed numbers."""

    shape: tuple[int, ...]
    spread: float = SPREAD

    def draw(self, generator: np.random.Generator) -> Any:
        return self.spread * generator.standard_normal(self.shape, np.float32)


class Labels(NamedTuple):
    """A class for each row."""

    shape: tuple[int, ...]
    classes: int

    def draw(self, generator: np.random.Generator) -> Any:
        return generator.integers(self.classes, size=self.shape)


# The function's positional arguments, in order and by name.
Example: TypeAlias = dict[str, Normal | Labels | int]


def labels(sizes: Sizes) -> Labels:
    rows = list(sizes.shape)
    classes = rows.pop(sizes.dim)
    return Labels(tuple(rows), classes)


def draw(example: Example, generator: np.random.Generator) -> list[Any]:
    """The arguments, with NumPy arrays of float32 and int64."""
    return [each if isinstance(each, int) else each.draw(generator) for each in example.values()]
