// Attention for a few 16-bit queries, whose time is that of reading the cache. A block has 16 rows.
// Each warp makes the weights of a quarter of a tile's keys, and adds a quarter of v's columns.
#include "cuda/attention/decode_tiles.cuh"
#include "cuda/attention/decode_work.cuh"
#include "cuda/matmul/repair.cuh"

namespace softfuse::cuda {
namespace {

__device__ __noinline__ void repair_rows(const PagedProblem& problem, const DecodePlan& plan,
                                         unsigned index, Span keys, Span columns,
                                         unsigned spoiled) {
  const DecodeWork work(problem, plan, index);
  __syncwarp();  // Other lanes have written these elements.
#pragma unroll 1
  for (; spoiled != 0; spoiled &= spoiled - 1) {
    const int row = __ffs(spoiled) - 1;
    int64_t matrix = plan.index.at(work.place_of(row));
    const int64_t within = take_digit(matrix, problem.height());
    const MatrixView target = work.target(row, columns);
    repair_result<float, WholeWarp>(
        problem, {matrix, {within, within + 1}, columns, work.part(), work.sequence()}, within,
        keys, [&](int64_t column, double value) { write_element(target, 0, column, value); });
  }
}

// What the warps tell each other.
struct Exchange {
  uint4 weights[kDecodeWarps][kWarpSize];  // As the left operand of a product.
  alignas(
      kVectorBytes) float of_rows[kWarpRows][kDecodeWarps];  // A tile's max, or at last the sum.
};
static_assert(sizeof(Exchange) == kExchangeBytes);

// Shared memory has the exchange, q, and then the stages. All warps keep the same reference for a
// row, and each the sum of its own weights.
template <class T, class Stored, int kColumns, bool kPlain>
class Decoder {
  using Products = DecodeProducts<T, Stored>;
  using Rows = ThreadRows<T, kPlain, 2, kWarpKeys>;
  static constexpr int kSlots = kWarpKeys / kQuad;
  static constexpr int kWidening = sizeof(Stored) == 1 ? 2 : 1;

 public:
  __device__ __forceinline__ Decoder(const PagedProblem& problem, const DecodePlan& plan,
                                     const DecodeWork& work)
      : problem_(problem),
        plan_(plan),
        work_(work),
        warp_(warp_index()),
        halves_(work.rows() > 8 ? 2 : 1),
        rows_(problem, [&](int row) { return own_row(row); }),
        columns_(overlap({0, problem.width()}, tile_span(warp_, plan.warp_columns))) {}

  __device__ __forceinline__ void solve() {
    const Span sight = keys_in_sight();
    const Span keys = share_in_tiles(sight, kDecodeKeys, work_.part(), work_.parts(),
                                     problem_.origin_of(work_.sequence(), sight));
    if (keys.size() > 0) add_keys(keys, sight);
    finish(keys);
  }

 private:
  __device__ static Exchange& exchange() {
    return *reinterpret_cast<Exchange*>(dynamic_shared_memory());
  }
  __device__ static std::byte* queries() { return dynamic_shared_memory() + kExchangeBytes; }
  [[nodiscard]] __device__ std::byte* own_query() const {
    return queries() + line_index() * plan_.query_pitch;
  }
  [[nodiscard]] __device__ std::byte* stage(int i) const {
    return queries() + (kWarpRows * plan_.query_pitch + i * plan_.stage_bytes);
  }

  [[nodiscard]] __device__ __forceinline__ OwnRow<float> own_row(int row) {
    if (row >= 8 * halves_) return {{.scorer = problem_.narrow_scorer}, false};
    const RowPlace place = work_.place_of(row);
    const RowSight sight = sight_of(problem_, plan_, place);
    has_bad_length_ = sight.has_bad_length;
    SourceRow<float> own{
        .index = plan_.index.at(place), .visible = sight.keys, .scorer = problem_.narrow_scorer};
    if constexpr (!kPlain) {
      own.mask_offset = plan_.mask.at(place);
      own.scorer = problem_.scorer<float>(own.index);
    }
    return {own, row < work_.rows()};
  }

