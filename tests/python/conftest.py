import os
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

import softfuse as sf
from backends import CPU_NAMES, CUDA_NAMES, CpuBackend, CudaBackend, require_gpu
from softfuse import _native
from softfuse._operator import OPERATORS
from softfuse._ops import linear_loss
from softfuse._shapes import type_name
from softfuse._types import REDUCTIONS

# JAX would otherwise take most of the GPU's memory from the other frameworks.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Collect garbage before a capture: freeing a compiled JAX function during one would invalidate it.
torch.compiler.config.force_cudagraph_gc = True

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--thin-older-isas",
        type=int,
        default=1,
        metavar="N",
        help="run about one test in N on each instruction set but the machine's best",
    )


def pytest_collection_modifyitems(config, items):
    def is_dropped(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_older = given.get("backend", given.get("cpu")) in CPU_NAMES[:-1]
        return is_older and zlib.crc32(item.nodeid.encode()) % config.option.thin_older_isas != 0

    config.hook.pytest_deselected(items=list(filter(is_dropped, items)))
    items[:] = [item for item in items if not is_dropped(item)]


def _use(name):
    device, level = name.split("-")
    if device == "cpu":
        _native.cap_cpu_instruction_set(level)
        assert _native.cpu_instruction_set() == level
        yield CpuBackend()
        _native.cap_cpu_instruction_set("")
        return
    require_gpu()
    _native.cap_cuda_path(level)
    if _native.cuda_devices()[0][3] != level:
        pytest.skip(f"this GPU has no {level} path")
    yield CudaBackend()
    _native.cap_cuda_path("")


@pytest.fixture(params=CPU_NAMES + CUDA_NAMES)
def backend(request):
    yield from _use(request.param)


@pytest.fixture(params=CPU_NAMES)
def cpu(request):
    yield from _use(request.param)


@pytest.fixture(params=CUDA_NAMES)
def cuda(request):
    yield from _use(request.param)


@pytest.fixture
def device(backend):
    """The same instruction sets and GPU paths, for PyTorch."""
    return torch.device("cuda" if backend.is_cuda else "cpu")


@pytest.fixture(params=["cpu", "cuda"])
def best_device(request):
    """For tests of the PyTorch glue, in which the kernels' path plays no part."""
    if request.param == "cuda":
        require_gpu()
    return torch.device(request.param)


_KEPT = {
    "nothing": 0,
    "logits": linear_loss.KEEPS_LOGITS,
    "gradients": linear_loss.KEEPS_X | linear_loss.KEEPS_WEIGHT | linear_loss.KEEPS_BIAS,
}


@pytest.fixture(params=_KEPT)
def keep(request, monkeypatch):
    """What a linear loss keeps, which otherwise follows from sizes far larger than a test's."""

    def choose(given, wanted, is_cuda):
        kept = _KEPT[request.param] if REDUCTIONS[given["reduction"]] != "none" else 0
        if kept == linear_loss.KEEPS_LOGITS and type_name(given["weight"].dtype) == "float16":
            pytest.skip("float16 never keeps its logits' gradient")
        return {"keeps": kept if "bias" in given else kept & ~linear_loss.KEEPS_BIAS}

    monkeypatch.setattr("softfuse._frameworks.torch.eager._plans", {})
    for name in ("linear_cross_entropy", "linear_divergence"):
        monkeypatch.setattr(OPERATORS[name], "before_backward", choose)


@pytest.fixture
def without_sdpa(monkeypatch):
    """A test's models are so small that `patch` would leave most of their attention to SDPA."""
    monkeypatch.setattr("softfuse.transformers._sdpa.is_faster", lambda *_: False)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = sf.get_num_threads()
    yield
    sf.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """Or each parallel worker would keep what its largest test took, and together fill the GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
