// softmax_matmul for matrices too small or too thin to keep a block busy. Each warp has a work tile
// of its own, and loads both operands straight into the registers in which the tensor cores take
// them. With no stages in shared memory and no barrier, many matrices are in flight on a
// multiprocessor.
#include "cuda/matmul/online_softmax.cuh"

namespace softfuse::cuda {
namespace {

// Elements that lie evenly apart. Its start is hidden from the compiler, which would take it apart
// and spend five instructions on each address in place of one.
template <class T>
class Line {
 public:
  Line() = default;
  __device__ Line(const T* first, unsigned step)
      : first_(opaque(static_cast<int64_t>(__cvta_generic_to_global(first)))),
        step_bytes_(step * sizeof(T)) {}

  [[nodiscard]] __device__ const T* at(unsigned index) const {
    return static_cast<const T*>(
        __cvta_global_to_generic(first_ + std::uint64_t{index} * step_bytes_));
  }

 private:
  std::uint64_t first_;
  unsigned step_bytes_;
};

// A thread's share of a tile of v: one vector of columns, for each of its own keys. A product does
// not care for the order of its columns, so the jth of 8 takes element j of every lane's vector.
template <class T, int kSlots>
class ValueVectors {
 public:
  static constexpr int kColumns = kLineVectors * kVector<T>;
  using Sums = Accumulator<float, kColumns>;

  // Which of a panel's vectors a lane takes, so that a quad ends up with whole fragments.
  __device__ static int own_column() {
    const int place = lane_index() / kQuad;
    return kVector<T> * (sizeof(T) == 2 ? place / 2 + place % 2 * kQuad : place);
  }

  __device__ __forceinline__ ValueVectors(Line<T> column, int key, int last_key) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      vectors_[slot] = *reinterpret_cast<const Vector*>(column.at(min(key + slot, last_key)));
  }

  __device__ __forceinline__ void multiply_add(Sums& acc, const Left<T>& left, bool tf32) const {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int word = 0; word < kSlots / 2; word += 2) {
#pragma unroll
        for (int j = 0; j < kVector<T>; ++j) {
          const std::uint32_t right[] = {pair(word, j), pair(word + 1, j)};
          multiply_block<HalfMma<T>>(acc.values + 4 * j, left.words, word, right);
        }
      }
    } else {
      const SplitLeft<Range::kModerate> split(left);
      const auto multiply = [&]<bool kExact>(std::bool_constant<kExact>) {
#pragma unroll
        for (int column = 0; column < kColumns; column += 16)
          multiply_floats<kExact>(acc.values + column / 2, split, *this, column);
      };
      tf32 ? multiply(std::false_type()) : multiply(std::true_type());
    }
  }

  // As for Right.
  [[nodiscard]] __device__ float element(int slot, int first_column) const {
    return __uint_as_float(vectors_[slot].words[first_column / 8]);
  }

  // Only renames registers: a thread already has whole fragments of the result.
  __device__ __forceinline__ static Sums interleave(Sums& acc) {
    Sums result;
    result.map([&](int half, int slot, float /*zero*/) {
      return acc.at(half, slot % kVector<T> * 2 + slot / kVector<T>);
    });
    return result;
  }

 private:
  using Vector = Packed<T, kVector<T>>;

  // Element j of the two keys that meet a word of the left operand.
  [[nodiscard]] __device__ std::uint32_t pair(int word, int j) const {
    return __byte_perm(vectors_[2 * word].words[j / 2], vectors_[2 * word + 1].words[j / 2],
                       j % 2 == 0 ? 0x5410 : 0x7632);
  }

  Vector vectors_[kSlots];
};

// Where a thread's operands lie. In place of a row, column or key that is not there it reads the
// last one again, which takes fewer instructions than a test; such a key gets the weight 0.
template <class T, int kSlots>
class Operands {
 public:
  using Values = ValueVectors<T, kSlots>;

