"""The score options of `softfuse run`: their flags, their files, and their share for each block."""

import argparse
import math
from contextlib import suppress
from typing import Any

import numpy as np

from softfuse import ScoreOptions
from softfuse._devices import Device
from softfuse._errors import CommandError
from softfuse._steps import in_band
from softfuse.bench.operations import FUNCTIONS
from softfuse.cli.array_types import Array, float_type, reduced_type, whole_numbers
from softfuse.cli.blocks import Index, cut
from softfuse.cli.locations import Location
from softfuse.cli.read_arrays import read_array

NAMES = tuple(ScoreOptions.__annotations__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scale", type=float, help="multiplies the input")
    add("--softcap", type=float, help="bounds the scores: softcap * tanh(score / softcap)")
    add("--temperature", type=number_or_location, help="a number, or FILE[:KEY] with one per row")
    add("--mask", metavar="FILE", type=Location.parse, help="booleans that keep, or numbers to add")
    add("--lengths", metavar="FILE", type=Location.parse, help="how many entries each row keeps")
    add("--causal", choices=("upper_left", "lower_right"), help="over the last two axes")
    add(
        "--window",
        metavar="LEFT,RIGHT",
        type=_pair,
        help="around the diagonal; a side may be empty",
    )
    add("--piece", metavar="START,TOTAL", type=_pair, help="where the input lies in longer rows")


def number_or_location(text: str, kind: type = float) -> Any:
    try:
        return kind(text)
    except ValueError:
        with suppress(ValueError):
            message = f"got {float(text)}; expected an integer or a file"
            raise argparse.ArgumentTypeError(message) from None
        return Location.parse(text)


def _pair(text: str) -> tuple[int | None, int | None]:
    try:
        first, second = (int(each) if each else None for each in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"got {text!r}; expected two integers with a comma between"
        ) from None
    return first, second


def broadcast(array: Array, shape: tuple[int, ...], name: str, *, per_row: bool = False) -> Array:
    """Values `per_row` may not leave out an axis, unless they leave out all."""
    if not per_row or array.ndim in (0, len(shape)):
        with suppress(ValueError):
            return np.broadcast_to(array, shape)
    of_rows = f"{shape}, one value per row (any of these sizes may be 1), or a 0-d array"
    expected = of_rows if per_row else f"one that broadcasts to {shape}"
    raise CommandError(f"{name} has shape {array.shape}; expected {expected}")


class ScoreFlags:
    """For an input of `shape`, whose rows lie along `axes`."""

    def __init__(
        self, arguments: argparse.Namespace, shape: tuple[int, ...], axes: tuple[int, ...]
    ) -> None:
        self._shape, self._axes = shape, axes
        self._may_be_greedy = FUNCTIONS[arguments.operation].has_filters
        self.row_shape = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        self._given = {
            name: value for name in NAMES if (value := getattr(arguments, name)) is not None
        }
        self._arrays = {
            name: self._checked(name, read_array(value, arguments.scratch), f"--{name} {value}")
            for name, value in self._given.items()
            if isinstance(value, Location)
        }
        length = math.prod(shape[axis] for axis in axes)
        self._start, self._total = self._given.get("piece", (0, length))
        if None in (self._start, self._total) or not 0 <= self._start <= self._total - length:
            raise CommandError(
                f"--piece is {self._start},{self._total}; expected room for {length} entries"
            )
        self._is_banded = bool(self._given.keys() & {"causal", "window"})
        self.has_masking = self._is_banded or bool(self._given.keys() & {"mask", "lengths"})
        if self._is_banded:
            self._check_band()

    def _checked(self, name: str, array: Array, flag: str) -> Array:
        if name == "mask":
            if array.dtype.kind in "iu":
                raise CommandError(
                    f"{flag} holds {array.dtype}; convert it to bool, since floating-point "
                    "numbers are added to the scores, and 0 and 1 would hide nothing"
                )
            return broadcast(array, self._shape, flag)
        if name == "lengths" and array.dtype == bool:
            raise CommandError(f"{flag} holds bool; expected integers")
        if array.ndim == len(self._shape) and all(array.shape[axis] == 1 for axis in self._axes):
            array = array.squeeze(self._axes)
        return broadcast(array, self.row_shape, flag, per_row=True)

    def _check_band(self) -> None:
        if len(self._shape) < 2 or self._axes != (len(self._shape) - 1,):
            raise CommandError("--causal and --window need rows along the last of two or more axes")
        if "causal" not in self._given and self._shape[-2] != self._total:
            raise CommandError(
                f"--window is given for {self._shape[-2]} queries and {self._total} keys; "
                "expected --causal where they differ"
            )
        if any(side is not None and side < 0 for side in self._given.get("window", ())):
            raise CommandError("--window has a negative side; expected 0 or more")

    def lengths_within(self, index: Index) -> Array | None:
        """How many entries of `x[index]` each row's length covers, for rows along the last axis."""
        if "lengths" not in self._arrays:
            return None
        start, stop, _ = index[-1].indices(self._shape[-1])
        within: Array = self._lengths(index[:-1]) - (self._start + start)
        return within.clip(0, stop - start)

    def for_block(self, index: Index, device: Device) -> dict[str, Any]:
        """The options for `x[index]`. A block does not know its place, so what depends on that
        becomes a part of its mask."""
        rows = tuple(each for axis, each in enumerate(index) if axis not in self._axes)
        options = {name: value for name, value in self._given.items() if isinstance(value, float)}
        if "temperature" in self._arrays:
            stored = cut(self._arrays["temperature"], rows)
            values = stored.astype(reduced_type(stored.dtype))
            # A GPU would answer with rows of NaN.
            is_hot = values >= 0 if self._may_be_greedy else values > 0
            if (bad := values[~(np.isfinite(values) & is_hot)]).size:
                expected = "0 or " * self._may_be_greedy + "positive finite numbers"
                raise CommandError(f"--temperature holds {bad[0]}; expected {expected}")
            options["temperature"] = device.upload(values)

        mask = self._visible(index, rows) if self._is_banded or "lengths" in self._given else None
        if "mask" in self._arrays:
            stored = cut(self._arrays["mask"], index)
            if stored.dtype == bool:
                mask = stored if mask is None else stored & mask
            else:
                added = stored.astype(float_type(stored.dtype))
                mask = added if mask is None else np.where(mask, added, added.dtype.type(-np.inf))
        return options if mask is None else options | {"mask": device.upload(np.asarray(mask))}

    def _lengths(self, rows: Index) -> Array:
        stored = whole_numbers(cut(self._arrays["lengths"], rows), "--lengths")
        return stored.astype(np.float64).clip(0, self._total).astype(np.int64)

    def _visible(self, index: Index, rows: Index) -> Array:
        places = np.ix_(
            *(range(*each.indices(size)) for each, size in zip(index, self._shape, strict=True))
        )
        key: Any = 0
        for axis in self._axes:
            key = key * self._shape[axis] + places[axis]
        key, total = key + self._start, self._total
        if "lengths" in self._arrays:
            total = np.expand_dims(self._lengths(rows), self._axes)
        keep = np.asarray(key < total)
        if self._is_banded:
            causal = self._given.get("causal")
            diagonal = places[-2] + (total - self._shape[-2] if causal == "lower_right" else 0)
            left, right = self._given.get("window", (None, None))
            if causal or (left, right) != (None, None):
                keep = keep & in_band(key - diagonal, 0, left, 0 if causal else right)
        return keep
