"""`softfuse demo`, `bench` and `info`."""

import dataclasses
import errno
import functools
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import softfuse as sf
from backends import require_gpu
from messages import error_line
from softfuse import _native
from softfuse._devices import Device, open_device
from softfuse.bench import cases, contenders, patterns, sweep, workloads
from softfuse.bench.operations import FUNCTIONS, OPERATIONS
from softfuse.cli import main

PRODUCTS = ("softmax_matmul", "softmax_matmul_step")
ATTENTION = ("attention", "attention_step")
HEADS = ("linear_cross_entropy", "linear_token_logprobs", "linear_token_logprobs_step")
HEADS += ("linear_divergence",)
LINEAR = ("linear_softmax", "linear_log_softmax", "linear_softmax_topk", *HEADS)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_gpu()
    return request.param


SMALL_CASE = ["softmax", "--device", "cpu", "--dtype", "float32", "--shape", "64x500"]


SMALL_PRODUCT = ["--dtype", "float32", "--shape", "3x40x70"]


@pytest.fixture(autouse=True)
def _few_timed_calls(monkeypatch):
    """A GPU would rotate through hundreds of these small inputs, in every round."""
    monkeypatch.setattr(workloads.GpuWorkload, "_MOST_INPUTS", 2)
    for workload in (workloads.CpuWorkload, workloads.GpuWorkload):
        monkeypatch.setattr(workload, "rounds", 2)


