// Which CUDA kernel attention gets. None of this needs a GPU.
#include "cuda/attention/plan.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "cuda/attention/backward_plan.h"
#include "devices.h"
#include "ops/common/checks.h"

namespace softfuse::cuda {
namespace {

// Of one head, with dense operands that have no data.
template <class Problem = AttentionProblem>
Problem head(int64_t queries, int64_t keys, int64_t size, DType dtype = DType::kBFloat16) {
  const RowProblem dense = RowProblem::dense(dtype, queries, keys);
  const auto matrix = [&](int64_t rows, int64_t columns) {
    return MatrixView{.dtype = dtype, .rows = rows, .columns = columns, .row_step = columns};
  };
  Problem problem;
  static_cast<ScoreSource&>(problem) = dense;
  problem.a.first = matrix(queries, keys);
  problem.q.first = matrix(queries, size);
  problem.k.first = problem.v.first = matrix(keys, size);
  if constexpr (requires { problem.upstream; }) problem.upstream = problem.q;
  return problem;
}

TEST(AttentionPlan, HopperTakesAlignedOperandsOf16Bits) {
  EXPECT_TRUE(plan_attention(head(4096, 4096, 128), kH100).hopper);
  EXPECT_TRUE(plan_attention(head(1, 4096, 256), kH100).hopper);
  EXPECT_FALSE(plan_attention(head(4096, 4096, 128), kA100).hopper);
  EXPECT_FALSE(plan_attention(head(4096, 4096, 100), kH100).hopper);
  EXPECT_FALSE(plan_attention(head(4096, 4096, 264), kH100).hopper);
  EXPECT_FALSE(plan_attention(head(4096, 4096, 128, DType::kFloat32), kH100).hopper);
}

TEST(AttentionPlan, OtherGpusGetStripsWithTwoBlocksToAMultiprocessor) {
  for (const DeviceLimits& device : {kA100, kRtx3060, kL4, kB200, kRtx5090}) {
    for (const int64_t size : {40, 64, 96, 128}) {
      const MatmulPlan plan = plan_attention(head(4096, 4096, size), device);
      EXPECT_TRUE(plan.in_strips);
      EXPECT_GE(plan.tiling.slots, 2 * device.multiprocessors);
      auto backward = head<AttentionGradientProblem>(4096, 4096, size);
      backward.side = Side::kAll;
      EXPECT_TRUE(plan_attention(backward, device).in_strips);
    }
  }
  EXPECT_EQ(plan_attention(head(4096, 4096, 128), kA100).tiling.rows, 128);
  EXPECT_EQ(plan_attention(head(4096, 4096, 128), kL4).tiling.rows, 64);
  EXPECT_TRUE(plan_attention(head(4096, 64, 128), kH100).in_strips);
}

TEST(AttentionPlan, BothPortablePassesHaveTheSameTanh) {
  for (const int64_t keys : {64, 4096}) {
    for (const int64_t size : {128, 256}) {
      auto forward = head(4096, keys, size);
      auto backward = head<AttentionGradientProblem>(4096, keys, size);
      forward.narrow_scorer.softcap = backward.narrow_scorer.softcap = 50;
      backward.side = Side::kAll;
      EXPECT_EQ(plan_attention(forward, kA100).in_strips,
                plan_attention(backward, kA100).in_strips);
    }
  }
}

// One query in each of `group` heads of so many sequences, with lengths.
PagedProblem decoding(int64_t sequences, int64_t group, int64_t keys, int64_t size) {
  auto problem = head<PagedProblem>(sequences * group, keys, size);
  problem.queries = 1;
  problem.group = group;
  problem.masking.lengths.data = nowhere();
  problem.v.first.data = nowhere();
  problem.view_as_one_page();
  return problem;
}

TEST(AttentionPlan, DecodingHasRoomForWhateverTheDeviceLists) {
  for (int trial = 0; trial < 600; ++trial) {
    const int sequences = 2 + trial * 37 % 700;
    const int room = 1 + trial * 53 % 3000;
    PagedProblem problem = decoding(sequences, 1 + trial % 40, int64_t{room} * kDecodeKeys, 128);
    problem.is_invariant = trial % 3 == 0;
    const DecodePlan plan = plan_decoding(problem, kGpus.at(trial % kGpus.size()));
    if (!plan.is_listed) continue;
    const auto tiles_of = [&](int i) { return i % (1 + trial % 7) == 0 ? room : i % room; };
    int64_t all = 0;
    for (int i = 0; i < sequences; ++i) all += int64_t{tiles_of(i)} * plan.row_tiles(1);
    for (const KeySplit split :
         {plan.uneven_split(all), plan.even_split(int64_t{sequences} * plan.row_tiles(1), room)}) {
      int64_t tiles = 0;
      int64_t slots = 0;
      for (int i = 0; i < sequences; ++i) {
        const int64_t parts = plan.parts(1, tiles_of(i), split);
        tiles += parts * plan.row_tiles(1);
        slots += parts > 1 ? parts * problem.group : 0;
      }
      ASSERT_LE(tiles, plan.tiles) << trial;
      ASSERT_LE(slots, plan.partial_slots) << trial;
    }
  }
}

TEST(AttentionPlan, MlaFitsEveryDeviceIfItsValuesLieInItsKeys) {
  PagedProblem problem = decoding(64, 16, 8192, 576);
  problem.v.first.columns = 512;
  EXPECT_EQ(plan_decoding(problem, kRtx3060).tiles, 0);
  problem.k.first.data = problem.v.first.data;
  for (const DeviceLimits& device : kGpus) {
    const DecodePlan plan = plan_decoding(problem, device);
    EXPECT_GT(plan.tiles, 0);
    EXPECT_LE(plan.shared_bytes, device.shared_per_block);
  }
}

TEST(AttentionPlan, OneMainloopMakesAllGradientsOfHeadsThatItsRegistersHold) {
  for (const int64_t size : {64, 80, 96, 128, 192, 256}) {
    auto problem = head<AttentionGradientProblem>(4096, 4096, size);
    problem.side = Side::kAll;
    EXPECT_TRUE(plan_attention(problem, kH100).tiling.takes_both);
    EXPECT_EQ(plan_attention(problem, kA100).tiling.takes_both, size <= 128);
  }
}

BackwardPlan backward_plan(AttentionGradientProblem problem, const DeviceLimits& device) {
  problem.side = Side::kAll;
  problem.batch.count = problem.fold.kept.count * problem.fold.summed.count;
  problem.query_fold.is_wanted = true;
  const MatmulPlan kernel = plan_attention(problem, device);
  problem.set_tiling(kernel.tiling);
  return {problem, kernel, nullptr};
}

// A block waits for those before it, so this is what rules out a deadlock.
TEST(AttentionPlan, EveryBlockOfKeysIsClaimedOnceAndAfterThoseBeforeIt) {
  for (int trial = 0; trial < 400; ++trial) {
    auto problem =
        head<AttentionGradientProblem>(1 + trial * 131 % 9000, 65 + trial * 517 % 9000, 128);
    problem.fold.kept.count = 1 + trial * 7 % 75;
    problem.fold.parts = 1 + trial % 3;
    problem.fold.summed.count = 1 + trial % 5;
    problem.masking.banded = trial % 2 == 0;
    problem.masking.total = problem.length();
    const BackwardPlan plan = backward_plan(problem, kGpus.at(trial / 2 % kGpus.size()));
    std::vector<int> claimed(problem.fold.kept.count);
    for (unsigned index = 0; index < plan.work_tiles; ++index) {
      const auto [key_head, block, part] = plan.work_tile(index);
      if (block >= plan.blocks) continue;
      ASSERT_EQ(claimed.at(key_head)++, block * plan.parts + part) << trial;
    }
    for (const int count : claimed) ASSERT_EQ(count, plan.blocks * plan.parts) << trial;
  }
}

TEST(AttentionPlan, TheBackwardPassNeedsLittleBesideOneFloatForEachOfQ) {
  constexpr int64_t kSlack = 40 << 20;
  for (const int64_t queries : {1, 300, 4096, 1 << 20}) {
    auto problem = head<AttentionGradientProblem>(queries, 1 << 20, 128);
    problem.fold.kept.count = 8;
    for (const DeviceLimits& device : kGpus) {
      EXPECT_LT(backward_plan(problem, device).bytes, 8 * queries * 129 * sizeof(float) + kSlack)
          << queries;
    }
  }
}

TEST(AttentionPlan, AWindowsBackwardPassLooksAtAFewTilesForEachThatItSees) {
  constexpr int64_t kTokens = 8192;
  for (const Side side : {Side::kScores, Side::kQueries, Side::kKeys}) {
    auto problem = head<AttentionGradientProblem>(kTokens, kTokens, 64, DType::kFloat32);
    problem.masking = {.given = true,
                       .banded = true,
                       .query = {{1}},
                       .queries = kTokens,
                       .left = 64,
                       .right = 0,
                       .total = kTokens};
    problem.side = side;
    problem.sums_keys = side == Side::kScores;
    problem.set_tiling({.rows = 32, .keys = 32, .columns = 64});
    const FoldWorkTile work_tile = problem.work_tile(problem.work_tiles() / 2);
    int seen = 0;
    int hidden = 0;
    for (int64_t visit = work_tile.visits.first; visit < work_tile.visits.last;) {
      const ScoreTile tile = problem.tile(work_tile, visit);
      const Span keys = problem.keys_of(tile.matrix, tile.rows);
      const bool is_seen = overlap(tile.keys, keys).size() > 0;
      ++(is_seen ? seen : hidden);
      visit += is_seen ? 1 : problem.hidden_visits(tile, keys);
    }
    EXPECT_EQ(seen, 3);
    EXPECT_EQ(hidden, 2);
  }
}

TEST(AttentionPlan, SmallHeadsGetAThirdWarpgroupIfItHasRows) {
  const auto rows = [](int64_t queries, int64_t size) {
    return plan_attention(head(queries, 4096, size), kH100).tiling.rows;
  };
  EXPECT_EQ(rows(4096, 64), 192);
  EXPECT_EQ(rows(4096, 72), 128);
  EXPECT_EQ(rows(256, 64), 128);
  EXPECT_EQ(rows(64, 64), 64);
}

TEST(AttentionPlan, SmallHeadsOfFloatsLeaveRoomForMoreBlocks) {
  const auto tiling = [](int64_t size) {
    auto problem = head<AttentionGradientProblem>(4096, 4096, size, DType::kFloat32);
    problem.side = Side::kQueries;
    return plan_attention(problem, kH100).tiling;
  };
  EXPECT_EQ(tiling(64).columns, 64);
  EXPECT_EQ(tiling(65).columns, 128);
  EXPECT_GT(tiling(64).slots, tiling(65).slots);
}

TEST(AttentionPlan, BothPassesShareAWideHeadOfFloatsBetweenTwoBlocks) {
  for (const int64_t size : {128, 129, 256, 257}) {
    auto forward = head(4096, 4096, size, DType::kFloat32);
    auto backward = head<AttentionGradientProblem>(4096, 4096, size, DType::kFloat32);
    forward.queries = backward.queries = 4096;
    backward.side = Side::kAll;
    const int blocks = size > 128 && size <= 256 ? 2 : 1;
    EXPECT_EQ(plan_attention(forward, kH100).cluster, blocks);
    EXPECT_EQ(plan_attention(backward, kH100).cluster, blocks);
    EXPECT_EQ(plan_attention(backward, kH100).tiling.takes_both, size <= 256);
    EXPECT_EQ(plan_attention(forward, kA100).cluster, 1);
  }
}

TEST(AttentionPlan, BlocksClaimWorkTilesOnlyIfThoseAreManyAndUneven) {
  const auto claims = [](int64_t queries, bool banded, const DeviceLimits& device) {
    AttentionProblem problem = head(queries, 4096, 128);
    problem.masking.banded = banded;
    const MatmulPlan plan = plan_attention(problem, device);
    problem.set_tiling(plan.tiling);
    return claims_work_tiles(problem, plan);
  };
  EXPECT_TRUE(claims(32'768, true, kH100));
  EXPECT_FALSE(claims(32'768, false, kH100));
  EXPECT_FALSE(claims(4096, true, kH100));
  EXPECT_FALSE(claims(32'768, true, kA100));
}

TEST(AttentionPlan, EveryTileOfRowsIsOneWorkTileAndTheLastGroupOfMatricesIsWhole) {
  for (const int64_t heads : {1, 5, 66, 67, 68, 134, 192}) {
    AttentionProblem problem = head(1024, 1024, 128);
    problem.batch.count = heads;
    problem.masking.banded = true;
    problem.set_tiling(plan_attention(problem, kH100).tiling);
    std::set<std::pair<int64_t, int64_t>> found;
    int64_t last_long = 0;
    for (int64_t index = 0; index < problem.work_tiles(); ++index) {
      const MatmulWorkTile tile = problem.work_tile(index);
      ASSERT_TRUE(tile.matrix >= 0 && tile.matrix < heads && tile.rows.first >= 0);
      found.emplace(tile.matrix, tile.rows.first);
      if (tile.rows.last == 1024) last_long = index;
    }
    EXPECT_EQ(found.size(), 8 * heads);
    EXPECT_EQ(problem.work_tiles() - 1 - last_long, 7 * std::min<int64_t>(heads, 67));
  }
}

TEST(AttentionPlan, EverySizeFitsEveryDevice) {
  for (int trial = 0; trial < 4 * 320; ++trial) {
    const auto dtype = static_cast<DType>(trial % 4);
    const int64_t size = trial / 4 + 1;
    for (const DeviceLimits& device : kGpus) {
      const auto fits = [&](auto problem) {
        problem.queries = problem.height();
        const MatmulPlan plan = plan_attention(problem, device);
        const int more = (plan.hopper ? kKiB : 0) + (plan.cluster - 1) * 2 * sm90::kHalfHeadBytes;
        return plan.shared_bytes + more <= device.shared_per_block && plan.stages >= 2 &&
               plan.tiling.slots > 0;
      };
      ASSERT_TRUE(fits(head(1, 1000, size, dtype)) && fits(head(1000, 1000, size, dtype))) << trial;
      auto with_options = head(1000, 1000, size, dtype);
      with_options.dropout.active = true;
      ASSERT_TRUE(fits(with_options)) << trial;
      auto backward = head<AttentionGradientProblem>(1000, 1000, size, dtype);
      for (const Side side :
           {Side::kScores, Side::kQueries, Side::kKeys, Side::kKeysAndValues, Side::kAll}) {
        backward.side = side;
        for (const bool drops : {false, true}) {
          backward.dropout.active = drops;
          ASSERT_TRUE(fits(backward)) << trial;
        }
      }
    }
  }
}

}  // namespace
}  // namespace softfuse::cuda