  __device__ __forceinline__ Operands(const MatmulProblem& problem, const MatmulWorkTile& work_tile,
                                      int keys)
      : last_key_(keys - 1) {
    const auto first_of = [&](const BatchedView& batched) {
      return reinterpret_cast<const T*>(operand<T>(batched, problem.batch, work_tile.matrix).data);
    };
    const T* a = first_of(problem.a);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(static_cast<int>(work_tile.rows.first) + row_in_warp(half),
                          static_cast<int>(problem.height()) - 1);
      rows_[half] = Line(a + row * problem.a.first.row_step, 1);
    }
    const int column = min(static_cast<int>(work_tile.columns.first) + Values::own_column(),
                           static_cast<int>(problem.width()) - kVector<T>);
    column_ = Line(first_of(problem.v) + column, problem.v.first.row_step);
  }

  [[nodiscard]] __device__ __forceinline__ Values values(int first) const {
    return {column_, own_key(first), last_key_};
  }

  __device__ __forceinline__ void load_scores(int first, bool has_fragments, float* scores) const {
    if (has_fragments) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        load_aligned<kSlots>(rows_[half].at(min(own_key(first), last_key_ & -kSlots)),
                             scores + half * kSlots);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i)
      scores[i] = widen(*rows_[i / kSlots].at(min(own_key(first) + i % kSlots, last_key_)));
  }

  __device__ __forceinline__ void prefetch(int first) const {
    if (first > last_key_) return;
    const int place = lane_index() / kQuad;
    prefetch_to_l2(column_.at(min(own_key(first) + place, last_key_)));
    const Line<T> row = lane_index() % 2 == 0 ? Line(rows_[0]) : Line(rows_[1]);
    prefetch_to_l2(row.at(min(first + lane_index() / 2 % 2 * (kQuad * kSlots - 1), last_key_)));
  }

 private:
  __device__ static int own_key(int first) { return first + kSlots * place_in_quad(); }

  int last_key_;
  Line<T> rows_[2];
  Line<T> column_;
};

// A warp has so little to do that the general ways to find its rows and their results would show.
struct SmallProblem : MatmulProblem {
  bool has_fragments = false;  // The rows of a are aligned, and have whole ones.

  // For a plain problem, whose kernel applies the scorer itself. The plan has seen that a row's
  // index in its matrix is that among the queries.
  [[nodiscard]] __device__ OwnRow<float> own_row(int row) const {
    Span visible{0, length()};
    if (masking.banded) visible = masking.visible_to(row, masking.total, length());
    return {{.visible = visible, .scorer = {}}, true};
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): callers know the problem's type.
  template <class Real>
  [[nodiscard]] __device__ MatrixView target(const MatmulWorkTile& work_tile) const {
    return out.at(batch, work_tile.matrix).cut(work_tile.rows, work_tile.columns);
  }

