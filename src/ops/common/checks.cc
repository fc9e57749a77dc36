#include "ops/common/checks.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>

#include "core/numbers.h"
#include "ops/common/overlap.h"

namespace softfuse {
namespace {

bool fits(int64_t size, int64_t full) { return size == 1 || size == full; }

bool share_memory(const ConstView& a, const ConstView& b) {
  return a.data != nowhere() && b.data != nowhere() && may_overlap(a, b);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '(';
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    stream << (axis > 0 ? ", " : "") << dims[axis];
  }
  return stream << (dims.size() == 1 ? ",)" : ")");
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return stream << "float16";
    case DType::kBFloat16:
      return stream << "bfloat16";
    case DType::kFloat32:
      return stream << "float32";
    case DType::kFloat64:
      return stream << "float64";
    case DType::kBool:
      return stream << "bool";
    case DType::kInt32:
      return stream << "int32";
    case DType::kInt64:
      return stream << "int64";
    case DType::kFloat8E4M3:
      return stream << "float8_e4m3fn";
    case DType::kFloat8E5M2:
      return stream << "float8_e5m2";
  }
  return stream << "number " << static_cast<int>(dtype);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  if (device.kind == Device::Kind::kCpu) return stream << "cpu";
  return stream << "cuda:" << device.index;
}

Dims dense_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t step = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; step *= shape[axis]) strides[axis] = step;
  return strides;
}

int64_t element_count(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

void Checks::kind_of(std::string_view name, DType dtype, Kind kind) const {
  const bool takes_floats = kind != Kind::kInteger;
  const bool takes_integers = kind == Kind::kInteger || kind == Kind::kNumber;
  const bool is_integer = dtype == DType::kInt32 || dtype == DType::kInt64;
  if ((takes_floats && is_float(dtype)) || (takes_integers && is_integer) ||
      (kind == Kind::kMask && dtype == DType::kBool) ||
      (kind == Kind::kCache && is_float8(dtype))) {
    return;
  }
  constexpr std::array kExpected{"float16, bfloat16, float32 or float64", "int32 or int64",
                                 "int32, int64 or a floating-point type",
                                 "bool or a floating-point type", "a floating-point type"};
  fail<TypeError>(name, " has type ", dtype, "; expected ",
                  kExpected.at(static_cast<std::size_t>(kind)));
}

ConstView Checks::input(std::string_view name, const ConstView& view, Kind kind) const {
  kind_of(name, view.dtype, kind);
  if (view.device != device_) fail(name, " is on ", view.device, "; expected ", device_);
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail(name, " has strides ", view.strides, "; expected none, or one for each axis of ",
         view.shape);
  }

  int64_t count = 1;
  for (const int64_t size : view.shape) {
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count)) {
      fail(name, " has shape ", view.shape, "; expected sizes from 0, with a product under 2^63");
    }
  }
  ConstView result = view;
  if (view.strides.empty()) result.strides = dense_strides(view.shape);

  if (is_empty(view)) return result;
  if (view.data == nullptr) {
    result.data = nowhere();
    if (without_data_.empty()) {
      without_data_ = (std::ostringstream() << name << " has shape " << view.shape).str();
    }
  }
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail(name, " is at address ", view.data, "; expected a multiple of ", size_of(view.dtype),
         " for ", view.dtype);
  }
  return result;
}

ConstView Checks::output(std::string_view name, const View& view, Kind kind) const {
  ConstView result = input(name, view, kind);
  if (may_overlap_itself(result)) {
    fail(name, " has shape ", result.shape, " and strides ", result.strides,
         ", so its elements may overlap; expected separate memory for each");
  }
  return result;
}

ConstStateView Checks::input(const ConstStateView& state) const {
  ConstStateView result{.max = input("state.max", state.max), .sum = input("state.sum", state.sum)};
  matching_halves("state.max", "state.sum", result);
  return result;
}

ConstStateView Checks::output(const StateView& state) const {
  ConstStateView result{.max = output("out.max", state.max), .sum = output("out.sum", state.sum)};
  matching_halves("out.max", "out.sum", result);
  disjoint("out.max", result.max, "out.sum", result.sum);
  return result;
}

void Checks::matching_halves(std::string_view max_name, std::string_view sum_name,
                             const ConstStateView& state) const {
  if (state.max.dtype != reduced_dtype(state.max.dtype)) {
    fail<TypeError>(max_name, " has type ", state.max.dtype, "; expected float32 or float64");
  }
  dtype(sum_name, state.sum, state.max.dtype);
  shape(sum_name, state.sum, state.max.shape);
}

void Checks::require_data() const {
  if (!without_data_.empty()) fail(without_data_, " and a null data pointer");
}

void Checks::shape(std::string_view name, const ConstView& view, const Dims& expected) const {
  if (view.shape != expected) fail(name, " has shape ", view.shape, "; expected ", expected);
}

void Checks::dtype(std::string_view name, const ConstView& view, DType expected) const {
  if (view.dtype != expected) {
    fail<TypeError>(name, " has type ", view.dtype, "; expected ", expected);
  }
}

void Checks::dense(std::string_view name, const ConstView& view) const {
  ConstView expected = view;
  expected.strides = dense_strides(view.shape);
  if (!is_empty(view) && !same_elements(view, expected)) {
    fail(name, " has strides ", view.strides, "; expected ", expected.strides);
  }
}

void Checks::per_row(std::string_view name, const ConstView& view, const Dims& rows) const {
  if (!view.shape.empty() && !std::ranges::equal(view.shape, rows, fits)) {
    fail(name, " has shape ", view.shape, "; expected ", rows,
         ", one value per row (any of these sizes may be 1), or a 0-d array");
  }
}

void Checks::broadcasts(std::string_view name, const ConstView& view, const Dims& shape) const {
  if (view.shape.size() > shape.size() ||
      !std::equal(view.shape.begin(), view.shape.end(), shape.end() - view.shape.size(), fits)) {
    fail(name, " has shape ", view.shape, "; expected one that broadcasts to ", shape);
  }
}

void Checks::no_dropout(const Dropout& dropout) const {
  if (dropout.rate != 0) fail("dropout is ", dropout.rate, "; expected 0, as only softmax has it");
}

void Checks::disjoint(std::string_view output_name, const ConstView& output,
                      std::string_view input_name, const ConstView& input) const {
  if (share_memory(output, input)) {
    fail(output_name, " overlaps ", input_name, "; expected separate memory");
  }
}

void Checks::same_or_disjoint(std::string_view output_name, const ConstView& output,
                              std::string_view input_name, const ConstView& input) const {
  if (!same_elements(output, input) && share_memory(output, input)) {
    fail(output_name, " overlaps ", input_name, "; expected ", input_name,
         " itself or separate memory");
  }
}

}  // namespace softfuse
