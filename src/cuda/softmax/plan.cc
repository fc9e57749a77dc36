#include "cuda/softmax/plan.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace softfuse::cuda {
namespace {

std::uintptr_t address_of(const Operand& array) {
  return reinterpret_cast<std::uintptr_t>(array.data);
}

// How a short row is shared among lanes. This fixes its sum's order, so the batch must not count.
TilePlan share_short_row(int length, int element_bytes, bool reduces) {
  const int vector = kVectorBytes / element_bytes;
  TilePlan tile{};
  tile.width = length % vector == 0 ? vector : 1;
  tile.lanes = power_of_two_above(std::min(ceil_div(length, kLaneSlots), kWarpSize));
  if (tile.width > 1) {
    // Lanes whose rows lie an even number of vectors apart would meet in the same banks. A
    // reduction can afford that better than more lanes, each of which takes the logarithm.
    const int vectors = length / vector;
    tile.lanes = std::max(tile.lanes, std::min(reduces ? 2 : 4, vectors & -vectors));
    // Floats wait for memory even with more lanes, and a small batch then has more warps.
    if (element_bytes == 4 && !reduces) {
      tile.lanes =
          std::max(tile.lanes, power_of_two_above(at_most(ceil_div(vectors, 2), kWarpSize)));
    }
  }
  tile.slots = ceil_div(length, tile.lanes * tile.width) * tile.width;
  return tile;
}

bool may_go_direct(const RowProblem& problem) {
  const int vector = kVectorBytes / size_of(problem.x.dtype);
  return problem.is_at_most_scaled() && !problem.state_given() && problem.length() % vector == 0 &&
         problem.length() > vector && has_aligned_rows(problem, problem.x, vector) &&
         (problem.reduces() || has_aligned_rows(problem, problem.out, vector));
}

// In a small batch, the way through shared memory would only add to the wait.
bool goes_direct(const RowProblem& problem, const Tuning& tuning) {
  const int64_t row_bytes = problem.length() * size_of(problem.x.dtype);
  return may_go_direct(problem) && !problem.left_out.present() &&
         problem.rows.count <= tuning.direct_bytes / row_bytes;
}

// A tile of sliced rows would read what lies between them too. But it spares a 16-bit reduction,
// which is bound by its instructions, the search for each row.
bool skips_gaps(const RowProblem& problem, const Tuning& tuning) {
  const int element_bytes = size_of(problem.x.dtype);
  const int64_t gap = problem.x.strides.step[0] - problem.length();
  const bool is_busy = problem.reduces() && element_bytes == 2 && gap <= problem.length();
  return may_go_direct(problem) && gap * element_bytes >= tuning.wide_gap_bytes && !is_busy;
}

Plan plan_short(const RowProblem& problem, const DeviceLimits& device, const Tuning& tuning) {
  const int length = static_cast<int>(problem.length());
  const int in_bytes = size_of(problem.x.dtype);
  const int out_bytes = size_of(problem.out.dtype);

  TilePlan tile = share_short_row(length, in_bytes, problem.reduces());
  if (const bool is_small = goes_direct(problem, tuning); is_small || skips_gaps(problem, tuning)) {
    const int threads = is_small ? tuning.tile_threads : tuning.sliced_threads;
    tile.rows = threads / tile.lanes;
    return {.kernel = Kernel::kShort,
            .plain = problem.is_plain(),
            .direct = true,
            .blocks = ceil_div(problem.rows.count, tile.rows),
            .threads = threads,
            .tile = tile};
  }
  tile.spacing = tile.width == 1 ? std::min(tile.lanes, tuning.tile_threads / kWarpSize) : 1;
  const int64_t step = problem.x.strides.step[0];
  const bool is_sliced = problem.rows.rank == 1 && problem.rows.count > 1 && step > length &&
                         step <= int64_t{tuning.widest_pitch} * length && step % tile.width == 0;
  tile.pitch = is_sliced ? static_cast<int>(step) : length;
  // Lanes that read vectors from global memory can leave out the hidden ones. But only the general
  // form does, and for 16-bit entries that is bound by its instructions.
  const bool skips =
      problem.masking.narrows() && tile.width > 1 && (in_bytes == 4 || !problem.has_only_factors());
  tile.stage_in = (is_sliced || has_dense_rows(problem, problem.x)) && !skips;
  tile.stage_out = !problem.reduces() && has_dense_rows(problem, problem.out);

  const int rows_per_pass = tuning.tile_threads / tile.lanes;
  const int64_t passes_to_fill_chip =
      problem.rows.count / rows_per_pass / device.multiprocessors / tuning.tiles_per_multiprocessor;
  const int passes_that_fit = tuning.tile_bytes / (rows_per_pass * tile.pitch * in_bytes);
  tile.rows = rows_per_pass * std::max(1, at_most(passes_to_fill_chip, passes_that_fit));

  const auto room = [&](int row_bytes) {
    return round_up(tile.rows * row_bytes, kVectorBytes) + kVectorBytes;
  };
  const bool overwrites = tile.stage_in && tile.stage_out && in_bytes == out_bytes && !is_sliced &&
                          (address_of(problem.x) - address_of(problem.out)) % kVectorBytes == 0;
  const int in_room = tile.stage_in ? room(tile.pitch * in_bytes) : 0;
  tile.out_start = overwrites ? 0 : in_room;

  const auto is_aligned = [&](const Operand& array) {
    return address_of(array) % (static_cast<std::size_t>(tile.width) * in_bytes) == 0;
  };
  const bool has_plain_layout = !problem.state_given() && tile.stage_in && is_aligned(problem.x) &&
                                (problem.reduces() || (tile.stage_out && is_aligned(problem.out) &&
                                                       problem.out.dtype == problem.x.dtype));
  return {.kernel = Kernel::kShort,
          .plain = has_plain_layout && problem.is_plain(),
          .ranged = has_plain_layout && problem.has_only_factors() && tile.slots <= kLaneSlots,
          .blocks = ceil_div(problem.rows.count, tile.rows),
          .threads = tuning.tile_threads,
          .shared_bytes = tile.stage_out ? tile.out_start + room(length * out_bytes) : in_room,
          .tile = tile};
}

int mask_bytes_of(const RowProblem& problem) {
  return problem.masking.mask.present() ? size_of(problem.masking.mask.dtype) : 0;
}

// See RawSlice.
bool masks_in_place(const RowProblem& problem) {
  const Masking& masking = problem.masking;
  return mask_bytes_of(problem) == 1 && problem.is_contiguous(masking.mask) && !masking.narrows() &&
         size_of(problem.x.dtype) == 2;
}

bool keeps_scores(const RowProblem& problem) {
  return (problem.masking.given && !masks_in_place(problem)) || problem.dropout.active ||
         problem.narrow_scorer.caps();
}

bool is_usual(const RowProblem& problem) {
  const DType dtype = problem.x.dtype;
  const Matrix& mask = problem.masking.mask;
  return keeps_scores(problem) && problem.epilogue == RowEpilogue::kSoftmax &&
         size_of(dtype) == 2 && problem.out.dtype == dtype && !problem.narrow_scorer.caps() &&
         !problem.temperature.present() &&
         (!mask.present() ||
          (problem.is_contiguous(mask) && (mask.dtype == dtype || mask.dtype == DType::kBool)));
}

// Shared memory for a segment: see RawSlice and ScoredSlice.
int room_bytes_for(const RowProblem& problem) {
  const int mask = mask_bytes_of(problem);
  const int staged = slot_bytes(size_of(problem.x.dtype)) + (mask > 0 ? slot_bytes(mask) : 0);
  return !keeps_scores(problem) || problem.reduces() ? staged : std::max(staged, 2 * slot_bytes(2));
}

// Chooses among the kernels that cut a row into segments.
class SlicePlanner {
 public:
  SlicePlanner(const RowProblem& problem, const DeviceLimits& device, const Tuning& tuning)
      : problem_(problem),
        device_(device),
        tuning_(tuning),
        room_bytes_(room_bytes_for(problem)),
        segment_bytes_(room_bytes_ / kSegment * kSegment),
        segments_(ceil_div(problem.length(), kSegment)),
        row_bytes_(segments_ * segment_bytes_) {}

