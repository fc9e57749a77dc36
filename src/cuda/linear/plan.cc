#include "cuda/linear/plan.h"

#include <algorithm>

#include "core/linear/loss.h"

namespace softfuse::cuda {
namespace {

constexpr int kMostPortableStages = 4;  // As many as await_staged() tells apart.
// With the weight kept. More reads in flight than this hold up the writes.
constexpr int kStagesOfX = 4;

// Returns all that the epilogue needs.
int size_epilogue(LinearPlan& plan, int warps) {
  const int busy_warps = plan.x_rows / kWarpRows;
  if (plan.is_plain()) {
    const int biases = plan.hopper ? sm90::kSchedulerSlots : busy_warps;
    plan.spare_bytes = biases * plan.columns * int{sizeof(float)};
    const bool keeps_slopes = plan.has_any_options && plan.stores_plainly();
    plan.epilogue_buffer_bytes = plan.defers_stores || keeps_slopes
                                     ? kWarpRows * plan.columns * size_of(plan.operands)
                                     : kSpareBytes;
  } else if (plan.epilogue == EpilogueKind::kLiveProduct) {
    plan.epilogue_buffer_bytes = sm90::kLiveBuffers * kWarpRows * sm90::kBoxRowBytes;
  } else if (plan.epilogue == EpilogueKind::kBatchedProduct) {
    plan.epilogue_buffer_bytes = kSpareBytes;
  } else {
    plan.spare_bytes =
        TileShape{size_of(reduced_dtype(plan.operands)), false}.bytes(plan.x_rows, plan.columns) +
        (plan.epilogue == EpilogueKind::kChoice ? warps * kChoiceBytes : 0);
  }
  return plan.spare_bytes + busy_warps * plan.epilogue_buffer_bytes;
}

// Stages are cut to the operands, so that few rows or classes get more of them.
LinearPlan portable_plan(const Logits& logits, LinearPlan plan, const DeviceLimits& limits) {
  const TileShape shape{size_of(plan.operands), true};
  const int rows = shape.warps() * kWarpRows;
  const auto room_for = [&](const MatrixView& factor, int most) {
    return factor.is_transposed()
               ? shape.bytes(shape.depth(), most)
               : shape.bytes(round_up(at_most(factor.rows, most), kWarpRows), shape.depth());
  };
  plan.columns = shape.panel();
  plan.x_rows = round_up(at_most(logits.height(), rows), kWarpRows);
  plan.x_bytes = room_for(logits.x, rows);
  plan.stage_bytes = plan.x_bytes + room_for(logits.weight, plan.columns);
  const int budget = 2 * shape.bytes(rows + plan.columns, shape.depth());
  plan.stages = std::clamp(budget / plan.stage_bytes, 2, kMostPortableStages);
  // The epilogue takes over the stages.
  plan.shared_bytes = std::max(plan.stages * plan.stage_bytes, size_epilogue(plan, shape.warps()));
  const int resident = std::clamp(limits.blocks_that_fit(plan.shared_bytes), 1, shape.blocks());
  plan.tiling = {rows, shape.depth(), plan.columns, int64_t{limits.multiprocessors} * resident};
  return plan;
}

int hopper_columns(const Logits& logits, const LinearPlan& plan, const DeviceLimits& limits) {
  using namespace sm90;
  if (!plan.is_plain()) return 2 * kBox;
  if (plan.epilogue == EpilogueKind::kLoss || plan.epilogue == EpilogueKind::kTotals)
    return kWidestLinear;
  const int widest = plan.has_floats() ? kWidestFloats : kWidestLinear;
  const int enough = power_of_two_above(at_most(logits.classes(), widest));
  if (plan.epilogue == EpilogueKind::kRouting) return std::max(enough, kBox);

  // As wide as still gives most multiprocessors a tile. A few rows only stream the weight, which
  // narrow tiles share out more evenly.
  const int64_t row_tiles = ceil_div(logits.height(), kLinearRows);
  int columns = std::clamp(enough, plan.has_floats() ? kBox : kFewClasses,
                           logits.height() <= kBox ? 2 * kBox : widest);
  while (columns > kBox &&
         2 * row_tiles * ceil_div(logits.classes(), columns) <= limits.multiprocessors) {
    columns /= 2;
  }
  return columns;
}

// A cluster saves the second pass, unless too many of its blocks would have no classes. Beside a
// product of floats that pass is short, and seldom worth one more wave.
void split_classes(const Logits& logits, int64_t row_tiles, int64_t slices, LinearPlan& plan,
                   const DeviceLimits& limits) {
  constexpr int64_t kSecondPass = 128;  // The features that take as long.
  const int largest = std::min(limits.largest_cluster, sm90::kLargestLinearCluster);
  const int cluster = power_of_two_above(at_most(slices, 2 * largest));
  if (slices <= 1 || cluster > largest || 4 * slices < 3 * int64_t{cluster}) return;
  const auto time = [&](int64_t waves, int64_t more) {
    return static_cast<double>(waves) * static_cast<double>(logits.features() + more);
  };
  if (plan.has_floats() &&
      time(ceil_div(row_tiles, limits.clusters[cluster]), 0) >
          time(ceil_div(row_tiles * slices, limits.multiprocessors), kSecondPass)) {
    return;
  }
  plan.splits_classes = true;
  plan.cluster = cluster;
}

// Of a block, for the partial sums of the warps that it owns.
int inboxes_for(int warps, int cluster) { return ceil_div(warps, cluster) * (cluster - 1); }

// With few tiles and many steps. That pays for adding up the blocks' sums, and even for a second
// pass.
void split_features(int64_t tiles, int steps, LinearPlan& plan, const DeviceLimits& limits) {
  constexpr int kFewestSteps = 3;  // Of a block.
  const int many_steps = plan.splits_classes && !plan.has_floats() ? 24 : 8;
  int cluster =
      std::min({steps / kFewestSteps, limits.largest_cluster, sm90::kLargestLinearCluster});

  const auto fits = [&] {
    return tiles <= limits.clusters[cluster] &&
           inboxes_for(sm90::kLinearWarps, cluster) <= sm90::kLinearWarps;
  };
  while (cluster > 1 && !fits()) --cluster;
  if (cluster < 2 || steps < many_steps || plan.columns > sm90::kWidestFloats) return;
  plan.splits_classes = false;
  plan.splits_features = true;
  plan.cluster = cluster;
}

// TMA is slow to make up rows past the last. The tensor cores read 64 all the same, and
// what they make of the bytes that follow is never used. But with floats those would be the
// weight's pieces, which other warps are writing.
void size_x(int height, LinearPlan& plan) {
  using namespace sm90;
  const int rows = plan.splits_classes ? round_up(height, kBox) : height;
  plan.box_rows = rows / plan.x_sharers();
  plan.x_rows = round_up(rows, kWarpRows);
  const int room = plan.has_floats() ? round_up(rows, kBox) : rows;
  plan.x_bytes = round_up(room * kBoxRowBytes, kSwizzleBytes);
}

// Gives the stages what the rest leaves.
LinearPlan with_stages(LinearPlan plan, const DeviceLimits& limits) {
  using namespace sm90;
  const int inboxes = inboxes_for(plan.x_rows / kWarpRows, plan.cluster);
  const int room = limits.shared_per_multiprocessor / plan.sharers - kKiB - kSwizzleBytes;
  const int others = size_epilogue(plan, kLinearWarps) + plan.kept_bytes + kSwizzleBytes +
                     (plan.splits_classes ? kLinearWarps * plan.cluster * kInboxBytes : 0) +
                     (plan.splits_features ? inboxes * partial_sum_bytes(plan.columns) : 0);
  const bool keeps = plan.kept_bytes > 0;
  const int class_bytes = plan.has_floats() ? kPieces * kBoxRowBytes / 2 : kBoxRowBytes;
  plan.stage_bytes = plan.x_bytes + (keeps ? 0 : staged_classes(plan.columns) * class_bytes);
  plan.stages = std::min((room - others) / plan.stage_bytes, keeps ? kStagesOfX : kMostStages);
  plan.shared_bytes = plan.stages * plan.stage_bytes + others;
  return plan;
}

// What pays once a block takes several tiles, as far as it leaves enough stages.
void spend_on_many_tiles(const Logits& logits, int steps, LinearPlan& plan,
                         const DeviceLimits& limits) {
  using namespace sm90;
  constexpr int kFewestStages = 3;
  const auto keep_weight = [&] {
    if (logits.classes() > plan.columns * plan.x_sharers() ||
        plan.epilogue == EpilogueKind::kProduct)
      return;
    LinearPlan keeping = plan;
    keeping.kept_bytes = steps * staged_classes(plan.columns) * kBoxRowBytes;
    keeping = with_stages(keeping, limits);
    if (keeping.stages >= (plan.blocks() == 1 ? kStagesOfX : kFewestStages)) plan = keeping;
  };
  const auto defer_stores = [&] {
    if (!plan.stores_plainly() || plan.columns <= kBox || plan.x_rows <= kBox) return;
    LinearPlan deferring = plan;
    deferring.defers_stores = true;
    deferring = with_stages(deferring, limits);
    if (deferring.stages >= (plan.kept_bytes > 0 ? kStagesOfX : kFewestStages)) plan = deferring;
  };
  // Where there is room for only one, deferring gains more unless a block stores whole aligned
  // rows.
  if (!plan.splits_classes && logits.classes() % kFragmentSize == 0) {
    keep_weight();
    defer_stores();
  } else {
    defer_stores();
    keep_weight();
  }
}

LinearPlan hopper_plan(const Logits& logits, LinearPlan plan, const DeviceLimits& limits,
                       bool may_split_sums = false, int64_t matrices = 1) {
  using namespace sm90;
  constexpr int kManySteps = 1024;   // More change none of the choices below.
  constexpr int kManyRowTiles = 16;  // Among which half a pair is little waste.
  plan.hopper = true;
  plan.columns = hopper_columns(logits, plan, limits);
  const int step = kBoxRowBytes / size_of(plan.operands);
  const int steps = at_most(ceil_div(logits.features(), step), kManySteps);
  const int blocks = limits.multiprocessors * plan.blocks();
  const int64_t row_tiles = ceil_div(logits.height(), kLinearRows);
  const int64_t slices = ceil_div(logits.classes(), plan.columns);

  if (plan.epilogue == EpilogueKind::kPlain || plan.epilogue == EpilogueKind::kGeneral)
    split_classes(logits, row_tiles, slices, plan, limits);
  if (may_split_sums) split_features(matrices * row_tiles * slices, steps, plan, limits);
  // If even so half of the device is idle, shorter tiles leave each block less to read.
  const bool halves = plan.splits_features && !plan.has_floats() &&
                      ceil_div(logits.height(), kBox) * slices <= limits.clusters[plan.cluster];
  const int tile_rows = halves ? kBox : kLinearRows;
  const int height = at_most(logits.height(), tile_rows);
  size_x(logits.x.is_transposed() ? kLinearRows : height, plan);
  // Few blocks each get all of a multiprocessor's stages.
  const bool are_few = row_tiles * slices <= limits.multiprocessors &&
                       (!plan.splits_classes || row_tiles <= limits.clusters[plan.cluster]);
  plan.sharers = are_few ? 1 : plan.blocks();
  plan = with_stages(plan, limits);
  if (row_tiles * slices > blocks && !plan.has_floats())
    spend_on_many_tiles(logits, steps, plan, limits);
  if (plan.columns == kWidestLinear && !plan.splits_classes && plan.kept_bytes == 0 &&
      (row_tiles % 2 == 0 || row_tiles > kManyRowTiles)) {
    plan.cluster = 2;
  }
  plan.tiling = {tile_rows * plan.weight_sharers(), step, plan.columns * plan.x_sharers(),
                 std::max(blocks / plan.cluster, 1)};

  plan.evens_turns =
      plan.blocks() == 1 && !plan.splits_classes && !plan.splits_features && !logits.live.present();
  // What is read once makes way for what is read again.
  plan.evicts_x = slices == 1 && plan.kept_bytes == 0;
  plan.evicts_weight = row_tiles == 1;
  plan.x_lead = plan.splits_classes && !logits.x.is_transposed() ? plan.stages * step : 0;
  // Four warps rank a row in about the time of a step.
  if (height <= std::min(kBox, steps)) plan.hurried_warps = kLinearWarps / 2;
  return plan;
}

bool has_plain_scores(const ScoreSource& problem, const Logits& logits) {
  return !problem.wide && !problem.masking.given && !problem.temperature.present() &&
         !problem.narrow_scorer.caps() && !logits.residual.present();
}

// The portable kernel adds up few rows, or few features, more exactly than any tensor cores.
bool suits_pieces(const Logits& logits, EpilogueKind epilogue, const DeviceLimits& limits) {
  return limits.largest_cluster > 1 && logits.x.dtype == DType::kFloat32 &&
         (logits.height() > kFewRows || logits.is_invariant) && logits.features() > kFewFeatures &&
         is_aligned_either_way(logits.weight) &&
         (epilogue == EpilogueKind::kProduct ? is_aligned_either_way
                                             : has_separate_aligned_rows)(logits.x);
}

// Only the usual form of a large layer's softmax has such a kernel.
bool suits_transposed_x(const Logits& logits, const LinearPlan& plan, const DeviceLimits& limits) {
  return limits.largest_cluster > 1 && size_of(plan.operands) == 2 &&
         plan.epilogue == EpilogueKind::kPlain && logits.features() > 0 &&
         logits.x.is_transposed() && is_aligned_either_way(logits.x) &&
         has_separate_aligned_rows(logits.weight) &&
         hopper_columns(logits, plan, limits) == sm90::kWidestLinear;
}

LinearPlan plan_for(const Logits& logits, bool wide, EpilogueKind epilogue,
                    const DeviceLimits& limits, bool may_split_sums = false) {
  const LinearPlan plan{
      .tiling = {}, .operands = wide ? DType::kFloat64 : logits.x.dtype, .epilogue = epilogue};
  const bool suits = suits_hopper(logits, limits) || suits_pieces(logits, epilogue, limits) ||
                     suits_transposed_x(logits, plan, limits);
  return !wide && suits ? hopper_plan(logits, plan, limits, may_split_sums)
                        : portable_plan(logits, plan, limits);
}

LinearPlan loss_plan(const ScoreSource& source, const Logits& logits, EpilogueKind epilogue,
                     const DeviceLimits& limits) {
  const Scorer<float>& scorer = source.narrow_scorer;
  const bool are_usual = !source.masking.given && !source.temperature.present() &&
                         scorer.scale > 0 && scorer.softcap <= kLargestFastCap;
  return hopper_plan(logits,
                     {.tiling = {},
                      .operands = logits.x.dtype,
                      .epilogue = epilogue,
                      .has_any_options = !are_usual},
                     limits);
}

bool has_small_logits(const ScoreSource& problem) {
  return !problem.wide && problem.rows.count <= kMostStoredLogits / problem.length();
}

// A few blocks would loop over all of the features, which a plain product shares out.
bool leaves_device_idle(const ScoreSource& problem, const Logits& logits, const LinearPlan& plan,
                        const DeviceLimits& limits) {
  // That take longer than two more launches. A float32 step takes several times as long.
  const int64_t many_steps = plan.operands == DType::kFloat32 ? 8 : 40;
  const int64_t blocks = ceil_div(logits.height(), plan.tiling.rows / plan.weight_sharers()) *
                         ceil_div(logits.classes(), plan.columns) *
                         (plan.splits_features ? plan.cluster : 1);

  return problem.rows.rank == 1 && 4 * blocks <= limits.multiprocessors &&
         logits.features() >= many_steps * plan.tiling.keys;
}

}  // namespace

bool has_separate_aligned_rows(const MatrixView& matrix) {
  return has_aligned_rows({matrix}, {}) && matrix.row_step >= matrix.columns &&
         std::max(matrix.rows, matrix.row_step) < MatmulSource::kPlainLength;
}

bool is_aligned_either_way(const MatrixView& factor) {
  return has_separate_aligned_rows(factor.is_transposed() ? factor.transposed() : factor);
}

bool suits_hopper(const Logits& logits, const DeviceLimits& limits) {
  return limits.largest_cluster > 1 && size_of(logits.x.dtype) == 2 && logits.features() > 0 &&
         has_separate_aligned_rows(logits.x) && is_aligned_either_way(logits.weight);
}

bool is_library_product(const ProductProblem& problem) {
  constexpr int64_t kDeep = 2048;  // Features, whose float32 sums it splits better than we do.
  const Logits& logits = problem.logits;
  const bool are_deep_logits = problem.out.dtype == DType::kFloat32 && logits.features() >= kDeep;
  const int64_t shortest_side = are_deep_logits && !problem.in_order ? 64 : 256;
  // The last classes of a ragged edge would be summed in another order.
  if (problem.keeps_ties && logits.classes() % kFragmentSize != 0) return false;
  return !problem.wide && !logits.is_invariant && size_of(logits.x.dtype) == 2 &&
         (problem.out.dtype == logits.x.dtype || problem.out.dtype == DType::kFloat32) &&
         !logits.bias.present() && !logits.residual.present() && problem.rows.rank == 1 &&
         std::min({logits.height(), logits.features(), logits.classes()}) >= shortest_side &&
         is_aligned_either_way(logits.x) && is_aligned_either_way(logits.weight) &&
         has_separate_aligned_rows(as_matrix_view(problem.out, logits));
}

LinearPlan plan_linear(const LinearProblem& problem, const DeviceLimits& limits) {
  const bool is_plain = has_plain_scores(problem, problem.logits) && !problem.dropout.active &&
                        problem.rows.rank == 1;
  return plan_for(problem.logits, problem.wide,
                  is_plain ? EpilogueKind::kPlain : EpilogueKind::kGeneral, limits,
                  !problem.logits.is_invariant);
}

// A chunk is as many tiles as still fill the device, since fewer entries get into a longer list.
LinearPlan plan_linear(const LinearTopKProblem& problem, const DeviceLimits& limits) {
  // Each tile moves a list's entries. Where most entries are kept, short chunks cost no memory.
  constexpr int64_t kLongestList = 4096;
  constexpr int64_t kEntryBytes = 16;
  const Logits& logits = problem.logits;
  if (has_plain_scores(problem, logits) && problem.narrow_scorer.scale > 0 &&
      problem.k <= kMostRouted && suits_hopper(logits, limits)) {
    const LinearPlan plan =
        plan_for(logits, false, EpilogueKind::kRouting, limits, !logits.is_invariant);
    if (logits.classes() <= plan.columns) return plan;
  }
  LinearPlan plan = plan_for(logits, problem.wide, EpilogueKind::kChoice, limits);
  const int64_t tiles = ceil_div(logits.classes(), plan.columns);
  const int64_t steps = std::max<int64_t>(ceil_div(logits.features(), plan.tiling.keys), 1);
  const int64_t chunks =
      plan.tiling.parts_for(ceil_div(logits.height(), plan.tiling.rows), tiles * steps,
                            logits.height() * (problem.k + 2) * kEntryBytes);
  plan.tiling.columns = at_most(ceil_div(tiles, chunks) * plan.columns,
                                2 * problem.k > kLongestList ? kLongestList : kLongestChunk);
  return plan;
}

LinearPlan plan_linear(const ProductProblem& problem, const DeviceLimits& limits) {
  return plan_for(problem.logits, problem.wide, EpilogueKind::kProduct, limits,
                  problem.may_split_sums());
}

LinearPlan plan_linear(const LinearLossProblem& problem, const DeviceLimits& limits) {
  const bool stores = problem.left.weights.data != nullptr;
  return loss_plan(problem, problem.logits, stores ? EpilogueKind::kLoss : EpilogueKind::kTotals,
                   limits);
}

LinearPlan plan_linear(const LinearGradientProblem& problem, const DeviceLimits& limits) {
  return loss_plan(problem, problem.logits, EpilogueKind::kLoss, limits);
}

LinearPlan plan_batched_product(const Logits& logits, int64_t matrices,
                                const DeviceLimits& limits) {
  return hopper_plan(
      logits,
      {.tiling = {}, .operands = DType::kFloat32, .epilogue = EpilogueKind::kBatchedProduct},
      limits, true, matrices);
}

LinearPlan plan_draw(const Logits& logits, const DeviceLimits& limits) {
  return plan_for(logits, false, EpilogueKind::kTotals, limits);
}

LinearPlan plan_live_product(const ProductProblem& problem, const DeviceLimits& limits) {
  using namespace sm90;
  const Logits& logits = problem.logits;
  LinearPlan plan{
      .tiling = {2 * kLinearRows, kBox, kWidestLinear, std::max(limits.multiprocessors / 2, 1)},
      .operands = logits.x.dtype,
      .epilogue = EpilogueKind::kLiveProduct,
      .columns = kWidestLinear,
      .hopper = true,
      .cluster = 2};
  size_x(kLinearRows, plan);
  // The pieces take at most a quarter of the memory that the logits' gradient does.
  const int64_t affordable = logits.height() * logits.features() / 2 / kPieceBytes;
  if (affordable > 1)
    plan.most_pieces = std::min(affordable, Tiling::kMostWaves * plan.tiling.slots);
  return with_stages(plan, limits);
}

bool reads_transposed_x(const LinearProblem& problem, const DeviceLimits& limits) {
  return problem.logits.x.is_transposed() && plan_linear(problem, limits).hopper;
}

bool prefers_logits(const LinearProblem& problem, const DeviceLimits& limits) {
  return has_small_logits(problem) &&
         leaves_device_idle(problem, problem.logits, plan_linear(problem, limits), limits);
}

// Lists are slow to fill, unless that hides behind a large weight that a few rows wait for.
bool prefers_logits(const LinearTopKProblem& problem, const DeviceLimits& limits) {
  constexpr int64_t kWaitingRows = 32;
  constexpr int64_t kManyClasses = 8192;
  // Each stripe reads the weight again, which longer lists make worth more.
  const int64_t fewest_in_stripe = problem.k > kMostRouted ? 256 : 1024;
  const Logits& logits = problem.logits;
  const LinearPlan plan = plan_linear(problem, limits);
  const bool lists_show = plan.epilogue == EpilogueKind::kChoice &&
                          (logits.height() > kWaitingRows || logits.classes() < kManyClasses);
  const bool has_tall_stripes = !problem.wide && problem.has_stripes() &&
                                logits.classes() <= kMostStoredLogits / fewest_in_stripe;
  return (lists_show && has_tall_stripes) ||
         (has_small_logits(problem) &&
          (lists_show || leaves_device_idle(problem, logits, plan, limits)));
}

bool fuses_loss(const ScoreSource& source, const Targets& targets, const Logits& logits,
                const DeviceLimits& limits) {
  const bool smooths_unevenly =
      targets.smoothing > 0 && (targets.class_weight.present() || source.masking.given);
  return !source.wide_scores && suits_hopper(logits, limits) && targets.per_row == 1 &&
         !smooths_unevenly;
}

}  // namespace softfuse::cuda
