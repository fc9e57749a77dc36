"""Apply an operation to .npy, .npz, .safetensors or torch.save files.

FILE:KEY picks one array of a file, or names the output's. An output archive keeps its other
arrays. Files may be larger than memory.
"""

import argparse
import re
from collections.abc import Callable
from typing import NamedTuple

from softfuse._errors import CommandError
from softfuse.cli import outputs, run_linear, run_losses, run_products, run_rows, score_flags
from softfuse.cli.array_types import FLOATS
from softfuse.cli.locations import Location
from softfuse.cli.locking import locked
from softfuse.cli.write_arrays import check_output


class _Inputs(NamedTuple):
    numbers: tuple[int, ...] | None  # None for any.
    description: str = ""


class _Operation(NamedTuple):
    run: Callable[[argparse.Namespace], None]
    inputs: _Inputs
    flags: tuple[str, ...] = ()


_ONE = _Inputs((1,), "one input")
_WITH_TARGET = _Inputs((2,), "two inputs, logits and a target")
_WITH_VALUES = _Inputs((2,), "two inputs, A and V")
_HEADS = _Inputs((3,), "three inputs, Q, K and V")
_LAYER = _Inputs((2, 3), "two or three inputs, X, WEIGHT and perhaps BIAS")
_LAYER_WITH_TARGET = _Inputs((3, 4), "three or four inputs, X, WEIGHT, TARGET and perhaps BIAS")
_ANY = _Inputs(None)
_SCORE_FLAGS = score_flags.NAMES
_ROW_FLAGS = ("dim", *_SCORE_FLAGS)
_PRODUCT_FLAGS = (*_SCORE_FLAGS, "tf32", "return_state")
_TOPK_FLAGS = ("k", "log", "renormalize")
_LAYER_FLAGS = (*_SCORE_FLAGS, "residual", "transposed", "tf32")
_LOSS_FLAGS = (*run_losses.LOSS_FLAGS, "class_weight")
_TOKEN_FLAGS = ("ignore_index", "entropy")
_LINEAR_LOSS_FLAGS = (*_SCORE_FLAGS, "transposed", "tf32", "max_workspace")
_OPERATIONS = {
    "softmax": _Operation(run_rows.on_rows, _ONE, (*_ROW_FLAGS, "state", "dtype")),
    "log_softmax": _Operation(run_rows.on_rows, _ONE, (*_ROW_FLAGS, "state", "dtype")),
    "logsumexp": _Operation(run_rows.on_rows, _ONE, (*_ROW_FLAGS, "keepdim")),
    "softmax_state": _Operation(run_rows.on_rows, _ONE, _ROW_FLAGS),
    "merge_states": _Operation(run_rows.merge_states, _ANY),
    "softmax_topk": _Operation(run_rows.softmax_topk, _ONE, (*_SCORE_FLAGS, *_TOPK_FLAGS)),
    "cross_entropy": _Operation(run_rows.loss, _WITH_TARGET, (*_ROW_FLAGS, *_LOSS_FLAGS)),
    "token_logprobs": _Operation(run_rows.loss, _WITH_TARGET, (*_SCORE_FLAGS, *_TOKEN_FLAGS)),
    "softmax_matmul": _Operation(run_products.softmax_matmul, _WITH_VALUES, _PRODUCT_FLAGS),
    "attention": _Operation(run_products.attention, _HEADS, (*_PRODUCT_FLAGS, "sinks")),
    "merge_outputs": _Operation(run_products.merge_outputs, _ANY),
    "linear_softmax": _Operation(run_linear.on_layer, _LAYER, (*_LAYER_FLAGS, "dtype")),
    "linear_log_softmax": _Operation(run_linear.on_layer, _LAYER, (*_LAYER_FLAGS, "dtype")),
    "linear_softmax_topk": _Operation(run_linear.on_layer, _LAYER, (*_LAYER_FLAGS, *_TOPK_FLAGS)),
    "linear_cross_entropy": _Operation(
        run_linear.loss, _LAYER_WITH_TARGET, (*_LINEAR_LOSS_FLAGS, *_LOSS_FLAGS)
    ),
    "linear_token_logprobs": _Operation(
        run_linear.loss, _LAYER_WITH_TARGET, (*_LINEAR_LOSS_FLAGS, *_TOKEN_FLAGS)
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would take the values in `--dim -2,-1` and `--scale -1e-3` for flags.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument
    add("operation", metavar="OP", choices=_OPERATIONS, help=", ".join(_OPERATIONS))
    add("inputs", metavar="INPUT", nargs="+", type=Location.parse, help="FILE or FILE:KEY")
    add("-o", "--output", required=True, type=Location.parse, help="FILE or FILE:KEY")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--dim", "--axis", help="an axis, axes with commas between, or all (default: -1)")
    add("--keepdim", "--keepdims", action="store_true", default=None, help="keep reduced axes")
    score_flags.add_arguments(parser)
    add("--state", metavar="FILE", type=Location.parse, help="the state of the whole rows")
    add("--dtype", choices=FLOATS, help="the result's type (default: the input's)")
    add("-k", "--k", type=int, help="how many entries top-k chooses")
    add("--log", action="store_true", default=None, help="give log-probabilities")
    add("--renormalize", action="store_true", default=None, help="over the chosen entries")
    add("--entropy", action="store_true", default=None, help="also give each row's entropy")
    add("--ignore-index", type=int, help="the target of rows that do not count (default: -100)")
    add("--reduction", choices=("none", "sum", "mean"), help="of the losses (default: mean)")
    add("--label-smoothing", type=float, help="the share that is spread over all classes")
    add("--z-loss", type=float, help="the weight of logsumexp squared")
    add("--class-weight", metavar="FILE", type=Location.parse, help="one for each class")
    add("--residual", metavar="FILE", type=Location.parse, help="added to a linear layer's logits")
    add("--sinks", metavar="FILE", type=Location.parse, help="one more score for each head")
    add("--transposed", action="store_true", default=None, help="WEIGHT is (features, classes)")
    add("--tf32", action="store_true", default=None, help="lets a float32 product use TF32")
    add("--max-workspace", metavar="MIB", type=int, help="bounds a linear loss's scratch memory")
    add("--return-state", action="store_true", default=None, help="also give each row's state")


def execute(arguments: argparse.Namespace) -> None:
    _check_request(arguments)
    outputs.check_format(arguments)
    check_output(arguments.output)
    with locked(arguments.output.path):  # From before the first read, since it may be an input.
        outputs.protect_other_arrays(arguments)
        _OPERATIONS[arguments.operation].run(arguments)


def _check_request(arguments: argparse.Namespace) -> None:
    _, inputs, flags = _OPERATIONS[arguments.operation]
    for flag in sorted({flag for each in _OPERATIONS.values() for flag in each.flags} - {*flags}):
        if getattr(arguments, flag) is not None:
            takers = ", ".join(name for name, each in _OPERATIONS.items() if flag in each.flags)
            raise CommandError(
                f"--{flag.replace('_', '-')} does not apply to {arguments.operation}; "
                f"it is for {takers}"
            )
    if inputs.numbers and (count := len(arguments.inputs)) not in inputs.numbers:
        raise CommandError(f"{arguments.operation} takes {inputs.description}; got {count}")
