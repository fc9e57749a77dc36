// The C++ API as a table of functions for Python.
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <string>
#include <vector>

#include "bindings/call.h"
#include "bindings/table.h"
#include "bindings/xla.h"
#include "cuda/common/blas.h"
#include "cuda/installation.h"

namespace softfuse::bindings {
namespace {

using Args = ffi::PackedArgs;

// (kernel): the name, role and type of each of its fields.
ffi::Array<ffi::Array<ffi::String>> fields(const Args& args) {
  ffi::Array<ffi::Array<ffi::String>> result;
  for (const Field& field : kernel_named(args[0].cast<std::string>()).fields) {
    result.push_back({field.name, field.role, field.type});
  }
  return result;
}

// (kernel, names...)
ffi::Function bind_names(const Args& args) {
  std::vector<std::string> names;
  for (int i = 1; i < args.size(); ++i) names.push_back(args[i].cast<std::string>());
  return function_of(kernel_named(args[0].cast<std::string>()), names);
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

ffi::Array<ffi::Any> describe_cuda_installation(const Args& /*args*/) {
  cuda::Installation found;
  if constexpr (SOFTFUSE_WITH_CUDA != 0) found = cuda::installation();
  return {found.runtime, found.driver, std::string(found.architectures)};
}

// Apart from the rest, since to ask is to load a large library.
bool has_cublaslt(const Args& /*args*/) {
  if constexpr (SOFTFUSE_WITH_CUDA != 0) return cuda::has_blas();
  return false;
}

template <class Argument, auto kSet>
void set(const Args& args) {
  kSet(args[0].cast<Argument>());
}

ffi::Map<ffi::String, ffi::Function> functions() {
  ffi::Map<ffi::String, ffi::Function> table;
  const auto add = [&](const std::string& name, auto body) {
    table.Set(name, function_from(body));
  };
  add("fields", fields);
  add("bind", bind_names);
  add("xla_call", xla_call);
  add("xla_workspace_size", xla_workspace_size);
  add("default_max_workspace", [](const Args& args) {
    const Device device = args[0].cast<bool>() ? Device::cuda() : Device::cpu();
    return static_cast<std::int64_t>(default_max_workspace(device));
  });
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
  add("cuda_installation", describe_cuda_installation);
  add("has_cublaslt", has_cublaslt);
  add("prefer_huge_pages", [](const Args& args) { prefer_huge_pages(*args[0].cast<DLTensor*>()); });
  add("softmax_kernel_name", kernel_name);
  return table;
}

}  // namespace

#pragma GCC diagnostic ignored "-Wunused-parameter"
TVM_FFI_DLL_EXPORT_TYPED_FUNC(functions, functions)

}  // namespace softfuse::bindings
