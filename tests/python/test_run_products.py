"""`softfuse run softmax_matmul`, `attention` and `merge_outputs`, at any block size."""

import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import softfuse as sf
from backends import normal, require_gpu
from messages import error_line
from reference import BFLOAT16, DTYPES, Reference, exact
from softfuse.cli import blocks, main, read_arrays

A, V = normal((2, 1, 5, 9), spread=2), normal((3, 9, 4), seed=1)
Q, K = normal((2, 6, 5, 3), spread=1, seed=4), normal((2, 3, 9, 3), spread=1, seed=5)
SINKS = normal(6, spread=1, seed=6)
OPTIONS = {
    "keep": normal((5, 9), seed=2) > -3,
    "bias": normal(9, np.float16, spread=1, seed=3),
    "lengths": np.array([[[8], [4], [0]]], np.uint8),
    "heat": np.linspace(0.5, 2, 5, dtype=np.float32).reshape(1, 1, 5),
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", a=A, v=V, q=Q, k=K, sinks=SINKS, **OPTIONS)


def words(command):
    return ["run", *command.replace("@", "in.npz:").split()]


@pytest.fixture(params=["cpu", "cuda"])
def run(request):
    if request.param == "cuda":
        require_gpu()

    def run(command, output="out.safetensors"):
        Path("out.safetensors").unlink(missing_ok=True)
        assert main([*words(command), "-o", output, "--device", request.param]) == 0
        path = output.partition(":")[0]
        return load_file(path) if path.endswith(".safetensors") else dict(np.load(path))

    return run


@pytest.fixture(
    params=[1 << 20, 400, 150, 32, 4], ids=["one-block", "matrices", "rows", "pieces", "keys"]
)
def _any_block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", request.param)


def check(arrays, a, v, **options):
    """The result within the bound for products, and the state if there is one."""
    batch = np.broadcast_shapes(a.shape[:-2], v.shape[:-2])
    reference = Reference(np.broadcast_to(a, batch + a.shape[-2:]), **options)
    expected = reference.softmax @ exact(v)
    out = arrays["out" if len(arrays) > 1 else "softmax_matmul"]
    assert out.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(exact(out)), np.isnan(expected))
    np.testing.assert_array_equal(out == 0, expected == 0)
    bound = float(ml_dtypes.finfo(out.dtype).eps) * (2 if out.itemsize == 2 else 8)
    error, norm = (np.sqrt(np.nansum(each**2)) for each in (exact(out) - expected, expected))
    assert error <= bound * norm
    if len(arrays) > 1:
        reference.check_softmax_state((arrays["max"], arrays["sum"]))


