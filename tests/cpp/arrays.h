// A test that makes arrays on its backend's device, and reads them back.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>

#include "backends.h"
#include "ops/common/checks.h"

namespace softfuse::testing {

using Numbers = std::vector<double>;

class ArrayTest : public BackendTest {
 protected:
  View empty(const Dims& shape, DType type = dtype()) {
    const Buffer& buffer = buffers_.emplace_back(element_count(shape) * size_of(type), device());
    return {buffer.bytes().data(), type, shape, {}, device()};
  }

  View upload(std::span<const std::byte> bytes, const Dims& shape, DType type) {
    return {buffers_.emplace_back(bytes, device()).bytes().data(), type, shape, {}, device()};
  }

  View random(const Dims& shape, DType type = dtype()) {
    return upload(random_elements(type, element_count(shape)), shape, type);
  }

  View integers(const std::vector<int64_t>& values) {
    return upload(std::as_bytes(std::span(values)), {std::ssize(values)}, DType::kInt64);
  }

  // The last `count` elements.
  Numbers tail(const View& array, int64_t count) {
    const auto owner = std::ranges::find(
        buffers_, array.data, [](const Buffer& each) -> void* { return each.bytes().data(); });
    std::vector<std::byte> bytes = owner->download();
    const Operand host{.data = bytes.data(), .dtype = array.dtype};
    Numbers numbers;
    for (int64_t i = element_count(array.shape) - count; i < element_count(array.shape); ++i) {
      numbers.push_back(is_float(array.dtype) ? host.number_at(i)
                                              : static_cast<double>(host.integer_at(i)));
    }
    return numbers;
  }

  // Of the array's last elements.
  void expect_near(const View& array, const Numbers& expected) {
    const Numbers found = tail(array, std::ssize(expected));
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < found.size(); ++i) {
      error += std::pow(found[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    const double underflow = dtype() == DType::kFloat16 ? 1e-7 * std::sqrt(found.size()) : 0;
    EXPECT_LE(std::sqrt(error),
              (size_of(dtype()) == 2 ? 2e-2 : 1e-5) * std::sqrt(norm) + underflow);
  }

  template <class Call>
  void in_exact_workspace(const Call& call) {
    Context own = context();
    const auto bytes = static_cast<int64_t>(workspace_size(call, own));
    if (bytes > 0)
      own.workspace = {static_cast<std::byte*>(empty({bytes}, DType::kBool).data),
                       static_cast<std::size_t>(bytes)};
    call(own);
  }

  void free_arrays() { buffers_.clear(); }
  static Context context() { return {.threads = 3}; }

 private:
  std::deque<Buffer> buffers_;
};

}  // namespace softfuse::testing
