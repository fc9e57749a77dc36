#include "cuda/matmul/plan.h"

#include <algorithm>

namespace softfuse::cuda {
namespace {

constexpr ProductTuning kTuning;

// At least two, and an even number, for RawTile::stage.
int warps_for(const MatmulSource& problem, TileShape shape) {
  return std::max(2 * at_most(ceil_div(problem.height(), 2 * kWarpRows), shape.warps() / 2), 2);
}

// TMA and cuBLAS count in 32 bits.
bool has_short_axes(const MatmulSource& problem) {
  return std::max({problem.batch.count, problem.height(), problem.width()}) <
         MatmulSource::kPlainLength;
}

bool may_have_panels(const MatmulSource& problem) {
  return problem.is_plain() && !problem.masking.given && problem.batch.rank <= 1 &&
         problem.length() >= 2 && has_short_axes(problem);
}

// Whether cuBLAS can take it.
bool is_library_operand(const MatmulSource& problem, const BatchedView& batched) {
  const MatrixView& matrix = batched.first;
  return matrix.dtype == problem.x.dtype && has_aligned_rows(batched, problem.batch) &&
         matrix.row_step >= matrix.columns && matrix.row_step < MatmulSource::kPlainLength;
}

bool has_library_values(const MatmulSource& problem) {
  return is_library_operand(problem, problem.v) ||
         is_library_operand(problem, {problem.v.first.transposed(), problem.v.strides});
}

// Whether plain products over stored probabilities beat the fused backward pass.
bool has_faster_products(const ValueGradientProblem& problem, const DeviceLimits& limits) {
  if (size_of(problem.x.dtype) == 2) return problem.width() > kTuning.widest_gradient;
  const bool shares_values = problem.batch.count > 1 && problem.v.strides.step[0] == 0;
  return limits.largest_cluster > 1 && problem.width() >= sm90::kFloatBox &&
         problem.length() >= 2 * sm90::kBox && !shares_values;
}

std::optional<PanelPlan> cut_into_panels(const MatmulSource& problem) {
  const int64_t pitch = round_up(problem.length(), kVectorBytes / 2);
  const int64_t row_bytes = size_of(problem.x.dtype) * pitch;
  const int64_t most_rows = kTuning.panel_bytes / row_bytes;
  if (std::min(most_rows, problem.height()) < kTuning.fewest_panel_rows) return std::nullopt;
  const int64_t rows = ceil_div(problem.height(), ceil_div(problem.height(), most_rows));
  const int64_t matrices =
      std::clamp<int64_t>(most_rows / problem.height(), 1, problem.batch.count);
  return PanelPlan{matrices, rows, pitch, matrices * rows * row_bytes};
}

// Shrinks the axes that an array is broadcast along. Returns the strides of a dense array that has
// `each` elements for every position that is left, and is broadcast in the same way.
Strides keep_distinct(Extent& axes, const Strides& given, int64_t each) {
  Strides strides;
  axes.count = 1;
  for (int axis = 0; axis < axes.rank; ++axis) {
    axes.inverse[axis] = 0;
    if (given.step[axis] == 0) {
      axes.size[axis] = 1;
    } else {
      strides.step[axis] = axes.count * each;
      axes.count *= axes.size[axis];
    }
  }
  return strides;
}

// Beyond the plain options, the 16-bit kernel takes dropout, and a mask that is boolean or like a.
bool has_hopper_options(const MatmulProblem& problem) {
  if (problem.wide || size_of(problem.x.dtype) != 2 || problem.temperature.present() ||
      problem.narrow_scorer.caps() || problem.length() >= MatmulSource::kPlainLength ||
      problem.rows.count == 0 ||
      (problem.dropout.active && problem.masking.start % kDrawsPerBlock != 0)) {
    return false;
  }
  const Matrix& mask = problem.masking.mask;
  if (!mask.present()) return true;
  if (problem.height() < kTuning.fewest_masked_rows || problem.rows.size[0] % problem.height() != 0)
    return false;
  if (problem.masking.adds()) return mask.dtype == problem.x.dtype && problem.is_contiguous(mask);
  Arena arena;
  const sm90::PackedMask packed(problem, arena);
  return arena.used() <= kTuning.most_packed_bytes;
}

std::optional<MatmulPlan> hopper_plan(const MatmulProblem& problem, const DeviceLimits& limits) {
  using namespace sm90;
  if (limits.largest_cluster == 1 || problem.width() == 0 || problem.batch.rank > kMostBatchAxes ||
      !has_short_axes(problem) ||
      problem.height() * problem.length() < kTuning.fewest_hopper_scores ||
      !(problem.is_plain() || has_hopper_options(problem))) {
    return std::nullopt;
  }
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  const bool is_float = plan.operands == DType::kFloat32;
  if (is_float && problem.tf32) plan.form = Form::kTf32;
  if (!has_aligned_rows(problem.a, problem.batch)) {
    if (is_float || problem.a.first.column_step != 1) return std::nullopt;
    plan.form = Form::kShifted;
  }
  plan.packs_values = is_float || !has_aligned_rows(problem.v, problem.batch);
  if (const PackedValues values(problem, nullptr);
      plan.packs_values &&
      (problem.rows.count / values.distinct.count < kTuning.fewest_packed_rows ||
       values.bytes() > kTuning.most_packed_bytes)) {
    return std::nullopt;
  }

  const int rows = problem.height() > kBox ? 2 * kBox : kBox;
  const int widest = is_float || !plan.plain || plan.form == Form::kShifted ? 2 * kBox : 4 * kBox;
  const int narrowest = options_of(problem, plan.form) == Options::kAny ? widest : kBox;
  const int columns = std::max(power_of_two_above(at_most(problem.width(), widest)), narrowest);
  const int value_bytes = (is_float ? 2 : 1) * columns * kBoxRowBytes;
  plan.hopper = true;
  plan.threads = (rows / kBox + 1) * kWarpgroup;
  const int spare_bytes =
      rows / kWarpRows * kSpareBytes + (plan.plain ? 0 : plan.threads / kWarpSize * kTileListBytes);
  plan.score_bytes = rows * (plan.form == Form::kShifted ? kShiftedRowBytes : kBoxRowBytes);
  if (problem.masking.mask.present())
    plan.score_bytes += problem.masking.adds() ? rows * kShiftedRowBytes : kMaskBitsBytes;
  plan.box_rows = at_most(problem.height(), rows);
  plan.stage_bytes = plan.score_bytes + value_bytes;
  plan.stages = std::min(
      (limits.shared_per_block - spare_bytes - 2 * kSwizzleBytes) / plan.stage_bytes, kMostStages);
  plan.shared_bytes = plan.stages * plan.stage_bytes + spare_bytes + kSwizzleBytes;
  // Work tiles whose lengths are known only on the device are left to its own scheduler.
  plan.persistent = !problem.masking.lengths.present();
  plan.evicts_scores = problem.width() <= columns && !is_float;
  const bool pairs_up = !problem.masking.narrows() && ceil_div(problem.height(), rows) % 2 == 0;
  plan.cluster = pairs_up && value_bytes >= kTuning.shared_value_bytes ? 2 : 1;
  plan.tiling = {rows * plan.cluster, kBoxRowBytes / size_of(plan.operands), columns,
                 limits.multiprocessors / plan.cluster};
  return plan;
}

std::optional<MatmulPlan> pipelined_plan(const MatmulProblem& problem, const DeviceLimits& limits) {
  using Shape = PipelinedShape;
  const auto fits = [&](const BatchedView& batched) {
    return has_aligned_rows(batched, problem.batch) && has_near_rows(batched);
  };
  if (!problem.is_plain() || size_of(problem.x.dtype) != 2 || problem.width() == 0 ||
      problem.height() <= Shape::kRows / 2 || !fits(problem.a) || !fits(problem.v)) {
    return std::nullopt;
  }
  constexpr TileShape kTile{2, false};
  const int columns = problem.width() > kTile.panel() / 2 ? kTile.panel() : kTile.panel() / 2;
  MatmulPlan plan = portable_plan(problem, true);
  plan.in_strips = true;
  plan.threads = Shape::kWarps * kWarpSize;
  plan.stage_bytes = Shape::stage_bytes(columns);
  // A block that cannot have two stages beside another takes all of the memory.
  int room = limits.shared_per_multiprocessor / Shape::kBlocks - kReservedSharedBytes;
  if (room < 2 * plan.stage_bytes) room = limits.shared_per_block;
  plan.stages = std::min(room / plan.stage_bytes, Shape::kMostStages);
  plan.shared_bytes = plan.stages * plan.stage_bytes;
  plan.tiling = {Shape::kRows, kTile.depth(), columns,
                 resident_blocks(plan, Shape::kBlocks, limits)};
  return plan;
}

// Each warp exponentiates its tile of a again for each panel, and reads all of the panel. So the
// problem has to be small in one of those ways.
bool suits_warps(const MatmulProblem& problem, int64_t panels) {
  const int64_t length = problem.length();
  if (problem.height() <= kWarpRows) return true;
  return problem.height() * length < kTuning.fewest_hopper_scores &&
         (length <= kSmallKeys || (length <= kTuning.longest_small_row && panels <= 2));
}

std::optional<MatmulPlan> small_plan(const MatmulProblem& problem, const DeviceLimits& limits) {
  const int bytes = size_of(problem.x.dtype);
  const int columns = 8 * kVectorBytes / bytes;
  const int64_t panels = ceil_div(problem.width(), columns);
  const bool has_vectors =
      has_aligned_rows(problem.v, problem.batch) && problem.width() * bytes % kVectorBytes == 0;
  if (problem.wide || problem.a.first.column_step != 1 || !has_vectors || panels == 0 ||
      problem.length() == 0 || !suits_warps(problem, panels) ||
      problem.rows.count >= MatmulSource::kPlainLength / panels ||
      problem.v.first.row_step >= MatmulSource::kPlainLength / problem.length()) {
    return std::nullopt;
  }
  MatmulPlan plan = portable_plan(
      problem, problem.is_plain() && (!problem.masking.narrows() || problem.has_moving_band()));
  plan.small = true;
  plan.threads = kSmallWarps * kWarpSize;
  plan.shared_bytes = kSmallWarps * kSpareBytes;
  const bool halves = plan.plain && bytes == 2 && problem.length() <= kSmallKeys / 2;
  plan.tiling = {kWarpRows, halves ? kSmallKeys / 2 : kSmallKeys, columns};
  if (problem.length() > kTuning.longest_small_row)
    plan.tiling.slots = int64_t{kSmallBlocks * kSmallWarps} * limits.multiprocessors;
  return plan;
}

// Whether one mainloop can make both gradients, given the registers; see differentiate_plainly.
bool may_take_both(const ValueGradientProblem& problem) {
  return problem.has_plain_a_gradient() && size_of(problem.x.dtype) == 2 &&
         problem.length() % kFragmentSize == 0 &&
         has_aligned_rows(problem.a_gradient, problem.batch);
}

std::optional<MatmulPlan> hopper_plan(const ValueGradientProblem& problem,
                                      const DeviceLimits& limits) {
  using namespace sm90;
  const auto has_boxes = [&](const BatchedView& batched) {
    return batched.first.dtype == problem.x.dtype && has_aligned_rows(batched, problem.batch);
  };
  if (limits.largest_cluster == 1 || !may_take_both(problem) || problem.width() > 2 * kBox ||
      problem.batch.rank > kMostBatchAxes || !has_short_axes(problem) || problem.batch.count == 0 ||
      problem.height() * problem.length() < kTuning.fewest_hopper_scores || !has_boxes(problem.a) ||
      !has_boxes(problem.v) || !has_boxes(problem.upstream)) {
    return std::nullopt;
  }
  MatmulPlan plan = portable_plan(problem, true);
  const int columns = problem.width() <= kBox ? kBox : 2 * kBox;
  const int others = 2 * columns * kBoxRowBytes + kJointWarps * kSpareBytes + kSwizzleBytes;
  plan.hopper = true;
  plan.threads = kJointWarps * kWarpSize + kWarpgroup;
  plan.stage_bytes = (kJointKeys + columns) * kBoxRowBytes + kBox * int{sizeof(RowTerms<float>)};
  plan.stages =
      std::min((limits.shared_per_block - kSwizzleBytes - others) / plan.stage_bytes, kMostStages);
  if (plan.stages < kWarpgroup / kWarpSize) return std::nullopt;  // See JointMainloop::produce.
  plan.shared_bytes = plan.stages * plan.stage_bytes + others;
  plan.tiling = {kBox, kJointKeys, columns, limits.multiprocessors, true};
  return plan;
}

// The keys of a block, where multiply-adds beat the tensor cores' mostly empty tiles: all those of
// a small matrix, or a stretch beside a few rows.
std::optional<int> small_gradient_keys(const ValueGradientProblem& problem,
                                       const DeviceLimits& limits) {
  const bool is_float = problem.x.dtype == DType::kFloat32;
  const int64_t height = problem.height();
  const int64_t length = problem.length();
  const int row_bytes = static_cast<int>(problem.width()) * size_of(problem.x.dtype);
  const auto fits_twice = [&](int64_t keys) {
    const SmallGradientTiles tiles(static_cast<int>(height), static_cast<int>(keys), row_bytes);
    return limits.blocks_that_fit(tiles.bytes()) >= 2;
  };
  if (std::max(height, length) <= kTuning.longest_small_row && fits_twice(length) &&
      (is_float || height * length * problem.width() <= kTuning.most_small_products)) {
    return static_cast<int>(length);
  }
  if (height > (is_float ? kTuning.most_thin_float_rows : kTuning.most_thin_rows))
    return std::nullopt;
  const int64_t key_bytes =
      row_bytes + 2 * round_up(height, SmallGradientTiles::kSide) * int{sizeof(float)};
  const int64_t keys = round_up(kTuning.thin_tile_bytes / key_bytes, kFragmentSize);
  // Every block reads all of the upstream.
  if (keys < height || !fits_twice(keys)) return std::nullopt;
  return static_cast<int>(std::min(keys, length));
}

std::optional<MatmulPlan> small_plan(const ValueGradientProblem& problem,
                                     const DeviceLimits& limits) {
  constexpr int kWidest = 512;  // A longer sum, term by term, would lose too much.
  constexpr int kSide = SmallGradientTiles::kSide;
  const Fold& fold = problem.fold;
  const DType dtype = problem.x.dtype;
  if (problem.wide || problem.dropout.active || problem.narrow_scorer.caps() ||
      problem.rows.count == 0 || problem.length() == 0 ||
      problem.length() >= MatmulSource::kPlainLength || problem.width() == 0 ||
      problem.width() > kWidest || problem.width() * size_of(dtype) % kVectorBytes != 0 ||
      problem.a_gradient.first.data == nullptr || problem.a_gradient.first.dtype != dtype ||
      fold.summed.count != 1 || fold.out.first.dtype != dtype ||
      !has_aligned_rows(fold.out, fold.kept) || !has_aligned_rows(problem.v, problem.batch)) {
    return std::nullopt;
  }
  const std::optional<int> keys = small_gradient_keys(problem, limits);
  if (!keys) return std::nullopt;
  const auto height = static_cast<int>(problem.height());
  const auto width = static_cast<int>(problem.width());
  const int row_bytes = width * size_of(dtype);
  const SmallGradientTiles tiles(height, *keys, row_bytes);

  // As few threads as need no more turns, and at least one for each row.
  const int tasks = std::max(
      {tiles.rows * tiles.keys / (kSide * kSide), tiles.rows,
       std::min(tiles.keys / kSide * row_bytes / kVectorBytes, kSmallGradientThreads / 2)});
  MatmulPlan plan = portable_plan(problem, false);
  plan.small = true;
  plan.threads = round_up(ceil_div(tasks, ceil_div(tasks, kSmallGradientThreads)), kWarpSize);
  plan.shared_bytes = tiles.bytes();
  plan.tiling = {
      .rows = height, .keys = *keys, .columns = width, .takes_both = true, .finds_residues = true};
  return plan;
}

}  // namespace

MatmulPlan portable_plan(const MatmulSource& problem, bool plain) {
  return {
      .tiling = {}, .operands = problem.wide ? DType::kFloat64 : problem.x.dtype, .plain = plain};
}

int64_t resident_blocks(const MatmulPlan& plan, int by_registers, const DeviceLimits& limits) {
  const int by_memory = limits.blocks_that_fit(plan.shared_bytes);
  return int64_t{limits.multiprocessors} * std::clamp(by_memory, 1, by_registers);
}

int64_t resident_blocks(const MatmulPlan& plan, TileShape shape, const DeviceLimits& limits) {
  return resident_blocks(plan, shape.blocks() * shape.warps() * kWarpSize / plan.threads, limits);
}

bool has_aligned_rows(const BatchedView& batched, const Extent& batch) {
  const MatrixView& matrix = batched.first;
  const auto is_aligned = [&](int64_t step) {
    return step >= 0 && step < int64_t{1} << 37 && step * size_of(matrix.dtype) % kVectorBytes == 0;
  };
  return matrix.column_step == 1 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % kVectorBytes == 0 &&
         is_aligned(matrix.row_step) && (matrix.row_step > 0 || matrix.rows == 1) &&
         (batch.count == 1 ||
          std::all_of(batched.strides.step, batched.strides.step + batch.rank, is_aligned));
}

namespace sm90 {

Options options_of(const MatmulSource& problem, Form form) {
  if (problem.is_plain()) return Options::kNone;
  const bool only_hides = !problem.masking.adds() && !problem.dropout.active;
  return only_hides && form == Form::kAligned ? Options::kBooleanMask : Options::kAny;
}

PackedValues::PackedValues(const MatmulSource& problem, std::byte* memory)
    : distinct(problem.batch), source(problem.v) {
  const int bytes = size_of(source.first.dtype);
  if (bytes == 4) source.first = source.first.transposed();
  packed.first = source.first;
  packed.first.data = memory;
  packed.first.row_step = round_up(source.first.columns, kVectorBytes / bytes);
  packed.first.column_step = 1;
  packed.first.rows *= bytes / 2;
  packed.strides =
      keep_distinct(distinct, source.strides, packed.first.rows * packed.first.row_step);
}

int64_t PackedValues::bytes() const {
  return distinct.count * packed.first.rows * packed.first.row_step * size_of(packed.first.dtype);
}

PackedMask::PackedMask(const MatmulSource& problem, Arena& arena) {
  const Matrix& mask = problem.masking.mask;
  const int64_t height = problem.height();
  const int64_t row_step = mask.strides.step[0];
  map.mask = {{mask.data, mask.dtype, row_step == 0 ? 1 : height, problem.length(), row_step,
               mask.entries.step[0]},
              mask.strides};
  map.mask.strides.step[0] *= height;
  blocks = {.rows = map.rows(), .columns = map.columns(), .batch = problem.rows};
  blocks.batch.count /= height;
  blocks.batch.size[0] /= height;
  blocks.batch.inverse[0] = 0;
  blocks.batch.find_inverses();
  map.matrices = blocks.batch;
  blocks.strides = keep_distinct(map.matrices, map.mask.strides, blocks.rows * blocks.columns);
  if (mask.dtype == DType::kBool) bits = arena.take<std::uint32_t>(map.blocks() * kWarpgroup);
  blocks.flags = map.flags = arena.take<std::uint8_t>(map.blocks());
}

PackedOperands::PackedOperands(const MatmulSource& problem, const MatmulPlan& plan, Arena& arena) {
  if (plan.packs_values)
    values.emplace(problem, arena.take<std::byte>(PackedValues(problem, nullptr).bytes()));
  if (plan.hopper && problem.masking.mask.present()) mask.emplace(problem, arena);
}

}  // namespace sm90

std::optional<PanelPlan> plan_panels(const MatmulProblem& problem, const DeviceLimits& limits) {
  if (!may_have_panels(problem) || size_of(problem.x.dtype) != 2 ||
      problem.width() <= kTuning.widest_portable)
    return std::nullopt;
  const std::optional<MatmulPlan> fused = hopper_plan(problem, limits);
  const bool fuses_widely = fused && fused->tiling.columns > 2 * sm90::kBox;
  const auto is_dense = [&](const Operand& half) {
    const Strides dense = dense_strides(problem.rows);
    return !half.present() ||
           std::equal(dense.step, dense.step + problem.rows.rank, half.strides.step);
  };
  if ((fuses_widely && problem.width() <= kTuning.widest_hopper) ||
      !is_library_operand(problem, problem.out) || !has_library_values(problem) ||
      !is_dense(problem.state.max) || !is_dense(problem.state.sum)) {
    return std::nullopt;
  }
  return cut_into_panels(problem);
}

std::optional<PanelPlan> plan_panels(const ValueGradientProblem& problem,
                                     const DeviceLimits& limits) {
  constexpr int64_t kLongestRow = 32'768;  // Whose gradient takes one pass on every path.
  const Fold& fold = problem.fold;
  const auto takes = [&](const BatchedView& batched) {
    return is_library_operand(problem, batched);
  };
  const bool has_whole_vectors =
      problem.length() % kFragmentSize == 0 && problem.width() % kFragmentSize == 0;
  if (!may_have_panels(problem) || !has_faster_products(problem, limits) ||
      problem.length() > kLongestRow || !has_whole_vectors || problem.sum_upstream.present() ||
      problem.a_gradient.first.data == nullptr || fold.summed.count != 1 || fold.kept.rank != 1 ||
      problem.batch.count == 0 || !takes(problem.a_gradient) ||
      problem.upstream.first.dtype != problem.x.dtype || !takes(fold.out) ||
      !has_library_values(problem)) {
    return std::nullopt;
  }
  return cut_into_panels(problem);
}

MatmulPlan plan_matmul(const MatmulProblem& problem, const DeviceLimits& limits) {
  if (const std::optional<MatmulPlan> hopper = hopper_plan(problem, limits)) return *hopper;
  if (const std::optional<MatmulPlan> small = small_plan(problem, limits)) return *small;
  if (const std::optional<MatmulPlan> strips = pipelined_plan(problem, limits)) return *strips;
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  const TileShape shape{size_of(plan.operands), false};
  const int rows = warps_for(problem, shape) * kWarpRows;
  plan.threads = rows / kWarpRows * kWarpSize;
  plan.stage_bytes = shape.bytes(rows, shape.depth()) + shape.bytes(shape.depth(), shape.panel());
  plan.shared_bytes = plan.stages * plan.stage_bytes;
  plan.tiling = {rows, shape.depth(), shape.panel(), resident_blocks(plan, shape, limits)};
  return plan;
}

MatmulPlan plan_matmul(const ScoreGradientProblem& problem, const DeviceLimits& limits) {
  MatmulPlan plan =
      portable_plan(problem, problem.is_plain() && problem.of == GradientOf::kA && !problem.sums());
  const TileShape shape{size_of(plan.operands), plan.plain};
  // With their sums, tiles of doubles would not fit every GPU's shared memory.
  const int rows = (problem.wide && problem.sums() ? 2 : warps_for(problem, shape)) * kWarpRows;
  const int depth = shape.depth();
  const int upstream_tiles = problem.width() > depth ? 2 : 1;
  const int sums_bytes = problem.sums() ? rows * depth * size_of(reduced_dtype(plan.operands)) : 0;
  plan.threads = rows / kWarpRows * kWarpSize;
  plan.stage_bytes = shape.bytes(rows + depth, depth);
  plan.shared_bytes = 2 * plan.stage_bytes + shape.bytes(upstream_tiles * rows, depth) + sums_bytes;
  const int64_t slots = resident_blocks(plan, shape, limits);
  // A strip of tiles shares its setup and its upstream, while that leaves several waves of blocks.
  const int64_t tiles =
      problem.batch.count * ceil_div(problem.height(), rows) * ceil_div(problem.length(), depth);
  const bool has_sum_for_each_key = problem.sums() && !problem.sums_keys;
  const int strip =
      has_sum_for_each_key ? 1 : std::max(at_most(tiles / (4 * slots), kTuning.strip_tiles), 1);
  plan.tiling = {rows, strip * depth, depth, slots};
  return plan;
}

MatmulPlan plan_matmul(const ValueGradientProblem& problem, const DeviceLimits& limits) {
  if (const std::optional<MatmulPlan> small = small_plan(problem, limits)) return *small;
  if (const std::optional<MatmulPlan> hopper = hopper_plan(problem, limits)) return *hopper;
  MatmulPlan plan = portable_plan(problem, problem.is_plain());
  const TileShape shape{size_of(plan.operands), plan.plain};
  const int keys = shape.warps() * kWarpRows;
  plan.threads = shape.warps() * kWarpSize;
  const int terms_bytes = problem.wide ? sizeof(RowTerms<double>) : sizeof(RowTerms<float>);
  const int depth = shape.depth();
  // A narrow v leaves registers for a tile of the scores' gradient.
  const bool takes_both = may_take_both(problem) && problem.width() <= depth;
  const int columns = takes_both ? depth : shape.panel();
  plan.stage_bytes = shape.bytes(depth, keys) + shape.bytes(depth, columns) + depth * terms_bytes;
  plan.shared_bytes = shape.bytes(depth, keys) + plan.stages * plan.stage_bytes +
                      (takes_both ? shape.bytes(keys, depth) : 0);
  plan.tiling = {depth, keys, columns, resident_blocks(plan, shape, limits), takes_both};
  return plan;
}

}  // namespace softfuse::cuda
