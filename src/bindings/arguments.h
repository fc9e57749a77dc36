// Turns the values that tvm-ffi passes into the C++ API's types, and exceptions into Python's.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cstdint>
#include <stdexcept>

#include "softfuse/softfuse.h"

namespace softfuse::bindings {

namespace ffi = tvm::ffi;

// Python has refused every other type. NumPy's bfloat16 cannot cross DLPack, and comes as uint16.
inline DType dtype_from(DLDataType type) {
  if (type.code != kDLFloat) return DType::kBFloat16;
  if (type.bits == 16) return DType::kFloat16;
  return type.bits == 32 ? DType::kFloat32 : DType::kFloat64;
}

inline Device device_from(DLDevice device) {
  const bool on_gpu = device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged;
  return on_gpu ? Device::cuda(device.device_id) : Device::cpu();
}

template <class AnyView = View>
AnyView view_from(ffi::AnyView value) {
  const DLTensor& tensor = *value.cast<DLTensor*>();
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  AnyView view{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
               .dtype = dtype_from(tensor.dtype),
               .shape = Dims(std::span(tensor.shape, rank)),
               .device = device_from(tensor.device)};
  if (tensor.strides == nullptr) return view;
  // CuPy divides strides by the element size as unsigned numbers, which clears the top bits of a
  // negative one. Extending the sign again leaves every stride that can occur as it is.
  constexpr int kLostBits = 3;
  for (const std::int64_t stride : std::span(tensor.strides, rank)) {
    view.strides.push_back(stride << kLostBits >> kLostBits);
  }
  return view;
}

inline ConstStateView state_from(ffi::AnyView max, ffi::AnyView sum) {
  return {.max = view_from<ConstView>(max), .sum = view_from<ConstView>(sum)};
}

// None, an integer, or a tuple of integers.
inline Axes axes_from(ffi::AnyView dim) {
  if (dim == nullptr) return Axes::all();
  if (const auto axis = dim.as<std::int64_t>()) return *axis;
  Dims axes;
  for (const std::int64_t axis : dim.cast<ffi::Array<std::int64_t>>()) axes.push_back(axis);
  return Axes(axes);
}

// None, or (scale, softcap, temperature).
inline void read_scores(ffi::AnyView packed, ScoreOptions& options) {
  if (packed == nullptr) return;
  const auto values = packed.cast<ffi::Array<ffi::Any>>();
  options.scale = values[0].cast<double>();
  if (values[1] != nullptr) options.softcap = values[1].cast<double>();
  if (const auto number = values[2].as<double>()) {
    options.temperature = *number;
  } else {
    options.temperature = view_from<ConstView>(values[2]);
  }
}

// The context of a call whose last two arguments are a stream and the framework's allocator.
class Call {
 public:
  Call(const ffi::PackedArgs& args, Device device)
      : allocator_(args[args.size() - 1]), device_(device) {
    if (const ffi::AnyView stream = args[args.size() - 2]; stream != nullptr) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      context_.stream = reinterpret_cast<void*>(stream.cast<std::int64_t>());
    } else if (device.kind == Device::Kind::kCuda) {
      // tvm-ffi has asked the framework that made the arrays for its current stream.
      context_.stream = TVMFFIEnvGetStream(kDLCUDA, device.index);
    }
    context_.allocate = [this](std::size_t bytes) {
      const int gpu = device_.kind == Device::Kind::kCuda ? device_.index : -1;
      workspace_ = allocator_.cast<ffi::Function>()(static_cast<std::int64_t>(bytes), gpu);
      return view_from(workspace_).data;
    };
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  ffi::AnyView allocator_;
  Device device_;
  ffi::Any workspace_;
  Context context_;
};

// A function whose exceptions reach Python under the contract's names.
template <class Body>
ffi::Function function_from(Body body) {
  return ffi::Function::FromPacked([body](ffi::PackedArgs args, ffi::Any* result) {
    try {
      if constexpr (std::is_void_v<decltype(body(args))>) {
        body(args);
      } else {
        *result = body(args);
      }
    } catch (const TypeError& error) {
      throw ffi::Error("TypeError", error.what(), "");
    } catch (const std::invalid_argument& error) {
      throw ffi::Error("ValueError", error.what(), "");
    } catch (const std::out_of_range& error) {
      throw ffi::Error("IndexError", error.what(), "");
    } catch (const std::runtime_error& error) {
      throw ffi::Error("RuntimeError", error.what(), "");
    } catch (const std::bad_alloc&) {
      throw ffi::Error("MemoryError", "softfuse: out of memory", "");
    }
  });
}

}  // namespace softfuse::bindings