def bench(capsys, *arguments):
    assert main(["bench", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["results"]


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert sf.__version__ in text
    assert f"cpu: {_native.cpu_instruction_set()}" in text
    assert "then fused to" in text


def test_demo(capsys, device):
    pytest.importorskip("torch")
    assert main(["demo", "--device", device]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines]
    steps, peers, fused = (
        [row for row in rows if label in row[:2] and "ms" in row]
        for label in ("steps", "PyTorch", "fused")
    )
    errors = {a[0]: (float(a[2]), float(b[1])) for a, b in zip(steps, fused, strict=True)}
    for row, operation in zip(peers, FUNCTIONS.values(), strict=True):
        assert row[2] == "ms" if operation.draws else float(row[1]) < 1e-4  # Other random numbers.
    assert list(errors) == list(FUNCTIONS)
    for product in FUNCTIONS.keys() & {"softmax_matmul", "attention", *LINEAR}:
        unfused, fused = errors.pop(product)
        assert unfused < 1e-5
        assert fused < max(2 * unfused, 1e-6)
    assert max(fused for _, fused in errors.values()) < 1e-6


def test_demo_needs_no_torch():
    program = """if True:
        import sys
        sys.modules["torch"] = None
        from softfuse.cli import main
        sys.exit(main(["demo", "--device", "cpu"]))
    """
    words = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"softmax_matmul", "linear_cross_entropy", "linear_token_logprobs"} <= {*words}


def test_bench_checks_and_times_each_operation(capsys, device):
    pytest.importorskip("torch")
    common = ["--device", device, "--peers", "naive", "eager", "--shape"]
    results = bench(capsys, *common, "4x70x300")
    assert tuple(result["operation"] for result in results[::2]) == tuple(OPERATIONS)
    results += bench(capsys, *common, "4x70x300", "--dim", "1", "--dtype", "float32")
    for mask in cases.RANDOM_MASKS:
        options = ["--scale", "0.5", "--causal", "--mask", mask, "--dropout", "0.2"]
        results += bench(capsys, *common, "4x70x300", *options, "--dtype", "float32")
    for result in results:
        assert not result["excluded"]
        error = result["errors"]["softfuse"]
        is_count = result["operation"].endswith(("sample", "filtered_softmax"))  # Of wrong choices.
        assert error == 0 if is_count else 0 < error < 1e-2
        assert (
            result["speedup_over"]["limit"]
            == result["seconds"]["limit"] / result["seconds"]["softfuse"]
        )


@pytest.mark.parametrize("more", [[], ["--cache", "float8_e4m3fn", "--batch-invariant"]])
def test_bench_times_pages_beside_a_dense_cache(capsys, device, more):
    pytest.importorskip("torch")
    sizes = ["--shape", "3x4x1x96", "--key-heads", "2", "--page-size", "8", "--dtype", "float32"]
    [result] = bench(capsys, *sizes, *more, "--device", device, "--peers", "eager")
    assert (result["operation"], result["page_size"]) == ("attention", 8)
    assert 0 < result["errors"]["softfuse"] < 1e-5


def test_bench_times_a_product_beside_its_peers(capsys, device):
    pytest.importorskip("torch")
    common = ["--device", device, *SMALL_PRODUCT]
    [step] = bench(capsys, "softmax_matmul_step", *common, "--causal", "--tf32")
    assert set(step["seconds"]) == {"softfuse", "limit", "eager", "compile", "product"}
    assert set(step["errors"]) == {"softfuse", "eager", "compile"}
    assert step["tf32"]

    results = bench(capsys, *common, "--width", "1", "24", "--peers", "eager", "product", "sdpa")
    assert [(result["operation"], result["width"]) for result in results] == [
        (operation, width) for operation in PRODUCTS + ATTENTION for width in (1, 24)
    ]
    for result in results:
        fused = "sdpa" if result["operation"] in ATTENTION else "product"
        assert set(result["seconds"]) == {"softfuse", "limit", "eager", fused}
        assert result["errors"]["eager"] < 1e-5
        assert result["scratch_bytes"] is None if device == "cpu" else result["scratch_bytes"] >= 0


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_bench_times_each_operation_in_a_layout(capsys, device, layout):
    pytest.importorskip("torch")
    flags = f"--device {device} --dtype float32 --peers eager --shape 2x4x30x70 --layout {layout}"
    for result in bench(capsys, *flags.split()):
        assert (result["layout"], result["excluded"]) == (layout, {})


@pytest.mark.parametrize(
    ("operation", "layout", "strides"),
    [
        ("softmax", "sliced", (12 * 69, 4 * 69, 69, 1)),
        ("softmax", "swapped", (60, 20, 1, 4)),
        ("attention", "swapped", (96, 8, 24, 1)),
    ],
)
def test_a_timed_array_has_the_stated_layout(operation, layout, strides):
    case = cases.Case(operation, "float32", (2, 3, 4, 5), layout=layout, width=8)
    x = workloads.CpuWorkload(case, Device(), sf.get_num_threads()).x
    assert x.strides == tuple(4 * each for each in strides)


@pytest.mark.parametrize("operation", ["softmax", "attention", "linear_softmax"])
def test_a_seed_draws_other_sizes_of_the_same_kind(operation):
    listed, drawn, again, other = (
        list(sweep.sweep_cases(operation, "float32", True, seed)) for seed in (None, 1, 1, 2)
    )
    assert listed != drawn == again != other
    for before, after in zip(listed, drawn, strict=True):
        assert math.gcd(before.length, 64) == math.gcd(after.length, 64)
        assert 0.5 <= after.length / before.length <= 2
        assert not after.key_heads or after.shape[-3] % after.key_heads == 0


def test_the_sweep_names_what_is_behind(capsys, monkeypatch):
    pytest.importorskip("torch")
    seconds = {"softfuse": 1.1, "limit": 0.5, "eager": 1.0}
    monkeypatch.setattr(workloads.Workload, "time_interleaved", lambda *_: dict(seconds))
    monkeypatch.setattr(sweep, "_CPU_SHARE", 2**20)
    flags = "logsumexp softmax_matmul --sweep --device cpu --dtype float32 --peers eager"
    assert main(["bench", *flags.split()]) == 0
    behind = [line for line in capsys.readouterr().out.splitlines() if "behind" in line]
    assert len(behind) == len({*sweep.sweep_cases("logsumexp", "float32", False)})
    assert all("logsumexp" in line and line.endswith("0.91× eager") for line in behind)


def test_a_product_moves_both_operands_and_its_result():
    a, v, out = 2 * 1000 * 4, 2 * 1000 * 8 * 4, 2 * 8 * 4
    forward, step = (cases.Case(name, "float32", (2, 1, 1000), width=8) for name in PRODUCTS)
    assert (forward.moved_bytes, forward.limit_bytes) == (a + v + out, v)
    assert (step.moved_bytes, step.limit_bytes) == (3 * (a + v) + 2 * out, 3 * v)


@pytest.mark.parametrize("wrong", ["out", "a", "v"])
def test_bench_finds_a_wrong_product_or_gradient(capsys, monkeypatch, device, wrong):
    pytest.importorskip("torch")
    right = sf.softmax_matmul

    def slightly_wrong(a, v, **options):
        arrays = {"a": a, "v": v}
        if wrong in arrays:
            arrays[wrong].register_hook(lambda gradient: gradient * 1.0001)
        out = right(a, v, **options)
        return out + out.detach() * 0.0001 * (wrong == "out")

    monkeypatch.setattr(sf, "softmax_matmul", slightly_wrong)
    assert main(["bench", "softmax_matmul_step", "--device", device, *SMALL_PRODUCT]) == 1
    assert "softmax_matmul_step of 3 × 40 × 70, d=64 is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--causal --key-heads 2",
        "--causal --window 9 --mask boolean",
        "--scale 2 --softcap 5",
        "--mask bias",
        "--mask bias --causal",
        "--mask window --window 9",
        "--mask tree",
        "--mask packed --layout swapped",
    ],
)
def test_bench_times_attention_beside_its_peers(capsys, device, flags):
    pytest.importorskip("torch")
    shape = "1x4x40x40" if "packed" in flags else "2x4x40x40"
    common = ["--device", device, "--dtype", "float32", "--shape", shape]
    results = bench(capsys, *ATTENTION, *common, *flags.split(), "--peers", "eager", "sdpa")
    for result in results:
        assert set(result["errors"]) == {"softfuse", "eager", *["sdpa"] * ("softcap" not in flags)}
        assert max(result["errors"].values()) < 1e-5


