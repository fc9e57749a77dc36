// The C++ API as a table of functions for Python.
//
// An operation's last two arguments are its stream, or None, and a function that allocates its
// workspace from (bytes, GPU index or -1).
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/string.h>

#include <string>
#include <vector>

#include "bindings/arguments.h"

namespace softfuse::bindings {
namespace {

using Args = ffi::PackedArgs;

// (x, dim, scores, out, state max, state sum, ...)
template <auto kOperation>
void normalise(const Args& args) {
  const auto x = view_from<ConstView>(args[0]);
  SoftmaxOptions options{.dim = axes_from(args[1])};
  read_scores(args[2], options.score);
  if (args[4] != nullptr) options.state = state_from(args[4], args[5]);
  kOperation(x, view_from(args[3]), options, Call(args, x.device).context());
}

// (x, dim, scores, outputs..., ...)
template <auto kOperation, class Out>
void reduce(const Args& args, const Out& out) {
  const auto x = view_from<ConstView>(args[0]);
  ReduceOptions options{.dim = axes_from(args[1])};
  read_scores(args[2], options.score);
  kOperation(x, out, options, Call(args, x.device).context());
}

// (out max, out sum, the max and sum of each state..., ...)
void merge(const Args& args) {
  std::vector<ConstStateView> states;
  for (int i = 2; i < args.size() - 2; i += 2) states.push_back(state_from(args[i], args[i + 1]));
  const StateView out{.max = view_from(args[0]), .sum = view_from(args[1])};
  merge_states(states, out, Call(args, out.max.device).context());
}

// (max, sum, out, ...)
void logsumexp_of_state(const Args& args) {
  const View out = view_from(args[2]);
  state_logsumexp(state_from(args[0], args[1]), out, Call(args, out.device).context());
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
void set(const Args& args) {
  kSet(args[0].cast<Argument>());
}

ffi::Map<ffi::String, ffi::Function> functions() {
  ffi::Map<ffi::String, ffi::Function> table;
  const auto add = [&](const char* name, auto body) { table.Set(name, function_from(body)); };
  add("softmax", normalise<softmax>);
  add("log_softmax", normalise<log_softmax>);
  add("logsumexp", [](const Args& args) { reduce<logsumexp>(args, view_from(args[3])); });
  add("softmax_state", [](const Args& args) {
    const StateView out{.max = view_from(args[3]), .sum = view_from(args[4])};
    reduce<softmax_state>(args, out);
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

#pragma GCC diagnostic ignored "-Wunused-parameter"
TVM_FFI_DLL_EXPORT_TYPED_FUNC(functions, functions)

}  // namespace softfuse::bindings
