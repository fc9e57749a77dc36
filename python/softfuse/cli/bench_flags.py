"""The flags of `softfuse bench`: the operations that they apply to, and which go together."""

import argparse
import functools
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from softfuse._shapes import FLOAT8_TYPES
from softfuse.bench import patterns
from softfuse.bench.cases import DEFAULT, DTYPES, LAYOUTS, MASKS, REQUESTS, Case
from softfuse.bench.contenders import PEERS
from softfuse.bench.operations import OPERATIONS
from softfuse.cli.replacing import check_writable

_PRODUCTS = [name for name, each in OPERATIONS.items() if each.is_product]
_ATTENTION = [name for name, each in OPERATIONS.items() if each.is_attention]
_LINEAR = [name for name, each in OPERATIONS.items() if each.is_linear]
_HEADS = [name for name, each in OPERATIONS.items() if each.is_head]
_SAMPLING = [name for name, each in OPERATIONS.items() if each.has_filters]
_OPTIONS = ("scale", "softcap", "causal", "window", "mask", "dropout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    several = functools.partial(add, nargs="+", type=_positive, default=[])
    output = functools.partial(add, nargs="?", type=Path, metavar="FILE")
    add("operations", nargs="*", metavar="OP", help=f"{', '.join(OPERATIONS)}; default: all")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", nargs="+", choices=DTYPES, default=["bfloat16", "float32"])
    several("--length", help="row lengths, in large matrices")
    several("--shape", type=_shape, help="shapes such as 64x128256")
    add("--sweep", action="store_true", help="awkward shapes and layouts, in place of the usual")
    add("--seed", type=int, help="with --sweep: draw new sizes, near the listed ones")
    add("--layout", choices=LAYOUTS, help="rows cut from longer ones, or two axes swapped")
    add("--dim", type=int, default=-1, help="the axis of each --shape")
    add("--in-place", action="store_true", help="overwrite each --shape; no peer is timed")
    add("--host-time", action="store_true", help="time the whole Python call, for small shapes")
    width = f"v's last size, where each --shape is the scores' (default: {DEFAULT.width})"
    several("--width", help=width, metavar="D")
    add("--key-heads", type=_positive, help="for attention, where fewer than a --shape's heads")
    add("--page-size", type=_positive, help="for attention: softfuse reads from shuffled pages")
    add("--cache", choices=FLOAT8_TYPES, help="with --page-size: the type of the pages")
    add(
        "--batch-invariant",
        action="store_true",
        help="with --page-size: the same bits in any batch",
    )
    layer = "for the linear operations: rows, features and classes, such as 64x768x50257"
    several("--layer", type=_shape, help=layer)
    features = f"where each --shape or --length is a layer's logits' (default: {DEFAULT.features})"
    several("--features", help=features)
    add("--transposed", action="store_true", help="store a layer's weight as (features, classes)")
    add("--max-workspace", type=_positive, metavar="MIB", help="for softfuse's linear losses")
    ignored = "the share of targets that linear_cross_entropy ignores, as it would prompts"
    add("--ignored", type=float, default=0.0, metavar="SHARE", help=ignored)
    add("--beta", type=float, default=0.0, help="for the divergences; 0.5 is Jensen-Shannon")
    add("--tf32", action="store_true", help="lets every contender's float32 products use TF32")
    add(
        "--scale",
        type=float,
        default=1.0,
        help="for softmax, a product or a linear loss, of a given size",
    )
    add("--softcap", type=_positive, help="likewise")
    add("--causal", action="store_true", help="likewise, but not for a loss")
    window = "with --causal or --mask window: those before the diagonal"
    add("--window", type=_positive, metavar="KEYS", help=window)
    mask = "likewise: a random one, a bias for each head, a boolean pattern, or packed documents"
    add("--mask", choices=MASKS, help=mask)
    add("--dropout", type=float, default=0.0, help="likewise")
    add("-k", "--k", type=_positive, default=DEFAULT.k, help=f"for top-k (default: {DEFAULT.k})")
    requests = "for sampling: the kind of every row, or all kinds mixed"
    add("--requests", nargs="+", choices=[*REQUESTS, "mixed"], default=[], help=requests)
    add("--spread", type=float, help=f"of the logits that are sampled (default: {Case.spread:g})")
    add("--logits", metavar="FILE", help="a .npy matrix, whose rows are sampled in their place")
    several("--threads", help="thread counts on the CPU")
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    output("--json", const="-", help="default: standard output")
    output("--plot", const="bench.png", help="default: bench.png")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a positive integer")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([x×]\d+)*", text):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected sizes such as 64x128256")
    return tuple(_positive(size) for size in re.split("[x×]", text))


