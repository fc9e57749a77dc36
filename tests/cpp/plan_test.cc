// Which CUDA kernel a shape gets. None of this needs a GPU.
#include "cuda/softmax/plan.h"

#include <gtest/gtest.h>

#include <random>

#include "core/loss/divergence.h"
#include "cuda/loss/plan.h"
#include "cuda/matmul/plan.h"
#include "cuda/softmax/transposed_plan.h"
#include "cuda/topk/plan.h"
#include "devices.h"

namespace softfuse::cuda {
namespace {

Kernel kernel_of(DType dtype, int64_t rows, int64_t length, const DeviceLimits& device = kH100) {
  return plan_rows(RowProblem::dense(dtype, rows, length), device).kernel;
}

TEST(Plan, LongerRowsTakeWiderScopes) {
  EXPECT_EQ(kernel_of(DType::kBFloat16, 4096, 2), Kernel::kShort);
  EXPECT_EQ(kernel_of(DType::kBFloat16, 4096, 1024), Kernel::kShort);
  EXPECT_EQ(kernel_of(DType::kBFloat16, 4096, 1025), Kernel::kBlock);
  EXPECT_EQ(kernel_of(DType::kBFloat16, 4096, 128'256), Kernel::kCluster);
  EXPECT_EQ(kernel_of(DType::kBFloat16, 4096, 1 << 22), Kernel::kCooperative);
  EXPECT_EQ(kernel_of(DType::kFloat32, 4096, 1 << 22), Kernel::kCooperative);
  EXPECT_EQ(kernel_of(DType::kFloat32, 4096, (1 << 22) + 1), Kernel::kStreamed);
  EXPECT_EQ(kernel_of(DType::kFloat64, 4096, 1024), Kernel::kStrided);
}

TEST(Plan, AWarpTakesLongerRowsOfAReduction) {
  const auto kernel_for = [](int64_t length) {
    RowProblem problem = RowProblem::dense(DType::kBFloat16, 4096, length);
    problem.epilogue = RowEpilogue::kLogSumExp;
    return plan_rows(problem, kH100).kernel;
  };
  EXPECT_EQ(kernel_for(1280), Kernel::kShort);
  EXPECT_EQ(kernel_for(1281), Kernel::kBlock);
}

TEST(Plan, WithoutClustersAVocabularysRowIsStillReadOnce) {
  for (const DeviceLimits& device : {kA100, kRtx3060, kL4, kB200, kRtx5090}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      const Plan plan = plan_rows(RowProblem::dense(dtype, 4096, 128'256), device);
      EXPECT_EQ(plan.kernel, Kernel::kCooperative);
      EXPECT_GE(device.blocks_that_fit(plan.shared_bytes), 2);
    }
  }
}

TEST(Plan, AFewLongRowsAreSpreadOut) {
  EXPECT_EQ(plan_rows(RowProblem::dense(DType::kFloat32, 1, 128'256), kH100).blocks,
            kH100.largest_cluster);
  const Plan plan = plan_rows(RowProblem::dense(DType::kFloat32, 1, 500'000), kH100);
  EXPECT_EQ(plan.kernel, Kernel::kStreamed);
  EXPECT_GT(plan.blocks, 100);
}

TEST(Plan, TwoBlocksOfAClusterFitAMultiprocessorsRegisters) {
  RowProblem problem = RowProblem::dense(DType::kFloat32, 1, 262'144);
  problem.out.dtype = DType::kBFloat16;
  const Plan plan = plan_rows(problem, kH100);
  EXPECT_EQ(plan.kernel, Kernel::kCluster);
  EXPECT_LE(2 * plan.threads * 80, 65'536);
  problem.masking.given = true;
  EXPECT_LE(2 * plan_rows(problem, kH100).threads * 96, 65'536);
}

TEST(Plan, RowsThatFitAClusterNeedNoWorkspace) {
  EXPECT_EQ(plan_rows(RowProblem::dense(DType::kBFloat16, 131'072, 131'072), kH100).workspace_bytes,
            0U);
}

TEST(Plan, CheapOptionsKeepTheLeanForms) {
  RowProblem odd = RowProblem::dense(DType::kBFloat16, 4096, 197);
  odd.masking.given = odd.masking.banded = true;
  EXPECT_TRUE(plan_rows(odd, kH100).ranged);

  static std::byte somewhere{};
  RowProblem masked = RowProblem::dense(DType::kBFloat16, 4096, 128'256);
  masked.masking.given = true;
  masked.masking.mask = {{.data = &somewhere, .dtype = DType::kBool}, {{1}}};
  EXPECT_FALSE(plan_rows(masked, kH100).slice.keeps_scores);
  masked.masking.mask.dtype = DType::kBFloat16;
  EXPECT_TRUE(plan_rows(masked, kH100).slice.keeps_scores);
}

TransposedPlan transposed_plan(int64_t length, const DeviceLimits& device) {
  RowProblem problem = RowProblem::dense(DType::kBFloat16, 100, length);
  problem.x.strides = {{1}};
  problem.x.entries = {{100}};
  return plan_transposed(problem, device).value_or(TransposedPlan{});
}

TEST(Plan, TransposedRowsAreReadOnceIfAClusterHoldsThem) {
  EXPECT_EQ(transposed_plan(1000, kA100).slices, 1);
  EXPECT_TRUE(transposed_plan(4096, kH100).is_clustered);
  EXPECT_GT(transposed_plan(4096, kA100).workspace_bytes, 0U);
  EXPECT_GT(transposed_plan(50'257, kH100).workspace_bytes, 0U);
}

TEST(Plan, TransposedRowsAreCoveredAndFitEveryDevice) {
  for (const DeviceLimits& device : kGpus) {
    for (int64_t length = 16; length < 20'000; ++length) {
      const TransposedPlan plan = transposed_plan(length, device);
      ASSERT_EQ(ceil_div(length, plan.entries), plan.slices) << length;
      ASSERT_LE(plan.shared_bytes, device.shared_per_block) << length;
      ASSERT_LE(plan.lines * plan.lanes, kMaxSliceThreads) << length;
      ASSERT_TRUE(!plan.is_clustered || plan.slices <= plan.lanes) << length;
    }
  }
}

GradientProblem backward_from_output(DType dtype, int64_t rows, int64_t length) {
  static std::byte somewhere{};
  GradientProblem problem;
  static_cast<ScoreSource&>(problem) = RowProblem::dense(dtype, rows, length);
  problem.from_output = true;
  problem.x.data = &somewhere;
  problem.upstream = problem.x_gradient = problem.x;
  return problem;
}

TEST(Plan, ABackwardPassKeepsItsRowOnChipOrInL2WhereThatFits) {
  const auto slices = [](int64_t length, const DeviceLimits& device) {
    const auto plan = std::get<VectorPlan>(
        plan_gradient(backward_from_output(DType::kBFloat16, 64, length), device));
    return plan.chunks == 1 ? plan.slices : 0;
  };
  EXPECT_EQ(slices(16'384, kH100), 1);
  EXPECT_EQ(slices(128'256, kH100), 16);
  EXPECT_EQ(slices(1'000'000, kH100), 16);
  EXPECT_EQ(slices(1'100'000, kH100), 0);
  EXPECT_EQ(slices(32'768, kA100), 1);
  EXPECT_EQ(slices(131'073, kA100), 0);
}

TEST(Plan, BackwardPassesAndTopKCoverTheirRowsAndFitEveryDevice) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 5000; ++trial) {
    const auto length =
        static_cast<int64_t>(std::exp2(std::uniform_real_distribution(0.0, 20.0)(random)));
    const GradientProblem problem =
        backward_from_output(static_cast<DType>(trial % 4), 100, length);
    const GradientPlan plan = plan_gradient(problem, kH100);
    if (const auto* vectors = std::get_if<VectorPlan>(&plan)) {
      ASSERT_GE(vectors->segments * vectors->segment, length);
      ASSERT_EQ(ceil_div(length, vectors->chunk_length), vectors->chunks);
      ASSERT_LE(vectors->threads, kMaxVectorThreads) << length;
    }
    if (const auto* direct = std::get_if<DirectPlan>(&plan)) {
      ASSERT_GE(direct->lanes * direct->steps * direct->width, length);
      ASSERT_LE(direct->steps * direct->width * size_of(problem.x.dtype),
                kLaneVectors * kVectorBytes);
      ASSERT_LE(direct->lanes * direct->rows, kMostRowThreads);
    }
    if (const auto* tiles = std::get_if<ShortRowPlan>(&plan)) {
      ASSERT_LE(tiles->lanes, kWarpSize);
      ASSERT_LE(3 * tiles->room_bytes, 48 * kKiB);
    }

    TopKProblem choice;
    static_cast<ScoreSource&>(choice) = problem;
    choice.k = 1 + static_cast<int64_t>(random()) % std::min<int64_t>(length, 300);
    const int entry_bytes = choice.wide ? 16 : 8;
    ASSERT_LE(TopKPlan(choice).chunk_length * entry_bytes, kRtx3060.shared_per_block - 20 * kKiB);
  }
}

DivergenceProblem divergence_of(DType dtype, int64_t rows, int64_t length) {
  DivergenceProblem problem;
  static_cast<ScoreSource&>(problem) = RowProblem::dense(dtype, rows, length);
  static_cast<ScoreSource&>(problem.teacher) = problem;
  return problem;
}

TEST(Plan, ADivergencesChunksDependOnItsRowAlone) {
  for (const int64_t length : {1, 9, 16, 125, 1008, 1011, 4096, 4097, 128'256}) {
    const auto plan_for = [&](int64_t rows, const DeviceLimits& device) {
      return std::get<PairPlan>(
          plan_divergence(divergence_of(DType::kBFloat16, rows, length), device));
    };
    for (const PairPlan& plan : {plan_for(3, kRtx3060), plan_for(50'000'000, kH100)}) {
      EXPECT_EQ(plan.chunk_length, plan_for(1, kH100).chunk_length);
      EXPECT_LE(plan.warp_chunks, kWarpSize);
      EXPECT_EQ(plan.warp_chunks * plan.vectors.lanes % kWarpSize, 0);
    }
    EXPECT_EQ(absorbs_map(divergence_of(DType::kBFloat16, 100, length), kH100), length <= 4096);
  }
}

TEST(Plan, ATemperatureLeavesSmallBatchesTheirKernels) {
  for (const int64_t length : {744, 4096}) {
    RowProblem problem = RowProblem::dense(DType::kBFloat16, 64, length);
    problem.narrow_scorer.temperature_scale = TemperatureScale<float>::by(0.8);
    const Plan plan = plan_rows(problem, kH100);
    EXPECT_TRUE(plan.direct);
    EXPECT_FALSE(plan.plain);
  }
}

TEST(Plan, EveryShapeFitsItsDeviceAndKeepsItsSummationTree) {
  std::mt19937 random(1);
  const auto size_up_to = [&](double bits) {
    return static_cast<int64_t>(std::exp2(std::uniform_real_distribution(0.0, bits)(random)));
  };
  for (int trial = 0; trial < 20'000; ++trial) {
    const auto dtype = static_cast<DType>(trial % 4);
    const int64_t length = size_up_to(31);
    RowProblem problem = RowProblem::dense(dtype, size_up_to(20), length);
    problem.epilogue = static_cast<RowEpilogue>(trial / 4 % 4);
    if (trial % 5 == 0) problem.out.dtype = reduced_dtype(dtype);
    if (trial % 3 == 0) {
      static std::byte somewhere{};
      problem.masking.given = true;
      problem.masking.mask = {
          {.data = &somewhere, .dtype = trial % 2 == 0 ? dtype : DType::kFloat32}};
    }
    RowProblem one_row = problem;
    one_row.rows = {};
    const Plan alone = plan_rows(one_row, kH100);
    for (const DeviceLimits& device : kGpus) {
      const Plan plan = plan_rows(problem, device);
      ASSERT_LE(plan.shared_bytes, device.shared_per_block) << length;
      ASSERT_LE(plan.threads, kMaxSliceThreads) << length;
      ASSERT_EQ(plan.threads % kWarpSize, 0) << length;
      ASSERT_TRUE(plan.kernel != Kernel::kCluster || plan.slice.slices <= device.largest_cluster);
      ASSERT_LE(plan.tile.slots, problem.reduces() ? kReductionSlots : kLaneSlots) << length;
      ASSERT_EQ(plan.tile.lanes, alone.tile.lanes) << length;
      ASSERT_EQ(plan.slice.chunks, alone.slice.chunks) << length;
      ASSERT_EQ(plan.strided.parts, alone.strided.parts) << length;
    }
  }
}

// Of dense operands that have no data.
template <class Problem = MatmulProblem>
Problem product(DType dtype, int64_t m, int64_t n, int64_t d) {
  Problem problem;
  static_cast<ScoreSource&>(problem) = RowProblem::dense(dtype, m, n);
  problem.a.first = {.dtype = dtype, .rows = m, .columns = n, .row_step = n};
  problem.v.first = {.dtype = dtype, .rows = n, .columns = d, .row_step = d};
  if constexpr (std::is_same_v<Problem, MatmulProblem>) {
    problem.out.first = {.dtype = dtype, .rows = m, .columns = d, .row_step = d};
  }
  return problem;
}

TEST(MatmulPlan, HopperTakesWhatTmaCanReach) {
  const auto plan = [](DType dtype, int64_t m, int64_t n, int64_t d) {
    return plan_matmul(product(dtype, m, n, d), kH100);
  };
  EXPECT_TRUE(plan(DType::kBFloat16, 1, 131'072, 128).hopper);
  EXPECT_EQ(plan(DType::kBFloat16, 1001, 1001, 80).form, sm90::Form::kShifted);
  EXPECT_FALSE(plan(DType::kBFloat16, 1024, 1024, 80).packs_values);
  EXPECT_TRUE(plan(DType::kBFloat16, 1024, 1024, 100).packs_values);
  EXPECT_TRUE(plan(DType::kFloat32, 1024, 1024, 64).packs_values);
  EXPECT_FALSE(plan(DType::kFloat32, 1, 131'072, 64).hopper);
  EXPECT_FALSE(plan(DType::kFloat64, 1024, 1024, 64).hopper);
  EXPECT_FALSE(plan(DType::kBFloat16, 16, 16, 16).hopper);
  EXPECT_FALSE(plan_matmul(product(DType::kBFloat16, 1024, 1024, 64), kA100).hopper);
}

TEST(MatmulPlan, AlignedRowsGetAsManyStagesAsEachGpuHasRoomFor) {
  const auto plan = [](int64_t n, int64_t d, const DeviceLimits& device) {
    return plan_matmul(product(DType::kBFloat16, 1024, n, d), device);
  };
  EXPECT_FALSE(plan(1023, 128, kA100).in_strips);
  EXPECT_EQ(plan(1024, 128, kB200).stages, 3);
  EXPECT_EQ(plan(1024, 128, kA100).stages, 2);
  EXPECT_EQ(plan(1024, 128, kA100).tiling.slots, 2 * kA100.multiprocessors);
  EXPECT_EQ(plan(1024, 128, kL4).stages, 3);
  EXPECT_EQ(plan(1024, 128, kL4).tiling.slots, kL4.multiprocessors);
  EXPECT_EQ(plan(1024, 64, kL4).tiling.slots, 2 * kL4.multiprocessors);
}

TEST(MatmulPlan, SmallMatricesGetAWarpEach) {
  for (const DeviceLimits& device : kGpus) {
    EXPECT_TRUE(plan_matmul(product(DType::kBFloat16, 16, 16, 64), device).small);
    EXPECT_TRUE(plan_matmul(product(DType::kFloat32, 49, 49, 32), device).small);
    EXPECT_FALSE(plan_matmul(product(DType::kBFloat16, 64, 64, 256), device).small);
    EXPECT_EQ(plan_matmul(product(DType::kFloat32, 1, 100, 64), device).tiling.slots, 1);
    const MatmulPlan thin = plan_matmul(product(DType::kFloat32, 1, 100'000, 64), device);
    EXPECT_TRUE(thin.small);
    EXPECT_GT(thin.tiling.slots, device.multiprocessors);
  }
}

TEST(MatmulPlan, SmallAndThinMatricesGetBothGradientsAtOnce) {
  static std::byte somewhere{};
  const auto plan = [](DType dtype, int64_t m, int64_t n, int64_t d) {
    auto problem = product<ValueGradientProblem>(dtype, m, n, d);
    problem.a_gradient = problem.a;
    problem.a_gradient.first.data = &somewhere;
    problem.fold.out = problem.v;
    const MatmulPlan own = plan_matmul(problem, kH100);
    EXPECT_LE(plan_matmul(problem, kRtx3060).shared_bytes, kRtx3060.shared_per_block);
    EXPECT_EQ(own.small, own.tiling.finds_residues);
    EXPECT_TRUE(!own.small || (own.threads >= m && own.threads <= kSmallGradientThreads));
    return own;
  };
  EXPECT_EQ(plan(DType::kFloat32, 65, 65, 32).tiling.keys, 65);
  EXPECT_TRUE(plan(DType::kFloat32, 128, 2, 4).small);
  EXPECT_TRUE(plan(DType::kBFloat16, 1, 8197, 128).small);
  EXPECT_TRUE(plan(DType::kFloat32, 8, 8197, 512).small);
  EXPECT_FALSE(plan(DType::kFloat32, 1, 8197, 30).small);
  EXPECT_FALSE(plan(DType::kFloat32, 128, 128, 128).small);
  EXPECT_FALSE(plan(DType::kFloat64, 1, 8197, 128).small);
  EXPECT_FALSE(plan(DType::kBFloat16, 64, 64, 64).small);
}

TEST(MatmulPlan, HopperTakesMasksAndDropoutIn16Bits) {
  static std::byte somewhere{};
  MatmulProblem problem = product(DType::kBFloat16, 1024, 1024, 64);
  problem.masking.given = true;
  problem.masking.mask = {{&somewhere, DType::kBool, {{1024}}}, {{1}}};
  const auto takes = [&] {
    const MatmulPlan plan = plan_matmul(problem, kH100);
    EXPECT_LE(plan.shared_bytes + sm90::kSwizzleBytes, kH100.shared_per_block);
    return plan.hopper;
  };
  EXPECT_TRUE(takes());
  problem.dropout.active = true;
  problem.masking.mask.dtype = DType::kBFloat16;
  EXPECT_TRUE(takes());
  problem.masking.mask.dtype = DType::kFloat32;
  EXPECT_FALSE(takes());
}

TEST(MatmulPlan, PanelsAreForWideValuesAndOfBoundedSize) {
  EXPECT_FALSE(plan_panels(product(DType::kBFloat16, 4096, 4096, 512), kH100));
  EXPECT_TRUE(plan_panels(product(DType::kBFloat16, 4096, 4096, 512), kA100));
  const PanelPlan plan =
      plan_panels(product(DType::kBFloat16, 1 << 20, 65'536, 4096), kH100).value_or(PanelPlan{});
  EXPECT_GT(plan.bytes, 0);
  EXPECT_LT(plan.bytes, 60 << 20);
}

TEST(MatmulPlan, EveryKernelFitsEveryDevice) {
  for (const DeviceLimits& device : kGpus) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
      for (const int64_t d : {8, 64, 128, 4096}) {
        const auto fits = [&](const auto& problem) {
          EXPECT_LE(plan_matmul(problem, device).shared_bytes, device.shared_per_block)
              << "width " << d << ", bytes " << size_of(dtype);
        };
        auto scores = product<ScoreGradientProblem>(dtype, 4096, 4096, d);
        fits(product(dtype, 4096, 4096, d));
        fits(product<ValueGradientProblem>(dtype, 4096, 4096, d));
        fits(scores);
        scores.sums_rows = true;
        fits(scores);
      }
    }
  }
}

TEST(MatmulPlan, FewLongRowsAreSplitAcrossTheChip) {
  const Tiling tiling{.slots = 132};
  EXPECT_EQ(tiling.parts_for(1, 2048, 512), 132);
  EXPECT_EQ(tiling.parts_for(32, 2048, 16'384), 4);
  EXPECT_EQ(tiling.parts_for(512, 64, 1 << 24), 1);
  EXPECT_EQ(tiling.parts_for(1, 4, 512), 1);
  EXPECT_LE(tiling.parts_for(1, 1 << 20, 4 << 20), 8);
}

}  // namespace
}  // namespace softfuse::cuda
