"""Show the version, the devices, and the instruction set and kernels in use."""

import argparse
from itertools import groupby

import tvm_ffi

import softfuse
from softfuse import _installation, _native

_ROWS = 4096
_LENGTHS = [2**power for power in range(1, 31)]


def execute(arguments: argparse.Namespace) -> None:
    print(f"softfuse {softfuse.__version__}, built {_installation.build()}")
    print(
        f"cpu: {_native.cpu_instruction_set()} (of {', '.join(_native.cpu_instruction_sets())}), "
        f"{softfuse.get_num_threads()} threads"
    )
    _print_kernels(None)
    devices = _native.cuda_devices()
    if not devices:
        print(f"cuda: {_installation.why_no_gpu()}")
    for index, (name, capability, multiprocessors, path) in enumerate(devices):
        print(
            f"cuda:{index}: {name}, compute capability {capability / 10}, "
            f"{multiprocessors} multiprocessors, {path} path"
        )
        if path != "unsupported":
            _print_kernels(index)
            for each in _installation.drawbacks(capability):
                print(f"  warning: {each}")


def _print_kernels(device: int | None) -> None:
    for dtype in ("bfloat16", "float32", "float64"):
        given = tvm_ffi.dtype(dtype), _ROWS
        kernels = {n: _native.softmax_kernel_name(*given, n, device) for n in _LENGTHS}
        spans = [(kernel, max(lengths)) for kernel, lengths in groupby(kernels, kernels.get)]
        bounded = "".join(f"{kernel} to {length:,}, then " for kernel, length in spans[:-1])
        print(f"  softmax's kernel, by the length of {dtype} rows: {bounded}{spans[-1][0]}")