def score_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Empty unless one is given."""
    options = {name: getattr(flags, name) for name in _OPTIONS}
    return options if Case("softmax", "", (), **options).has_options else {}


def _taking_options(flags: argparse.Namespace) -> list[str]:
    """A hidden target would have an infinite loss."""
    hides = flags.causal or flags.mask or flags.dropout
    return ["softmax", *_PRODUCTS, *([] if hides else _HEADS)]


def default_operations(flags: argparse.Namespace) -> list[str]:
    """All that the flags and the shapes apply to. If none is left, `mistakes` says why."""
    limits = [
        (flags.max_workspace, _HEADS),
        (flags.ignored, ["linear_cross_entropy"]),
        (flags.beta, [name for name, each in OPERATIONS.items() if each.has_teacher]),
        (flags.key_heads or flags.mask == "packed", _ATTENTION),
        (flags.page_size, ["attention"]),
        (flags.layer or flags.features or flags.transposed, _LINEAR),
        (flags.requests or flags.spread or flags.logits, _SAMPLING),
        (flags.width, _PRODUCTS),
        (flags.tf32, _PRODUCTS + _LINEAR),
        (score_options(flags), _taking_options(flags)),
        (not find_spec("torch"), [n for n in OPERATIONS if not Case(n, "", ()).needs_torch]),
        (any(len(shape) < 2 for shape in flags.shape), OPERATIONS.keys() - _PRODUCTS),
        (flags.dim != -1, [name for name, each in OPERATIONS.items() if each.any_axis]),
    ]
    names = list(OPERATIONS)
    for applies, allowed in limits:
        names = [name for name in names if not applies or name in allowed] or names
    return names


def mistakes(flags: argparse.Namespace) -> Iterator[str]:
    """Finds them before minutes have been spent. Each check assumes that the earlier ones pass."""
    operations, shapes, options = {*flags.operations}, flags.shape, score_options(flags)
    for name in operations - {*OPERATIONS}:
        yield f"the operation is {name!r}; expected one of {', '.join(OPERATIONS)}"
    has_scores = shapes or flags.length
    if not shapes and (flags.in_place or flags.host_time or flags.dim != -1):
        yield "--dim, --in-place and --host-time need a --shape"
    if flags.sweep and (has_scores or flags.layer):
        yield "--sweep has sizes of its own; expected no --shape, --length or --layer"
    if flags.seed is not None and not flags.sweep:
        yield "--seed needs --sweep"
    if flags.layout and not (has_scores or flags.layer):
        yield "--layout needs a --shape, --length or --layer"
    for shape in shapes:
        if not -len(shape) <= flags.dim < len(shape):
            yield f"--dim is {flags.dim}; expected an axis of {shape}"
    if flags.in_place and operations - {"softmax", "log_softmax"}:
        yield "--in-place needs the operation softmax or log_softmax"

    are_square = all(shape[-2:-1] == shape[-1:] for shape in shapes) and not flags.length
    if flags.window and not ((flags.causal or flags.mask == "window") and are_square):
        yield (
            "--window needs --causal or --mask window, and a --shape whose last two sizes are equal"
        )
    if flags.mask in patterns.NAMES and (flags.causal or not are_square):
        yield f"--mask {flags.mask} needs no --causal, and a --shape whose last two sizes are equal"
    if flags.mask == "window" and not flags.window:
        yield "--mask window needs --window"
    has_batch = any(size > 1 for shape in shapes for size in shape[:-3])
    if flags.mask == "packed" and (has_batch or operations - {*_ATTENTION}):
        yield f"--mask packed needs the operation {' or '.join(_ATTENTION)}, and a batch of 1"
    if options and (operations - {*_taking_options(flags)} or not (has_scores or flags.layer)):
        yield (
            "--scale, --softcap, --causal, --mask and --dropout need softmax, softmax_matmul "
            "or attention, and a --shape or --length. The first two also serve a linear loss"
        )
    if options and (flags.in_place or not 0 <= flags.dropout < 1):
        yield "the options of softmax need a --dropout from 0 to under 1, and no --in-place"
    for name in flags.operations:
        if flags.dim != -1 and (options or not OPERATIONS[name].any_axis):
            yield f"--dim is {flags.dim}; this {name} is timed along -1"
        if Case(name, "", (), **options).needs_torch and not find_spec("torch"):
            yield f"timing this {name} needs PyTorch; install it"
        for shape in shapes:
            if name in _PRODUCTS and len(shape) < 2:
                yield f"--shape is {shape[0]}; {name} expects two axes or more"
        if (flags.layer or flags.features or flags.transposed) and name not in _LINEAR:
            yield f"--layer, --features and --transposed are for {', '.join(_LINEAR)}; got {name}"

    if flags.width and operations.isdisjoint(_PRODUCTS):
        yield f"--width needs the operation {' or '.join(_PRODUCTS)}"
    if flags.tf32 and operations.isdisjoint(_PRODUCTS + _LINEAR):
        yield f"--tf32 needs one of the operations {', '.join(_PRODUCTS + _LINEAR)}"
    if flags.max_workspace and operations - {*_HEADS}:
        yield f"--max-workspace needs the operation {' or '.join(_HEADS)}"
    if flags.ignored and operations != {"linear_cross_entropy"}:
        yield "--ignored needs the operation linear_cross_entropy"
    if not 0 <= flags.ignored < 1:
        yield f"--ignored is {flags.ignored:g}; expected a share from 0 to under 1"
    if (flags.requests or flags.spread or flags.logits) and operations - {*_SAMPLING}:
        yield f"--requests, --spread and --logits need the operation {' or '.join(_SAMPLING)}"
    if not 0 <= flags.beta <= 1:
        yield f"--beta is {flags.beta}; expected 0 to 1"
    if (flags.width or flags.features) and not has_scores:
        yield f"--{'width' if flags.width else 'features'} needs a --shape or --length"
    for sizes in flags.layer:
        if len(sizes) < 3:
            yield f"--layer is {'x'.join(map(str, sizes))}; expected ROWSxFEATURESxCLASSES"
    if flags.key_heads and (operations - {*_ATTENTION} or flags.length or not shapes):
        yield f"--key-heads needs the operation {' or '.join(_ATTENTION)}, and a --shape"
    for shape in shapes:
        if flags.key_heads and (len(shape) < 3 or shape[-3] % flags.key_heads):
            yield f"--key-heads is {flags.key_heads}; expected a divisor of the heads in {shape}"
    if size := flags.page_size:
        fit = all(len(shape) == 4 and shape[-1] % size == 0 for shape in shapes)
        if operations != {"attention"} or flags.length or not (shapes and fit):
            yield "--page-size needs the operation attention, and 4-axis shapes of whole pages"
    elif flags.cache or flags.batch_invariant:
        yield "--cache and --batch-invariant need --page-size"

    for path in filter(None, (flags.json, flags.plot)):
        check_writable(path)
    if plot := flags.plot:
        if not find_spec("matplotlib"):
            yield "--plot needs matplotlib; install it"
        from matplotlib.backend_bases import FigureCanvasBase

        formats = FigureCanvasBase.get_supported_filetypes()
        if plot.suffix[1:].lower() not in formats:
            yield f"--plot is {plot}; expected a name that ends in .{', .'.join(formats)}"
        if flags.json and flags.json.resolve() == plot.resolve():
            yield f"--json and --plot both name {plot}; expected two files"
