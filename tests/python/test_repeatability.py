"""A row's bits depend on the row alone."""

import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import softfuse as sf
from backends import OPERATIONS, bits, normal
from reference import DTYPES

# Rows that the thread count splits, keeps or reads twice; rows never kept; and the other tiles.
CPU_SCHEDULES = [((1, 1_000_003), 1), ((3, 70_001), 1), ((7, 620_001), 1), ((2, 1_100_003), 1)]
CPU_SCHEDULES += [((500, 300), 1), ((9000, 20), 0)]


def first_row(result):
    return tuple(half[0] for half in result) if isinstance(result, tuple) else result[0]


def test_the_same_call_gives_the_same_bits(backend):
    x = backend.put(normal((64, 4096)))
    assert len({backend.get(sf.softmax(x)).tobytes() for _ in range(100)}) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [2, 5, 10, 32, 33, 200, 1000, 1025, 20_001, 151_936, 700_001])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.9}], ids=["plain", "scored"])
def test_a_row_alone_and_among_others(backend, dtype, length, options):
    row = normal((1, length), dtype)
    # On a GPU, enough rows to change the kernel.
    rows = max(3, (36 * 2**20 if backend.is_cuda else 2**18) // row.nbytes)
    dense = np.empty((rows, length), dtype)
    dense[:] = normal(length, dtype, seed=1)
    padded = np.ones((3, length + 5), dtype)[:, 3:-2]
    dense[0] = padded[0] = row
    for operation in OPERATIONS:
        expected = bits(first_row(backend.call(operation, row, **options)))
        for batch in (dense, padded):
            assert bits(first_row(backend.call(operation, batch, **options))) == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("row_bytes", [1_700_004, 2**22, 2**23 - 4, 12_000_004])
@pytest.mark.parametrize("options", [{}, {"scale": 0.9}], ids=["plain", "scored"])
def test_many_rows_that_each_span_the_gpu(cuda, dtype, row_bytes, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    x = torch.randn(2**27 // row_bytes, row_bytes // dtype.itemsize, dtype=dtype, device="cuda")
    x[1, -1], x[2, 0], x[3, :100_000] = np.nan, np.inf, -np.inf
    for operation in (sf.softmax, sf.log_softmax):
        alone = torch.stack([operation(row, **options) for row in x])
        in_place = x.clone()
        for together in (operation(x, **options), operation(in_place, out=in_place, **options)):
            torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_thread_count(cpu, dtype):
    for shape, dim in CPU_SCHEDULES:
        x = normal(shape, dtype)
        for operation in OPERATIONS:
            results = set()
            for threads in (1, 2, 3, 7):
                sf.set_num_threads(threads)
                results.add(bits(cpu.call(operation, x, dim)))
            assert len(results) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [600, 4100, 1_050_000])
def test_nan_rows_have_the_same_bits_at_any_address(cpu, dtype, length):
    x = np.zeros((3, length), dtype)
    x[0, 1], x[1, -1], x[2] = np.inf, -np.nan, -np.inf
    room = np.empty(x.size + 16, dtype)
    for operation in (sf.softmax, sf.log_softmax):
        outs = (room[start:][: x.size].reshape(x.shape) for start in (0, 1, 3, 7, 12))
        assert len({operation(x, out=out).tobytes() for out in outs}) == 1


def test_calls_from_several_threads():
    inputs = [normal((20, 5000 + i), seed=i) for i in range(8)] * 5
    with ThreadPoolExecutor(8) as pool:
        assert list(map(bits, pool.map(sf.softmax, inputs))) == [
            bits(sf.softmax(x)) for x in inputs
        ]


def test_a_long_call_releases_the_gil():
    sf.set_num_threads(1)
    x = np.broadcast_to(normal(2**20), (2000, 2**20))
    worker = threading.Thread(target=sf.logsumexp, args=(x,))
    turns = 0
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 20


def _exit_if_same(x, expected):
    sys.exit(bits(sf.softmax(x)) != expected)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child():
    sf.set_num_threads(2)
    x = normal((64, 50_000))
    child = multiprocessing.get_context("fork").Process(
        target=_exit_if_same, args=(x, bits(sf.softmax(x))), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_child_that_imports_after_its_parent_used_openmp():
    pytest.importorskip("torch")
    script = """
import os, signal, numpy, torch
torch.set_num_threads(2)
torch.ones(2**22).exp()
if os.fork() == 0:
    signal.alarm(60)
    import softfuse
    softfuse.set_num_threads(2)
    os._exit(int(softfuse.softmax(numpy.zeros((64, 2**14))).sum() != 64))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_floating_point_mode_is_left_alone(cpu):
    cpu.call("softmax", normal((100, 1000), spread=50))
    assert np.finfo(np.float32).tiny / np.float32(4) > 0
