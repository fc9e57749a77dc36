// The C++ API as a table of functions for Python.
#include <sys/mman.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <memory>
#include <string>

#include "bindings/attention.h"
#include "bindings/losses.h"
#include "bindings/operations.h"

namespace softfuse::bindings {
namespace {

using Args = ffi::PackedArgs;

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

// (a contiguous host array that has not been written yet)
void prefer_huge_pages(const Args& args) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = view_from(args[0]).data;
  std::size_t bytes = ffi::GetDataSize(*args[0].cast<DLTensor*>());
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint, so it may fail.
  }
}

template <class Argument, auto kSet>
void set(const Args& args) {
  kSet(args[0].cast<Argument>());
}

ffi::Map<ffi::String, ffi::Function> functions() {
  ffi::Map<ffi::String, ffi::Function> table;
  const auto add = [&](const char* name, auto body) { table.Set(name, function_from(body)); };
  const auto add_operation = [&](const char* name, void (*operation)(Call&)) {
    add(name, [operation](const Args& args) {
      Call call(args);
      operation(call);
    });
  };
  add_operation("softmax", normalise<softmax>);
  add_operation("softmax_backward",
                normalise_backward<softmax_backward, softmax_backward_from_output>);
  add_operation("log_softmax", normalise<log_softmax>);
  add_operation("log_softmax_backward",
                normalise_backward<log_softmax_backward, log_softmax_backward_from_output>);
  add_operation("logsumexp", [](Call& call) { reduce(call, call.output()); });
  add_operation("logsumexp_backward", reduce_backward<logsumexp_backward>);
  add_operation("softmax_state", [](Call& call) { reduce(call, std::nullopt); });
  add_operation("softmax_state_backward", reduce_backward<softmax_state_backward>);
  add_operation("merge_states", merge);
  add_operation("merge_states_backward", merge_backward);
  add_operation("state_logsumexp", logsumexp_of_state);
  add_operation("state_logsumexp_backward", logsumexp_of_state_backward);
  add_operation("cross_entropy", loss);
  add_operation("cross_entropy_backward", loss_backward);
  add_operation("token_logprobs", tokens);
  add_operation("token_logprobs_backward", tokens_backward);
  add_operation("softmax_topk", topk);
  add_operation("softmax_topk_backward", topk_backward);
  add_operation("softmax_matmul", matmul);
  add_operation("softmax_matmul_backward", matmul_backward);
  add_operation("attention", attend);
  add_operation("attention_backward", attend_backward);
  add_operation("merge_outputs", merge_parts);
  add_operation("merge_outputs_backward", merge_parts_backward);
  add_operation("linear_softmax", linear<linear_softmax>);
  add_operation("linear_softmax_backward", linear_backward<linear_softmax_backward>);
  add_operation("linear_log_softmax", linear<linear_log_softmax>);
  add_operation("linear_log_softmax_backward", linear_backward<linear_log_softmax_backward>);
  add_operation("linear_softmax_topk", linear_topk);
  add_operation("linear_softmax_topk_backward", linear_topk_backward);
  add_operation("linear_cross_entropy", linear_loss);
  add_operation("linear_cross_entropy_backward", linear_loss_backward);
  add_operation("linear_token_logprobs", linear_tokens);
  add_operation("linear_token_logprobs_backward", linear_tokens_backward);
  add_operation("merge_loss_totals", merge_totals);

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
  add("prefer_huge_pages", prefer_huge_pages);
  add("softmax_kernel_name", kernel_name);
  return table;
}

}  // namespace

#pragma GCC diagnostic ignored "-Wunused-parameter"
TVM_FFI_DLL_EXPORT_TYPED_FUNC(functions, functions)

}  // namespace softfuse::bindings
