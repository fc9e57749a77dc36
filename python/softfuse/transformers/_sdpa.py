"""The calls of a patched model on which PyTorch's attention is the faster."""

import functools

import torch
from torch import Tensor

from softfuse import _native
from softfuse.transformers._lazy import is_exporting
from softfuse.transformers._structure import Structure

# With fewer queries a work tile's start and end show, and with less work the host's time.
_FEWEST_QUERIES = 512
_FEWEST_PRODUCTS = 2**32
_MOST_HOST_BOUND_PRODUCTS = 2**30
_WIDEST_TRAINED_HEAD = 128

_devices = functools.cache(_native.cuda_devices)


def is_equivalent(structure: Structure, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether SDPA takes it with no mask, and in a fused kernel, which stores no scores."""
    causal, window, lengths, mask, offsets = structure
    if not (window is None and lengths is None and mask is None and offsets is None):
        return False
    queries, size = query.shape[-2:]
    is_aligned = causal != "lower_right" or queries in (1, key.shape[-2])
    has_kernel = size == value.shape[-1] and size % 8 == 0 and size <= 256
    if query.is_cuda and query.dtype.itemsize != 2:
        has_kernel = has_kernel and query.dtype == torch.float32 and query.shape[1] == key.shape[1]
    return is_aligned and has_kernel


def is_faster(query: Tensor, keys: int, is_causal: bool, dropout: float) -> bool:
    """By docs/performance.md. Whoever asks for the same bits every time keeps ours."""
    if torch.are_deterministic_algorithms_enabled() or is_exporting():
        return False
    is_16_bit = query.dtype.itemsize == 2
    if not query.is_cuda:  # With dropout, it stores the scores there.
        if query.dtype == torch.bfloat16 and _has_bfloat16_products():
            return False
        return dropout == 0 and (is_16_bit or (query.requires_grad and not is_causal))
    queries, size = query.shape[-2:]
    is_small = queries < _FEWEST_QUERIES or query.numel() * keys < _FEWEST_PRODUCTS
    trains_slowly = dropout > 0 or not is_16_bit or size > _WIDEST_TRAINED_HEAD
    return is_small or (query.requires_grad and trains_slowly) or not _is_hopper(query.device.index)


def is_decoding(query: Tensor) -> bool:
    """A call that waits for the host, and for which cuDNN would plan anew at each length."""
    is_lone = query.shape[-2] == 1 and query.is_cuda and query.dtype.itemsize == 2
    return is_lone and not (query.requires_grad or torch.compiler.is_compiling())


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool | str,
    scale: float | None,
    dropout: float,
) -> Tensor:
    is_causal = bool(causal) and not (causal == "lower_right" and query.shape[-2] == 1)
    is_grouped = query.shape[1] != key.shape[1]
    if _waits_for_the_host(query, key) and torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(query, key, value, None, dropout, is_causal, is_grouped)
    ):
        # SDPA would choose cuDNN, whose kernels are faster, and whose calls are slower.
        flash = torch.ops.aten._scaled_dot_product_flash_attention.default
        out: Tensor = flash(query, key, value, dropout, is_causal, scale=scale)[0]
        return out
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, None, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )


def _waits_for_the_host(query: Tensor, key: Tensor) -> bool:
    is_eager_training = query.is_cuda and query.requires_grad and not torch.compiler.is_compiling()
    return is_eager_training and query.numel() * key.shape[-2] <= _MOST_HOST_BOUND_PRODUCTS


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_bfloat16_products() -> bool:
    return _native.cpu_instruction_set() in ("avx512bf16", "amx")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(index: int) -> bool:
    return bool(_devices()[index][-1] == "hopper")
