"""The commands say what keeps a build from a GPU, or slows it there."""

import os
import subprocess
import sys

import numpy as np
import pytest

from softfuse import _installation, _native
from softfuse.cli import main

WHEEL = "80,90a-real,100-real,120-real"


def test_a_driver_that_is_too_old_is_named(tmp_path):
    if not _native.built_with_cuda():
        pytest.skip("this build has no CUDA")
    (tmp_path / "driver.cc").write_text(
        'extern "C" int cuDriverGetVersion(int* version) { *version = 11080; return 0; }'
    )
    subprocess.run(["c++", "-shared", "-o", "libcuda.so.1", "driver.cc"], cwd=tmp_path, check=True)
    program = (
        "import sys; sys.modules['torch'] = None; from softfuse.cli import main; main(['info'])"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    text = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "cuda: the driver supports CUDA 11.8, and this build needs" in text


@pytest.mark.parametrize(
    ("architectures", "capability", "driver", "effect"),
    [
        *[(WHEEL, capability, 13000, None) for capability in (80, 89, 90, 103, 121)],
        (WHEEL, 110, 13010, "the driver compiles each kernel"),
        (WHEEL, 110, 13000, "only a driver for CUDA 13.1 or later can compile"),
        ("80-virtual", 80, 13010, "the driver compiles each kernel"),
        ("90a-real", 100, 13010, "no kernel can run"),
        ("86", 80, 13010, "no kernel can run"),
    ],
)
def test_kernels_that_the_build_lacks(monkeypatch, architectures, capability, driver, effect):
    monkeypatch.setattr(_native, "cuda_installation", lambda: (13010, driver, architectures))
    monkeypatch.setattr(_native, "has_cublaslt", lambda: True)
    found = list(_installation.drawbacks(capability))
    assert [effect in each for each in found] == [True] * (effect is not None)


def test_info_names_a_missing_cublaslt(monkeypatch, capsys):
    monkeypatch.setattr(_native, "cuda_installation", lambda: (13000, 13000, WHEEL))
    monkeypatch.setattr(_native, "has_cublaslt", lambda: False)
    monkeypatch.setattr(_native, "cuda_devices", lambda: [("A100", 80, 108, "portable")])
    monkeypatch.setattr(_native, "softmax_kernel_name", lambda *_: "any")
    assert main(["info"]) == 0
    assert "warning: libcublasLt.so.13 is missing" in capsys.readouterr().out


def test_info_names_the_build(monkeypatch, capsys):
    monkeypatch.setattr(_native, "built_with_cuda", lambda: True)
    monkeypatch.setattr(_native, "cuda_installation", lambda: (12080, 0, WHEEL))
    monkeypatch.setattr(_native, "cuda_devices", list)
    assert main(["info"]) == 0
    assert f"built with CUDA 12.8 for the architectures {WHEEL}\n" in capsys.readouterr().out


@pytest.mark.parametrize("variable", ["SOFTFUSE_CUDA_PATH", "SOFTFUSE_CUDA_LIMITS"])
def test_info_names_a_bad_variable_with_or_without_a_gpu(variable):
    if not _native.built_with_cuda():
        pytest.skip("this build has no CUDA")
    program = "import sys; sys.modules['torch'] = None; from softfuse.cli import main;"
    command = [sys.executable, "-c", program + "sys.exit(main(['info']))"]
    environment = os.environ | {"SOFTFUSE_CUDA_LIMITS": "sm_80", variable: "ampere"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f"{variable} is 'ampere'; expected one of" in done.stderr


@pytest.mark.parametrize("major", [12, 13])
def test_the_cublaslt_of_the_process_is_the_only_one(tmp_path, major):
    if not _native.built_with_cuda():
        pytest.skip("this build has no CUDA")
    name = f"libcublasLt.so.{major}"
    command = ["c++", "-shared", f"-Wl,-soname,{name}", "-o", name, "-xc++", os.devnull]
    subprocess.run(command, cwd=tmp_path, check=True)
    program = (
        f"import ctypes, sys; sys.modules['torch'] = None; ctypes.CDLL('./{name}');"
        "from softfuse import _native; assert _native.has_cublaslt();"
        "print(open('/proc/self/maps').read())"
    )
    maps = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert {word for word in maps.split() if "libcublasLt" in word} == {str(tmp_path / name)}


@pytest.mark.parametrize(("device", "lines"), [("auto", 1), ("cpu", 0)])
def test_run_says_when_it_falls_back_to_the_cpu(monkeypatch, capsys, tmp_path, device, lines):
    monkeypatch.setattr(_native, "cuda_devices", list)
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((2, 3)))
    assert main(["run", "softmax", "x.npy", "-o", "p.npy", "--device", device]) == 0
    assert capsys.readouterr().err.count("softfuse: using the CPU, since") == lines
