"""How the devices of a mesh can share a call: which axes of its arrays belong together.

Each axis of the scores has a label, which every array's matching axis has too. That is its number
for an axis of rows, and CLASSES for the one that is normalised. All other axes have None.
"""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from softfuse._frameworks.batching import BROADCAST, LAYERS, OF_REQUESTS, is_in_halves
from softfuse._operator import Given, Kernel
from softfuse._scores import has_band
from softfuse._shapes import class_dim, reduced_axes, type_name
from softfuse._steps import cast, namespace
from softfuse._types import REDUCTIONS

Label: TypeAlias = int | str | None
Split: TypeAlias = dict[Any, Label]  # What each axis of a mesh cuts, from the outermost cut on.

CLASSES = "classes"

_OPERANDS = ("x", "k", "v", "weight", "state_max")
_PER_ROW = ("counted", "lengths", "state_max", "state_sum", "target", *OF_REQUESTS)
_RESULTS_PER_ROW = ("out", "max", "sum", "logprobs", "entropies", "predicted", "tokens", "ranks")
_SEVERAL_PER_ROW = ("x", "part", "saved", "values", "indices", "logits", "allowed")
_SCALES = ("k_scales", "v_scales")
_WHOLE = ("class_weight", "cu_seqlens", "cu_seqlens_k", "denominator", "seed")


class Cut(NamedTuple):
    """An axis of an argument that is sharded along an axis of the mesh."""

    name: str
    axis: int
    along: Hashable
    parts: int


class Axes:
    """Of one call of a kernel."""

    def __init__(self, kernel: Kernel, given: Given) -> None:
        self._given, self._draws = given, "seeds" in kernel.types
        shapes = {name: each.shape for name, each in given.items() if hasattr(each, "shape")}
        self._scores = _of_scores(kernel, given)
        self._rows: list[Label] = [each for each in self._scores if isinstance(each, int)]
        self._sizes: dict[Label, list[tuple[str, int]]] = {}
        for name, shape in shapes.items():
            for label, size in zip(self.of(name, shape), shape, strict=True):
                if label is not None:
                    self._sizes[label] = [*self._sizes.get(label, []), (name, size)]

    def of(self, name: str, shape: Sequence[Any]) -> list[Label]:
        """The labels of an argument or a result. An axis that is broadcast has none."""
        name = name.removeprefix("grad_").removeprefix("kept_")
        labels = ([None] * len(shape) + self._last_labels(name, len(shape)))[::-1][: len(shape)]
        may_broadcast = name in (
            *BROADCAST,
            *_SCALES,
            "seeds",
            "x",
            "sinks",
            "state_max",
            "state_sum",
        )
        may_broadcast &= name not in LAYERS and (name != "x" or "v" in self._given)
        pairs = zip(labels[::-1], shape, strict=True)
        return [None if may_broadcast and size == 1 else label for label, size in pairs]

    def size(self, label: Label) -> int:
        return self._sizes[label][0][1]

    def split(self, cuts: Iterable[Cut], *, classes: bool, evenly: bool) -> Split:
        """Follows the earliest cuts that the kernel allows. `classes` lets one of those be cut."""
        split: Split = {}
        parts: dict[Label, int] = {}
        labelled = [(self._label(cut), cut) for cut in cuts]
        of_classes = [e for e in labelled if classes and e[0] == CLASSES and e[1].name in _OPERANDS]
        for label, cut in of_classes[:1] + [pair for pair in labelled if isinstance(pair[0], int)]:
            count = parts.get(label, 1) * cut.parts
            if cut.along not in split and self._can_cut(label, count, evenly):
                split[cut.along], parts[label] = label, count
        return split

    def of_result(self, labels: list[Label], cuts: Iterable[Cut], split: Split) -> Split:
        """What had to be gathered is cut again as the first operand was."""
        kept = {along: label for along, label in split.items() if label in labels}
        first = [(cut.along, self._label(cut)) for cut in cuts if cut.name == "x"]
        return kept | {
            along: label
            for along, label in first
            if along not in kept and label is not None and label not in kept.values()
        }

    def _label(self, cut: Cut) -> Label:
        return self.of(cut.name, self._given[cut.name].shape)[cut.axis]

    def _last_labels(self, name: str, rank: int) -> list[Label]:
        given, scores, rows = self._given, self._scores, self._rows
        name = name.removeprefix("teacher_")
        is_product = "v" in given or "part" in given
        has_own_scores = not ("weight" in given or ("v" in given and "k" in given))
        if name == "seeds" and is_in_halves(given[name]):
            return [*self._last_labels("positions", rank - 1), None]
        if "draft" in given and name in (*_PER_ROW, "counts") and rank < len(rows):
            return rows[:-1]  # Of the sequences.
        if name in ("draft", "draft_probs"):
            return [*rows[:-1], None, None][:rank]
        if name == "out" and is_product:
            return [*rows, None]
        if name in ("mask", "residual", "teacher") or (name == "x" and has_own_scores):
            return scores
        if name in ("target", "logprobs") and "entropy" in given and rank == len(scores):
            return [*rows, None]  # Several for each row.
        if name in _PER_ROW or name in _RESULTS_PER_ROW:
            return scores if name in ("out", "target") and rank == len(scores) else rows
        if name in _SEVERAL_PER_ROW:
            return [*rows, None]
        of_keys: list[Label] = [*rows[:-1], CLASSES, None]
        if "page_table" in given:  # Any sequence may have any page.
            of_keys = [*rows[-2:-1], None, None]
        # Packed sequences have no axis of their own, and others may have several.
        sequences = rows[0] if len(rows) == 3 and "cu_seqlens" not in given else None
        if name in _SCALES:
            return [sequences, *rows[-2:-1]]
        others: Mapping[str, list[Label]] = {
            "k": of_keys,
            "v": of_keys,
            "sinks": rows[:-1],
            "page_table": [sequences, None],
            "key_lengths": [sequences],
            "weight": [CLASSES, None],
            "bias": [CLASSES],
        }
        return [] if name in _WHOLE else others[name]

    def _shares_a_seed(self, label: Label) -> bool:
        given = self._given
        if "seeds" in given:
            return label not in self.of("seeds", given["seeds"].shape)
        return self._draws and "seed" in given

    def _can_cut(self, label: Label, parts: int, evenly: bool) -> bool:
        given, sizes = self._given, self._sizes[label]
        if label != CLASSES:
            # A kernel counts rows from 0, to place them on a diagonal or to draw for them.
            is_placed = has_band(given) or "cu_seqlens" in given
            if given.get("dropout") or is_mean(given) or self._shares_a_seed(label):
                return False
            if (is_placed or "draft" in given) and label == self._rows[-1]:
                return False
            if len(self._rows) > 3 and label in self._rows[:-2] and given.keys() & _SCALES:
                return False
        # Shapes that do not fit must stay whole, for the library to refuse.
        largest = max([size for _, size in sizes])
        is_heads = "k" in given and [label] == self._rows[-2:-1]
        grouped = [size for name, size in sizes if size != largest and is_heads and _is_keys(name)]
        fitting = [name for name, size in sizes if size == largest]
        if len(grouped) + len(fitting) < len(sizes) or not any(e in _OPERANDS for e in fitting):
            return False
        is_even = all(size % parts == 0 for _, size in sizes)
        return is_even or not (evenly or grouped)


