"""The backward pass on a GPU, in which blocks of keys take turns to add to the gradient of q."""

import pytest

import softfuse as sf

torch = pytest.importorskip("torch")

from unfused import assert_accurate, heads  # noqa: E402

# Keeps a multiprocessor from any block of attention, until it is told to stop or tires of waiting.
HOG = """
extern "C" __global__ void hog(volatile int* flags, long long most_cycles) {
  atomicAdd((int*)flags + 1, 1);
  const long long start = clock64();
  while (flags[0] == 0 && clock64() - start < most_cycles) {}
  if (flags[0] == 0) flags[2] = 1;
}
"""


def gradients(operands, **options):
    out = sf.attention(*operands, **options)
    return torch.autograd.grad(out, operands, out.detach())


def stripes(m, n):
    """Each tile of rows sees other blocks of keys, so that a block's turn follows another's."""
    rows, keys = torch.arange(m, device="cuda") // 64, torch.arange(n, device="cuda") // 128
    return (3 * rows[:, None] + keys) % 5 < 2


def packed(m, n):
    return {"cu_seqlens": torch.tensor([0, 5, m // 3, m // 3, m - 70], device="cuda")}


OPTIONS = {
    "plain": lambda m, n: {},
    "causal": lambda m, n: {"causal": True},
    "window": lambda m, n: {"window": (200, 300)},
    "stripes": lambda m, n: {"mask": stripes(m, n)},
    "packed": packed,
}


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("name", OPTIONS)
def test_more_work_tiles_than_blocks_give_the_same_bits_every_time(cuda, size, name):
    n = 1100
    operands = heads("cuda", torch.bfloat16, n, n, size, None, (70,), (35,))
    options = OPTIONS[name](n, n)
    assert_accurate("attention", *operands, **options)
    first = gradients(operands, **options)
    for _ in range(3):
        assert all(map(torch.equal, gradients(operands, **options), first))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("name", ["causal", "stripes", "packed"])
def test_dropout_keeps_step_with_tiles_that_are_skipped(cuda, size, name):
    n = 700
    operands = heads("cuda", torch.bfloat16, n, n, size, None, (50,), (25,))
    assert_accurate("attention", *operands, dropout=0.4, seed=5, **OPTIONS[name](n, n))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [*((torch.float16, size) for size in (64, 128, 256)), (torch.float32, 72), (torch.float64, 40)],
)
def test_few_rows_take_their_terms_in_several_accumulators(cuda, dtype, size):
    operands = heads("cuda", dtype, 300, 9000, size)
    assert_accurate("attention", *operands)
    assert_accurate("attention", *operands, mask=stripes(300, 9000))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("name", ["plain", "stripes"])
def test_a_block_of_keys_visits_more_tiles_than_it_lists_at_once(cuda, size, name):
    m, n = 2200, 200
    operands = heads("cuda", torch.bfloat16, m, n, size, None, (66, 4), (66, 1))
    assert_accurate("attention", *operands, **OPTIONS[name](m, n))


@pytest.mark.parametrize("name", ["causal", "stripes"])
def test_it_ends_while_another_stream_holds_most_of_the_gpu(cuda, name):
    n = 2048
    operands = heads("cuda", torch.bfloat16, n, n, 128, None, (12,))
    options = OPTIONS[name](n, n)
    hog = cuda.cupy.RawKernel(HOG, "hog")
    hog_bytes = cuda.cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    hog.max_dynamic_shared_size_bytes = hog_bytes
    blocks = torch.cuda.get_device_properties(0).multi_processor_count - 3
    flags = torch.zeros(3, dtype=torch.int32, device="cuda")

    def step():
        while flags[1].item() < blocks:
            pass
        found = gradients(operands, **options)
        flags[0].fill_(1)
        return found

    with torch.cuda.stream(torch.cuda.Stream()):
        # Loading a kernel for the first time would wait for the hog.
        torch.cuda.synchronize()
        flags.fill_(blocks)
        expected = step()
        flags.zero_()
        torch.cuda.synchronize()
        with cuda.cupy.cuda.Stream(non_blocking=True):
            hog((blocks,), (32,), (flags.data_ptr(), 60 * 10**9), shared_mem=hog_bytes)
        found = step()
    torch.cuda.synchronize()
    assert flags[2].item() == 0
    assert all(map(torch.equal, found, expected))