  [[nodiscard]] Plan plan() const {
    if (segments_ > kFanIn) return across_chip(kChunkBytes / segment_bytes_);

    // Without clusters, one block is the better choice for as long as the row fits it.
    const bool has_clusters = device_.largest_cluster > 1;
    const int block_row_bytes = has_clusters ? tuning_.block_row_bytes : device_.shared_per_block;
    if (!problem_.state_given() &&
        row_bytes_ <= (is_few() ? tuning_.few_block_row_bytes : block_row_bytes)) {
      if (const Plan plan = with(Kernel::kBlock, slice_for(1)); fits(plan)) return plan;
    }
    // A reduction keeps no row on chip, so its blocks have no reason to wait for one another.
    if (has_clusters && !problem_.state_given() && !problem_.reduces()) {
      const Plan plan = with(Kernel::kCluster, slice_for(cluster_size()));
      if (plan.shared_bytes <= tuning_.cluster_shared_bytes && fits(plan)) return plan;
    }
    if (is_few()) return with(Kernel::kStreamed, tuning_.spread_warps);
    return across_chip(slice_for(ceil_div(row_bytes_, tuning_.slice_bytes)));
  }

 private:
  [[nodiscard]] bool is_under(int total_bytes) const {
    return problem_.rows.count <= total_bytes / row_bytes_;
  }
  [[nodiscard]] bool is_few() const { return is_under(tuning_.few_rows_bytes); }

