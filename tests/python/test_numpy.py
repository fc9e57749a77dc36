"""What NumPy users pass."""

import subprocess
import sys

import numpy as np
import pytest

import softfuse as sf
from backends import bits, normal
from reference import Reference


@pytest.mark.parametrize(
    "x", [[1, 0, 1], (1.0, 0, True), np.int8([1, 0, 1]), np.uint16([1, 0, 1]), np.bool_([1, 0, 1])]
)
def test_lists_and_integers_become_float64(x):
    result = sf.softmax(x)
    assert result.dtype == np.float64
    assert bits(result) == bits(sf.softmax(np.array([1.0, 0, 1])))


def test_scalars():
    assert sf.logsumexp(2) == 2
    assert sf.logsumexp([10**30, 1]) == 1e30
    assert sf.softmax(np.float32(2)).dtype == np.float32


def test_a_length_past_int64_keeps_the_row():
    assert sf.softmax([0, 0], lengths=2**63).tolist() == [0.5, 0.5]


def test_results_of_rank_0_are_scalars():
    assert round(sf.logsumexp([1, 2])) == 2
    x, weight = normal(5), normal((3, 5))
    state = sf.softmax_state(x)
    for result in [
        sf.logsumexp(x),
        sf.softmax(x[0]),
        sf.cross_entropy(x, 1),
        sf.linear_cross_entropy(weight, weight, [0, 1, 2]),
        sf.softmax_matmul(x, x),
        *sf.token_logprobs(x, 1, entropy=True),
        *state,
        state.logsumexp,
        *sf.merge_states([sf.SoftmaxState(-np.inf, 0), state]),
        *sf.merge_outputs([(x, state)])[1],
    ]:
        assert type(result) is np.float32
    assert sf.logsumexp(x, keepdim=True).shape == (1,)
    out = np.empty((), np.float32)
    assert sf.softmax(x[0], out=out) is out


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scalar_results_serve_as_inputs(dtype):
    x = normal(30, dtype)
    state = sf.softmax_state(x)
    as_arrays = sf.SoftmaxState(*map(np.asarray, state))
    assert bits(sf.softmax(x, state=state)) == bits(sf.softmax(x, state=as_arrays))
    narrow = sf.softmax_state(np.zeros(2, np.float32))
    assert sf.merge_states([narrow, sf.softmax_state(np.zeros(2, dtype))]).sum.dtype == dtype
    assert sf.softmax(np.zeros(1), state=narrow) == 0.5
    assert sf.softmax(x, temperature=state.sum, mask=state.max).sum() == pytest.approx(1)


def test_memory_mapped_input_and_output(tmp_path):
    x = normal((5, 300))
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", x.dtype, x.shape)
    assert sf.softmax(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out) is out
    Reference(x).check_softmax(np.asarray(out))


def test_swapped_bytes_and_packed_records():
    x = normal((5, 30))
    records = np.zeros(x.shape, [("flag", "u1"), ("score", "f4")])
    records["score"] = x
    assert (
        bits(sf.softmax(x.astype(">f4")))
        == bits(sf.softmax(records["score"]))
        == bits(sf.softmax(x))
    )


def test_a_temperature_may_be_a_list_or_a_numpy_scalar():
    x = normal((2, 30))
    expected = bits(sf.softmax(x, temperature=2.0))
    assert bits(sf.softmax(x, temperature=[2, 2])) == expected
    assert bits(sf.softmax(x, temperature=np.float32(2))) == expected


def test_the_result_is_laid_out_like_the_input():
    assert sf.softmax(normal((30, 20)).T).flags.f_contiguous


def test_the_package_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None; import softfuse; print(softfuse.softmax([0, 0]))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0.5 0.5]\n"
