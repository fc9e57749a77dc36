"""The `softfuse` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import softfuse
from softfuse._errors import CommandError
from softfuse.cli import bench, demo, info, run

_INTERRUPTED = 130
_EXPECTED = (CommandError, OSError, TypeError, ValueError, IndexError, MemoryError, RuntimeError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="softfuse", description="Fused and online softmax.")
    parser.add_argument("--version", action="version", version=softfuse.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in (demo, run, bench, info):
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        if module is not info:  # It has none.
            module.add_arguments(command)
        command.set_defaults(execute=module.execute)

    arguments = parser.parse_args(argv)
    try:
        arguments.execute(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has gone. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _EXPECTED as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        print(f"softfuse {arguments.command}: {cause}", file=sys.stderr)
        return 1
    return 0
