"""The compiled library's functions; src/bindings gives their arguments."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import tvm_ffi

import softfuse

Function: TypeAlias = Callable[..., Any]

# In place of a kernel's workspace: the values of Workspace in src/bindings/call.h.
ONLY_ASK, FROM_FRAMEWORK = 0, 1


def _load() -> tvm_ffi.Module:
    # An editable install keeps the library in another of the package's directories.
    for directory in softfuse.__path__:
        if (library := Path(directory, "libsoftfuse_python.so")).exists():
            return tvm_ffi.load_module(str(library))
    raise ImportError("softfuse's compiled library is missing; install the package with pip")


_FUNCTIONS: dict[str, Function] = dict(_load()["functions"]().items())

# (kernel, *names) gives a function of (stream, workspace, *values).
bind: Callable[..., Function] = functools.cache(_FUNCTIONS["bind"])
built_with_cuda = _FUNCTIONS["built_with_cuda"]
cap_cpu_instruction_set = _FUNCTIONS["cap_cpu_instruction_set"]
cap_cuda_path = _FUNCTIONS["cap_cuda_path"]
cpu_instruction_set = _FUNCTIONS["cpu_instruction_set"]
cpu_instruction_sets = _FUNCTIONS["cpu_instruction_sets"]
cuda_devices = _FUNCTIONS["cuda_devices"]
cuda_installation = _FUNCTIONS["cuda_installation"]
default_max_workspace = _FUNCTIONS["default_max_workspace"]
fields = _FUNCTIONS["fields"]
get_num_threads = _FUNCTIONS["get_num_threads"]
has_cublaslt = _FUNCTIONS["has_cublaslt"]
prefer_huge_pages = _FUNCTIONS["prefer_huge_pages"]
set_num_threads = _FUNCTIONS["set_num_threads"]
softmax_kernel_name = _FUNCTIONS["softmax_kernel_name"]
version = _FUNCTIONS["version"]
xla_call = _FUNCTIONS["xla_call"]
xla_workspace_size = _FUNCTIONS["xla_workspace_size"]
