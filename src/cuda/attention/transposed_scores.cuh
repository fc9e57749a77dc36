// A warp's 16 keys of a tile in a 16-bit backward kernel: raw scores become probabilities where
// they lie, and then dots become the scores' gradients. The tile is transposed, so a thread's two
// rows of an accumulator are keys, and its slots are queries.
#pragma once

#include "cuda/attention/row_notes.cuh"

namespace softfuse::cuda {

// A bit for each query and key. A lane works out two queries in every 64, and shares them.
template <int kRows>
class QueryBits {
 public:
  __device__ explicit QueryBits(unsigned lane) : lane_(lane) {}

  // `field_of(row)` gives a bit for each of the warp's keys.
  template <class FieldOf>
  __device__ __forceinline__ void fill(const FieldOf& field_of) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int row = min(i * kAtOnce + 2 * static_cast<int>(lane_), kRows - 2);
      words_[i] = field_of(row) | field_of(row + 1) << kWarpRows;
    }
  }

  __device__ __forceinline__ void replace_others(Accumulator<float, kRows>& values,
                                                 float with) const {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      const unsigned word = own_word(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& value = values.values[4 * i + j];
        value = (word & 1U << (j % 2 * kWarpRows + j / 2 * 8)) != 0 ? value : with;
      }
    }
  }

 private:
  static constexpr int kAtOnce = 2 * kWarpSize;
  static constexpr int kWords = ceil_div(kRows, kAtOnce);

  // The fields of the thread's two queries among the `i`th 8, moved down to its first key.
  [[nodiscard]] __device__ __forceinline__ unsigned own_word(int i) const {
    return __shfl_sync(~0U, words_[i / 8], static_cast<int>(i % 8 * kQuad + lane_ % kQuad)) >>
           lane_ / kQuad;
  }

  unsigned lane_;
  unsigned words_[kWords];
};

// `Storage` gives the sizes, and the type of the place where a warp may stage its keys of a bias.
template <class T, class Storage, CompiledOptions kOptions>
class TransposedScores {
 public:
  static constexpr int kRows = Storage::kRows;
  using Tile = Accumulator<float, kRows>;
  static constexpr int kSlab = std::min(kRows, 64);
  using Rounded = Weights<T, kSlab>;
  using Columns = typename Storage::Columns;

  struct Preloaded {
    float2 exponents[kSlab / 8];  // Of the first slab.
    SlotBits kept;                // By dropout. The caller fills it.
  };
  __device__ __forceinline__ static Preloaded preload(const VisitedRows<kRows>& rows,
                                                      unsigned lane) {
    Preloaded own;
#pragma unroll
    for (int i = 0; i < kSlab / 8; ++i)
      own.exponents[i] = pair_at(rows.notes.exponents, 2 * i, lane);
    return own;
  }

  // Before the products start. Until the gradients go there, `columns` is free.
  __device__ __forceinline__ TransposedScores(const AttentionGradientProblem& problem,
                                              const NotedBackwardPlan& plan, const Visit& visit,
                                              const VisitedRows<kRows>& rows, unsigned flags,
                                              const Preloaded& preloaded, int warp, Columns columns)
      : problem_(problem),
        plan_(plan),
        visit_(visit),
        notes_(rows.notes),
        terms_(rows.terms + 2 * (columns.lane() % kQuad)),
        flags_(flags),
        warps_key_(warp * kWarpRows % Storage::kKeys),
        columns_(columns),
        preloaded_(preloaded),
        shown_(columns.lane()) {
    if (adds()) stages_bias_ = try_to_stage_bias();
    if (has(Visit::kHides)) find_shown();
  }

  __device__ __forceinline__ void score(Tile& values) { factor_ = Scorer(problem_)(values, *this); }

  // The options, for the scorer.
  [[nodiscard]] __device__ bool adds() const {
    return !kPlain && has(Visit::kMasks) && !has_boolean_mask(problem_);
  }
  __device__ __forceinline__ void add_bias(Tile& values, const auto& add) const {
    stages_bias_ ? add_staged_bias(values, add) : add_unstaged_bias(values, add);
  }
  __device__ __forceinline__ void hide(Tile& values) const {
    if (has(Visit::kHides)) shown_.replace_others(values, -kInfinity<float>);
  }