  [[nodiscard]] int cluster_size() const {
    if (is_under(tuning_.one_wave_bytes)) {
      return at_most(ceil_div(row_bytes_, tuning_.warp_bytes), device_.largest_cluster);
    }
    const int cluster =
        at_most(ceil_div(row_bytes_, tuning_.slice_bytes), tuning_.preferred_cluster);
    const bool slices_fit = row_bytes_ <= int64_t{cluster} * tuning_.largest_slice_bytes;
    return std::min(slices_fit ? cluster : 2 * cluster, device_.largest_cluster);
  }

  [[nodiscard]] int slice_for(int64_t slices) const {
    return static_cast<int>(ceil_div(segments_, slices));
  }

  [[nodiscard]] bool fits(const Plan& plan) const {
    return plan.shared_bytes <= device_.shared_per_block;
  }

  // A lone block would leave memory idle at its barriers. So a GPU with less shared memory than
  // Hopper gets two stages, and smaller slices unless they are the chunks of the summation tree.
  [[nodiscard]] Plan in_stages(int slice_segments) const {
    const auto has_room = [&](const Plan& plan, int blocks) {
      return device_.blocks_that_fit(plan.shared_bytes) >= blocks;
    };
    const Plan usual = with(Kernel::kCooperative, slice_segments, tuning_.stages);
    if (device_.largest_cluster > 1 || has_room(usual, 2)) return usual;
    if (usual.slice.chunk_is_slice) {
      const Plan plan = with(Kernel::kCooperative, slice_segments, 2);
      return has_room(plan, 2) ? plan : usual;
    }
    for (int most = tuning_.small_slice;; --most) {
      const Plan plan = with(Kernel::kCooperative, slice_for(ceil_div(segments_, most)), 2);
      if (most == 1 || has_room(plan, tuning_.small_slice_blocks)) return plan;
    }
  }

  [[nodiscard]] Plan across_chip(int slice_segments) const {
    const Plan plan = in_stages(slice_segments);
    const int resident = device_.multiprocessors * device_.blocks_that_fit(plan.shared_bytes);
    const bool pays = !problem_.reduces() && !problem_.state_given() &&
                      !is_under(tuning_.cooperative_bytes) && plan.slice.chunks <= kFanIn &&
                      fits(plan) && plan.slice.slices <= resident * (plan.slice.stages - 1);
    return device_.cooperative_launch && pays ? plan : with(Kernel::kStreamed, slice_segments);
  }