def test_attention_counts_shared_keys_once_and_only_visible_scores():
    case = cases.Case("attention", "float32", (2, 6, 5, 5), width=8, key_heads=2)
    assert case.moved_bytes == 2 * (2 * 6 + 2 * 2) * 5 * 8 * 4
    banded = dataclasses.replace(case, causal=True, window=1)
    assert (case.flops, banded.flops) == (12 * 25 * 4 * 8, 12 * 9 * 4 * 8)


@pytest.mark.parametrize("name", patterns.NAMES)
def test_a_pattern_counts_what_it_shows(name):
    pattern, tokens = patterns.pattern(name, 203, 9), np.arange(203)
    shown = pattern.shows(tokens[:, None], tokens)
    assert 203 < shown.sum() == pattern.visible_scores() < 0.6 * shown.size
    assert shown.diagonal().all()


@pytest.mark.parametrize("wrong", range(3))
def test_bench_finds_a_wrong_gradient_of_attention(capsys, monkeypatch, device, wrong):
    pytest.importorskip("torch")
    right = sf.attention

    def slightly_wrong(*operands, **options):
        operands[wrong].register_hook(lambda gradient: gradient * 1.0001)
        return right(*operands, **options)

    monkeypatch.setattr(sf, "attention", slightly_wrong)
    assert main(["bench", "attention_step", "--device", device, *SMALL_PRODUCT]) == 1
    assert "attention_step of 3 × 40 × 70, d=64 is wrong" in capsys.readouterr().err


