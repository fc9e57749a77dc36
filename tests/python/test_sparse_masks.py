"""attention with masks whose blocks are empty, full or partial, which kernels treat differently."""

import numpy as np
import pytest

import softfuse as sf
from backends import normal, sized
from reference import DTYPES

torch = pytest.importorskip("torch")

from unfused import assert_accurate, assert_near, attention_step, heads, randn  # noqa: E402

TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
two_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2))


def in_blocks(*shape):
    """Each block of 64 × 64 is empty, full or random."""
    *batch, m, n = shape
    kinds = (3 * uniform(*batch, -(-m // 64), -(-n // 64))).floor() / 2
    return uniform(*shape) < kinds.repeat_interleave(64, -2).repeat_interleave(64, -1)[..., :m, :n]


def documents(tokens, n):
    return torch.bucketize(tokens, torch.tensor([n // 20, n // 2, n // 2 + 1, 4 * n // 5]))


PATTERNS = {
    "window": lambda q, k, n: (k <= q) & (q - k <= n // 3),
    "document": lambda q, k, n: (k <= q) & (documents(q, n) == documents(k, n)),
    "prefix": lambda q, k, n: (k <= q) | (k < 2 * n // 5),
    # Branches of 70 tokens, which all follow one prompt.
    "tree": lambda q, k, n: (k <= q) & ((k < n // 4) | (q // 70 == k // 70)),
    "padding": lambda q, k, n: (k >= 130) & (k < n - 70) & (q >= 130),
    "random": lambda q, k, n: in_blocks(n, n),
    "nothing": lambda q, k, n: q + k < 0,
    "everything": lambda q, k, n: q + k >= 0,
}


def pattern(name, n, device):
    return PATTERNS[name](torch.arange(n)[:, None], torch.arange(n), n).to(device)


def additive(keep, dtype):
    return torch.zeros_like(keep, dtype=dtype).where(keep, -torch.inf)


def check(*operands, **options):
    assert_accurate("attention", *operands, **options)


@every_type
@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(device, dtype, name):
    for n, size in sized(device, gpu=[(1500, 128), (1040, 64), (333, 256)], cpu=[(523, 16)]):
        operands = heads(device, dtype, n, n, size, None, (2,), (1,))
        keep = pattern(name, n, device)
        check(*operands, mask=keep)
        check(*operands, mask=additive(keep, dtype))


@two_types
@pytest.mark.parametrize("name", ["tree", "random"])
def test_with_other_options(device, dtype, name):
    n = 464
    operands = heads(device, dtype, n, n, 64, None, (2,), (1,))
    keep = pattern(name, n, device)
    temperature = (uniform(2, n) + 0.5).to(device).requires_grad_()
    for options in [
        {"causal": True, "window": (150, 0)},
        {"lengths": torch.tensor([[300], [0]], device=device), "softcap": 5.0},
        {"dropout": 0.25, "seed": 3, "piece": (72, 1000)},
        {"sinks": randn(2, device, seed=9)},
        {"temperature": temperature},
        {"cu_seqlens": torch.tensor([10, 200, 450], device=device), "causal": True},
    ]:
        check(*operands, mask=keep, **options)


@two_types
@pytest.mark.parametrize("n", [320, 331])
@pytest.mark.parametrize("axes", range(16), ids="{:04b}".format)
def test_every_broadcast(device, dtype, n, axes):
    """Also the mask's own gradient, which is not 0 in a full block."""
    whole = (2, 4, 200, n)
    operands = heads(device, dtype, 200, n, 64, None, (2, 4), (2, 2))
    keep = in_blocks(*[size if axes >> 3 - i & 1 else 1 for i, size in enumerate(whole)]).to(device)
    check(*operands, mask=keep.expand(whole) if axes % 3 else keep)
    check(*operands, mask=additive(keep, dtype).requires_grad_(keep.shape[-1] > 1))


@two_types
def test_a_bias_with_holes(device, dtype):
    keep = pattern("random", 400, device)
    bias = randn((2, 400, 400), device, dtype, seed=2, grad=False).where(keep, -torch.inf)
    check(*heads(device, dtype, 400, 400, 128), mask=bias.requires_grad_())


@pytest.mark.parametrize("name", ["window", "random"])
def test_keys_that_are_split_among_work_tiles(device, name):
    m, n = 130, sized(device, gpu=9000, cpu=5001)
    keep = in_blocks(m, n) if name == "random" else (torch.arange(n) - 3000).abs() < 700
    check(*heads(device, torch.bfloat16, m, n, 64, None, (1,)), mask=keep.to(device))


def layouts(mask):
    yield mask
    yield np.ascontiguousarray(mask.mT).mT
    yield mask[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1]
    yield mask.repeat(2, -1)[..., ::2]
    for before, after in [(1, 15), (0, 3)]:
        padding = [(0, 0), (0, 0), (before, after)]
        yield np.pad(mask, padding, constant_values=1)[..., before:-after]


@pytest.mark.parametrize("kind", [np.dtype(bool), *DTYPES], ids=str)
@pytest.mark.parametrize("n", [144, 139])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_one_entry_sets_a_block_apart(backend, kind, n, is_hidden):
    """Each head has one in each block, and between them they have every row and column of it."""
    m, head = 133, np.arange(64)[:, None, None]
    is_odd = (np.arange(m)[:, None] % 64 == head) & (np.arange(n) % 64 == (37 * head + 5) % 64)
    keep = is_odd != is_hidden
    mask = keep if kind == np.bool_ else np.where(keep, -0.0, -np.inf).astype(kind)
    q, k = np.zeros((64, m, 8), np.float32), np.zeros((n, 8), np.float32)
    for each in layouts(mask):
        _, state = backend.call("attention", q, k, k, mask=each, return_state=True)
        np.testing.assert_array_equal(state.sum, keep.sum(-1))


@pytest.mark.parametrize("kind", DTYPES, ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf, -3.0, 2.0**-14])
@pytest.mark.parametrize("others", [0.0, -np.inf])
def test_any_number_counts(backend, kind, value, others):
    mask = np.full((192, 192), others, kind)
    mask[100, 150] = value
    q = np.zeros((192, 8), np.float32)
    _, state = backend.call("attention", q, q, q, mask=mask, return_state=True)
    expected = sf.softmax_state(np.zeros(mask.shape, np.float32), mask=mask)
    np.testing.assert_array_equal(state.max, expected.max)
    np.testing.assert_allclose(state.sum, expected.sum, rtol=1e-5)


def test_any_byte_but_0_is_true(backend):
    q = normal((256, 64), np.float16, spread=1)
    keep = in_blocks(256, 256).numpy()
    any_byte = keep * np.random.default_rng(0).choice(np.uint8([1, 2, 127, 128, 255]), keep.shape)
    results = [backend.call("attention", q, q, q, mask=m) for m in (any_byte.view(bool), keep)]
    np.testing.assert_array_equal(*results)


@every_type
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_what_is_hidden_may_be_nan(device, dtype, size, is_boolean):
    keep = pattern("padding", 400, device)
    mask = keep if is_boolean else additive(keep, dtype)
    q, k, v = operands = [each.detach() for each in heads(device, dtype, 400, 400, size)]
    upstream = randn((2, 400, size), device, dtype, seed=3, grad=False)
    clean = attention_step(operands, upstream, mask=mask)
    rows, keys = ~keep.any(1), ~keep.any(0)
    q[:, rows], upstream[:, rows], k[:, keys], v[:, keys] = [torch.nan] * 4
    out, of_q, of_k, of_v = found = attention_step(operands, upstream, mask=mask)
    assert_near(found, clean)
    hidden = out[:, rows], of_q[:, rows], of_k[:, keys], of_v[:, keys]
    assert not any(each.any() for each in hidden)


def test_the_same_bits_again_and_at_any_thread_count(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    operands = heads(device, dtype, 700, 700, 64, None, (4,), (2,))
    keep = in_blocks(4, 700, 700).to(device)
    found = []
    for threads in (1, 2, 5):
        sf.set_num_threads(threads)
        found.append(attention_step(operands, operands[0].detach(), mask=keep))
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


def test_a_graph_replays_with_another_mask(cuda):
    operands = heads("cuda", torch.bfloat16, 1040, 1040, 128, None, (8,), (2,))
    keep = pattern("window", 1040, "cuda")

    def work():
        return attention_step(operands, operands[0].detach(), mask=keep)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    for name in PATTERNS:
        keep.copy_(pattern(name, 1040, "cuda"))
        graph.replay()
        assert all(map(torch.equal, captured, work()))
