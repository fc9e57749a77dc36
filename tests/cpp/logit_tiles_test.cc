// How logits are cut into tiles. No device takes part.
#include "ops/linear/logit_tiles.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace softfuse {
namespace {

constexpr double kMiB = 1 << 20;

std::set<int64_t> heights_of(const Tiles& tiles) {
  std::set<int64_t> heights;
  tiles.for_each_row_stripe([&](const Box& rows) { heights.insert(rows.rows()); });
  return heights;
}

void expect_cover(const Dims& shape, TileSize size) {
  const Tiles tiles(shape, size, false);
  const int64_t rows = Box::whole(shape).rows();
  int64_t next = 0;
  tiles.for_each_row_stripe([&](const Box& box) {
    EXPECT_EQ(box.first_row, next);
    EXPECT_EQ(box.first_row, (box.first[0] * shape[1] + box.first[1]) * shape[2] + box.first[2]);
    EXPECT_LE(box.rows(), size.rows);
    EXPECT_GE(box.rows(), std::min<int64_t>(rows, 64));
    next += box.rows();
  });
  EXPECT_EQ(next, rows);
  next = 0;
  tiles.for_each_class_stripe([&](Span classes) {
    EXPECT_EQ(classes.first, next);
    EXPECT_EQ(classes.first % kSmallestTile.classes, 0);
    EXPECT_LE(classes.size(), size.classes);
    next = classes.last;
  });
  EXPECT_EQ(next, shape[3]);
  EXPECT_EQ(heights_of(Tiles(shape, size, true)), heights_of(tiles));
}

TEST(Tiles, CoverTheLogitsOnceAndInOrder) {
  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
  for (int i = 0; i < 2000; ++i) {
    const Dims shape{1 + up_to(3), up_to(i % 2 == 0 ? 3000 : 9), 1 + up_to(i % 3 == 0 ? 0 : 400),
                     up_to(5000)};
    SCOPED_TRACE(::testing::PrintToString(shape));
    expect_cover(shape, {kSmallestTile.rows + up_to(i), kSmallestTile.classes + up_to(i)});
  }
}

// A language model's head in 16 bits.
TileCosts head_of(int64_t tokens) {
  constexpr double kFeatures = 4096;
  return {.whole = {tokens, 128'256},
          .per_logit = 2,
          .per_row = 2 * kFeatures,
          .most_for_logits = 1024 * kMiB,
          .row_sums = 4 * kFeatures,
          .class_sums = 4 * kFeatures};
}

TEST(LoopPlan, TakesAllRowsAtOnceWhereTheirSumsFit) {
  const LoopPlan plan = plan_loop(head_of(8192), 256 * kMiB);
  EXPECT_EQ(plan.tile.rows, 8192);
  EXPECT_EQ(plan.tile.classes, 4096);
  EXPECT_FALSE(plan.weight_apart);
}

TEST(LoopPlan, LoopsTwiceOnlyWhereNeitherSumsFit) {
  EXPECT_FALSE(plan_loop(head_of(1 << 20), 3072 * kMiB).weight_apart);
  const LoopPlan plan = plan_loop(head_of(1 << 20), 256 * kMiB);
  EXPECT_TRUE(plan.weight_apart);
  EXPECT_GT(std::min(plan.tile.rows, plan.tile.classes), 4096);
}

TEST(LoopPlan, HasTheSmallestTileWithoutRoom) {
  const LoopPlan plan = plan_loop(head_of(8192), 0);
  EXPECT_EQ(plan.tile.rows, kSmallestTile.rows);
  EXPECT_EQ(plan.tile.classes, kSmallestTile.classes);
}

}  // namespace
}  // namespace softfuse
