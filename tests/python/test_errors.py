"""A bad argument is refused by name, before anything is written."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import softfuse as sf
from backends import OPERATIONS, normal
from reference import Reference

X = normal((3, 4))
ROW = np.ones(3, np.float32)


def refused(error, message):
    return pytest.raises(error, match=re.escape(message))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 2}, IndexError, "dim is 2; expected -2 to 1 for shape (3, 4)"),
        ({"dim": (0, -3)}, IndexError, "dim is -3; expected -2 to 1"),
        ({"dim": (1, -1)}, ValueError, "dim is (1, -1); expected each axis at most once"),
        ({"dim": 1.0}, TypeError, "dim is of type float; expected an integer"),
        ({"dim": True}, TypeError, "dim is of type bool; expected an integer"),
        ({"dim": 2**70}, ValueError, f"dim is {2**70}"),
        ({"dim": 0, "axis": 1}, TypeError, "got dim=0 and axis=1; expected one of them"),
        ({"scale": np.inf}, ValueError, "scale is inf; expected a finite number"),
        ({"scale": "2"}, TypeError, "scale is of type str; expected a number"),
        ({"scale": np.clongdouble(2)}, TypeError, "scale is of type numpy.clongdouble"),
        ({"scale": np.datetime64(2, "ns")}, TypeError, "scale is of type numpy.datetime64"),
        ({"softcap": 0}, ValueError, "softcap is 0; expected a positive finite number"),
        ({"temperature": -1}, ValueError, "temperature is -1; expected a positive finite number"),
        ({"temperature": np.nan}, ValueError, "temperature is nan"),
        ({"temperature": None}, TypeError, "temperature is of type NoneType"),
        ({"temperature": np.ones(4)}, ValueError, "temperature has shape (4,); expected (3,)"),
        (
            {"temperature": np.ones((3, 1))},
            ValueError,
            "temperature has shape (3, 1); expected (3,)",
        ),
        ({"temprature": 1}, TypeError, "got the unknown argument 'temprature'"),
    ],
)
def test_bad_options(backend, operation, options, error, message):
    with refused(error, f"{operation}: {message}"):
        backend.call(operation, X, **options)


@pytest.mark.parametrize("mask", [[1, 0, 1, 1], np.uint8([1, 0, 1, 1]), np.ones(4, int)])
def test_an_integer_mask_is_told_to_become_bool(backend, mask):
    with pytest.raises(TypeError, match=r"Convert a 0/1 mask to bool.*0 and 1 hide nothing"):
        backend.call("softmax", X, mask=mask)


def test_a_bad_temperature_leaves_out_as_it_was():
    x = X.copy()
    with refused(ValueError, "softmax: temperature"):
        sf.softmax(x, out=x, temperature=[1, 1, -1])
    np.testing.assert_array_equal(x, X)


def test_a_per_row_array_never_binds_to_the_wrong_axis():
    with refused(ValueError, "temperature has shape (3,); expected (3, 3)"):
        sf.softmax(normal((3, 3, 4)), temperature=ROW)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (
            "abc",
            TypeError,
            "x is of type str; expected a NumPy, PyTorch, CuPy or JAX array, or a list",
        ),
        (None, TypeError, "x is of type NoneType"),
        (X.astype(np.complex64), TypeError, "x has type complex64"),
        (X.astype(object), TypeError, "x has type object"),
        (X.astype(np.longdouble), TypeError, "x has type float128"),
        (np.ma.masked_less(X, 0), TypeError, "x is a masked array"),
        ([[1, 2], [3]], ValueError, "x is ragged"),
        (["1", "2"], TypeError, "x holds <U1; expected real numbers"),
    ],
)
def test_bad_input(x, error, message):
    with refused(error, f"softmax: {message}"):
        sf.softmax(x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": np.ones((4, 3))}, ValueError, "out has shape (4, 3); expected (3, 4)"),
        ({"out": np.ones((4, 3), "f4")}, ValueError, "out has shape (4, 3); expected (3, 4)"),
        ({"out": np.ones(12, "f4")}, ValueError, "out has shape (12,); expected (3, 4)"),
        ({"out": np.ones((3, 4), int)}, TypeError, "out has type int64"),
        ({"out": np.ones((3, 4), ">f4")}, TypeError, "out has type >f4"),
        ({"out": [0]}, TypeError, "out is of type list; expected a NumPy array"),
        ({"out": np.broadcast_to(X, (3, 4))}, ValueError, "out is read-only"),
        (
            {"out": as_strided(np.ones(4), (3, 4), (0, 8))},
            ValueError,
            "out has shape (3, 4) and strides (0, 1)",
        ),
        (
            {"out": np.ones((3, 4)), "dtype": "f4"},
            TypeError,
            "out has type float64; expected dtype",
        ),
        ({"dtype": int}, TypeError, "dtype is <class 'int'>; expected NumPy's float16"),
        ({"state": 1.0}, TypeError, "state is of type float; expected a SoftmaxState"),
        ({"state": (ROW[:2], ROW[:2])}, ValueError, "state has shape (2,); expected (3,)"),
        ({"state": (ROW, ROW[:1])}, ValueError, "state.sum has shape (1,); expected (3,)"),
        ({"state": (ROW.astype("f2"), ROW)}, TypeError, "state.max has type float16"),
    ],
)
def test_bad_outputs_and_states(options, error, message):
    with refused(error, f"softmax: {message}"):
        sf.softmax(X, **options)


def test_out_may_not_overlap_another_input():
    out = np.ones((3, 4), np.float32)
    with refused(ValueError, "softmax: out overlaps temperature"):
        sf.softmax(X, out=out, temperature=out[:, 0])
    with refused(ValueError, "softmax: out overlaps state.sum"):
        sf.softmax(X, out=out, state=(ROW, out[:, 0]))
    assert (out == 1).all()
    integers = np.arange(6)
    with refused(ValueError, "softmax: out overlaps x"):
        sf.softmax(integers[:5], out=integers.view(np.float64)[1:])


VIEWS = st.tuples(
    st.integers(0, 5),
    st.integers(0, 5),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([1, 2, 3]),
    st.booleans(),
    st.booleans(),
)


@settings(max_examples=400)
@given(VIEWS, VIEWS)
def test_exactly_the_overlapping_views_are_refused(first, second):
    buffer = normal((16, 16))
    before = buffer.copy()

    def view(top, left, down, across, transposed, flipped):
        square = buffer[top::down, left::across][:4, :4]
        return (square.T if transposed else square)[:: -1 if flipped else 1]

    x, out = view(*first), view(*second)
    if first != second and np.shares_memory(x, out):
        with refused(ValueError, "softmax: out overlaps x; expected x itself or separate memory"):
            sf.softmax(x, out=out)
        np.testing.assert_array_equal(buffer, before)
    else:
        Reference(x).check_softmax(sf.softmax(x, out=out))


def test_too_many_uneven_reduced_axes_are_refused_by_name():
    with refused(ValueError, "softmax: dim covers 9 axes that are not evenly spaced"):
        sf.softmax(normal((3,) * 9)[(slice(2),) * 9], None)


@pytest.mark.parametrize("flag", ["tf32", "return_state"])
def test_a_word_is_no_flag(flag):
    with pytest.raises(TypeError, match=f"{flag} is of type str; expected True or False"):
        sf.softmax_matmul(normal((3, 5)), normal((5, 2)), **{flag: "highest"})


def test_bad_merges():
    state = sf.softmax_state(X)
    with refused(ValueError, "merge_states: states is empty"):
        sf.merge_states([])
    with refused(
        TypeError, "merge_states: states is of type softfuse.SoftmaxState; expected a list"
    ):
        sf.merge_states(state)
    with refused(ValueError, "merge_states: a state has shape (4,); expected (3,)"):
        sf.merge_states([state, sf.softmax_state(X, 0)])


def test_bad_thread_counts():
    with refused(ValueError, "set_num_threads: n is 0; expected 1 or more"):
        sf.set_num_threads(0)
    with refused(TypeError, "set_num_threads: n is of type float"):
        sf.set_num_threads(2.0)


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("baseline", "cpu: baseline"),
        ("sse9", "CPU_ISA is 'sse9'; expected one of baseline avx2 avx512 avx512bf16 amx"),
    ],
)
def test_the_environment_caps_the_instruction_set(level, expected):
    command = [sys.executable, "-m", "softfuse", "info"]
    result = subprocess.run(
        command,
        env=os.environ | {"SOFTFUSE_CPU_ISA": level},
        capture_output=True,
        text=True,
        check=False,
    )
    assert expected in result.stdout + result.stderr