  [[nodiscard]] __device__ float finish(const MatmulWorkTile& work_tile, int64_t row,
                                        RunningState<float> running, bool leads) const {
    if (state.present()) [[unlikely]]
      return MatmulProblem::finish(work_tile, row, running, leads);
    return factor_for(running.sum);
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

// MatmulProblem::work_tile(), without the parts and the order that only long work tiles need.
__device__ __forceinline__ MatmulWorkTile work_tile_at(const MatmulProblem& problem, unsigned index,
                                                       int columns) {
  const auto take_tile = [&](int64_t tiles, int size) {
    const unsigned whole = index;
    if (tiles > 1) index /= static_cast<unsigned>(tiles);
    return tile_span(whole - index * static_cast<unsigned>(tiles), size);
  };
  const Span panel = take_tile(problem.panels, columns);
  const Span rows = take_tile(problem.row_tiles, kWarpRows);
  return {.matrix = index, .rows = rows, .columns = panel, .part = 0};
}

// With kLong, a row may be split, and only the keys that it sees are read.
template <class T, bool kPlain, int kKeys, bool kLong = false>
__global__ __launch_bounds__(
    kSmallWarps* kWarpSize,
    kKeys < kSmallKeys
        ? 6
        : kSmallBlocks) void small_kernel(int64_t /*first_block*/,
                                          const __grid_constant__ SmallProblem problem) {
  constexpr int kSlots = kKeys / kQuad;
  using Values = ValueVectors<T, kSlots>;
  const int warp = warp_index();
  const int index = static_cast<int>(blockIdx.x) * kSmallWarps + warp;
  if (index >= static_cast<int>(problem.work_tiles())) return;
  const auto tile_at = [&](int at) {
    return kLong ? problem.work_tile(at) : work_tile_at(problem, at, Values::kColumns);
  };
  const MatmulWorkTile work_tile = tile_at(index);
  Span keys{0, problem.length()};
  if (kLong) {
    keys =
        problem.keys_for(work_tile, keys_in_warp(problem, work_tile.matrix, work_tile.rows), kKeys);
  } else if (!kPlain && problem.masking.lengths.present()) {
    // Values past every row's length may well be NaN, so they are not read.
    keys.last = keys_in_warp(problem, work_tile.matrix, work_tile.rows).last;
  }
  const auto end = static_cast<int>(keys.last);
  const Operands<T, kSlots> operands(problem, work_tile, end);

  RunningRows<T, kPlain, kSlots, kKeys> rows(problem, [&](int row) {
    if constexpr (kPlain) {
      return problem.own_row(static_cast<int>(work_tile.rows.first) + row);
    } else {
      return rows_from<float, false>(problem, work_tile.matrix, work_tile.rows.first)(row);
    }
  });
  typename Values::Sums acc;
#pragma unroll 1
  for (auto first = static_cast<int>(keys.first); first < end; first += kKeys) {
    const Values values = operands.values(first);
    if (kKeys == kSmallKeys) operands.prefetch(first + kKeys);
    float scores[2 * kSlots];
    operands.load_scores(first, problem.has_fragments, scores);
    if (const Scorer<float>& scorer = problem.narrow_scorer; kPlain && scorer.changes()) {
      scorer.apply_factors(scores, 2 * kSlots);
    }
    Left<T> left;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float weights[kRowSlots<T>] = {};
      memcpy(weights, scores + half * kSlots, sizeof scores / 2);
      const float rescale = rows.exponentiate(half, first, weights);
      if (kKeys == kSmallKeys) acc.scale_row(half, rescale);
      left.set_row(half, weights);
    }
    values.multiply_add(acc, left, problem.tf32);
    if (kKeys < kSmallKeys) break;  // The plan picks a short tile only if one is enough.
  }
  acc = Values::interleave(acc);
  const std::conditional_t<kLong, MatmulProblem, SmallProblem>& finisher = problem;
  // Found again, so that it takes no registers on the way.
  rows.template finish<true>(finisher, tile_at(opaque(index)), 0, acc,
                             dynamic_shared_memory() + warp * kSpareBytes);
}

}  // namespace

void launch_small_matmul(const Queue& queue, const MatmulProblem& problem, const MatmulPlan& plan) {
  const auto kernel = visit_narrow_dtype(plan.operands, [&]<class T>(T /*element*/) {
    if constexpr (sizeof(T) == 2) {
      if (plan.tiling.keys < kSmallKeys) return small_kernel<T, true, kSmallKeys / 2>;
    }
    if (plan.tiling.slots > 1) {
      return plan.plain ? small_kernel<T, true, kSmallKeys, true>
                        : small_kernel<T, false, kSmallKeys, true>;
    }
    return plan.plain ? small_kernel<T, true, kSmallKeys> : small_kernel<T, false, kSmallKeys>;
  });
  const Grid grid{.blocks = ceil_div(problem.work_tiles(), kSmallWarps),
                  .threads = plan.threads,
                  .shared_bytes = plan.shared_bytes};
  const bool has_fragments =
      has_aligned_rows(problem.a, problem.batch) && problem.length() % kFragmentSize == 0;
  launch(kernel, queue, grid, SmallProblem{problem, has_fragments});
}

}  // namespace softfuse::cuda
