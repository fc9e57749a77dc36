"""Says what keeps this build from a GPU, or slows it there."""

import re
from collections.abc import Iterator

from softfuse import _native


def build() -> str:
    """Which CUDA and which GPUs it was built for."""
    if not _native.built_with_cuda():
        return "without CUDA"
    runtime, _, architectures = _native.cuda_installation()
    return f"with CUDA {_version(runtime)} for the architectures {architectures}"


def why_no_gpu() -> str:
    """Why the list of CUDA devices is empty."""
    if not _native.built_with_cuda():
        return "this softfuse was built without CUDA; install it with nvcc on PATH"
    runtime, driver, _ = _native.cuda_installation()
    if 0 < driver // 1000 < runtime // 1000:
        return (
            f"the driver supports CUDA {_version(driver)}, and this build needs "
            f"{runtime // 1000}.0 or later; update the driver, or build with an older nvcc"
        )
    return "CUDA finds no device" if driver else "there is no NVIDIA driver"


def drawbacks(capability: int) -> Iterator[str]:
    """On a GPU of that compute capability, such as 90."""
    runtime, driver, architectures = _native.cuda_installation()
    built = [(int(n), kind) for n, kind in re.findall(r"(\d+)[af]?-?(\w*)", architectures)]
    earlier = [(each, kind) for each, kind in built if each <= capability]
    if not any(each // 10 == capability // 10 and kind != "virtual" for each, kind in earlier):
        if all(kind == "real" for _, kind in earlier):
            effect = "no kernel can run"
        elif driver < runtime:
            effect = f"only a driver for CUDA {_version(runtime)} or later can compile its kernels"
        else:
            effect = "the driver compiles each kernel at its first use, which can take minutes"
        yield (
            f"this build (for {architectures}) has no code for this GPU, so {effect}; "
            "install softfuse from source on this machine"
        )
    if not _native.has_cublaslt():
        yield (
            f"libcublasLt.so.{runtime // 1000} is missing, so wide products and a layer's "
            "gradients are slower; put it on the library path"
        )


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
