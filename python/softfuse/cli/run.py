"""Apply an operation to .npy, .npz, .safetensors or torch.save files.

FILE:KEY picks one array of a file, or names the output's. An output archive keeps its other
arrays. Files may be larger than memory.
"""

import argparse
import re

from softfuse._errors import CommandError
from softfuse.bench.operations import FUNCTIONS, Operation
from softfuse.cli import merges, outputs, products, rows, sample_flags, score_flags, whole_rows
from softfuse.cli.array_types import FLOATS
from softfuse.cli.locations import Location
from softfuse.cli.locking import locked

_MERGES = {"merge_states": merges.merge_states, "merge_outputs": merges.merge_outputs}
_NAMES = [*FUNCTIONS, *_MERGES]
_NUMBERS = ("no", "one", "two", "three", "four", "five")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse would take the values in `--dim -2,-1` and `--scale -1e-3` for flags.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument
    add("operation", metavar="OP", choices=_NAMES, help=", ".join(_NAMES))
    add("inputs", metavar="INPUT", nargs="+", type=Location.parse, help="FILE or FILE:KEY")
    add("-o", "--output", required=True, type=Location.parse, help="FILE or FILE:KEY")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    # Each of the others applies to the functions that have an argument of its name.
    add("--dim", "--axis", help="an axis, axes with commas between, or all (default: -1)")
    add("--keepdim", "--keepdims", action="store_true", default=None, help="keep reduced axes")
    score_flags.add_arguments(parser)
    sample_flags.add_arguments(parser)
    add("--state", metavar="FILE", type=Location.parse, help="the state of the whole rows")
    add("--dtype", choices=FLOATS, help="the result's type (default: the input's)")
    add("-k", "--k", type=int, help="how many entries top-k chooses")
    add("--log", action="store_true", default=None, help="give log-probabilities")
    add("--renormalize", action="store_true", default=None, help="over the chosen entries")
    add("--entropy", action="store_true", default=None, help="also give each row's entropy")
    add("--predictions", action="store_true", default=None, help="also give each row's argmax")
    add("--beta", type=float, help="the teacher's share of a divergence's mixture (default: 0)")
    add("--counted", metavar="FILE", type=Location.parse, help="booleans: the rows that count")
    add("--teacher-bias", metavar="FILE", type=Location.parse, help="for linear_divergence")
    add("--teacher-scale", type=float, help="likewise")
    add("--teacher-softcap", type=float, help="likewise")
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
    _check_flags(arguments)
    if operation := FUNCTIONS.get(arguments.operation):
        _check_inputs(operation, len(arguments.inputs))
    outputs.check_output(arguments)
    arguments.scratch = arguments.output.path.parent  # Where large inputs are unpacked.
    with locked(arguments.output.path):  # From before the first read, since it may be an input.
        outputs.protect_other_arrays(arguments)
        if operation is None:
            _MERGES[arguments.operation](arguments)
        else:
            way = (
                products if operation.is_product else rows if operation.takes_pieces else whole_rows
            )
            way.run(arguments, operation)


def _flags_of(operation: Operation) -> set[str]:
    flags = {*operation.parameters, *score_flags.NAMES, *["transposed"] * operation.is_linear}
    flags -= set() if operation.draws else {"seed"}  # There is no dropout here.
    return flags if operation.any_axis else flags - {"dim"}


def _check_flags(arguments: argparse.Namespace) -> None:
    for flag, value in sorted(vars(arguments).items()):
        takers = [name for name, each in FUNCTIONS.items() if flag in _flags_of(each)]
        if value is not None and takers and arguments.operation not in takers:
            raise CommandError(
                f"--{flag.replace('_', '-')} does not apply to {arguments.operation}; "
                f"it is for {', '.join(takers)}"
            )


def _check_inputs(operation: Operation, count: int) -> None:
    names = [name.upper() for name in operation.inputs]
    counts = [len(names)]
    if operation.parameters[operation.inputs[-1]].default is None:
        names[-1], counts = f"perhaps {names[-1]}", [len(names) - 1, len(names)]
    if count not in counts:
        expected = " or ".join(_NUMBERS[each] for each in counts)
        listed = f"s, {', '.join(names[:-1])} and {names[-1]}" * (len(names) > 1)
        raise CommandError(f"{operation.name} takes {expected} input{listed}; got {count}")