def test_bench_times_a_layer_beside_its_peers(capsys, device):
    pytest.importorskip("torch")
    common = ["--device", device, "--dtype", "float32"]
    [best] = bench(capsys, "linear_softmax_topk", *common, "--layer", "1x40x70", "-k", "5")
    assert set(best["seconds"]) == {"softfuse", "limit", "eager", "compile", "product"}
    assert set(best["errors"]) == {"softfuse", "eager", "compile"}
    speedups = best["speedup_over"]
    assert speedups["best torch"] == min(speedups["eager"], speedups["compile"])
    assert set(best["peer_scratch_bytes"]) == (set() if device == "cpu" else {"eager", "compile"})

    sizes = ["--shape", "70", "3x40x70", "--features", "1", "24", "--transposed"]
    results = bench(capsys, *common, *sizes, "--peers", "eager", "product")
    layers = (*LINEAR[:3], "linear_sample", *HEADS)
    assert [(result["operation"], result["features"]) for result in results] == [
        (operation, features) for operation in layers for features in (1, 24, 1, 24)
    ]
    for result in results:
        assert set(result["seconds"]) == {"softfuse", "limit", "eager", "product"}
        assert result["transposed"]
        assert result["errors"]["eager"] < 1e-5


def test_bench_gives_a_linear_losses_memory(capsys, device):
    pytest.importorskip("torch")
    common = ["--device", device, "--dtype", "float32", "--layer", "1000x16x3000"]
    results = bench(capsys, *common, "--max-workspace", "2", "--peers", "eager", "chunked")
    assert tuple(result["operation"] for result in results) == HEADS
    for result in results:
        logits, gradients = 1000 * 3000 * 4, 4000 * 16 * 4
        assert result["peak_bytes"]["eager"] >= 2 * logits
        assert 0 < result["peak_bytes"]["softfuse"] <= 2 * 2**20 + gradients + 4096
    assert "chunked" in results[0]["seconds"] or results[0]["excluded"] == {
        "chunked": "not installed"
    }


def test_a_gpus_memory_figure_leaves_out_the_rest_of_a_cached_block():
    require_gpu()
    torch = pytest.importorskip("torch")
    work = workloads.GpuWorkload(cases.Case("softmax", "float32", (4, 4)), open_device("cuda"), 1)
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device="cuda")
    _first, hole, _last = (allocate(2 * 2**20) for _ in range(3))
    del hole
    assert work.peak_bytes(lambda _: allocate(2_000_000)) == 2_000_000


@pytest.mark.parametrize("transposed", [False, True])
def test_a_timed_layer_has_the_stated_layout_and_spread(transposed):
    case = cases.of_layer("linear_softmax", "float32", (50, 100, 300), transposed)
    [(x, weight, bias)] = workloads.CpuWorkload(case, Device(), sf.get_num_threads()).inputs
    assert (weight.T if transposed else weight).flags.c_contiguous
    assert (x @ weight.T + bias).std() == pytest.approx(4, rel=0.1)
    operands = x.nbytes + weight.nbytes + bias.nbytes
    assert (case.moved_bytes, case.limit_bytes) == (operands + 50 * 300 * 4, weight.nbytes)


def test_bench_shows_the_limit_only_where_memory_sets_it(capsys, tmp_path):
    for package in ("torch", "matplotlib"):
        pytest.importorskip(package)
    plot = tmp_path / "plot.png"
    flags = "linear_softmax --device cpu --dtype float32 --layer 1x90x90 90x90x90 --peers eager"
    assert main(["bench", *flags.split(), "--plot", str(plot)]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if "× 90 → 90" in line]
    assert ["%" in row for row in rows] == [True, False]
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("operation", LINEAR)
def test_bench_finds_a_wrong_layer(capsys, monkeypatch, device, operation):
    pytest.importorskip("torch")
    name = operation.removesuffix("_step")
    monkeypatch.setattr(sf, name, functools.partial(getattr(sf, name), scale=1.0001))
    flags = ["--device", device, "--dtype", "float32", "--layer", "3x40x70"]
    assert main(["bench", operation, *flags]) == 1
    assert "is wrong" in capsys.readouterr().err


