"""Moves NumPy arrays to the device that a command runs on, and back."""

import re
import sys
from importlib.util import find_spec
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from softfuse import _installation, _native
from softfuse._errors import CommandError


class Device:
    """The CPU, on which arrays stay as they are."""

    name = "cpu"
    namespace: Any = np  # The module whose functions take this device's arrays.

    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array)

    def dtype(self, dtype: np.dtype[Any]) -> Any:
        """The type as this device's arrays name it."""
        return dtype

    def synchronize(self) -> None:
        """Waits for the work that has been queued."""

    def description(self) -> str:
        if self.name == "cpu":
            return f"the CPU ({_native.cpu_instruction_set()})"
        name, *_, path = _native.cuda_devices()[int(self.name.removeprefix("cuda:"))]
        return f"{name} ({path} path)"


class TorchGpu(Device):
    def __init__(self, index: int) -> None:
        import torch

        self.namespace = torch
        self.name = f"cuda:{index}"

    def upload(self, array: NDArray[Any]) -> Any:
        if array.dtype == bool:
            return self.namespace.from_numpy(array.copy()).to(self.name)
        # Through integers, since PyTorch does not know NumPy's bfloat16.
        bits = np.require(array, requirements=["C", "A", "W"]).view(f"i{array.itemsize}")
        return self.namespace.from_numpy(bits).to(self.name).view(self.dtype(array.dtype))

    def download(self, array: Any) -> NDArray[Any]:
        if array.dtype == self.namespace.bfloat16:
            bits = np.asarray(array.view(self.namespace.int16).cpu())
            return np.asarray(bits.view(ml_dtypes.bfloat16))
        return np.asarray(array.cpu())

    def dtype(self, dtype: np.dtype[Any]) -> Any:
        return getattr(self.namespace, dtype.name)

    def synchronize(self) -> None:
        self.namespace.cuda.synchronize(self.name)


class CupyGpu(Device):
    def __init__(self, index: int) -> None:
        import cupy

        self.namespace = cupy
        self._index = index
        self.name = f"cuda:{index}"

    def upload(self, array: NDArray[Any]) -> Any:
        with self.namespace.cuda.Device(self._index):
            return self.namespace.asarray(array)

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self.namespace.cuda.Device(self._index).synchronize()


def open_device(name: str) -> Device:
    """`cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if it can be used and else the CPU."""
    if name == "auto":
        try:
            return _open_gpu(0)
        except CommandError as error:
            print(f"softfuse: using the CPU, since {error}", file=sys.stderr)
            return Device()
    if name == "cpu":
        return Device()
    if match := re.fullmatch(r"cuda(?::(\d+))?", name):
        return _open_gpu(int(match[1] or 0))
    raise CommandError(f"the device is {name!r}; expected auto, cpu, cuda or cuda:N")


def _open_gpu(index: int) -> Device:
    paths = [path for *_, path in _native.cuda_devices()]
    if not paths:
        raise CommandError(_installation.why_no_gpu())
    if index >= len(paths):
        raise CommandError(f"there is no cuda:{index}; the number of CUDA devices is {len(paths)}")
    if paths[index] == "unsupported":
        raise CommandError(f"cuda:{index} is too old; expected compute capability 8.0 or later")
    if find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return TorchGpu(index)
    if find_spec("cupy"):
        return CupyGpu(index)
    raise CommandError("arrays on a GPU need PyTorch with CUDA, or CuPy; install one of them")
