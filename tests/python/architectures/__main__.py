"""Runs the sweep over all architectures, or over the classes that are named."""

import collections
import multiprocessing
import resource
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch
import transformers

import softfuse as sf
from architectures import models, sweep

SECONDS = 300
BYTES = 10 << 30


def _judge(name):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    signal.alarm(SECONDS)
    return sweep.judge(name)


def _verdicts(names):
    """From another process, since a config that did not shrink can take any time or memory."""
    waiting = collections.deque(names)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            try:
                while waiting:
                    name = waiting.popleft()
                    yield name, worker.submit(_judge, name).result()
            except BrokenProcessPool:
                yield name, sweep.Verdict(sweep.DIFFERS, ["it crashed, or ran out of time"])


def main():
    start = time.monotonic()
    torch.set_num_threads(1)
    sf.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for name, verdict in _verdicts(sys.argv[1:] or models.architectures()):
        counts[verdict.outcome] += 1
        print(f"{name}: {verdict.outcome}", *verdict.notes, sep="; ", flush=True)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    print(f"Transformers {transformers.__version__}: {summary}; {time.monotonic() - start:.0f} s")
    return 1 if counts[sweep.DIFFERS] else 0


sys.exit(main())
