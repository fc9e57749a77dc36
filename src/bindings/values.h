// For each C++ type that a binding holds: its name in a schema, and how to read it from tvm-ffi.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>

#include "core/numbers.h"
#include "ops/common/binding.h"
#include "ops/common/checks.h"

namespace softfuse::bindings {

namespace ffi = tvm::ffi;

inline DType dtype_from(DLDataType type) {
  const auto is = [&](DLDataTypeCode code, std::uint8_t bits) {
    return type.code == code && type.bits == bits;
  };
  if (is(kDLFloat, 32)) return DType::kFloat32;
  // NumPy's bfloat16 and float8 cannot cross DLPack, and come as integers that nothing else takes.
  if (is(kDLBfloat, 16) || is(kDLUInt, 16)) return DType::kBFloat16;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLFloat, 64)) return DType::kFloat64;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLBool, 8)) return DType::kBool;
  if (is(kDLFloat8_e4m3fn, 8) || is(kDLUInt, 8)) return DType::kFloat8E4M3;
  if (is(kDLFloat8_e5m2, 8) || is(kDLInt, 8)) return DType::kFloat8E5M2;
  throw TypeError("softfuse: an array has a type that no operation takes");
}

inline Device device_from(DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCUDA || type == kDLCUDAManaged) return Device::cuda(device.device_id);
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  throw TypeError("softfuse: an array is on neither the CPU nor CUDA");
}

inline Dims dims_from(ffi::AnyView integers) {
  Dims dims;
  for (const std::int64_t each : integers.cast<ffi::Array<std::int64_t>>()) dims.push_back(each);
  return dims;
}

template <class T>
concept IsView = std::is_same_v<T, View> || std::is_same_v<T, ConstView>;

// These are the keys of the table in python/softfuse/_types.py.
inline std::string type_of(const IsView auto& /*target*/) { return "floats"; }
inline std::string type_of(const Parts<View>& /*target*/) { return "floats"; }
inline std::string type_of(const Parts<ConstView>& /*target*/) { return "floats"; }
inline std::string type_of(bool /*target*/) { return "bool"; }
inline std::string type_of(std::int64_t /*target*/) { return "int"; }
inline std::string type_of(std::size_t /*target*/) { return "bytes"; }
inline std::string type_of(double /*target*/) { return "float"; }
inline std::string type_of(const Scale& /*target*/) { return "float"; }
inline std::string type_of(const NumberOrArray& /*target*/) { return "float"; }
inline std::string type_of(const Axes& /*target*/) { return "axes?"; }
inline std::string type_of(const Window& /*target*/) { return "window?"; }
inline std::string type_of(const Piece& /*target*/) { return "piece?"; }
inline std::string type_of(const Seed& /*target*/) { return "seed?"; }
inline std::string type_of(Causal /*target*/) { return "causal"; }
inline std::string type_of(Reduction /*target*/) { return "reduction"; }
inline std::string type_of(Shard::Step /*target*/) { return "int"; }
inline std::string type_of(ForResults target) { return std::string(target.type); }
template <class T>
std::string type_of(const As<T>& target) {
  return std::string(target.type);
}
template <class T>
std::string type_of(const std::optional<T>& /*target*/) {
  return type_of(T{}) + "?";
}
template <class Struct, class T>
std::string type_of(const Within<Struct, T>& /*target*/) {
  return type_of(T{}) + "?";
}

// `value` is never None below.

template <class T>
  requires std::is_arithmetic_v<T>
void read(ffi::AnyView value, T& target) {
  target = value.cast<T>();
}

template <class T>
  requires std::is_enum_v<T>
void read(ffi::AnyView value, T& target) {
  target = static_cast<T>(value.cast<int>());
}

void read(ffi::AnyView value, IsView auto& view) {
  const DLTensor& tensor = *value.cast<DLTensor*>();
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  view.dtype = dtype_from(tensor.dtype);
  view.shape = std::span(tensor.shape, rank);
  view.device = device_from(tensor.device);
  if (tensor.strides == nullptr) return;
  // CuPy divides strides by the element size as unsigned numbers, which clears the top bits of a
  // negative one. Extending the sign again leaves every stride that can occur as it is.
  constexpr int kLostBits = 3;
  for (const std::int64_t stride : std::span(tensor.strides, rank)) {
    view.strides.push_back(stride << kLostBits >> kLostBits);
  }
}

template <IsView AnyView>
void read(ffi::AnyView value, Parts<AnyView>& parts) {
  if (const auto listed = value.as<ffi::Array<ffi::Any>>()) {
    for (const ffi::Any& part : *listed) read(part, parts.emplace_back());
    return;
  }
  View stack;
  read(value, stack);
  const Dims strides = stack.strides.empty() ? dense_strides(stack.shape) : stack.strides;
  for (std::int64_t i = 0; i < stack.shape[0]; ++i) {
    parts.push_back({static_cast<std::byte*>(stack.data) + i * strides[0] * size_of(stack.dtype),
                     stack.dtype, std::span(stack.shape.begin() + 1, stack.shape.end()),
                     std::span(strides.begin() + 1, strides.end()), stack.device});
  }
}

inline void read(ffi::AnyView value, Scale& scale) { scale = value.cast<double>(); }

inline void read(ffi::AnyView value, NumberOrArray& factor) {
  if (const auto number = value.try_cast<double>()) {
    factor = *number;
  } else {
    read(value, factor.emplace<ConstView>());
  }
}

template <class Number>
void read(ffi::AnyView value, PerRow<Number>& per_row) {
  if (const auto number = value.try_cast<Number>()) {
    per_row = *number;
  } else {
    read(value, per_row.template emplace<ConstView>());
  }
}

inline void read(ffi::AnyView value, Seed& seed) {
  if (const auto number = value.as<std::int64_t>()) {
    seed = *number;
  } else {
    read(value, seed.emplace<ConstView>());
  }
}

inline void read(ffi::AnyView value, Axes& axes) {
  const auto axis = value.as<std::int64_t>();
  axes = axis ? Axes(*axis) : Axes(dims_from(value));
}

inline void read(ffi::AnyView value, Window& window) {
  const Dims sides = dims_from(value);
  window = {.left = sides[0], .right = sides[1]};
}

inline void read(ffi::AnyView value, Piece& piece) {
  const Dims numbers = dims_from(value);
  piece = {.start = numbers[0], .total = numbers[1]};
}

inline void read(ffi::AnyView /*value*/, ForResults /*target*/) {}

template <class T>
void read(ffi::AnyView value, std::optional<T>& target) {
  read(value, target.emplace());
}

template <class T>
void read(ffi::AnyView value, As<T> typed) {
  read(value, typed.target);
}

template <class Struct, class T>
void read(ffi::AnyView value, Within<Struct, T> within) {
  read(value, (within.whole ? *within.whole : within.whole.emplace()).*within.member);
}

}  // namespace softfuse::bindings