  [[nodiscard]] __device__ __forceinline__ Span keys_in_sight() const {
    const Span own = hull(rows_[0].visible, rows_[1].visible);
    const int last = __reduce_max_sync(~0U, own.size() > 0 ? static_cast<int>(own.last) : 0);
    return {__reduce_min_sync(~0U, own.size() > 0 ? static_cast<int>(own.first) : last), last};
  }

  [[nodiscard]] __device__ float own_scale(const CacheScale& scale) const {
    if (!scale.changes()) [[likely]]
      return 1;
    return static_cast<float>(scale.at(work_.sequence(), work_.key_head()));
  }

  __device__ __forceinline__ void stage_queries() const {
    static_assert(kLines == kWarpRows);
    const std::byte* from =
        problem_.q.first.data + sizeof(T) * plan_.q.at(work_.place_of(line_index()));
    const int bytes = line_index() < work_.rows() ? kWidening * plan_.k.bytes : 0;
#pragma unroll 1
    for (int at = place_in_line() * kVectorBytes; at < kWidening * plan_.k.padded; at += kLineBytes)
      copy_vector_or_zeros(own_query() + at, from + at, at < bytes);
  }

  // A tile of k is refilled once its scores are made, and one of v at the next tile's start. Where
  // v is a slice of k, both are refilled then.
  __device__ __forceinline__ void add_keys(Span keys, Span sight) {
    const TileLoader loader(plan_, problem_, work_.sequence(), sight);
    const RowPlace head{work_.sequence(), work_.key_head(), 0};
    const std::byte* k = problem_.k.first.data + sizeof(Stored) * plan_.keys.at(head);
    const std::byte* v = problem_.v.first.data + sizeof(Stored) * plan_.values.at(head);
    const auto begin = static_cast<int>(keys.first);
    const auto end = static_cast<int>(keys.last);
    const int lead = plan_.stages * kDecodeKeys;
    const bool are_one = plan_.has_values_in_keys();
    const float k_scale = own_scale(problem_.k_scale);
    stage_queries();

    // The first turns only fill the pipeline.
    int own = 0;
    Slot behind{};
#pragma unroll 1
    for (int first = begin - lead; first < end; first += kDecodeKeys, own ^= plan_.stages - 1) {
      const Slot ahead = loader.look_up(first + lead);
      const bool adds = first >= begin;
      if (adds) are_one ? __syncthreads() : await_oldest();
      if (const int key = first + lead - kDecodeKeys; key >= begin && key < end)
        loader.load(stage(own ^ (plan_.stages - 1)), plan_.v, v, key, behind);
      commit_staged();
      Accumulator<float, kWarpKeys> scores;
      if (adds) {
        if (are_one) await_oldest();
        if (kWidening > 1 && first == begin) {
          Products::arrange_queries(own_query(), kWidening * plan_.k.padded);
          __syncthreads();
        }
        scores = make_scores(stage(own), first, k_scale);
        __syncthreads();
      }
      if (!are_one && first + lead < end) loader.load(stage(own), plan_.k, k, first + lead, ahead);
      commit_staged();
      behind = ahead;
      if (!adds) continue;
      exponentiate(scores);
      await_oldest(1);
      add_values(stage(own));
    }
  }

  // A turn commits two groups of copies. Waits for all but the last turn's, and `more`.
  __device__ __forceinline__ void await_oldest(int more = 0) const {
    plan_.stages == 1 ? await_staged(more) : await_staged(2 + more);
    __syncthreads();
  }

