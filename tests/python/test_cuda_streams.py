"""Streams, graphs, devices and memory on CUDA."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import softfuse as sf
from backends import gpu_bytes, reset_peak_gpu_memory

torch = pytest.importorskip("torch")

# One for each kernel: short, block, cluster, streamed, cooperative, and strided in several passes.
CASES = [
    ((64, 100), 1),
    ((64, 4096), 1),
    ((64, 128_256), 1),
    ((1, 500_000), 1),
    ((8, 2**20), 1),
    ((5000, 64), 0),
]
BUSY_CYCLES = 20_000_000


@pytest.mark.parametrize(("shape", "dim"), CASES)
def test_work_is_ordered_on_a_side_stream(cuda, shape, dim):
    source = torch.randn(shape, device="cuda")
    expected = sf.softmax(source, dim)
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        x.copy_(source)
        assert torch.equal(sf.softmax(x, dim), expected)


def test_cupys_current_stream_is_used(cuda):
    cupy = cuda.cupy
    x = cupy.zeros((1, 128_256), "float32")
    source = cupy.arange(x.size, dtype="float32").reshape(x.shape)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10 * BUSY_CYCLES)
        x[...] = source
        state = sf.softmax_state(x)
        assert state.max.get() == x.size - 1


@pytest.mark.parametrize(("shape", "dim"), CASES)
def test_a_graph_replays_on_new_input(cuda, shape, dim):
    x = torch.zeros(shape, device="cuda")

    def work():
        state = sf.merge_states(sf.softmax_state(piece, dim) for piece in x.chunk(3, dim))
        return sf.softmax(x, dim), state.logsumexp

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, work()))


def test_threads_on_their_own_streams(cuda):
    inputs = [(torch.randn(shape, device="cuda"), dim) for shape, dim in CASES]
    expected = [sf.softmax(x, dim) for x, dim in inputs]
    torch.cuda.synchronize()

    def agrees(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [sf.softmax(x, dim) for x, dim in inputs * 3]
            return all(map(torch.equal, results, expected * 3))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(8)))


def product_step(a, v):
    leaves = [each.detach().requires_grad_() for each in (a, v)]
    out = sf.softmax_matmul(*leaves)
    return out, *torch.autograd.grad(out, leaves, out)


def layer_step(x, weight):
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    out = sf.linear_softmax(*leaves, scale=0.1)
    return out, *sf.linear_softmax_topk(x, weight, 5), *torch.autograd.grad(out, leaves, out)


def attention_step(q, k):
    leaves = [each.detach().requires_grad_() for each in (q, k)]
    out = sf.attention(*leaves, leaves[1], causal=True)
    return out, *torch.autograd.grad(out, leaves, out)


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (product_step, [(2, 256, 512), (512, 128)]),
        (product_step, [(1, 1, 40_000), (40_000, 128)]),
        (layer_step, [(512, 256), (1000, 256)]),
        (layer_step, [(1, 256), (40_001, 256)]),
        (attention_step, [(64, 512, 64), (16, 512, 64)]),
    ],
)
def test_a_product_replays_from_a_graph_and_runs_on_other_threads(cuda, step, shapes):
    left, right = (torch.zeros(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes)
    right.normal_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(left, right)
    for _ in range(2):
        left.normal_()
        graph.replay()
    torch.cuda.synchronize()

    def agrees(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(map(torch.equal, step(left, right), captured))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(8)))


def test_a_product_keeps_no_probabilities(cuda):
    for size in (2048, 16_384):
        a = torch.zeros(size, size, device="cuda", dtype=torch.bfloat16)
        v = a[:, :64].contiguous()
        reset_peak_gpu_memory()
        results = product_step(a, v)
        assert gpu_bytes("peak") - gpu_bytes("current") < 64 * 2**20
        del results


def test_arrays_on_two_devices_are_refused(cuda):
    with pytest.raises(ValueError, match="softmax: temperature is on cpu; expected cuda:0"):
        sf.softmax(torch.zeros(2, 3, device="cuda"), temperature=torch.ones(2))
