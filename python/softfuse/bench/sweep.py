"""The cases of `--sweep`: shapes and layouts on which a kernel is likely to fall off a cliff."""

import functools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

from softfuse.bench.cases import LAYOUTS, Case, of_layer, of_length
from softfuse.bench.operations import OPERATIONS

_PRIMES = [7, 61, 509, 2039, 8191, 131_071]
# The first lengths that get more lanes, a block, a cluster, or the whole chip.
_PAST_BOUNDARIES = [129, 1025, 1281, 16_385, 53_249, 524_289]
_CLASSES_OF_MODELS = [1000, 32_000, 201_088]
_MID_SIZED = [(256, 1000), (8192, 60), (96, 197, 197), (16, 32_000), (256, 151_936)]
_WITH_LAYOUTS = [100, 4096, 50_257]
_CHANNELS = [(64, 21, 256, 256), (8, 4096, 4096)]

# Rows, features and classes.
_LAYERS = [(4093, 1021, 509), (256, 768, 1000), (8192, 2048, 64), (256, 7168, 256)]
_LAYERS += [(16_384, 1024, 257), (4096, 2048, 2049), (8, 2048, 128_256), (128, 4096, 32_000)]
_HEADS = [(4093, 1021, 32_003), (512, 2048, 128_256), (4096, 768, 30_522), (8192, 1024, 1000)]

_CPU_SHARE = 16  # Of a GPU's first axis.
_MOST_ALIGNED = 64  # A drawn size keeps its factors of two, up to this.


def sweep_cases(
    operation: str, dtype: str, on_gpu: bool, seed: int | None = None
) -> Iterator[Case]:
    """With a seed, the sizes are drawn near the listed ones, so that nothing is tuned to them."""
    kind = OPERATIONS[operation]
    if kind.is_product:
        cases = _attention if kind.is_attention else _products
    else:
        cases = _layers if kind.is_linear else _rows
    for listed in cases(operation, dtype):
        case = listed if seed is None else _drawn(listed, seed)
        first, *others = case.shape
        yield case if on_gpu else replace(case, shape=(-(-first // _CPU_SHARE), *others))


def _drawn(case: Case, seed: int) -> Case:
    def near(size: int) -> int:
        """Within about a factor of √2, and as well aligned. Equal sizes stay equal."""
        unit = math.gcd(size, _MOST_ALIGNED)
        units = int(size / unit * 2 ** random.Random(f"{seed} {size}").uniform(-0.5, 0.5))
        return unit * max(units, 1) if unit == _MOST_ALIGNED else unit * (units | 1)

    shape = list(map(near, case.shape))
    if case.kind.is_attention:
        shape[-3] = case.shape[-3]  # The key heads must divide the heads.
    return replace(case, shape=tuple(shape), features=near(case.features))


def _rows(operation: str, dtype: str) -> Iterator[Case]:
    large = functools.partial(of_length, operation, dtype, on_gpu=True)
    yield from map(large, sorted(_PRIMES + _PAST_BOUNDARIES + _CLASSES_OF_MODELS))
    yield from (Case(operation, dtype, shape) for shape in _MID_SIZED)
    for layout in LAYOUTS:
        yield from (replace(large(length), layout=layout) for length in _WITH_LAYOUTS)
    if OPERATIONS[operation].any_axis:
        yield from (Case(operation, dtype, shape, dim=1) for shape in _CHANNELS)


def _products(operation: str, dtype: str) -> Iterator[Case]:
    case = functools.partial(Case, operation, dtype)
    yield case((8192, 49, 49), width=32)
    yield case((192, 577, 577), width=64)
    yield case((32, 2039, 2039), width=128)
    yield case((8, 4097, 4097), width=72)
    yield case((16, 2048, 2048), width=256)
    yield case((256, 1, 8191), width=128)
    yield case((16_384, 1000), width=512)
    yield from (case((32, 2048, 2048), layout=layout) for layout in LAYOUTS)


def _attention(operation: str, dtype: str) -> Iterator[Case]:
    case = functools.partial(Case, operation, dtype)
    yield case((1024, 4, 49, 49), width=32)
    yield case((64, 12, 197, 197), width=64)
    yield case((8, 16, 1021, 1021), width=72)
    yield case((1, 8, 4097, 4097), width=128, causal=True)
    yield case((2, 8, 2048, 2048), width=256, causal=True)
    yield case((8, 8, 4096, 77), width=40)
    yield case((32, 32, 1, 2039), width=128, key_heads=8)
    llama = case((2, 32, 2048, 2048), width=64, key_heads=8, causal=True)
    yield from (replace(llama, layout=layout) for layout in LAYOUTS)
    yield from (replace(llama, mask="boolean"), replace(llama, softcap=50.0))
    bert = case((32, 12, 512, 512), width=64)
    yield from (replace(bert, mask="additive"), replace(bert, dropout=0.1))


def _layers(operation: str, dtype: str) -> Iterator[Case]:
    case = functools.partial(of_layer, operation, dtype)
    is_head = OPERATIONS[operation].is_head
    yield from map(case, _HEADS if is_head else _LAYERS)
    usual = case((4096, 1024, 32_000) if is_head else (16_384, 1024, 1000))
    yield replace(usual, transposed=True)
    yield from (replace(usual, layout=layout) for layout in LAYOUTS)
