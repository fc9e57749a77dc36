// What imposed limits leave of a GPU.
#include <gtest/gtest.h>

#include <tuple>

#include "devices.h"

namespace softfuse::cuda {
namespace {

// Both caps are lifted in a test, and put back after it.
class Caps : public testing::Test {
 protected:
  void SetUp() override {
    path_cap().set("");
    limits_cap().set("");
  }
  void TearDown() override {
    path_cap().reset();
    limits_cap().reset();
  }

  // Multiprocessors, a block's KiB, and the largest cluster.
  static auto left_of(const DeviceLimits& gpu, std::string_view architecture) {
    limits_cap().set(architecture);
    const DeviceLimits limits = capped(gpu);
    return std::tuple(limits.multiprocessors, limits.shared_per_block / kKiB,
                      limits.largest_cluster);
  }
};

TEST_F(Caps, ImposedLimitsTakeThePortablePath) {
  EXPECT_EQ(left_of(kH100, "none"), std::tuple(132, 227, 16));
  EXPECT_EQ(left_of(kH100, "sm_80"), std::tuple(108, 163, 1));
  EXPECT_EQ(left_of(kH100, "sm_86"), std::tuple(28, 99, 1));
  EXPECT_EQ(left_of(kH100, "sm_89"), std::tuple(58, 99, 1));
  EXPECT_FALSE(allows_hopper_path());
}

TEST_F(Caps, NeverGiveMoreThanTheGpuHas) {
  EXPECT_EQ(left_of(kH100, "sm_100"), std::tuple(132, 227, 1));
  EXPECT_EQ(left_of(kH100, "sm_120"), std::tuple(132, 99, 1));
  EXPECT_EQ(left_of(kL4, "sm_80"), std::tuple(58, 99, 1));
}

TEST_F(Caps, ThePortablePathKeepsTheOtherLimits) {
  path_cap().set("portable");
  EXPECT_EQ(left_of(kH100, ""), std::tuple(132, 227, 1));
  EXPECT_FALSE(capped(kH100).dependent_launch);
}

TEST_F(Caps, AnUnknownArchitectureIsRefused) {
  EXPECT_THROW(limits_cap().set("sm_75"), std::invalid_argument);
}

}  // namespace
}  // namespace softfuse::cuda