  // For the slab of queries from `first`. Returns their probabilities after dropout, but without
  // its scale, and leaves those before it, times the softcap's slopes.
  __device__ __forceinline__ Rounded exponentiate(int first, Tile& values) const {
    float* own = values.values + first / 2;
    Rounded rounded;
    // Each branch rounds for itself, since floats that outlived it would spill.
    const auto each = [&](auto care, auto with_slopes) {
#pragma unroll
      for (int i = 0; i < kSlab / 4; ++i) {
        const int slot = first / kQuad + i / 2 * 2;
        const float2 exponents = first == 0 ? preloaded_.exponents[i / 2]
                                            : pair_at(notes_.exponents, slot, columns_.lane());
        const float pair[] = {probability(care, own[2 * i], slot, exponents.x),
                              probability(care, own[2 * i + 1], slot + 1, exponents.y)};
        rounded.words[i] = Left<T>::word_of(pair);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          float& value = own[2 * i + j];
          value = with_slopes ? pair[j] * tanh_slope(value) : pair[j];
        }
      }
    };
    with_care(
        [&](auto care) { caps() ? each(care, std::true_type()) : each(care, std::false_type()); });
    if (kDrops) preloaded_.kept.zero_others(rounded, first);
    return rounded;
  }

  // Returns the gradients of the slab's scores.
  __device__ __forceinline__ Rounded differentiate(int first, const Tile& values,
                                                   Tile& dots) const {
    const float* own = values.values + first / 2;
    float* own_dots = dots.values + first / 2;
    Rounded rounded;
    const auto each = [&](auto care, const auto& multiply) {
#pragma unroll
      for (int i = 0; i < kSlab / 4; ++i) {
        const int slot = first / kQuad + i / 2 * 2;
        const float2 offsets = pair_at(notes_.offsets, slot, columns_.lane());
        const auto gradient = [&](int j, float offset) {
          const float weight = own[2 * i + j];
          return multiply(weight, excess(care, weight, own_dots[2 * i + j], slot + j, offset));
        };
        const float pair[] = {gradient(0, offsets.x), gradient(1, offsets.y)};
        rounded.words[i] = Left<T>::word_of(pair);
      }
    };
    if (kDrops) preloaded_.kept.template replace_others<kRows, kSlab>(dots, 0, first);
    if (has(Visit::kHides | Visit::kMasks)) {
      // A hidden key's dot may be NaN.
      with_care([&](auto care) { each(care, [](float a, float b) { return weighted(a, b); }); });
    } else {
      each(std::false_type(), std::multiplies<float>());
    }
    return rounded;
  }

 private:
  using Scorer = TileScorer<kOptions>;
  static constexpr bool kPlain = kOptions == CompiledOptions::kNone;
  static constexpr bool kDrops = kOptions == CompiledOptions::kAll;

  [[nodiscard]] __device__ bool has(unsigned flag) const { return (flags_ & flag) != 0; }
  [[nodiscard]] __device__ bool caps() const { return Scorer(problem_).caps(); }
  [[nodiscard]] __device__ int first_key() const {
    return visit_.block * Storage::kKeys + warps_key_;
  }

  template <class Step>
  __device__ __forceinline__ void with_care(const Step& step) const {
    has(Visit::kCareful) ? step(std::true_type()) : step(std::false_type());
  }

  // For an even slot and the next.
  __device__ __forceinline__ static float2 pair_at(const float* by_row, int slot, unsigned lane) {
    return reinterpret_cast<const float2*>(by_row)[slot / 2 * kQuad + lane % kQuad];
  }

  // With care, these two are the steps of MatmulGradientSource::differentiate.
  [[nodiscard]] __device__ __forceinline__ float probability(auto care, float value, int slot,
                                                             float exponent) const {
    if (!care)
      return two_to_the(fmaf(value, kPlain ? plan_.exponent_scale : factor_ * kLog2E, exponent));
    const RowTerms<float>& row = terms_[slot / 2 * 8 + slot % 2];
    const float own = exp_below(value * factor_, row.max) * row.inverse_sum;
    return value == -kInfinity<float> ? 0 : own;
  }

  // A score's gradient over its probability.
  [[nodiscard]] __device__ __forceinline__ float excess(auto care, float probability, float dot,
                                                        int slot, float offset) const {
    const float scale = kDrops ? plan_.dropout_scale : 1;
    if (!care) return fmaf(dot, scale, offset);
    const RowTerms<float>& row = terms_[slot / 2 * 8 + slot % 2];
    return probability == 1 ? row.of_state : fmaf(dot, scale, row.offset);
  }

  __device__ __forceinline__ void find_shown() {
    const int2* visible =
        (has(Visit::kCareful) ? RowNotes<kRows>::of(plan_, visit_.matrix, visit_.tile) : notes_)
            .visible;
    const bool masks = !kPlain && has(Visit::kMasks) && has_boolean_mask(problem_);
    const int first = first_key();
    const auto below = [&](int key) { return (1U << clamped(key - first, 0, kWarpRows)) - 1; };
    const auto in_span = [&](int row) {
      const int2 span = visible[row];
      return below(span.y) & ~below(span.x);
    };
    if (!masks) {
      shown_.fill(in_span);
      return;
    }
    shown_.fill([&](int row) {
      const unsigned field = in_span(row);
      const std::byte* own = visit_.mask + row * plan_.mask_row_bytes + warps_key_;
      const int phase = phase_of(own);
      const auto load = [&](int at, bool is_needed) {
        return is_needed ? load_mask_vector(problem_.masking.mask, own - phase + at) : uint4{};
      };
      const unsigned later = plan_.has_aligned_mask ? 0 : as_bits(load(kVectorBytes, field != 0));
      return as_bits(load(0, field != 0), later) >> phase & field;
    });
  }

  [[nodiscard]] __device__ int last_row() const {
    return static_cast<int>(problem_.height()) - visit_.tile * kRows - 1;
  }

  // A bias of the operands' type needs no registers on its way, and ldmatrix transposes it.
  __device__ __forceinline__ bool try_to_stage_bias() const {
    if (!Storage::kStagesBias || has(Visit::kCareful) || !plan_.has_aligned_mask ||
        problem_.masking.mask.dtype == DType::kFloat32) {
      return false;
    }
    const int half = lane_index() % 2;
    const int keys = static_cast<int>(problem_.length()) - first_key() - 8 * half;
    const std::byte* first = visit_.mask + 2 * warps_key_ + half * kVectorBytes;
#pragma unroll
    for (int done = 0; done < kRows; done += kWarpSize / 2) {
      const int row = done + lane_index() / 2;
      copy_bytes_or_zeros(columns_.at(row, half), first + row * plan_.mask_row_bytes,
                          row <= last_row() ? clamped(2 * keys, 0, kVectorBytes) : 0);
    }
    commit_staged();
    return true;
  }

  __device__ __forceinline__ void add_staged_bias(Tile& values, const auto& add) const {
    await_staged();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      Packed<T, 8> packed;
      float added[8];
      auto& [a, b, c, d] = packed.words;
      load_matrices<true>(columns_.own(step), a, b, c, d);
      packed.unpack(added);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& value = values.values[8 * step + i];
        value = add.in_usual_row(value, added[i]);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void add_unstaged_bias(Tile& values, const auto& add) const {
    const int last_key = static_cast<int>(problem_.length()) - visit_.block * Storage::kKeys - 1;
    const auto add_all = [&]<class Element>(Element /*type*/) {
      values.map([&](int half, int slot, float value) {
        const std::byte* row =
            visit_.mask + min(column_of(slot), last_row()) * plan_.mask_row_bytes;
        const Element added = in_global_memory(
            reinterpret_cast<const Element*>(row))[min(warps_key_ + row_in_warp(half), last_key)];
        return add(value, widen(added));
      });
    };
    problem_.masking.mask.dtype == DType::kFloat32 ? add_all(float{}) : add_all(T{});
  }

  const AttentionGradientProblem& problem_;
  const NotedBackwardPlan& plan_;
  const Visit& visit_;
  const RowNotes<kRows>& notes_;
  const RowTerms<float>* terms_;  // From those of the first slot.
  unsigned flags_;
  int warps_key_;  // The first, in the block.
  Columns columns_;
  bool stages_bias_ = false;
  float factor_ = 1;  // The values are the scores but for this.
  Preloaded preloaded_;
  QueryBits<kRows> shown_;
};

}  // namespace softfuse::cuda
