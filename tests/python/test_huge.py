"""Arrays whose offsets do not fit 32 bits."""

import os

import numpy as np
import pytest

import softfuse as sf
from backends import gpu_bytes, require_gpu, reset_peak_gpu_memory
from reference import BFLOAT16, Reference
from softfuse import _native

pytestmark = pytest.mark.huge
GIB = 2**30


@pytest.fixture(autouse=True)
def _give_memory_back():
    """PyTorch would keep tens of GiB from the other workers' tests."""
    yield
    pytest.importorskip("torch").cuda.empty_cache()


@pytest.fixture(params=["cpu", "cuda"])
def zeros(request):
    """Makes a large tensor, or skips where it would not fit."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda":
        require_gpu()

    def make(shape, dtype):
        dtype = getattr(torch, dtype)
        if request.param == "cuda":
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
        else:
            free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        if np.prod(shape) * dtype.itemsize + GIB > free:
            pytest.skip(f"there is too little memory for {shape}")
        return torch.zeros(shape, dtype=dtype, device=request.param)

    return make


def test_offsets_past_32_bits(zeros):
    x = zeros((2_100_000, 1024), "float16")
    assert [float(end) for end in sf.softmax(x, out=x).aminmax()] == [1 / 1024] * 2


def test_a_strided_axis_past_32_bits(zeros):
    x = zeros((4, 2**29 + 2**20), "float16")
    assert [float(end) for end in sf.softmax(x, 0, out=x).aminmax()] == [1 / 4] * 2


def test_a_product_past_32_bits(zeros):
    a, v = zeros((2_100_000, 1024), "float16"), zeros((1024, 8), "float16")
    v[-1], a[-1, -1] = 1024, 100
    out = sf.softmax_matmul(a, v)
    assert (out[:-1] == 1).all()
    assert (out[-1] == 1024).all()


def test_attention_past_32_bits(zeros):
    """Rows far apart, as queries and results, and then as keys and values."""
    large, small = zeros((2100, 2**20), "float16"), zeros((72, 8), "float16")
    rows, out = large[:, :8], large[:, 8:16]
    rows[-1] = small[-1] = 9
    sf.attention(rows, small, small, out=out)
    assert (out[:-1] == 9 / 72).all()
    assert (out[-1] == 9).all()
    assert (sf.attention(small, rows, rows)[-1] == 9).all()


def test_a_linear_layer_past_32_bits(zeros):
    x, weight = zeros((2_100_000, 8), "float16"), zeros((1024, 8), "float16")
    x[-1] = weight[-1] = 4
    out = sf.linear_softmax(x, weight)
    assert [float(end) for end in out[:-1].aminmax()] == [1 / 1024] * 2
    assert out[-1].nonzero().tolist() == [[1023]]
    del out
    # The same size, as x and as a weight.
    large, small = zeros((2_100_000, 1024), "float16"), zeros((2, 1024), "float16")
    large[-1, -1] = small[-1, -1] = 16
    assert sf.linear_softmax(large, small)[-2:].tolist() == [[0.5, 0.5], [0, 1]]
    assert sf.linear_softmax_topk(small, large, 1).indices.tolist() == [[0], [2_099_999]]


def test_a_linear_loss_past_32_bits(zeros):
    large, small = zeros((2_100_000, 1024), "float16"), zeros((2, 1024), "float16")
    large[-1, -1] = small[-1, -1] = 16
    target = zeros(2_100_000, "int64")
    logprobs = sf.linear_token_logprobs(large, small, target)
    assert logprobs[-2:].tolist() == pytest.approx([-np.log(2), -256])
    logprobs = sf.linear_token_logprobs(small, large, target[:2] + 2_099_999)
    assert logprobs.tolist() == pytest.approx([-np.log(2_100_000), 0])


def test_one_row_of_the_largest_32_bit_length(zeros):
    x = zeros(2**31 - 1, "float32")
    assert float(sf.logsumexp(x)) == pytest.approx(np.log(2**31 - 1), rel=2e-7)
    assert [float(end) for end in sf.softmax(x, out=x).aminmax()] == [2.0**-31] * 2


def test_32_gib_in_place_without_scratch(cuda):
    torch = pytest.importorskip("torch")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 33 * GIB:
        pytest.skip("there is too little memory for 32 GiB")
    x = torch.empty(131_072, 131_072, dtype=torch.bfloat16, device="cuda")
    for block in x.split(8192):
        block.normal_(std=4)

    def ends():
        return x[[0, -1]].view(torch.int16).cpu().numpy().view(BFLOAT16)

    reference = Reference(ends())
    reset_peak_gpu_memory()
    sf.softmax(x, out=x)
    if _native.cuda_devices()[0][3] == "hopper":
        assert gpu_bytes("peak") - gpu_bytes("current") < 64 * 2**20
    reference.check_softmax(ends())