  // Tells the other warps their max.
  __device__ __forceinline__ Accumulator<float, kWarpKeys> make_scores(const std::byte* tile,
                                                                       int first,
                                                                       float k_scale) const {
    auto scores = Products::dots(queries(), plan_.query_pitch,
                                 tile + warp_ * kWarpKeys * plan_.k.pitch(), plan_.k);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == halves_) break;
      float row[kSlots];
      scores.scale_row(half, k_scale);
      scores.get_row(half, row);
      rows_.score(half, first + warp_ * kWarpKeys, row);
      scores.set_row(half, row);
      const float max = LaneScope(kQuad).max(Rows::Fragment::max(row));
      if (place_in_quad() == 0) exchange().of_rows[row_in_warp(half)][warp_] = max;
    }
    return scores;
  }

  __device__ __forceinline__ void exponentiate(Accumulator<float, kWarpKeys>& scores) {
    std::uint32_t words[2][2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == halves_) break;
      const float* maxima = exchange().of_rows[row_in_warp(half)];
      const float rescale = running_[half].update_max(
          max_or_nan(max_or_nan(maxima[0], maxima[1]), max_or_nan(maxima[2], maxima[3])));
      if (!all_in_warp(rescale == 1)) acc_.scale_row(half, rescale);
      float row[kSlots];
      scores.get_row(half, row);
      Rows::Fragment::exp(row, running_[half].shift(), row);
      for (int i = 0; i < 2; ++i)
        words[half][i] = Left<typename Products::Weight>::word_of(row + 2 * i);
      running_[half].add(pairwise_sum<kSlots>(row));
    }
    exchange().weights[warp_][lane_index()] = {words[0][0], words[1][0], words[0][1], words[1][1]};
  }

  __device__ __forceinline__ void add_values(const std::byte* tile) {
    Left<typename Products::Weight> weights;
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      const uint4 some = exchange().weights[i][lane_index()];
      weights.words[0][2 * i] = some.x;
      weights.words[1][2 * i] = some.y;
      weights.words[0][2 * i + 1] = some.z;
      weights.words[1][2 * i + 1] = some.w;
    }
    const std::byte* v = tile + plan_.v.offset + static_cast<int>(columns_.first * sizeof(Stored));
    const auto columns = static_cast<int>(columns_.size());
    columns == kColumns
        ? Products::template add_values<true>(acc_, weights, v, plan_.v.pitch(), columns)
        : Products::template add_values<false>(acc_, weights, v, plan_.v.pitch(), columns);
  }

  // Lanes 0 and 1 of a quad each finish one of its rows.
  __device__ __forceinline__ void finish(Span keys) {
    const int half = place_in_quad() % 2;
    const int row = row_in_warp(half);
    const bool leads = place_in_quad() < 2 && row < work_.rows();
    const float factor = finish_row(row, half == 0 ? rows_[0].index : rows_[1].index,
                                    whole_row(half), leads && warp_ == 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      acc_.scale_row(i, __shfl_sync(~0U, factor, i, kQuad));
      if (row_in_warp(i) < work_.rows()) store(i, work_.target(row_in_warp(i), columns_));
    }
    // A row whose scores are NaN is right as it is.
    const unsigned spoiled =
        spoiled_rows(acc_) & __reduce_or_sync(~0U, (leads && !isnan(factor) ? 1U : 0U) << row);
    if (spoiled != 0) [[unlikely]]
      repair_rows(problem_, plan_, work_.index(), keys, columns_, spoiled);
  }

  // Also the barrier after which the block may begin its next work.
  __device__ __forceinline__ RunningState<float> whole_row(int half) const {
    const float sums[] = {LaneScope(kQuad).sum(running_[0].sum),
                          LaneScope(kQuad).sum(running_[1].sum)};
    float* of_row = exchange().of_rows[row_in_warp(half)];
    if (place_in_quad() < 2) of_row[warp_] = half == 0 ? sums[0] : sums[1];
    __syncthreads();
    RunningState<float> whole = running_[0];
    if (half == 1) whole = running_[1];
    whole.sum = (of_row[0] + of_row[1]) + (of_row[2] + of_row[3]);
    whole.excess = 0;
    __syncthreads();
    return whole;
  }

  // Returns its factor.
  __device__ __forceinline__ float finish_row(int row, int64_t index, RunningState<float> whole,
                                              bool keeps) const {
    float factor = 1;
    if (work_.part() == 0 && problem_.sinks.present()) [[unlikely]]
      factor = whole.add_sink(problem_.AttentionProblem::sink<float>(index));
    factor *= whole.measure_from_max();
    if (has_bad_length_) whole.max = whole.sum = kNaN<float>;
    return factor * weighted(problem_.finish_row(index, work_.slot_of(row), whole, keeps),
                             own_scale(problem_.v_scale));
  }

  __device__ __forceinline__ void store(int half, const MatrixView& target) {
    visit_narrow_dtype(target.dtype, [&]<class Out>(Out /*element*/) {
      Out* first = in_global_memory(reinterpret_cast<Out*>(target.data));
#pragma unroll
      for (int slot = 0; slot < kColumns / kQuad; ++slot) {
        if (const int column = Products::value_column(slot);
            column < static_cast<int>(target.columns))
          first[column * target.column_step] = narrow<Out>(acc_.at(half, slot));
      }
    });
  }

  const PagedProblem& problem_;
  const DecodePlan& plan_;
  const DecodeWork& work_;
  int warp_;
  int halves_;  // Of the 16 rows, that have any.
  bool has_bad_length_ = false;
  Rows rows_;
  Span columns_;
  RunningState<float> running_[2];
  Accumulator<float, kColumns> acc_;
};

