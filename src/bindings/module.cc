// The C++ API as a table of functions for Python.
//
// An operation's last two arguments are its stream and its workspace. On CUDA, one that needs a
// workspace and has none does nothing but return the size, so that Python can take it from the
// framework's allocator and call again. Otherwise it runs, and returns 0.
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/string.h>

#include <string>
#include <vector>

#include "bindings/arguments.h"

namespace softfuse::bindings {
namespace {

using Args = ffi::PackedArgs;

template <auto kRun, auto kWorkspaceSize, class... Arguments>
std::int64_t run(const Args& args, Device device, const Arguments&... arguments) {
  const Context context = context_from(device, args[args.size() - 2], args[args.size() - 1]);
  if (device.kind == Device::Kind::kCuda && context.workspace.empty()) {
    if (const std::size_t bytes = kWorkspaceSize(arguments..., context); bytes > 0) {
      return static_cast<std::int64_t>(bytes);
    }
  }
  kRun(arguments..., context);
  return 0;
}

// (x, dim, scores, out, state max, state sum, ...)
template <auto kRun, auto kWorkspaceSize>
std::int64_t normalise(const Args& args) {
  const auto x = view_from<ConstView>(args[0]);
  SoftmaxOptions options{.dim = axes_from(args[1])};
  read_scores(args[2], options.score);
  if (args[4] != nullptr) options.state = state_from(args[4], args[5]);
  return run<kRun, kWorkspaceSize>(args, x.device, x, view_from(args[3]), options);
}

// (x, dim, scores, outputs..., ...)
template <auto kRun, auto kWorkspaceSize, class Out>
std::int64_t reduce(const Args& args, const Out& out) {
  const auto x = view_from<ConstView>(args[0]);
  ReduceOptions options{.dim = axes_from(args[1])};
  read_scores(args[2], options.score);
  return run<kRun, kWorkspaceSize>(args, x.device, x, out, options);
}

// (out max, out sum, the max and sum of each state..., ...)
std::int64_t merge(const Args& args) {
  std::vector<ConstStateView> states;
  for (int i = 2; i < args.size() - 2; i += 2) states.push_back(state_from(args[i], args[i + 1]));
  const StateView out{.max = view_from(args[0]), .sum = view_from(args[1])};
  return run<merge_states, merge_states_workspace_size>(args, out.max.device, std::span(states),
                                                        out);
}

// (max, sum, out, ...)
std::int64_t logsumexp_of_state(const Args& args) {
  const View out = view_from(args[2]);
  state_logsumexp(state_from(args[0], args[1]), out, context_from(out.device, args[3], args[4]));
  return 0;
}

// (operation, x, dim, keepdim)
ffi::Shape shape_of_reduction(const Args& args) {
  const Dims shape = reduced_shape(view_from(args[1]).shape, axes_from(args[2]),
                                   args[3].cast<bool>(), args[0].cast<std::string>());
  return {shape.begin(), shape.end()};
}

// (dtype, rows, length, CUDA device or None)
std::string kernel_name(const Args& args) {
  const Device device = args[3] == nullptr ? Device::cpu() : Device::cuda(args[3].cast<int>());
  return softmax_kernel_name(dtype_from(args[0].cast<DLDataType>()), args[1].cast<std::int64_t>(),
                             args[2].cast<std::int64_t>(), device);
}

ffi::Array<ffi::Any> describe_cuda_devices(const Args& /*args*/) {
  ffi::Array<ffi::Any> result;
  for (const CudaDevice& device : cuda_devices()) {
    result.push_back(ffi::Array<ffi::Any>{device.name, device.compute_capability,
                                          device.multiprocessors, device.path});
  }
  return result;
}

template <class Argument, auto kSet>
std::nullptr_t set(const Args& args) {
  kSet(args[0].cast<Argument>());
  return nullptr;
}

ffi::Map<ffi::String, ffi::Function> functions() {
  ffi::Map<ffi::String, ffi::Function> table;
  const auto add = [&](const char* name, auto body) { table.Set(name, function_from(body)); };
  add("softmax", normalise<softmax, softmax_workspace_size>);
  add("log_softmax", normalise<log_softmax, log_softmax_workspace_size>);
  add("logsumexp", [](const Args& args) {
    return reduce<logsumexp, logsumexp_workspace_size>(args, view_from(args[3]));
  });
  add("softmax_state", [](const Args& args) {
    const StateView out{.max = view_from(args[3]), .sum = view_from(args[4])};
    return reduce<softmax_state, softmax_state_workspace_size>(args, out);
  });
  add("merge_states", merge);
  add("state_logsumexp", logsumexp_of_state);
  add("reduced_shape", shape_of_reduction);

  add("set_num_threads", set<int, set_num_threads>);
  add("cap_cpu_instruction_set", set<std::string, cap_cpu_instruction_set>);
  add("cap_cuda_path", set<std::string, cap_cuda_path>);
  add("get_num_threads", [](const Args&) { return get_num_threads(); });
  add("version", [](const Args&) { return std::string(version()); });
  add("built_with_cuda", [](const Args&) { return built_with_cuda(); });
  add("cpu_instruction_set", [](const Args&) { return cpu_instruction_set(); });
  add("cpu_instruction_sets", [](const Args&) {
    ffi::Array<ffi::String> names;
    for (const std::string& name : cpu_instruction_sets()) names.push_back(name);
    return names;
  });
  add("cuda_devices", describe_cuda_devices);
  add("softmax_kernel_name", kernel_name);
  return table;
}

}  // namespace

// NOLINTNEXTLINE(clang-diagnostic-unused-parameter)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(functions, functions)

}  // namespace softfuse::bindings
