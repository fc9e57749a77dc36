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
