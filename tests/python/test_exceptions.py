"""Running out of memory, and signals, raise what they would anywhere else."""

import gc
import signal

import numpy as np
import pytest

import softfuse as sf
from backends import require_gpu

torch = pytest.importorskip("torch")

ROWS = 2**46  # Their losses are scratch memory that no machine has.


def test_a_workspace_beyond_the_hosts_memory():
    for x in (np.broadcast_to(np.float32(0), (ROWS, 2)), torch.zeros(()).expand(ROWS, 2)):
        with pytest.raises(MemoryError):
            sf.cross_entropy(x, x)


def test_a_workspace_beyond_the_gpus_memory():
    require_gpu()
    cupy = pytest.importorskip("cupy")
    x = torch.zeros((), device="cuda").expand(ROWS, 2)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        sf.cross_entropy(x, x)
    x = cupy.broadcast_to(cupy.zeros((), np.float32), (ROWS, 2))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        sf.cross_entropy(x, x)


class ShutdownError(Exception):
    pass


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), ShutdownError()], ids=repr)
def test_what_a_signals_handler_raises_comes_through(best_device, error):
    def handle(*_):
        raise error

    def call_until_interrupted(x, target):
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        for _ in range(10_000):
            sf.softmax(x)
            sf.cross_entropy(x, target)

    x = torch.zeros(4, 3000, device=best_device)
    target = torch.zeros(4, dtype=torch.int64, device=best_device)
    former = signal.signal(signal.SIGALRM, handle)
    gc.disable()  # Python drops what is raised in the collector's callbacks, and JAX has one.
    try:
        for arrays in ((x, target), (x.cpu().numpy(), target.cpu().numpy())):
            sf.cross_entropy(*arrays)
            for _ in range(100):
                with pytest.raises(type(error)) as raised:
                    call_until_interrupted(*arrays)
                assert raised.value is error
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, former)
