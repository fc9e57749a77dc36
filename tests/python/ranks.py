"""Real processes in one group on this machine, which run the functions that they are sent."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import torch
from torch import distributed as dist

import softfuse as sf

_PATIENCE = 120


def _serve(rank, size, backend, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    sf.set_num_threads(1)
    dist.init_process_group(
        backend, f"file://{store}", timedelta(seconds=_PATIENCE), world_size=size, rank=rank
    )
    device = torch.device("cuda" if backend == "nccl" else "cpu")
    for function, arguments in iter(pipe.recv, None):
        try:
            function(device, *arguments)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            pipe.send(None)
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, backend, directory):
        self.size, self._backend, self._directory = size, backend, directory
        self._workers, self._starts = [], 0

    def run(self, function, *arguments):
        """Calls `function(device, *arguments)` on every rank, and fails if any does."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, arguments))
        waiting = [pipe for _, pipe in self._workers]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE)
            failure = ready[0].recv() if ready else "the ranks wait for each other"
            if failure:
                self.close(patience=0)  # The others may wait for that one.
                raise AssertionError(failure)
            waiting.remove(ready[0])

    def close(self, patience=10):
        for _, pipe in self._workers:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process, _ in self._workers:
            process.join(patience)
            process.kill()
        self._workers = []

    def _start(self):
        self._starts += 1
        # CPU ranks share one import of PyTorch, which takes longer than most of their tests.
        context = multiprocessing.get_context("spawn" if self._backend == "nccl" else "forkserver")
        context.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo", "hypothesis"])
        store = self._directory / f"store{self._starts}"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self._backend, store, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            self._workers.append((process, ours))
