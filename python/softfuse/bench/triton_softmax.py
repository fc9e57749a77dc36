"""The usual Triton softmax, as a peer: one program holds one row."""

# Triton reads a kernel's annotations as its own types, and its decorator has none.
# mypy: disable-error-code="misc, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

_LONGEST_ROW = 65_536


@triton.jit
def _row_softmax(x, out, length, width: tl.constexpr) -> None:  # noqa: ANN001
    column = tl.arange(0, width)
    at = tl.program_id(0).to(tl.int64) * length + column
    scores = tl.load(x + at, mask=column < length, other=-float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    tl.store(out + at, weights / tl.sum(weights, 0), mask=column < length)


def softmax(x: torch.Tensor) -> torch.Tensor:
    rows, length = x.shape
    if length > _LONGEST_ROW:
        raise ValueError(f"a program holds at most {_LONGEST_ROW:,} entries")
    width = triton.next_power_of_2(length)
    out = torch.empty_like(x)
    _row_softmax[(rows,)](x, out, length, width, num_warps=min(max(width // 512, 1), 32))
    return out
