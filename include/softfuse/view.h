// Non-owning views of arrays, with 64-bit sizes and strides in elements.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <stdexcept>
#include <type_traits>

namespace softfuse {

enum class DType : std::uint8_t {
  // Scores and results.
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  // Masks, lengths, indices and seeds.
  kBool,
  kInt32,
  kInt64,
  // Attention's keys and values. The first is the kind without infinities, e4m3fn.
  kFloat8E4M3,
  kFloat8E5M2
};

// Storage only, laid out like CUDA's __half, __nv_bfloat16, __nv_fp8_e4m3 and __nv_fp8_e5m2.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

template <class T>
constexpr DType dtype_of() {
  using Element = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Element, Float16>) {
    return DType::kFloat16;
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return DType::kBFloat16;
  } else if constexpr (std::is_same_v<Element, Float8E4M3>) {
    return DType::kFloat8E4M3;
  } else if constexpr (std::is_same_v<Element, Float8E5M2>) {
    return DType::kFloat8E5M2;
  } else if constexpr (std::is_same_v<Element, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<Element, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<Element, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_same_v<Element, std::int32_t>) {
    return DType::kInt32;
  } else {
    static_assert(std::is_same_v<Element, std::int64_t>,
                  "expected float, double, bool, int32_t, int64_t or one of the types above");
    return DType::kInt64;
  }
}

// The type of logsumexp, states, losses and top-k values, for an input of the given type.
constexpr DType reduced_dtype(DType input) {
  return input == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::kCuda, .index = index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

// As many axes as NumPy allows.
inline constexpr std::size_t kMaxRank = 64;

// One integer per axis. It holds them inline, and touches only those in use.
class Dims {
 public:
  Dims() {}  // NOLINT(modernize-use-equals-default): a defaulted one would zero the storage.
  Dims(std::initializer_list<std::int64_t> values) { append(values); }
  template <std::ranges::input_range Integers>
    requires std::integral<std::ranges::range_value_t<Integers>>
  Dims(const Integers& values) {
    append(values);
  }
  Dims(const Dims& other) noexcept { *this = other; }
  Dims& operator=(const Dims& other) noexcept {
    if (this != &other) {
      size_ = other.size_;
      std::ranges::copy(other, values_.begin());
    }
    return *this;
  }
  ~Dims() = default;

  void push_back(std::int64_t value) {
    if (size_ == kMaxRank) throw std::invalid_argument("softfuse: an array has at most 64 axes");
    values_[size_] = value;
    ++size_;
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](std::size_t axis) const { return values_[axis]; }
  std::int64_t& operator[](std::size_t axis) { return values_[axis]; }
  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }

 private:
  template <class Range>
  void append(const Range& values) {
    for (const auto value : values) push_back(static_cast<std::int64_t>(value));
  }

  std::size_t size_ = 0;
  std::array<std::int64_t, kMaxRank> values_;
};

// An array to read. `data` points at the element whose indices are all zero. Strides may be
// negative or zero; leave them empty for a dense row-major array.
struct ConstView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape{};
  Dims strides{};
  Device device{};
};

// An array to write.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape{};
  Dims strides{};
  Device device{};

  operator ConstView() const { return {data, dtype, shape, strides, device}; }
};

// A dense row-major view: a ConstView of const elements, a View of others.
template <class T>
auto view(T* data, const Dims& shape, Device device = {}) {
  using Result = std::conditional_t<std::is_const_v<T>, ConstView, View>;
  return Result{.data = data, .dtype = dtype_of<T>(), .shape = shape, .device = device};
}

}  // namespace softfuse