  [[nodiscard]] Plan with(Kernel kernel, int slice_segments, int stages = 1) const {
    SlicePlan slice{.segments = slice_segments,
                    .slices = static_cast<int>(ceil_div(segments_, slice_segments)),
                    .chunk_is_slice = segments_ > kFanIn,
                    .keeps_scores = keeps_scores(problem_),
                    .x_bytes = size_of(problem_.x.dtype),
                    .mask_bytes = mask_bytes_of(problem_),
                    .room_bytes = room_bytes_};
    slice.chunks = slice.chunk_is_slice ? slice.slices : static_cast<int>(segments_);

    const bool cooperative = kernel == Kernel::kCooperative;
    slice.stages = stages;
    if (cooperative) slice.patience = tuning_.patience;

    const int warp_bytes = cooperative ? tuning_.cooperative_warp_bytes : tuning_.warp_bytes;
    // Options that keep scores take so many instructions that more warps pay, while a block has
    // room.
    const bool is_busy =
        slice.keeps_scores && kernel == Kernel::kBlock && slice_segments <= tuning_.busy_segments;
    const bool is_short = cooperative && slice_segments <= tuning_.busy_segments;
    const int per_warp =
        is_few() || is_busy || is_short ? 1 : std::max(1, warp_bytes / segment_bytes_);
    int most_threads = kMaxSliceThreads;
    if (kernel == Kernel::kCluster && !problem_.is_plain()) {
      most_threads = slice.keeps_scores ? kMaxScoredClusterThreads : kMaxGeneralClusterThreads;
    }
    slice.warps = std::min(ceil_div(slice_segments, per_warp), most_threads / kWarpSize);
    // The row's chunks, and a few words for the kernel's own exchange.
    const int states = std::min(slice.chunks, kFanIn) + std::max(slice.stages, 2);
    const bool exchanges_in_memory =
        (cooperative || kernel == Kernel::kStreamed) && !problem_.state_given();
    return {.kernel = kernel,
            .plain = problem_.is_plain(),
            .usual = is_usual(problem_),
            .direct = kernel == Kernel::kBlock && slice.warps == slice.segments &&
                      goes_direct(problem_, tuning_),
            .blocks = problem_.rows.count * slice.slices,
            .threads = (slice.warps + (cooperative ? 1 : 0)) * kWarpSize,
            .shared_bytes = slice.stages * stage_bytes(slice_segments, room_bytes_) +
                            states * static_cast<int>(sizeof(State<float>)),
            .workspace_bytes = exchanges_in_memory ? chunk_workspace(problem_, slice.chunks) : 0,
            .slice = slice};
  }