def test_bench_beside_the_cpu_peers(capsys, tmp_path):
    for package in ("torch", "onnx", "onnxruntime", "scipy", "matplotlib"):
        pytest.importorskip(package)
    peers = ["eager", "onnxruntime", "scipy"]
    plot = tmp_path / "plot.png"
    [result] = bench(capsys, *SMALL_CASE, "--plot", str(plot), "--peers", *peers)
    assert set(result["seconds"]) == {"softfuse", "limit", *peers}
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flag", "name"), [("--json", "old.json"), ("--plot", "old.svg")])
def test_bench_keeps_an_earlier_file_on_a_full_disk(capsys, monkeypatch, tmp_path, flag, name):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left")

    pytest.importorskip("matplotlib")
    path = tmp_path / name
    path.write_text("earlier")
    arguments = ["bench", *SMALL_CASE, flag, str(path), "--peers"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        assert main(arguments) == 1
    assert "No space left" in capsys.readouterr().err
    assert path.read_text() == "earlier"
    assert main(arguments) == 0
    assert {"--json": '"results"', "--plot": "<svg"}[flag] in path.read_text()
    assert list(tmp_path.iterdir()) == [path]


def test_bench_writes_into_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe:
        with os.fdopen(writer, "w"):
            assert main(["bench", *SMALL_CASE, "--json", f"/dev/fd/{writer}", "--peers"]) == 0
        assert json.load(pipe)["results"][0]["operation"] == "softmax"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plot figure", "expected a name that ends in"),
        ("--plot a.png --json ./a.png", "both name a.png"),
    ],
)
def test_bench_plots_over_no_other_file(capsys, monkeypatch, tmp_path, flags, message):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *SMALL_CASE, *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_bench_does_not_time_a_wrong_result(capsys, monkeypatch):
    arguments = [*SMALL_CASE, "--peers", "naive"]
    monkeypatch.setitem(contenders.PEERS, "naive", lambda work: lambda x: work.out)
    [result] = bench(capsys, *arguments)
    assert result["excluded"] == {"naive": "wrong result"}

    monkeypatch.setattr(contenders, "softfuse", lambda work: lambda x: sf.softmax(x) * 1.0001)
    assert main(["bench", *arguments]) == 1
    assert "softmax of 64 × 500 is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmin"], "the operation is 'softmin'"),
        (["--shape", "4x4", "--dim", "2"], "--dim is 2"),
        (["--shape", "4x4", "--in-place"], "--in-place needs the operation softmax"),
        (["logsumexp", "--shape", "4x4", "--causal"], "--dropout need softmax"),
        (["softmax_topk", "--shape", "4x4", "--dim", "0"], "is timed along -1"),
        (["softmax_matmul", "--shape", "4x4", "--dim", "0"], "is timed along -1"),
        (["softmax_matmul", "--shape", "4"], "softmax_matmul expects two axes or more"),
        (["softmax_matmul", "--width", "8"], "--width needs a --shape"),
        (["softmax", "--tf32"], "--tf32 needs one of the operations softmax_matmul"),
        (["linear_softmax", "--width", "8"], "--width needs the operation softmax_matmul"),
        (["softmax", "--transposed"], "linear_divergence; got softmax"),
        (["--features", "8"], "--features needs a --shape"),
        (["--layer", "4x8"], "--layer is 4x8; expected ROWSxFEATURESxCLASSES"),
        (["linear_softmax", "--shape", "4x4", "--dim", "0"], "is timed along -1"),
        (["--shape", "4x5", "--causal", "--window", "2"], "whose last two sizes are equal"),
        (["--shape", "4x5", "--mask", "tree"], "whose last two sizes are equal"),
        (["--shape", "4x4", "--mask", "window"], "--mask window needs --window"),
        (["--shape", "2x1x4x4", "--mask", "packed"], "and a batch of 1"),
        (["--shape", "4x5x5", "--key-heads", "3"], "expected a divisor of the heads"),
        (["softmax", "--key-heads", "3"], "--key-heads needs the operation attention"),
        (["--seed", "4"], "--seed needs --sweep"),
        (["--sweep", "--length", "4"], "--sweep has sizes of its own"),
        (["--layout", "sliced"], "--layout needs a --shape"),
        (["--json", "missing/out.json"], "there is no directory missing"),
        (["--json", "."], "it is a directory"),
        (["--device", "tpu"], "the device is 'tpu'"),
    ],
)
def test_bench_refuses_mistakes_at_once(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    line = error_line(capsys)
    assert message in line
