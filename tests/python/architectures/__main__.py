"""Runs the sweep over all architectures, or over the classes that are named."""

import collections
import gc
import multiprocessing
import resource
import sys
import time

import torch
import transformers

from architectures import models, sweep

SECONDS = 120
BYTES = 8 << 30


def _child(name, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    pipe.send(sweep.judge(name))


def _judge_apart(name):
    """In a process of its own, since a config that did not shrink can take any time or memory."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_child, args=(name, writer))
    child.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        return sweep.Verdict(sweep.DIFFERS, ["its process crashed, or ran out of time"])
    finally:
        child.join()


def main():
    start = time.monotonic()
    torch.set_num_threads(1)
    sweep.sf.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sweep.judge("LlamaForCausalLM")  # What it imports, the children need not.
    gc.freeze()
    counts = collections.Counter()
    for name in sys.argv[1:] or models.architectures():
        verdict = _judge_apart(name)
        counts[verdict.outcome] += 1
        print(f"{name}: {verdict.outcome}", *verdict.notes, sep="; ", flush=True)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"Transformers {transformers.__version__}: {summary}; {time.monotonic() - start:.0f} s")
    return 1 if counts[sweep.DIFFERS] else 0


sys.exit(main())
