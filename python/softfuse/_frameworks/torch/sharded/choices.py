"""Top-k and sampling on one rank's slice of the classes. Only a few numbers of each row travel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse._decomposition import as_keywords
from softfuse._frameworks.torch import kernels
from softfuse._frameworks.torch.sharded.exchange import Exchange
from softfuse._operator import OPERATORS, Given, Operator
from softfuse._scores import NAMES
from softfuse._steps import Rows, allowed_mask, per_row

Call = Callable[..., Sequence[Any]]  # (an operation's name, its kernel's arguments)

_LONGEST_LIST = 1024  # For a top-k whose candidates all ranks get.
_DIGIT_BITS = 8
_OTHER_STREAM = 2**62  # Added to a position, for the choice of a rank.
_OF_A_DRAW = ("top_k", "top_p", "min_p", "seed", "position")


class Slice:
    """A rank's values as they are ranked, and the score options that remain to be applied."""

    def __init__(
        self, x: Tensor, options: Given, exchange: Exchange, local: Call, whole: Call
    ) -> None:
        """`local` calls an operation on this rank alone, and `whole` on all ranks' slices."""
        self.exchange, self.local, self.whole = exchange, local, whole
        self.start, self.total = options["piece"]
        self.classes = torch.arange(self.start, self.start + x.shape[-1], device=x.device)
        score = {name: options[name] for name in NAMES if name in options}
        score["mask"] = allowed_mask(options.get("allowed"), self.classes, score.get("mask"))
        self.rest = _named({"temperature": score.pop("temperature", 1.0)})
        scale, softcap = score.pop("scale", 1.0), score.pop("softcap", None)
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        if score["mask"] is not None and score["mask"].is_floating_point():
            wide = torch.promote_types(self.dtype, score["mask"].dtype)
            x = x.to(wide if scale == 1 and softcap is None else torch.float64)
            rows = Rows(x, scale=scale, softcap=softcap, **score)
        else:
            rows = Rows(x, scale=(scale > 0) - (scale < 0), **score)
            self.rest |= {"scale": abs(scale) or 1.0} | ({"softcap": softcap} if softcap else {})
        self.ranked, self.visible = rows.scores, rows.keep

    def best(self, k: int) -> tuple[Tensor, Given]:
        """Each rank's best k: their classes, and a row of them for a kernel. Ties stay in order."""
        ranked, count = self.ranked.detach(), min(k, len(self.classes))
        masking = {} if self.visible is None else {"mask": self.visible}
        own = self.local("softmax_topk", {"x": ranked, "k": count} | masking)[1]
        visible = torch.ones_like(own) if self.visible is None else self.visible.gather(-1, own)
        lists = torch.stack([each.double() for each in (ranked.gather(-1, own), visible, own)])
        lists[2] += self.start
        padding = lists.new_tensor([-math.inf, 0, math.inf]).view(3, *[1] * own.ndim)
        padding = padding.expand(*lists.shape[:-1], k - count)
        every = self.exchange.gather(torch.cat([lists, padding], -1)).flatten(-2)
        values, visible, classes = every.gather(-1, every[2].argsort().expand_as(every))
        return classes.long(), {"x": values.to(ranked.dtype), "mask": visible != 0}

    def log_softmax(self, kept: Tensor | None = None) -> Tensor:
        given = {"x": self.ranked, "dim": -1, "piece": [self.start, self.total]} | self.rest
        mask = self.visible if kept is None else kept
        given |= {} if mask is None else {"mask": mask}
        wide = torch.promote_types(self.ranked.dtype, self.dtype)
        logs: Tensor = self.whole("log_softmax", given | {"dtype": str(wide).rpartition(".")[2]})[0]
        return logs

    def take(self, entries: Tensor, classes: Tensor) -> Tensor:
        """From the ranks that have those classes."""
        places = classes - self.start
        is_own = (places >= 0) & (places < len(self.classes))
        padded = torch.nn.functional.pad(entries, (0, 1))
        taken: Tensor = _Sum.apply(
            padded.gather(-1, places.where(is_own, len(self.classes))), self.exchange
        )
        return taken

    def top(self, k: int) -> Tensor:
        classes, row = self.best(k)
        return classes.gather(-1, self.local("softmax_topk", row | {"k": k})[1])


