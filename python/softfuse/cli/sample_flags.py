"""The filters and seeds of `softfuse run`: their flags, their files, and each block's share."""

import argparse
import functools
from typing import Any

import numpy as np

from softfuse._errors import CommandError
from softfuse._types import LOGPROBS
from softfuse.bench.operations import Operation
from softfuse.cli.array_types import whole_numbers
from softfuse.cli.blocks import Index, Logits, cut
from softfuse.cli.locations import Location
from softfuse.cli.read_arrays import read_array
from softfuse.cli.score_flags import broadcast, number_or_location

_PER_ROW = {"seed": int, "position": int, "top_k": int, "top_p": float, "min_p": float}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name, kind in _PER_ROW.items():
        parse = functools.partial(number_or_location, kind=kind)
        add(f"--{name.replace('_', '-')}", type=parse, help="a number, or FILE[:KEY], one per row")
    add("--joint", action="store_true", default=None, help="top-p sees the whole row")
    add("--allowed", metavar="FILE", type=Location.parse, help="int32 words: a bit for each class")
    add("--logprobs", choices=LOGPROBS, help="also give each token's log-probability and rank")
    add("--top", type=int, help="with --logprobs, also give so many of the likeliest classes")


class SampleFlags:
    def __init__(self, arguments: argparse.Namespace, operation: Operation, logits: Logits) -> None:
        self._device, self._arrays = logits.device, {}
        rows, words = logits.row_shape, -(-logits.shape[-1] // 32)
        for name in (*_PER_ROW, "allowed"):
            if isinstance(location := getattr(arguments, name), Location):
                flag = f"--{name.replace('_', '-')} {location}"
                array = read_array(location, arguments.scratch)
                if name == "allowed" and array.shape[-1:] != (words,):
                    raise CommandError(f"{flag} has shape {array.shape}; expected {words} words")
                if _PER_ROW.get(name) is not float:
                    array = whole_numbers(array, flag).astype(np.int64)
                elif not ((array >= 0) & (array <= 1)).all():  # A GPU would answer with -1.
                    raise CommandError(f"{flag} holds a number outside 0 to 1")
                shape = (*rows, words) if name == "allowed" else rows
                self._arrays[name] = broadcast(array, shape, flag, per_row=name != "allowed")
                if name == "seed" and array.shape != rows:
                    raise CommandError(f"{flag} has shape {array.shape}; expected {rows}")
        if isinstance(arguments.seed, int):  # A block would count its rows from 0 again.
            seeds = np.arange(np.prod(rows), dtype=np.uint64) + np.uint64(
                (arguments.seed << 32) % 2**64
            )
            self._arrays["seed"] = seeds.view(np.int64).reshape(rows)
            if not 0 <= arguments.seed < 2**32:
                raise CommandError(f"--seed is {arguments.seed}; expected 0 to {2**32 - 1}")
        if operation.draws and arguments.seed is None and arguments.temperature != 0:
            raise CommandError(f"{operation.name} needs --seed, or --temperature 0")

    def for_block(self, rows: Index) -> dict[str, Any]:
        return {
            name: self._device.upload(np.array(cut(array, rows)))
            for name, array in self._arrays.items()
        }