def _is_keys(name: str) -> bool:
    return name.removeprefix("grad_") in ("k", "v", *_SCALES)


def _of_scores(kernel: Kernel, given: Given) -> list[Label]:
    if "x" not in given:  # States, of which a merge has a stack.
        return [*range(given["state_max"].ndim - kernel.name.startswith("merge")), CLASSES]
    rank = max([getattr(given.get(name), "ndim", 0) for name in ("x", "k", "v")])
    reduced = reduced_axes(rank, class_dim(kernel.types, given))
    of_reduced = CLASSES if len(reduced) == 1 else None
    return [of_reduced if axis in reduced else axis for axis in range(rank)]


def result_shapes(kernel: Kernel, given: Given, saves: bool) -> dict[str, Sequence[Any]]:
    return {
        name: given[each.like or kernel.first].shape if each.shape is None else each.shape
        for name, each in kernel.shapes(given, saves).items()
    }


def is_summed(result: str, arguments: Container[str]) -> bool:
    """Over the devices already, as a gradient is that the forward pass has kept."""
    return result.replace("grad_", "kept_") in arguments


def is_mean(given: Given) -> bool:
    return "reduction" in given and REDUCTIONS[given["reduction"]] == "mean"


def as_sum(given: Given) -> Given:
    """Sums of a loss add up over devices, and so do their denominators."""
    return given | {"reduction": REDUCTIONS.index("sum")}


def denominator(given: Given, total: Any, take: Callable[[Any, Any], Any]) -> Any:
    """Of a mean loss, in the type of its `total`. `take` indexes a vector."""
    target, xp = given.get("target"), namespace(total)
    if target is None:
        rows = given["x"].shape[:-1]
        if "counted" not in given:
            return xp.full_like(total, math.prod(rows))
        return cast(xp.broadcast_to(given["counted"], rows).sum(), total.dtype)
    if "float" in type_name(target.dtype):
        shape = list(target.shape)
        del shape[given.get("dim", -1)]
        return xp.full_like(total, math.prod(shape))
    counted = target != given["ignore_index"]
    if "class_weight" not in given:
        return cast(counted.sum(), total.dtype)
    weights = cast(given["class_weight"], total.dtype)
    return xp.where(counted, take(weights, target.clip(0, len(weights) - 1)), 0).sum()