@pytest.mark.usefixtures("_any_block_size")
class TestValues:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_types(self, run, dtype):
        a, v = A.astype(dtype), V.astype(dtype)
        save_file({"a": a, "v": v}, "in.safetensors")
        arrays = run("softmax_matmul in.safetensors:a in.safetensors:v --return-state")
        assert arrays["out"].dtype == dtype
        check(arrays, a, v)

    def test_bfloat16_becomes_float32_in_numpy_files(self, run):
        a, v = A.astype(BFLOAT16), V.astype(BFLOAT16)
        save_file({"a": a, "v": v}, "in.safetensors")
        arrays = run("softmax_matmul in.safetensors:a in.safetensors:v", "out.npz")
        assert arrays["softmax_matmul"].dtype == np.float32
        check(arrays, a, v)

    def test_integers_in_any_order(self, run):
        a, v = np.asfortranarray(A.astype(">i2")), np.asfortranarray(V.astype(">f8"))
        np.savez("in.npz", a=a, v=v)
        check(run("softmax_matmul @a @v"), a.astype(float), v.astype(float))

    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            ("--mask @keep", {"mask": OPTIONS["keep"]}),
            ("--mask @bias --causal upper_left", {"mask": OPTIONS["bias"], "causal": "upper_left"}),
            (
                "--scale -0.5 --softcap 3 --temperature @heat",
                {"scale": -0.5, "softcap": 3, "temperature": OPTIONS["heat"]},
            ),
            (
                "--causal lower_right --window 2, --lengths @lengths --piece 1,10",
                {
                    "causal": "lower_right",
                    "window": (2, None),
                    "lengths": OPTIONS["lengths"].astype(int),
                    "piece": (1, 10),
                },
            ),
        ],
    )
    def test_score_flags(self, run, flags, options):
        check(run(f"softmax_matmul @a @v --return-state {flags}"), A, V, **options)

    @pytest.mark.parametrize("start", [0, 2])
    def test_values_past_the_lengths_may_be_nan(self, run, start):
        lengths = OPTIONS["lengths"]
        is_past = start + np.arange(9) >= lengths[0]
        np.save("padded.npy", np.where(is_past[..., None], np.nan, V))
        arrays = run(f"softmax_matmul @a padded.npy --lengths @lengths --piece {start},11")
        check(arrays, A, V, lengths=lengths, piece=(start, 11))

    @pytest.mark.parametrize("is_masked", [False, True])
    def test_special_values(self, run, is_masked):
        a = A[0, 0].copy()
        a[0, :7], a[1], a[2, 8], a[3, 1] = -np.inf, -np.inf, np.nan, np.inf
        np.savez("in.npz", a=a, v=V[0], all=np.True_)
        arrays = run("softmax_matmul @a @v" + " --mask @all" * is_masked)
        np.testing.assert_array_equal(arrays["softmax_matmul"][1], 0 if is_masked else np.nan)
        check(arrays, a, V[0], mask=np.True_ if is_masked else None)

    @pytest.mark.parametrize("sizes", [(0, 3, 9, 4), (2, 0, 9, 4), (2, 3, 0, 4), (2, 3, 9, 0)])
    def test_empty_axes(self, run, sizes):
        batch, queries, keys, width = sizes
        a, v = normal((batch, queries, keys)), normal((keys, width))
        np.savez("in.npz", a=a, v=v)
        check(run("softmax_matmul @a @v --return-state"), a, v)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_keys_spread_over_files(self, run, dtype):
        a, v = A.astype(dtype), V.astype(dtype)
        for name, keys in {"left": slice(0, 3), "right": slice(3, 9)}.items():
            save_file({"a": a[..., keys].copy(), "v": v[:, keys].copy()}, "in.safetensors")
            flags = f"--return-state --causal upper_left --piece {keys.start},9"
            run(
                f"softmax_matmul in.safetensors:a in.safetensors:v {flags}",
                f"{name}.safetensors:{name}",
            )
        empty = {"max": np.array(-np.inf, np.float32), "sum": np.array(0, np.float32)}
        save_file({"out": np.full((2, 3, 5, 4), np.nan, dtype), **empty}, "empty.safetensors")
        arrays = run(
            "merge_outputs empty.safetensors left.safetensors:left right.safetensors:right"
        )
        assert arrays["out"].dtype == dtype
        check(arrays, a, v, causal="upper_left")


@pytest.mark.usefixtures("_any_block_size")
class TestAttention:
    @pytest.mark.parametrize(
        ("flags", "options"),
        [
            ("", {}),
            ("--sinks @sinks --scale 2 --softcap 3", {"sinks": SINKS, "scale": 2, "softcap": 3}),
            (
                "--mask @keep --causal lower_right --window 2,",
                {"mask": OPTIONS["keep"], "causal": "lower_right", "window": (2, None)},
            ),
        ],
    )
    def test_grouped_heads(self, run, flags, options):
        arrays = run(f"attention @q @k @v --return-state {flags}")
        out, state = sf.attention(*map(exact, (Q, K, V)), return_state=True, **options)
        for name, expected in {"out": out, "max": state.max, "sum": state.sum}.items():
            assert arrays[name].dtype == np.float32
            np.testing.assert_allclose(arrays[name], expected, rtol=2e-6, atol=4e-6)

    @pytest.mark.parametrize(
        ("of_q", "of_k", "of_v"),
        [((), (), ()), ((1,), (3,), ()), ((), (2, 1), (3,)), ((4,), (), (2,)), ((0,), (0,), (1,))],
    )
    def test_leading_axes(self, run, of_q, of_k, of_v):
        shapes = (*of_q, 5, 3), (*of_k, 9, 3), (*of_v, 9, 4)
        q, k, v = (normal(shape, np.float64, seed=seed) for seed, shape in enumerate(shapes))
        np.savez("in.npz", q=q, k=k, v=v)
        found = run("attention @q @k @v")["attention"]
        np.testing.assert_allclose(found, sf.attention(q, k, v), rtol=0, atol=1e-12, strict=True)


