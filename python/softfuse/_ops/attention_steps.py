"""Attention as separate array operations."""

import math
from typing import Any

from softfuse._operator import Given
from softfuse._ops.matmul import product_steps
from softfuse._steps import Rows, arange, cast, in_band, is_boolean, is_tensor, namespace


def attention_steps(q: Any, k: Any, v: Any, *, scale: float | None = None, **options: Any) -> Any:
    if k.dtype.itemsize < q.dtype.itemsize:
        k, v = cast(k, q.dtype), cast(v, q.dtype)
    if options.get("page_table") is not None:
        k, v, options = _from_pages(q, k, v, **options)
    heads = max(each.shape[-3] if each.ndim > 2 else 1 for each in (q, k, v))
    k, v = _for_each_head(k, heads), _for_each_head(v, heads)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    if options.get("style") == "naive":  # The queries are fewer than the scores.
        q, scale = q * scale, 1.0
    k_scale, v_scale = options.pop("k_scale", None), options.pop("v_scale", None)
    offsets = options.get("cu_seqlens")
    scores = _scaled(q @ k.swapaxes(-1, -2), k_scale, offsets)
    found = product_steps(scores, v, scale=scale, **_unpacked(scores, **options))
    if isinstance(found, tuple):
        return _scaled(found[0], v_scale, offsets), found[1]
    return _scaled(found, v_scale, offsets)


def _scaled(rows: Any, scale: Any, offsets: Any) -> Any:
    """`rows` is `(..., heads, queries, any)`, and `scale` a cache's."""
    if scale is None or getattr(scale, "ndim", 0) == 0:
        return rows if scale is None else rows * scale
    scale = cast(scale, rows.dtype).reshape(-1, scale.shape[-1])
    if offsets is not None and scale.shape[0] > 1:
        scale = scale[_sequences(offsets, rows).clip(0, scale.shape[0] - 1)].swapaxes(0, 1)
        scale = scale[..., None]
    else:
        leading = rows.shape[:-3] if scale.shape[0] > 1 else ()
        scale = scale.reshape(*leading, scale.shape[1], 1, 1)
    return rows * (_for_each_head(scale, rows.shape[-3]) if rows.ndim > 2 else scale[0])


def _sequences(offsets: Any, rows: Any) -> Any:
    """Of each packed query: -1 before the first. ONNX has no searchsorted."""
    return (offsets <= arange(rows.shape[-2], rows)[:, None]).sum(-1) - 1


def _from_pages(
    q: Any, k: Any, v: Any, page_table: Any, key_lengths: Any, **options: Any
) -> tuple[Any, Any, Given]:
    """Dense or packed keys and values, which are 0 where no query sees them, and their options."""
    xp, table = namespace(q), page_table.clip(0, k.shape[0] - 1)
    k, v = (
        each[table].swapaxes(1, 2).reshape(table.shape[0], each.shape[1], -1, each.shape[3])
        for each in (k, v)
    )
    if (offsets := options.get("cu_seqlens")) is None:
        options["lengths"] = key_lengths[:, None, None]
    else:
        options["cu_seqlens_k"] = arange(table.shape[0] + 1, q) * k.shape[2]
        own = key_lengths[_sequences(offsets, q).clip(0, table.shape[0] - 1)]
        options["lengths"] = own.reshape(*[1] * (q.ndim - 2), -1)
        if (mask := options.get("mask")) is not None and mask.ndim and mask.shape[-1] > 1:
            options["mask"] = xp.tile(mask, (table.shape[0],))
        k, v = (each.swapaxes(0, 1).reshape(each.shape[1], -1, each.shape[3]) for each in (k, v))
    hiding = ("lengths", "causal", "window", "piece", "cu_seqlens", "cu_seqlens_k")
    scores = xp.broadcast_to(q[..., :1, :, :1], (*q.shape[:-3], 1, q.shape[-2], k.shape[-2]))
    band = _unpacked(scores, **{name: options.get(name) for name in hiding})
    is_seen = xp.broadcast_to(Rows(scores, **band).keep, scores.shape).any(-2)[..., None]
    return xp.where(is_seen, k, 0), xp.where(is_seen, v, 0), options


def _unpacked(
    scores: Any, cu_seqlens: Any = None, cu_seqlens_k: Any = None, **options: Any
) -> dict[str, Any]:
    """The options, with a mask for the offsets and for all that counts within a sequence."""
    if cu_seqlens is None:
        return options
    xp, (queries, keys) = namespace(scores), scores.shape[-2:]
    of_keys = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    query = arange(queries, scores)[:, None]
    # A token outside every sequence gets one that begins where it ends.
    after = _sequences(cu_seqlens, scores)[:, None] + 1
    first, last = (after - 1).clip(0, None), after.clip(0, cu_seqlens.shape[0] - 1)
    key = arange(keys, scores) + (options.get("piece") or (0,))[0] - of_keys[first]

    total = of_keys[last] - of_keys[first]
    if (lengths := options.pop("lengths", None)) is not None:
        total = total.clip(None, lengths if isinstance(lengths, int) else lengths[..., None])
    keep = (key >= 0) & (key < total)
    causal = options.pop("causal", False)
    left, right = options.pop("window", None) or (None, None)
    if causal or (left, right) != (None, None):
        is_lower = causal == "lower_right"
        diagonal = query - cu_seqlens[last] + total if is_lower else query - cu_seqlens[first]
        keep = keep & in_band(key, diagonal, left, 0 if causal else right)
    if (mask := options.get("mask")) is not None:
        keep = keep & mask if is_boolean(mask) else xp.where(keep, mask, -math.inf)
    return options | {"mask": keep}


def _for_each_head(x: Any, heads: int) -> Any:
    if x.ndim < 3 or x.shape[-3] == heads:
        return x
    return (x.repeat_interleave if is_tensor(x) else x.repeat)(heads // x.shape[-3], -3)
