// Operations inside a custom call of XLA, which has only buffers and attributes to give.
//
// The rest comes as JSON: the kernel's name, and then its values by name. An array there is
// {buffer, dtype, shape}, and a floating-point number is {bits}.
#pragma once

#include <tvm/ffi/extra/json.h>

#include <bit>
#include <cfenv>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "bindings/call.h"
#include "bindings/table.h"

namespace softfuse::bindings {

using AddressOfBuffer = std::function<void*(int buffer)>;

// A call's values, as tvm-ffi would have passed them.
class DescribedCall {
 public:
  DescribedCall(const ffi::json::Object& named, DLDevice device,
                const AddressOfBuffer& address_of) {
    for (const auto& [name, given] : named) {
      names_.push_back(name.cast<std::string>());
      const auto fields = given.as<ffi::json::Object>();
      if (!fields) {
        values_.emplace_back(constants_.emplace_back(given));
      } else if (fields->count("bits") > 0) {
        values_.emplace_back(std::bit_cast<double>(fields->at("bits").cast<std::int64_t>()));
      } else {
        Dims& shape = shapes_.emplace_back(dims_from(fields->at("shape")));
        values_.emplace_back(
            &tensors_.emplace_back(DLTensor{.data = address_of(fields->at("buffer").cast<int>()),
                                            .device = device,
                                            .ndim = static_cast<std::int32_t>(shape.size()),
                                            .dtype = fields->at("dtype").cast<DLDataType>(),
                                            .shape = &shape[0],
                                            .strides = nullptr,
                                            .byte_offset = 0}));
      }
    }
  }

  void run(const Kernel& kernel, const Context& context) const {
    kernel.run(kernel.places_of(names_), values_, context);
  }

 private:
  std::vector<std::string> names_;
  std::vector<ffi::AnyView> values_;
  std::deque<ffi::Any> constants_;
  std::deque<Dims> shapes_;
  std::deque<DLTensor> tensors_;
};

inline void run_described(const std::string& description, DLDevice device, const Context& context,
                          const AddressOfBuffer& address_of) {
  const auto parsed = ffi::json::Parse(description).cast<ffi::json::Array>();
  DescribedCall(parsed[1].cast<ffi::json::Object>(), device, address_of)
      .run(kernel_named(parsed[0].cast<std::string>()), context);
}

// XLA's threads flush subnormal numbers to zero, and any that they start would inherit that.
class DefaultFloatingPointMode {
 public:
  DefaultFloatingPointMode() {
    std::fegetenv(&former_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatingPointMode(const DefaultFloatingPointMode&) = delete;
  DefaultFloatingPointMode& operator=(const DefaultFloatingPointMode&) = delete;
  ~DefaultFloatingPointMode() { std::fesetenv(&former_); }

 private:
  std::fenv_t former_{};
};

// (the description's bytes, buffers..., workspace)
inline void xla_call(const ffi::PackedArgs& args) {
  const DLTensor& workspace = *args[args.size() - 1].cast<DLTensor*>();
  const Context context{
      .stream = current_stream(workspace.device),
      .workspace = {static_cast<std::byte*>(workspace.data), ffi::GetDataSize(workspace)}};
  const auto bytes = args[0].cast<ffi::Array<char>>();
  const DefaultFloatingPointMode mode;
  run_described({bytes.begin(), bytes.end()}, workspace.device, context,
                [&](int buffer) { return args[1 + buffer].cast<DLTensor*>()->data; });
}

// (description, the CUDA device or None). XLA's buffers will be aligned and apart, like these.
inline std::int64_t xla_workspace_size(const ffi::PackedArgs& args) {
  constexpr unsigned kAddressBits = 48;
  const auto gpu = args[1].as<int>();
  const DLDevice device{gpu ? kDLCUDA : kDLCPU, gpu.value_or(0)};
  return static_cast<std::int64_t>(workspace_size([&](const Context& context) {
    run_described(args[0].cast<std::string>(), device, context, [](int buffer) {
      return std::bit_cast<void*>(static_cast<std::uintptr_t>(1 + buffer) << kAddressBits);
    });
  }));
}

}  // namespace softfuse::bindings