def test_tf32_is_passed_on(run, monkeypatch):
    softmax_matmul, seen = sf.softmax_matmul, []

    def recording(*operands, **options):
        seen.append(options["tf32"])
        return softmax_matmul(*operands, **options)

    monkeypatch.setattr(sf, "softmax_matmul", recording)
    run("softmax_matmul @a @v")
    run("softmax_matmul @a @v --tf32")
    assert seen == [False, True]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_error_does_not_grow_with_the_number_of_pieces(run, monkeypatch, dtype):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)
    a, v = np.linspace(0, 1, 2000, dtype=dtype)[None], normal((2000, 2), dtype) + dtype(3)
    np.savez("in.npz", a=a, v=v)
    check(run("softmax_matmul @a @v --return-state"), a, v)


@pytest.mark.parametrize(
    "sizes", [(1, 1024, 512, 2), (1, 2, 1024, 512), (1, 1024, 2, 512), (512, 1, 32, 32)], ids=str
)
def test_memory_is_bounded(monkeypatch, sizes):
    """Whichever of a, v and the result is the large one, which takes 4 MiB in float64."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(read_arrays, "SMALLEST_MAPPED_BYTES", 0)
    batch, queries, keys, width = sizes
    np.save("a.npy", np.ones((batch, queries, keys), ">i4"))
    np.save("v.npy", np.ones((batch, keys, width), ">i4"))
    commands = [
        "softmax_matmul a.npy v.npy --return-state -o part.safetensors",
        "merge_outputs part.safetensors part.safetensors -o out.safetensors",
    ]
    tracemalloc.start()
    try:
        assert [main(words(f"{command} --device cpu")) for command in commands] == [0, 0]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    np.testing.assert_allclose(load_file("out.safetensors")["out"], 1, rtol=1e-14)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("softmax_matmul @a", "takes two inputs, A and V; got 1"),
        ("softmax_matmul @a half.npy", "in.npz:a holds float32 and half.npy holds float16"),
        ("softmax_matmul @a @a", "expected (..., m, n) and (..., n, d)"),
        ("softmax_matmul @bias half.npy", "expected (..., m, n) and (..., n, d)"),
        ("softmax_matmul pair.npy @v", "expected leading axes that broadcast"),
        ("softmax_matmul @a @v --dim 0", "--dim does not apply to softmax_matmul"),
        ("softmax_matmul @a @v --temperature @bias", "expected (2, 3, 5), one value per row"),
        ("softmax_matmul @a @v --softcap -1", "softcap"),
        ("softmax_matmul @a @v --return-state -o out.npy", "three arrays, out, max and sum"),
        ("softmax @a --tf32", "--tf32 does not apply to softmax; it is for softmax_matmul"),
        ("attention @q @k", "takes three inputs, Q, K and V; got 2"),
        ("attention @q @k half.npy", "half.npy holds float16"),
        ("attention @q @v @v", "expected (..., queries, size), (..., keys, size)"),
        ("attention pair.npy @v @v", "expected (..., queries, size), (..., keys, size)"),
        ("attention @q @k odd.npy", "or key heads that divide the heads"),
        ("attention @q @k @v --sinks @bias", "has shape (9,); expected (6,), one per head"),
        ("softmax_matmul @a @v --sinks @sinks", "--sinks does not apply to softmax_matmul"),
        ("merge_outputs in.npz", "has no array 'out'"),
        ("merge_outputs parts.npz:good parts.npz:half", "parts.npz:half holds float16"),
        ("merge_outputs parts.npz:good parts.npz:narrow", "shape (9, 2); expected (9, 4)"),
        ("merge_outputs parts.npz:short", "has shape (9,); expected (2,)"),
        ("merge_outputs parts.npz:lone", "has a 0-d out"),
    ],
)
def test_mistakes_get_one_line_and_no_output(capsys, command, message):
    np.save("half.npy", V.astype(np.float16))
    np.save("pair.npy", A[:, 0])
    np.save("odd.npy", V[:2])
    good = V[0]
    outs = {"good": good, "half": good.astype(np.float16), "narrow": good[:, :2]}
    outs |= {"short": good[:2], "lone": good[0, 0]}
    states = {f"{key}.{half}": good[:, 0] for key in outs for half in ("max", "sum")}
    np.savez("parts.npz", **{f"{key}.out": out for key, out in outs.items()}, **states)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(words(command if " -o " in command else f"{command} -o out.npz")) == 1
    line = error_line(capsys)
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
