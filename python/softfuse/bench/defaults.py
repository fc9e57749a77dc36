"""The cases that are timed unless others are named."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from softfuse.bench.cases import RANDOM_MASKS, Case, of_layer, of_length
from softfuse.bench.operations import OPERATIONS

_GPU_LENGTHS = [2, 3, 10, 17, 31, 32, 33, 64, 128, 197, 256, 513, 1024, 1025, 2048, 3001, 4096]
_GPU_LENGTHS += [8192, 12_345, 16_384, 32_768, 50_257, 65_536, 100_003, 128_256, 151_936, 262_144]
_GPU_LENGTHS += [2**19, 1_000_003, 2**21, 2**22, 2**24]
_FEW_ROWS = [(1, 128_256), (8, 151_936), (64, 128_256)]
_CPU_LENGTHS = [128, 197, 1024, 4096, 50_257, 262_144, 2**20, 2**24]
_GPU_LOSSES = [(8192, 50_257), (8192, 128_256)]
_CPU_LOSSES = [(512, 50_257)]
_SCORE_OPTIONS: list[dict[str, Any]] = [
    {"causal": True},
    *({"mask": kind} for kind in RANDOM_MASKS),
    {"dropout": 0.1},
]
# Rows, features and classes.
_GPU_CLASSIFIERS = [(2**20, 128, 10), (2**18, 256, 128), (65_536, 768, 1000), (16_384, 4096, 256)]
_GPU_DECODING = [(1, 4096, 128_256), (32, 4096, 128_256)]
_CPU_CLASSIFIERS = [(65_536, 64, 10), (4096, 512, 1000)]
_GPU_HEADS = [(8192, 768, 50_257), (8192, 4096, 128_256)]
_CPU_HEADS = [(2048, 768, 50_257)]
_CPU_DECODING = [(1, 768, 50_257), (64, 768, 50_257)]


def default_cases(operation: str, dtype: str, on_gpu: bool) -> Iterable[Case]:
    kind = OPERATIONS[operation]
    if kind.is_attention:
        return _attention(operation, dtype, on_gpu)
    if kind.is_product:
        return _products(operation, dtype, on_gpu)[: 1 if kind.is_step else None]
    if kind.has_filters:
        return _sampling(operation, dtype, on_gpu)
    if kind.is_linear:
        return (_heads if kind.is_loss else _layers)(operation, dtype, on_gpu)
    if kind.is_loss or kind.is_topk:
        shapes = _FEW_ROWS if kind.is_topk else _GPU_LOSSES if on_gpu else _CPU_LOSSES
        return [Case(operation, dtype, shape) for shape in shapes]
    return _rows(operation, dtype, on_gpu)


def _rows(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    lengths = _GPU_LENGTHS if on_gpu else _CPU_LENGTHS
    if OPERATIONS[operation].timed != "forward":
        lengths = [length for length in lengths if 128 <= length <= 128_256]
    yield from (of_length(operation, dtype, length, on_gpu) for length in lengths)
    if on_gpu and operation == "softmax":
        yield Case(operation, dtype, (16, 150, 256, 256), dim=1)
        yield from (Case(operation, dtype, shape) for shape in _FEW_ROWS)
        for options in _SCORE_OPTIONS:
            yield Case(operation, dtype, (16, 4096, 4096), scale=0.125, **options)
        yield Case(operation, dtype, (32, 1024), host_time=True)


def _layers(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    case = functools.partial(of_layer, operation, dtype)
    if not OPERATIONS[operation].is_topk:
        yield from map(case, _GPU_CLASSIFIERS if on_gpu else _CPU_CLASSIFIERS)
    yield from map(case, _GPU_DECODING if on_gpu else _CPU_DECODING)
    if on_gpu and not OPERATIONS[operation].is_topk:
        yield from (case((4096, 768, 50_257), transposed) for transposed in (False, True))
        if np.dtype(dtype).itemsize == 2:
            yield case((4096, 4096, 128_256))


def _sampling(operation: str, dtype: str, on_gpu: bool) -> list[Case]:
    if OPERATIONS[operation].is_linear:
        layers = [*_GPU_DECODING, (200, 4096, 128_256)] if on_gpu else _CPU_DECODING
        return [of_layer(operation, dtype, sizes) for sizes in layers]
    return [Case(operation, dtype, shape, requests="top-p") for shape in _FEW_ROWS]


def _heads(operation: str, dtype: str, on_gpu: bool) -> Iterator[Case]:
    case = functools.partial(of_layer, operation, dtype)
    if not on_gpu or np.dtype(dtype).itemsize > 2:
        yield case((_GPU_HEADS if on_gpu else _CPU_HEADS)[0])
        return
    yield from map(case, _GPU_HEADS)
    if operation == "linear_cross_entropy":
        yield replace(case((16_384, 4096, 128_256)), ignored=0.75)
        yield replace(case((8192, 2304, 256_000)), softcap=30.0)
        yield replace(case(_GPU_HEADS[-1]), max_workspace=256 * 2**20)
        yield case((32_768, 4096, 128_256))


def _products(operation: str, dtype: str, on_gpu: bool) -> list[Case]:
    case = functools.partial(Case, operation, dtype)
    if not on_gpu:
        return [case((4096, 4096), width=width) for width in (64, 128)]
    square = case((4096, 4096), width=4096)
    if np.dtype(dtype).itemsize > 2:
        return [case((8, 4096, 4096), width=64), square]
    heads = [
        case((16, 4096, 4096), width=width, causal=causal)
        for causal in (False, True)
        for width in (64, 128)
    ]
    return [*heads, case((96, 1001, 1001), width=80), square, case((32, 1, 131_072), width=128)]


def _attention(operation: str, dtype: str, on_gpu: bool) -> list[Case]:
    case = functools.partial(Case, operation, dtype, width=128)
    if not on_gpu or np.dtype(dtype).itemsize > 2:
        return [case((1, 12, 1024, 1024), width=64, causal=causal) for causal in (False, True)]
    square = case((4, 16, 4096, 4096))
    if OPERATIONS[operation].is_step:
        return [replace(square, causal=True)]
    return [
        square,
        replace(square, causal=True),
        case((4, 32, 4096, 4096), width=64, causal=True),
        replace(square, mask="boolean"),
        replace(square, causal=True, softcap=30.0, window=1024),
        *(case((1, 32, 1, 131_072), key_heads=count) for count in (None, 8)),
        case((1, 8, 131_072, 131_072), causal=True),
    ]
