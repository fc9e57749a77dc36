"""The compiled library's functions; src/bindings/module.cc gives their arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import tvm_ffi

import softfuse

Function: TypeAlias = Callable[..., Any]


def _load() -> tvm_ffi.Module:
    # An editable install keeps the library in another of the package's directories.
    for directory in softfuse.__path__:
        if (library := Path(directory, "libsoftfuse_python.so")).exists():
            return tvm_ffi.load_module(str(library))
    raise ImportError("softfuse's compiled library is missing; install the package with pip")


_functions: dict[str, Function] = dict(_load()["functions"]().items())

softmax = _functions["softmax"]
log_softmax = _functions["log_softmax"]
logsumexp = _functions["logsumexp"]
softmax_state = _functions["softmax_state"]
merge_states = _functions["merge_states"]
state_logsumexp = _functions["state_logsumexp"]
reduced_shape = _functions["reduced_shape"]

built_with_cuda = _functions["built_with_cuda"]
cap_cpu_instruction_set = _functions["cap_cpu_instruction_set"]
cap_cuda_path = _functions["cap_cuda_path"]
cpu_instruction_set = _functions["cpu_instruction_set"]
cpu_instruction_sets = _functions["cpu_instruction_sets"]
cuda_devices = _functions["cuda_devices"]
get_num_threads = _functions["get_num_threads"]
set_num_threads = _functions["set_num_threads"]
softmax_kernel_name = _functions["softmax_kernel_name"]
version = _functions["version"]