  const RowProblem& problem_;
  const DeviceLimits& device_;
  const Tuning& tuning_;
  int room_bytes_;
  int segment_bytes_;
  int64_t segments_;
  int64_t row_bytes_;
};

// Whether every pair of neighbouring rows is one aligned 32-bit word, at every entry.
bool rows_pair_up(const RowProblem& problem, const Matrix& array) {
  const int64_t* steps = array.strides.step;
  const auto is_even = [](int64_t value) { return value % 2 == 0; };
  return size_of(array.dtype) == 2 && address_of(array) % 4 == 0 && steps[0] == 1 &&
         is_even(problem.rows.size[0]) && is_even(array.entries.step[0]) &&
         std::all_of(steps + 1, steps + problem.rows.rank, is_even);
}

Plan plan_strided(const RowProblem& problem, const Tuning& tuning) {
  const bool plain = problem.is_plain() && !problem.wide;
  const int slots = plain && problem.length() > 2 * kFewSlots ? kManySlots : kFewSlots;
  const int64_t parts_needed = std::max<int64_t>(ceil_div(problem.length(), slots), 1);
  const int64_t entry_step = std::abs(problem.x.entries.step[0]);
  const bool lanes_follow_row =
      entry_step <= std::max<int64_t>(std::abs(problem.x.strides.step[0]), 1);

  StridedPlan strided{.width = 1, .slots = slots};
  if (lanes_follow_row) {
    strided.parts = power_of_two_above(at_most(parts_needed, kMaxStridedThreads));
    strided.columns = std::max(1, kWarpSize / strided.parts);
  } else {
    const bool pairs = plain && rows_pair_up(problem, problem.x) &&
                       (problem.reduces() || rows_pair_up(problem, problem.out));
    strided.width = pairs ? 2 : 1;
    const int widest =
        std::max(tuning.columns,
                 tuning.column_threads / power_of_two_above(at_most(parts_needed, kWarpSize)));
    strided.columns = power_of_two_above(at_most(problem.rows.count / strided.width, widest));
    // Two blocks on a multiprocessor overlap each other's loads; that is worth narrower tiles.
    if (strided.columns == tuning.columns &&
        strided.columns * parts_needed > kMaxStridedThreads / 2 &&
        strided.columns * parts_needed <= 2 * kMaxStridedThreads)
      strided.columns /= 2;
    const int most_parts = kMaxStridedThreads / strided.columns;
    // A row that needs several tiles anyway takes small ones: more of them fit a
    // multiprocessor.
    strided.parts = parts_needed <= most_parts ? static_cast<int>(parts_needed) : most_parts / 4;
    strided.parts = round_up(strided.parts, std::max(1, kWarpSize / strided.columns));
  }
  strided.chunks = ceil_div(parts_needed, strided.parts);
  strided.row_tiles = ceil_div(problem.rows.count, int64_t{strided.columns} * strided.width);

  const bool needs_chunks = strided.chunks > 1 && !problem.state_given();
  return {.kernel = Kernel::kStrided,
          .plain = plain,
          .blocks = strided.row_tiles * strided.chunks,
          .threads = strided.columns * strided.parts,
          .workspace_bytes = needs_chunks ? chunk_workspace(problem, strided.chunks) : 0,
          .strided = strided};
}

}  // namespace

std::size_t chunk_workspace(const RowProblem& problem, int64_t chunks) {
  int64_t states = chunks;
  while (chunks > 1) {
    chunks = ceil_div(chunks, kFanIn);
    states += chunks;
  }
  return problem.rows.count * states *
         (problem.wide ? sizeof(State<double>) : sizeof(State<float>));
}

bool has_dense_rows(const ScoreSource& problem, const Operand& array) {
  const Strides dense = dense_strides(problem.rows);
  return problem.rows.count == 1 ||
         std::equal(dense.step, dense.step + problem.rows.rank, array.strides.step,
                    [&](int64_t rows, int64_t step) { return rows * problem.length() == step; });
}

bool has_aligned_rows(const ScoreSource& problem, const Operand& array, int elements) {
  return address_of(array) % (std::size_t{1} * elements * size_of(array.dtype)) == 0 &&
         std::all_of(array.strides.step, array.strides.step + problem.rows.rank,
                     [&](int64_t step) { return step % elements == 0; });
}

Plan plan_rows(const RowProblem& problem, const DeviceLimits& device, const Tuning& tuning) {
  if (problem.wide || problem.length() == 0 || !problem.has_unit_stride()) {
    return plan_strided(problem, tuning);
  }
  const int longest_short_row = problem.reduces() ? kWarpSize * kReductionSlots : kSegment;
  if (problem.length() <= longest_short_row) return plan_short(problem, device, tuning);
  return SlicePlanner(problem, device, tuning).plan();
}

std::string_view name_of(Kernel kernel) {
  static constexpr std::array<std::string_view, 6> kNames{"short",       "block",    "cluster",
                                                          "cooperative", "streamed", "strided"};
  return kNames.at(static_cast<std::size_t>(kernel));
}

}  // namespace softfuse::cuda