// After a kernel for the other sequences, it needs only what that one has waited for. It then waits
// at its end, so that the next kernel finds both finished.
template <class T, class Stored, int kColumns, bool kPlain>
__global__ __launch_bounds__(kDecodeThreads, decode_blocks(kColumns)) void decode_kernel(
    int64_t /*first_block*/, const __grid_constant__ PagedProblem problem,
    const __grid_constant__ DecodePlan plan) {
  const bool overlaps = problem.listed_tiles != nullptr;
  if (!overlaps) await_previous_kernel();
  let_next_kernel_start();
  for_own_work(problem, plan, [&](const DecodeWork& work) {
    Decoder<T, Stored, kColumns, kPlain>(problem, plan, work).solve();
  });
  if (overlaps && blockIdx.x + 1 == gridDim.x) await_previous_kernel();
}

template <class T, class Stored>
auto form_for(const PagedProblem& problem, const DecodePlan& plan) {
  if (plan.warp_columns == kFewColumns) {
    return problem.is_plain() ? decode_kernel<T, Stored, kFewColumns, true>
                              : decode_kernel<T, Stored, kFewColumns, false>;
  }
  return problem.is_plain() ? decode_kernel<T, Stored, kMostColumns, true>
                            : decode_kernel<T, Stored, kMostColumns, false>;
}

template <class T>
auto kernel_for(const PagedProblem& problem, const DecodePlan& plan) {
  const DType stored = problem.k.first.dtype;
  if (stored == DType::kFloat8E4M3) return form_for<T, Float8E4M3>(problem, plan);
  if (stored == DType::kFloat8E5M2) return form_for<T, Float8E5M2>(problem, plan);
  return form_for<T, T>(problem, plan);
}

}  // namespace

void launch_decoding(const Queue& queue, const PagedProblem& problem, const DecodePlan& plan) {
  const Grid grid{.blocks = plan.blocks,
                  .threads = kDecodeThreads,
                  .shared_bytes = plan.shared_bytes,
                  .dependent = true};
  launch(problem.x.dtype == DType::kFloat16 ? kernel_for<Float16>(problem, plan)
                                            : kernel_for<BFloat16>(problem, plan),
         queue, grid, problem, plan);
}

}  // namespace softfuse::cuda
