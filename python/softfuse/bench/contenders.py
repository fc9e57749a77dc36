"""softfuse and its peers, for the row operations without options.

Each gives a call for a workload, or None if it has no such operation. A peer that is not installed
raises ImportError.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from softfuse.bench.workloads import Call, Workload, as_tensor


def softfuse(work: Workload) -> Call:
    operation, dim, out = work.case.kind.function, work.case.dim, work.out
    if work.case.in_place:
        return lambda x: operation(x, dim, out=x)
    return (lambda x: operation(x, dim)) if out is None else lambda x: operation(x, dim, out=out)


def _naive(work: Workload) -> Call | None:
    if not work.on_gpu and work.x.itemsize == 2:
        return None  # NumPy would add in 16 bits, one number at a time.
    return functools.partial(work.case.kind.steps, dim=work.case.dim, style="naive")


def _torch(work: Workload, compiles: bool = False) -> Call | None:
    import torch

    operation, dim = getattr(torch, work.case.operation, None), work.case.dim
    if operation is None or (compiles and work.case.host_time):
        return None
    if compiles:
        torch.compiler.reset()
        compiled = torch.compile(lambda x: operation(x, dim), dynamic=False, fullgraph=True)
        return lambda x: compiled(as_tensor(x))
    if work.on_gpu:
        return lambda x: operation(x, dim)
    tensor = as_tensor(work.x)
    options = {} if work.out is None else {"out": as_tensor(work.out)}
    return lambda _: operation(tensor, dim, **options)


def _gpu_kernel(module: str, name: str, work: Workload) -> Call | None:
    """A softmax of contiguous matrices. `name` may be that of an autograd function."""
    case = work.case
    is_plain = case.operation == "softmax" and case.dim == -1 and not case.layout
    if not work.on_gpu or not is_plain or case.dtype == "float64":
        return None
    found = getattr(import_module(module), name)
    softmax = getattr(found, "apply", found)
    return lambda x: softmax(x.view(-1, case.length)).view(x.shape)


def _onnx_runtime(work: Workload) -> Call | None:
    case = work.case
    if work.out is None or case.layout or work.x.itemsize == 2:
        return None
    from onnx import helper
    from onnxruntime import InferenceSession, SessionOptions

    element = helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype))
    x, y = (helper.make_tensor_value_info(name, element, case.shape) for name in "xy")
    kind = "Softmax" if case.operation == "softmax" else "LogSoftmax"
    graph = helper.make_graph([helper.make_node(kind, ["x"], ["y"], axis=case.dim)], kind, [x], [y])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    options = SessionOptions()
    options.intra_op_num_threads = work.threads
    # Its threads spin during a run, as by default, but not through the next contender's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = runtime.io_binding()
    binding.bind_cpu_input("x", work.x)
    binding.bind_output("y", "cpu", 0, work.out.dtype, case.shape, work.out.ctypes.data)

    def call(_: Any) -> Any:
        runtime.run_with_iobinding(binding)
        return work.out

    return call


def _scipy(work: Workload) -> Call | None:
    if work.on_gpu or work.x.itemsize == 2 or work.case.operation == "softmax_state":
        return None
    from scipy import special

    return functools.partial(getattr(special, work.case.operation), axis=work.case.dim)


PEERS: dict[str, Callable[[Workload], Call | None]] = {
    "naive": _naive,
    "eager": _torch,
    "compile": functools.partial(_torch, compiles=True),
    "triton": functools.partial(_gpu_kernel, "softfuse.bench.triton_softmax", "softmax"),
    "liger": functools.partial(_gpu_kernel, "liger_kernel.ops.softmax", "LigerSoftmaxFunction"),
    "quack": functools.partial(_gpu_kernel, "quack.softmax", "softmax"),
    "onnxruntime": _onnx_runtime,
    "scipy": _scipy,
    # No row operation has these.
    "chunked": lambda _: None,  # PyTorch's own linear_cross_entropy.
    "trl": lambda _: None,  # Its chunked log-probabilities and divergence.
    "product": lambda _: None,  # The matrix product alone.
    "logsumexp": lambda _: None,  # softfuse's own, which a draw cannot beat.
    "sdpa": lambda _: None,  # scaled_dot_product_attention, with the backend of its choice...
    "flash": lambda _: None,  # ...or with this one...
    "cudnn": lambda _: None,  # ...or this.
    "flex": lambda _: None,  # FlexAttention, compiled.
    "varlen": lambda _: None,  # PyTorch's attention for packed sequences.
}
