"""The masks of training that hide most of a square of scores."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# "packed" is "document", which softfuse then gets as offsets.
NAMES = ("window", "document", "packed", "prefix", "tree")

_BRANCHES = 12


class Pattern(NamedTuple):
    """Query `i` sees the keys from `starts[i]` to `i`."""

    starts: Any
    prompt: int = 0  # So many first keys are seen by every later query too...
    prefix: int = 0  # ...and so many by every query.

    def shows(self, query: Any, key: Any) -> Any:
        is_near = key >= self.starts[query]
        is_seen = (key <= query) & (is_near | (key < self.prompt) if self.prompt else is_near)
        return is_seen | (key < self.prefix) if self.prefix else is_seen

    def visible_scores(self) -> int:
        ends = np.arange(1, len(self.starts) + 1).clip(min=self.prefix)
        return int((ends - self.starts + self.starts.clip(max=self.prompt)).sum())


def pattern(name: str, length: int, window: int | None) -> Pattern:
    tokens, quarter = np.arange(length), length // 4
    if name == "window":
        return Pattern((tokens - (window or 0)).clip(min=0))
    if name == "prefix":
        return Pattern(0 * tokens, prefix=quarter)
    if name == "tree":
        branch = -(-(length - quarter) // _BRANCHES)
        return Pattern((tokens - (tokens - quarter) % branch) * (tokens >= quarter), prompt=quarter)
    offsets = document_offsets(length)
    return Pattern(offsets[:-1].repeat(np.diff(offsets)))


def document_offsets(length: int) -> NDArray[np.int32]:
    """Of 16,384 tokens, documents have 30 to 4,000. The last is cut short."""
    lengths = np.random.default_rng(0).uniform(30, 4000, 64) * length / 16_384
    return np.unique(np.r_[0, lengths.cumsum().clip(max=length)].astype(np.int32))
