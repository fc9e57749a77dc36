// Turns the values that tvm-ffi passes into the C++ API's types, and exceptions into Python's.
#pragma once

#include <sys/mman.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "softfuse/softfuse.h"

namespace softfuse::bindings {

namespace ffi = tvm::ffi;

// Python has refused every other type. NumPy's bfloat16 cannot cross DLPack, and comes as uint16.
inline DType dtype_from(DLDataType type) {
  if (type.code == kDLBool) return DType::kBool;
  if (type.code == kDLInt) return type.bits == 32 ? DType::kInt32 : DType::kInt64;
  if (type.code != kDLFloat) return DType::kBFloat16;
  if (type.bits == 16) return DType::kFloat16;
  return type.bits == 32 ? DType::kFloat32 : DType::kFloat64;
}

inline Device device_from(DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device::cuda(device.device_id);
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  throw TypeError("softfuse: an array is on neither the CPU nor CUDA");
}

// None has no integers.
inline Dims dims_from(ffi::AnyView integers) {
  Dims dims;
  if (integers == nullptr) return dims;
  for (const std::int64_t each : integers.cast<ffi::Array<std::int64_t>>()) dims.push_back(each);
  return dims;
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

// For a large host array that has not been written yet. Faulting in small pages takes longer than a
// kernel.
inline void prefer_huge_pages(const DLTensor& array) {
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = static_cast<std::byte*>(array.data) + array.byte_offset;
  std::size_t bytes = ffi::GetDataSize(array);
  if (array.device.device_type == kDLCPU &&
      std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint, so it may fail.
  }
}

// In place of a workspace. Python is never called back for one, since its exceptions, Ctrl-C among
// them, would lose their types on the way.
enum class Workspace : std::uint8_t {
  kOnlyAsk,       // Return its size, and run nothing.
  kFromFramework  // Use the allocator that tvm-ffi has from the arrays.
};

// An operation's arguments, read in order: its stream, its workspace as an array of bytes, its
// results, and its inputs. Those left out are None.
class Call {
 public:
  explicit Call(const ffi::PackedArgs& args, Context context = {})
      : args_(args), context_(std::move(context)) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  [[nodiscard]] bool has_more() const { return next_ < args_.size(); }
  ffi::AnyView any() { return has_more() ? args_[next_++] : ffi::AnyView(); }

  template <class T>
  T value() {
    return any().cast<T>();
  }
  template <class T>
  std::optional<T> value_or_none() {
    const ffi::AnyView given = any();
    return given == nullptr ? std::nullopt : std::optional(given.cast<T>());
  }
  template <class T>
  void read(T& target) {
    if (const ffi::AnyView given = any(); given != nullptr) target = given.cast<T>();
  }

  ConstView input() { return view_from<ConstView>(any()); }
  View output() { return view_from(any()); }

  template <class AnyView = View>
  std::optional<AnyView> optional() {
    const ffi::AnyView given = any();
    if (given == nullptr) return std::nullopt;
    return view_from<AnyView>(given);
  }

  ConstStateView state() { return {.max = input(), .sum = input()}; }
  ConstPartView part() { return {.out = input(), .state = state()}; }

  // None, an integer, or a list of integers.
  Axes axes() {
    const ffi::AnyView dim = any();
    if (dim == nullptr) return Axes::all();
    if (const auto axis = dim.as<std::int64_t>()) return *axis;
    return Axes(dims_from(dim));
  }

  // A rate, and a seed.
  void read(Dropout& dropout) {
    read(dropout.rate);
    const ffi::AnyView seed = any();
    if (const auto number = seed.as<std::int64_t>()) {
      dropout.seed = static_cast<std::uint64_t>(*number);
    } else if (seed != nullptr) {
      dropout.seed = view_from<ConstView>(seed);
    }
  }

  // The fields of Python's Scores.
  void read(ScoreOptions& options) {
    if (!has_more()) return;
    options.mask = optional<ConstView>();
    options.lengths = optional<ConstView>();
    const auto temperatures = optional<ConstView>();
    options.temperature = value<double>();
    if (temperatures) options.temperature = *temperatures;
    options.scale = value<double>();
    options.softcap = value_or_none<double>();
    options.causal = static_cast<Causal>(value<int>());
    if (const auto sides = value_or_none<Integers>()) {
      options.window = {.left = (*sides)[0], .right = (*sides)[1]};
    }
    if (const auto piece = value_or_none<Integers>()) {
      options.piece = {.start = (*piece)[0], .total = (*piece)[1]};
    }
  }

  // For a call on `device`.
  const Context& context(Device device) {
    if (const ffi::AnyView stream = args_[0]; stream != nullptr) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      context_.stream = reinterpret_cast<void*>(stream.cast<std::int64_t>());
    } else if (device.kind == Device::Kind::kCuda) {
      // tvm-ffi has asked the framework that made the arrays for its current stream.
      context_.stream = TVMFFIEnvGetStream(kDLCUDA, device.index);
    }
    const auto request = args_[1].as<std::int64_t>();
    if (request == static_cast<int>(Workspace::kOnlyAsk)) {
      context_.workspace_query = &workspace_size_;
    } else if (request) {
      context_.allocate = [this, device](std::size_t bytes) { return allocate(bytes, device); };
    } else if (args_[1] != nullptr) {
      const View bytes = view_from(args_[1]);
      context_.workspace = {static_cast<std::byte*>(bytes.data),
                            static_cast<std::size_t>(bytes.shape[0])};
    }
    return context_;
  }

  [[nodiscard]] std::int64_t workspace_size() const {
    return static_cast<std::int64_t>(workspace_size_);
  }

 private:
  using Integers = ffi::Array<std::int64_t>;

  void* allocate(std::size_t bytes, Device device) {
    const DLDevice place{device.kind == Device::Kind::kCuda ? kDLCUDA : kDLCPU, device.index};
    workspace_ = ffi::Tensor::FromEnvAlloc(
        TVMFFIEnvTensorAlloc, ffi::Shape{static_cast<std::int64_t>(bytes)}, {kDLUInt, 8, 1}, place);
    prefer_huge_pages(*workspace_.cast<DLTensor*>());
    return view_from(workspace_).data;
  }

  const ffi::PackedArgs& args_;
  int next_ = 2;
  ffi::Any workspace_;
  std::size_t workspace_size_ = 0;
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