class _Sum(torch.autograd.Function):
    """Every rank has the result, and its whole gradient."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, exchange: Exchange) -> Tensor:
        return exchange.add_up(terms.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def check(operator: Operator, given: Given) -> None:
    """By a call on none of the classes, since the steps below hand some arguments to no kernel."""
    x, (_, total) = given["x"], given["piece"]
    if (words := given.get("allowed")) is not None and words.shape[-1:] != (-(-total // 32),):
        raise ValueError(
            f"sample: allowed has shape {tuple(words.shape)}; expected {-(-total // 32)} words "
            "for each row, for the classes of all ranks"
        )
    own = {name: each for name, each in given.items() if name not in ("allowed", "mask")}
    none = {name: 0 for name in ("k", "top") if name in given}
    kernels.compute(operator.forward, own | none | {"x": x[..., :0]})


def softmax_topk(given: Given, *ranks: Any) -> list[Tensor]:
    options = as_keywords(OPERATORS["softmax_topk"], given)
    own = Slice(given["x"], options, *ranks)
    indices = own.top(given["k"])
    logs = own.take(own.log_softmax(), indices)
    if given.get("renormalize") and given["k"] > 0:
        masking = {} if own.visible is None else {"mask": logs != -math.inf}
        logs = own.local("log_softmax", {"x": logs, "dim": -1} | masking)[0]
    return [(logs if given.get("log") else logs.exp()).to(own.dtype), indices]


@torch.no_grad()
def sample(given: Given, exchange: Exchange, *calls: Call) -> list[Tensor]:
    x = given["x"]
    if "seeds" in given:  # Each rank may have drawn its own.
        given = given | {"seeds": exchange.gather(given["seeds"].unsqueeze(-1))[..., 0, 0]}
    options = as_keywords(OPERATORS["sample"], given)
    own = Slice(x, options, exchange, *calls)
    temperature = options.get("temperature", 1.0)
    k, of = options.get("top_k"), options.get("logprobs")
    draw = _named({name: options[name] for name in _OF_A_DRAW if name in options})
    has_list = isinstance(k, int) and 0 < k <= min(_LONGEST_LIST, own.total - 1)
    has_list &= not (options.get("joint") and "top_p" in options)
    if has_list:
        classes, row = own.best(options["top_k"])
        draw |= own.rest | {"piece": [0, max(own.total, classes.shape[-1])]}
        place = own.local("sample", row | draw)[0].unsqueeze(-1)
        tokens = classes.gather(-1, place.clamp_min(0)).where(place >= 0, -1)[..., 0]
        if of is None:
            return [tokens]

    is_greedy = (
        x.new_full((), temperature == 0, dtype=torch.bool)
        if isinstance(temperature, float)
        else temperature == 0
    )
    own.rest |= _named({"temperature": temperature + (temperature == 0)})
    logs = own.log_softmax() if of or options.keys() & {"top_k", "top_p", "min_p"} else None
    kept = None if logs is None else _kept(own, logs, options, is_greedy)
    if not has_list:
        tokens = _draw(own, kept, options, is_greedy)
    if of is None:
        return [tokens]
    if of == "raw":
        own = Slice(x, {name: options.get(name) for name in ("piece", "allowed")}, exchange, *calls)
    logs = own.log_softmax(kept if of == "filtered" else None)
    return [tokens, *_report(own, logs, tokens.unsqueeze(-1), options.get("top", 0))]


def _named(values: Given) -> Given:
    """For a kernel, where an array has a name of its own."""
    return {name + "s" * isinstance(each, Tensor): each for name, each in values.items()}


def _draw(own: Slice, kept: Tensor | None, options: Given, is_greedy: Tensor) -> Tensor:
    """Each rank draws from its slice, and a second draw chooses a rank by its mass."""
    row = {"x": own.ranked} | ({} if kept is None else {"mask": kept})
    greedy = {"temperatures": is_greedy.logical_not().float()}
    stream = {name: options[name] for name in ("seed", "position") if name in options}
    hot = own.rest | _named({"temperature": options.get("temperature", 1.0)})
    token = own.local("sample", row | hot | _named({"seed": 0} | stream))[0]
    largest, total = own.local("softmax_state", row | own.rest | {"dim": -1})
    best = torch.nn.functional.pad(own.ranked, (0, 1), value=-math.inf).amax(-1)
    numbers = torch.stack([each.double() for each in (token + own.start, largest, total, best)], -1)
    tokens, largest, total, best = own.exchange.gather(numbers).unbind(-1)
    logs = largest - largest.amax(-1, keepdim=True) + total.log()
    stream["position"] = _OTHER_STREAM + (
        p.long() if isinstance(p := stream["position"], Tensor) else p
    )
    choice = {"x": best.where(per_row(is_greedy), logs)} | greedy | _named({"seed": 0} | stream)
    rank = own.local("sample", choice)[0].unsqueeze(-1)
    return tokens.gather(-1, rank.clamp_min(0)).long().where(rank >= 0, -1)[..., 0]


def _kept(own: Slice, logs: Tensor, options: Given, is_greedy: Tensor) -> Tensor:
    """A NaN is kept, for the draw to find."""
    visible = kept = own.ranked != -math.inf
    if "min_p" in options:
        padded = torch.nn.functional.pad(logs, (0, 1), value=-math.inf)
        top = own.exchange.gather(padded.amax(-1, keepdim=True)).amax(-2)
        kept = kept & ~((logs - top).exp() < per_row(options["min_p"]))
    k = options.get("top_k", 0) + torch.zeros_like(is_greedy, dtype=torch.int64)
    if "top_k" in options or options.get("logprobs") == "filtered":
        k = per_row(k.where(k > 0, own.total).where(~is_greedy, 1))
        kept = kept & _prefix(own, kept.long(), k)
    if "top_p" in options:
        share = per_row(options["top_p"] + torch.zeros_like(is_greedy, dtype=torch.float64))
        masses = (logs.double().exp().nan_to_num() * 2.0**62).long()
        masses = masses * (visible if options.get("joint") else kept)
        whole = own.exchange.add_up(masses.sum(-1, keepdim=True))
        goal = (whole * share * (1 - torch.finfo(logs.dtype).eps)).long().clamp_min(1)
        kept = kept & (_prefix(own, masses, goal) | (share == 1) | per_row(is_greedy))
    return torch.logical_or(kept, own.ranked.isnan())


def _prefix(own: Slice, amounts: Tensor, goal: Tensor) -> Tensor:
    """The shortest prefix of the ranking whose amounts reach the goal, found digit by digit."""
    kept, is_open = (
        torch.zeros_like(amounts, dtype=torch.bool),
        torch.ones_like(amounts, dtype=torch.bool),
    )
    for digits in _digits(own):
        digits = digits.expand_as(amounts)
        histogram = amounts.new_zeros((*amounts.shape[:-1], 1 << _DIGIT_BITS))
        own.exchange.add_up(histogram.scatter_add_(-1, digits, amounts * is_open))
        is_short = histogram.cumsum(-1) < goal
        goal = goal - (histogram * is_short).sum(-1, keepdim=True)
        crossing = is_short.sum(-1, keepdim=True)
        kept |= is_open & (digits < crossing)
        is_open &= digits == crossing
    return kept | is_open


def _digits(own: Slice) -> Iterator[Tensor]:
    """Of a number that grows with an entry's rank: its value's bits, and then its class."""
    ranked = own.ranked + 0  # Makes -0 tie with 0.
    width = 8 * ranked.itemsize
    bits = ranked.view(getattr(torch, f"int{width}")).long()
    keys = torch.where(bits < 0, bits, bits ^ (2 ** (width - 1) - 1))
    for numbers, size in ((keys, width), (own.classes, own.total.bit_length())):
        for shift in reversed(range(0, size, _DIGIT_BITS)):
            yield numbers >> shift & (1 << _DIGIT_BITS) - 1


def _report(own: Slice, logs: Tensor, tokens: Tensor, top: int) -> list[Tensor]:
    value = own.take(own.ranked.to(logs.dtype), tokens)
    is_counted = (own.ranked >= value) & (logs > -math.inf) & (tokens >= 0)
    logprobs = own.take(logs, tokens).where(tokens >= 0, math.nan)[..., 0].to(own.dtype)
    results = [logprobs, own.exchange.add_up(is_counted.sum(-1))]
    if top:
        indices = own.top(top)
        results += [own.take(logs, indices).to(own.dtype), indices]
    return results
