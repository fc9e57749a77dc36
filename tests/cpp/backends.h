// A test that runs on every instruction set and GPU path, in every type.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>
#include <tuple>

#include "buffer.h"
#include "core/layout.h"
#include "softfuse/softfuse.h"

namespace softfuse::testing {

// Seeded values of magnitude 1/4 to 4, made from bits so that every type holds them exactly.
inline std::vector<std::byte> random_elements(DType dtype, int64_t count) {
  std::minstd_rand random(static_cast<unsigned>(count));
  std::vector<std::byte> bytes(count * size_of(dtype));
  visit_dtype<double>(dtype, [&]<class T>(T /*element*/) {
    for (T& element : std::span(reinterpret_cast<T*>(bytes.data()), count)) {
      const auto bits = static_cast<std::uint32_t>(random() >> 8U);
      const auto bfloat = static_cast<std::uint16_t>((bits & 0x8000U) + 0x3e80U + (bits & 0x1ffU));
      if constexpr (std::is_same_v<T, Float16>) {
        element.bits = static_cast<std::uint16_t>((bits & 0x8000U) + 0x3400U + (bits & 0xfffU));
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        element.bits = bfloat;
      } else {
        element = widen(BFloat16{bfloat});
      }
    }
  });
  return bytes;
}

inline double element(std::span<const std::byte> bytes, DType dtype, int64_t index) {
  return visit_dtype<double>(dtype, [&]<class T>(T /*element*/) -> double {
    return widen(reinterpret_cast<const T*>(bytes.data())[index]);
  });
}

class BackendTest : public ::testing::TestWithParam<std::tuple<std::string, DType>> {
 protected:
  void SetUp() override {
    const std::string& backend = std::get<0>(GetParam());
    if (backend == "hopper" || backend == "portable") {
      device_ = Device::cuda();
      cap_cuda_path(backend);
      if (cuda_devices().empty())
        GTEST_SKIP() << "there is no CUDA device, or no CUDA in this build";
      if (cuda_devices().front().path != backend) GTEST_SKIP() << "this GPU has no such path";
    } else {
      cap_cpu_instruction_set(backend);
      if (cpu_instruction_set() != backend) GTEST_SKIP() << "this CPU lacks " << backend;
      const bool is_like_avx512 =
          dtype() != DType::kBFloat16 &&
          (backend == "avx512bf16" || (backend == "amx" && dtype() != DType::kFloat32));
      if (is_like_avx512) GTEST_SKIP() << "this type runs the code of avx512";
    }
  }

  void TearDown() override {
    cap_cuda_path("");
    cap_cpu_instruction_set("");
  }

  [[nodiscard]] bool on_gpu() const { return device_ != Device::cpu(); }
  static DType dtype() { return std::get<1>(GetParam()); }

  [[nodiscard]] Device device() const { return device_; }

 private:
  Device device_;
};

inline std::string name_of(const ::testing::TestParamInfo<BackendTest::ParamType>& test) {
  constexpr std::array kNames{"float16", "bfloat16", "float32", "float64"};
  return std::get<0>(test.param) + "_" +
         kNames.at(static_cast<std::size_t>(std::get<1>(test.param)));
}

auto every_backend_with(auto... types) {
  return ::testing::Combine(
      ::testing::Values("baseline", "avx2", "avx512", "avx512bf16", "amx", "hopper", "portable"),
      ::testing::Values(types...));
}

inline auto every_backend_and_type() {
  return every_backend_with(DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64);
}

}  // namespace softfuse::testing
