// Which CUDA kernel a linear layer gets. None of this needs a GPU.
#include "cuda/linear/plan.h"

#include <gtest/gtest.h>

#include <random>

#include "devices.h"

namespace softfuse::cuda {
namespace {

// Of dense operands that have no data.
template <class Problem = LinearProblem>
Problem layer(int64_t rows, int64_t features, int64_t classes, DType dtype = DType::kBFloat16) {
  const RowProblem dense = RowProblem::dense(dtype, rows, classes);
  Problem problem;
  problem.wide = dense.wide;
  problem.rows = dense.rows;
  problem.entries = dense.entries;
  if constexpr (!std::is_same_v<Problem, LinearTopKProblem>) problem.out = dense.out;
  problem.logits.x = {.dtype = dtype, .rows = rows, .columns = features, .row_step = features};
  problem.logits.weight = problem.logits.x;
  problem.logits.weight.rows = classes;
  return problem;
}

void transpose_memory(MatrixView& matrix) {
  matrix.row_step = 1;
  matrix.column_step = matrix.rows;
}

TEST(LinearPlan, OnlySmallLogitsOrTallStripesGoToMemory) {
  const auto choice = [](int64_t rows, int64_t features, int64_t classes, int64_t k) {
    auto problem = layer<LinearTopKProblem>(rows, features, classes);
    problem.k = k;
    return prefers_logits(problem, kH100);
  };
  EXPECT_TRUE(prefers_logits(layer(256, 7168, 256), kA100));
  EXPECT_FALSE(prefers_logits(layer(256, 768, 256), kH100));
  EXPECT_FALSE(prefers_logits(layer(16'384, 7168, 256), kH100));
  EXPECT_TRUE(choice(8, 7168, 256, 8));
  EXPECT_FALSE(choice(16'384, 7168, 256, 8));
  EXPECT_TRUE(choice(256, 768, 1000, 50));
  EXPECT_TRUE(choice(16'384, 768, 1000, 50));
  EXPECT_TRUE(choice(16'384, 768, 32'000, 50));
  EXPECT_FALSE(choice(16'384, 768, 32'000, 5));
  EXPECT_FALSE(choice(16'384, 768, 128'256, 50));
  EXPECT_FALSE(choice(32, 4096, 128'256, 50));
}

TEST(LinearPlan, AClusterSharesTheFeaturesOfFewDeepTiles) {
  LinearProblem problem = layer(256, 7168, 256);
  EXPECT_TRUE(plan_linear(problem, kH100).splits_features);
  EXPECT_EQ(plan_linear(problem, kH100).cluster, 8);
  EXPECT_EQ(plan_linear(layer(256, 2048, 1000), kH100).cluster, 3);
  EXPECT_EQ(plan_linear(problem, kH100).tiling.rows, 128);
  EXPECT_EQ(plan_linear(layer(192, 6016, 192), kH100).tiling.rows, 64);
  EXPECT_FALSE(plan_linear(layer(256, 256, 256), kH100).splits_features);
  EXPECT_FALSE(plan_linear(layer(16'384, 7168, 256), kH100).splits_features);
  problem.logits.is_invariant = true;
  EXPECT_FALSE(plan_linear(problem, kH100).splits_features);
}

TEST(LinearPlan, LogitsStayInABlockOrAClusterWhileTheyFit) {
  const auto plan = [](int64_t classes) { return plan_linear(layer(65'536, 768, classes), kH100); };
  EXPECT_EQ(plan(10).tiling.columns, 32);
  EXPECT_EQ(plan(256).tiling.columns, 256);
  EXPECT_FALSE(plan(256).splits_classes);
  EXPECT_EQ(plan(1000).tiling.columns, 1024);
  EXPECT_TRUE(plan(1000).splits_classes);
  EXPECT_EQ(plan(50'257).tiling.columns, 256);

  LinearProblem dropping = layer(65'536, 768, 1000);
  dropping.dropout.active = true;
  EXPECT_EQ(plan_linear(dropping, kH100).epilogue, EpilogueKind::kGeneral);
  EXPECT_EQ(plan_linear(dropping, kH100).tiling.columns, 1024);
}

TEST(LinearPlan, HopperTakesAlignedOperands) {
  LinearProblem problem = layer(1, 4096, 128'256);
  EXPECT_TRUE(plan_linear(problem, kH100).hopper);
  EXPECT_FALSE(plan_linear(problem, kA100).hopper);
  transpose_memory(problem.logits.weight);
  EXPECT_TRUE(plan_linear(problem, kH100).hopper);
  EXPECT_FALSE(plan_linear(layer(64, 100, 1000), kH100).hopper);
  EXPECT_TRUE(plan_linear(layer(64, 128, 1000, DType::kFloat32), kH100).hopper);
  EXPECT_FALSE(plan_linear(layer(kFewRows, 128, 1000, DType::kFloat32), kH100).hopper);
  EXPECT_FALSE(plan_linear(layer(64, 128, 1000, DType::kFloat64), kH100).hopper);
}

TEST(LinearPlan, ALargeLayersSoftmaxReadsATransposedX) {
  const auto reads = [](LinearProblem problem, const DeviceLimits& device = kH100) {
    transpose_memory(problem.logits.x);
    return reads_transposed_x(problem, device);
  };
  EXPECT_TRUE(reads(layer(20'416, 896, 1176)));
  EXPECT_FALSE(reads(layer(20'416, 896, 1176), kA100));
  EXPECT_FALSE(reads(layer(20'417, 896, 1176)));
  EXPECT_FALSE(reads(layer(20'416, 896, 100)));
  EXPECT_FALSE(reads(layer(20'416, 896, 1176, DType::kFloat32)));
}

TEST(LinearPlan, SharedMemoryGoesToWhatManyTilesGainFrom) {
  const LinearPlan small_weight = plan_linear(layer(262'144, 256, 128), kH100);
  EXPECT_EQ(small_weight.kept_bytes, 256 * 128 * 2);
  EXPECT_TRUE(small_weight.defers_stores);
  const LinearPlan vocabulary = plan_linear(layer(4096, 768, 50'257), kH100);
  EXPECT_EQ(vocabulary.kept_bytes, 0);
  EXPECT_TRUE(vocabulary.defers_stores);
  const LinearPlan one_tile_each = plan_linear(layer(16'384, 4096, 256), kH100);
  EXPECT_FALSE(one_tile_each.defers_stores);
  EXPECT_GT(one_tile_each.stages, vocabulary.stages);
}

TEST(LinearPlan, ARouterChoosesInRegisters) {
  const auto epilogue = [](int64_t classes, int64_t k, const DeviceLimits& device) {
    auto problem = layer<LinearTopKProblem>(16'384, 4096, classes);
    problem.k = k;
    return plan_linear(problem, device).epilogue;
  };
  EXPECT_EQ(epilogue(256, 8, kH100), EpilogueKind::kRouting);
  EXPECT_EQ(epilogue(128, 8, kA100), EpilogueKind::kChoice);
  EXPECT_EQ(epilogue(257, 8, kH100), EpilogueKind::kChoice);
  EXPECT_EQ(epilogue(256, 17, kH100), EpilogueKind::kChoice);
}

TEST(LinearPlan, TopKSplitsOnlyFewRows) {
  const auto chunks = [](int64_t rows) {
    auto problem = layer<LinearTopKProblem>(rows, 4096, 128'256);
    problem.k = 50;
    return ceil_div(problem.length(), plan_linear(problem, kH100).tiling.columns);
  };
  EXPECT_GE(chunks(1), 120);
  EXPECT_EQ(chunks(1 << 20), 1);
}

TEST(LinearPlan, OnlyLargePlainProductsGoToTheLibrary) {
  auto problem = layer<ProductProblem>(4096, 1024, 768);
  EXPECT_TRUE(is_library_product(problem));
  problem.out.dtype = DType::kFloat32;  // As a loss sums its weight's gradient.
  EXPECT_TRUE(is_library_product(problem));
  problem.out.dtype = DType::kFloat64;
  EXPECT_FALSE(is_library_product(problem));
  EXPECT_FALSE(is_library_product(layer<ProductProblem>(4096, 1024, 10)));
  EXPECT_FALSE(is_library_product(layer<ProductProblem>(4096, 1024, 1001)));

  auto ragged = layer<ProductProblem>(4096, 1024, 1004);
  ragged.out.dtype = DType::kFloat32;
  EXPECT_TRUE(is_library_product(ragged));
  ragged.keeps_ties = true;
  EXPECT_FALSE(is_library_product(ragged));
}

TEST(LinearPlan, EveryShapeFitsEveryDevice) {
  std::mt19937 random(1);
  const auto size = [&] {
    return static_cast<int64_t>(std::exp2(std::uniform_real_distribution(0.0, 20.0)(random)));
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const Dims sizes{size(), 8 * size(), size()};
    const auto fits = [&]<class Problem>(std::type_identity<Problem>, const DeviceLimits& device) {
      auto problem = layer<Problem>(sizes[0], sizes[1], sizes[2], static_cast<DType>(trial % 4));
      problem.logits.residual.data =
          trial % 3 == 0 ? reinterpret_cast<std::byte*>(&trial) : nullptr;
      if (trial % 5 == 0) transpose_memory(problem.logits.x);
      if (trial % 7 == 0) transpose_memory(problem.logits.weight);
      const LinearPlan plan = plan_linear(problem, device);
      return plan.shared_bytes + kKiB <= device.shared_per_block && plan.stages >= 2 &&
             plan.cluster <= device.largest_cluster && plan.tiling.columns % plan.columns == 0;
    };
    for (const DeviceLimits& device : kGpus) {
      ASSERT_TRUE(fits(std::type_identity<LinearProblem>(), device)) << trial;
      ASSERT_TRUE(fits(std::type_identity<LinearTopKProblem>(), device)) << trial;
      ASSERT_TRUE(fits(std::type_identity<ProductProblem>(), device)) << trial;
    }
  }
}

TEST(LinearPlan, FloatRowsAreReadWithinTheirOwnRoom) {
  for (int rows = 9; rows <= 130; ++rows) {
    const LinearPlan plan = plan_linear(layer(rows, 512, 32'000, DType::kFloat32), kH100);
    ASSERT_TRUE(plan.hopper);
    EXPECT_GE(plan.x_bytes, round_up(plan.x_rows, sm90::kBox) * sm90::kBoxRowBytes) << rows;
  }
}

}  // namespace
}  // namespace softfuse::cuda
