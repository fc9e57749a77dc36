"""The compiled library's functions; src/bindings gives their arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import tvm_ffi

import softfuse

Function: TypeAlias = Callable[..., Any]

# In place of a kernel's workspace: the values of Workspace in src/bindings/arguments.h.
ONLY_ASK, FROM_FRAMEWORK = 0, 1


def _load() -> tvm_ffi.Module:
    # An editable install keeps the library in another of the package's directories.
    for directory in softfuse.__path__:
        if (library := Path(directory, "libsoftfuse_python.so")).exists():
            return tvm_ffi.load_module(str(library))
    raise ImportError("softfuse's compiled library is missing; install the package with pip")


FUNCTIONS: dict[str, Function] = dict(_load()["functions"]().items())

built_with_cuda = FUNCTIONS["built_with_cuda"]
cap_cpu_instruction_set = FUNCTIONS["cap_cpu_instruction_set"]
cap_cuda_path = FUNCTIONS["cap_cuda_path"]
cpu_instruction_set = FUNCTIONS["cpu_instruction_set"]
cpu_instruction_sets = FUNCTIONS["cpu_instruction_sets"]
cuda_devices = FUNCTIONS["cuda_devices"]
default_max_workspace = FUNCTIONS["default_max_workspace"]
get_num_threads = FUNCTIONS["get_num_threads"]
prefer_huge_pages = FUNCTIONS["prefer_huge_pages"]
set_num_threads = FUNCTIONS["set_num_threads"]
softmax_kernel_name = FUNCTIONS["softmax_kernel_name"]
version = FUNCTIONS["version"]
xla_call = FUNCTIONS["xla_call"]
xla_workspace_size = FUNCTIONS["xla_workspace_size"]
