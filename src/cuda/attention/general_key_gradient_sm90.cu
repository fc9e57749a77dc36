// The gradients of k and v on Hopper, with softcap, a mask or dropout, or for wide heads.
#include "cuda/attention/key_mainloop_sm90.cuh"

namespace softfuse::cuda::sm90 {
namespace {

template <int kSize>
struct alignas(kVectorBytes) GeneralNotes {
  // A small size leaves the producer warps the registers to have a row's mask in flight at once.
  static constexpr int kProducerRegisters = kSize == kBox ? 72 : kUsualProducerRegisters;
  static constexpr int kVectorsInFlight = kSize == kBox ? 9 : 3;

  float exponents[kBox];
  float offsets[kBox];
  RowTerms<float> terms[kBox];
  std::uint16_t shown[kGradientWarps][kBox];  // A bit for each key of a warp that a row sees.
  const std::byte* masks[kBox];               // Each row's, from the block's first key.
  int64_t first_row;                          // Among all of the problem's.
  bool are_usual;
  bool see_all;
  bool see_none;

  __device__ __forceinline__ NotedRows take(const AttentionGradientProblem& problem, int matrix,
                                            int first_key, int first) {
    std::uint64_t unsafe = 0;
    bool all_usual = true;
    unsigned all = ~0U;
    unsigned any = 0;
#pragma unroll 1
    for (int at = 0; at < kBox; at += kWarpSize) {
      const int own = at + lane_index();
      const KeyedRow row(problem, matrix, first + own, first_key);
      const Matrix& mask = problem.masking.mask;
      const std::byte* of_mask =
          mask.data + (mask.offset(problem.rows, row.index) + first_key) * size_of(mask.dtype);
      unsigned seen = 0;
      for_each_field(problem, row, first_key, of_mask, [&](int warp, unsigned bits) {
        shown[warp][own] = static_cast<std::uint16_t>(bits);
        all &= bits;
        seen |= bits;
      });
      exponents[own] = exponent_of(row.terms);
      offsets[own] = row.terms.offset;
      terms[own] = row.terms;
      masks[own] = of_mask;
      any |= seen;
      all_usual &= is_usual(row.terms);
      const bool is_unsafe = row.exists && (row.terms.is_silent() || seen == 0);
      unsafe |= std::uint64_t{__ballot_sync(~0U, static_cast<int>(is_unsafe))} << at;
    }
    const bool flags[] = {all_in_warp(all_usual), all_in_warp(all == kWholeField),
                          all_in_warp(any == 0)};
    if (lane_index() == 0) {
      first_row = matrix * problem.height() + first;
      are_usual = flags[0];
      see_all = flags[1];
      see_none = flags[2];
    }
    __syncwarp();
    return {.unsafe = unsafe, .are_needed = !flags[2]};
  }

 private:
  static constexpr unsigned kWholeField = (1U << kWarpRows) - 1;

  // Calls `visit(warp, bits)` with what the row sees of each warp's keys.
  template <class Visit>
  __device__ __forceinline__ static void for_each_field(const AttentionGradientProblem& problem,
                                                        const KeyedRow& row, int first_key,
                                                        const std::byte* of_mask,
                                                        const Visit& visit) {
    const int begin = row.first_seen - first_key;
    const int end = row.seen > 0 ? begin + row.seen : 0;
    const auto below = [](int place) { return (1U << clamped(place, 0, kWarpRows)) - 1; };
    const auto in_range = [&](int warp) {
      return below(end - warp * kWarpRows) & ~below(begin - warp * kWarpRows);
    };
    if (!has_boolean_mask(problem)) {
#pragma unroll
      for (int warp = 0; warp < kGradientWarps; ++warp) visit(warp, in_range(warp));
      return;
    }
    // A field may begin in one vector and end in the next.
    const int phase = phase_of(of_mask);
    unsigned earlier = 0;
#pragma unroll 1
    for (int done = 0; done <= kGradientWarps; done += kVectorsInFlight) {
      uint4 vectors[kVectorsInFlight];
#pragma unroll
      for (int i = 0; i < kVectorsInFlight; ++i) {
        const int at = (done + i) * kVectorBytes - phase;
        vectors[i] =
            end > 0 && at < end ? load_mask_vector(problem.masking.mask, of_mask + at) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kVectorsInFlight; ++i) {
        const unsigned later = as_bits(vectors[i]);
        const int warp = done + i - 1;
        if (warp >= 0) visit(warp, (earlier | later << kWarpRows) >> phase & in_range(warp));
        earlier = later;
      }
    }
  }
};
static_assert(sizeof(GeneralNotes<kBox>) == row_note_bytes(false));

// For a thread's two keys: a word has the fields of two neighbouring rows, moved down to its first.
struct RowBits {
  unsigned words[kBox / 8];

  [[nodiscard]] __device__ __forceinline__ bool has(int half, int slot) const {
    return (words[slot / 2] & 1U << (slot % 2 * kWarpRows + 8 * half)) != 0;
  }

  // `word_of(i)` gives that of rows 2i and 2i + 1.
  template <class WordOf>
  __device__ __forceinline__ static RowBits from(const WordOf& word_of) {
    RowBits result;
#pragma unroll
    for (int i = 0; i < kBox / 8; ++i) {
      result.words[i] = word_of(i * kQuad + place_in_quad()) >> row_in_warp(0);
    }
    return result;
  }
};

// A thread's two rows of the accumulator are keys here, and its slots are queries.
template <class T, int kSize>
struct GeneralKeyMainloop : KeyMainloop<T, kSize, GeneralNotes<kSize>> {
  using Notes = GeneralNotes<kSize>;
  using Base = KeyMainloop<T, kSize, Notes>;
  using Base::memory, Base::problem, Base::pipeline, Base::rows_in;
  using Tile = Accumulator<float, kBox>;

  __device__ __forceinline__ void consume(int warp) const {
    const RowDropout dropout = problem.dropout_of(0);
    this->mainloop(warp, static_cast<float>(problem.dropout.scale),
                   [&](int first_key, Accumulator<float, kSize>& of_keys,
                       Accumulator<float, kSize>& of_values) {
                     const int stage = pipeline.take();
                     if (same_in_warp(static_cast<int>(this->notes_in(stage).see_none)) == 0) {
                       add(warp, stage, first_key, dropout, of_keys, of_values);
                     }
                     pipeline.release_own_reads(stage);
                   });
  }

 private:
  // The second product starts only once the options are done with their registers.
  __device__ __forceinline__ void add(int warp, int stage, int first_key, const RowDropout& dropout,
                                      Accumulator<float, kSize>& of_keys,
                                      Accumulator<float, kSize>& of_values) const {
    const Notes& notes = this->notes_in(stage);
    const int warpgroup = warp / kWarpsInGroup;
    Tile scores;
    start_dots<T>(scores, memory.kept(warpgroup, 0), rows_in(stage, 0));
    const Tile added = load_added(notes, first_key, warp);
    unsigned kept = 0;  // Of two rows for each lane.
    if (problem.dropout.active) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        const RowDropout row = of_row(dropout, notes.first_row + 2 * lane_index() + i);
        kept |= kept_bits<kWarpRows>(row, first_key + warp * kWarpRows) << i * kWarpRows;
      }
    }
    const auto drop = [&](Tile& values, float scale) {
      const auto bits = RowBits::from([&](int pair) { return __shfl_sync(~0U, kept, pair); });
      values.map(
          [&](int half, int slot, float own) { return bits.has(half, slot) ? own * scale : 0; });
    };

    await_product<0>(scores);
    const Tile slopes = score_tile(problem, scores, added);
    const bool are_usual = same_in_warp(static_cast<int>(notes.are_usual)) != 0;
    exponentiate(notes, warp, are_usual, scores);
    Weights<T, kBox> probabilities(scores);
    if (problem.dropout.active) {
      Tile dropped = scores;
      drop(dropped, 1);
      probabilities = Weights<T, kBox>(dropped);
    }
    if (!this->makes_keys()) {
      probabilities.start_adding(of_values, rows_in(stage, 1));
      await_product<0>(of_values);
      return;
    }
    take_slopes(problem, scores, slopes);
    pin(scores);

    Tile gradients;
    start_dots<T>(gradients, memory.kept(warpgroup, 1), rows_in(stage, 1));
    if constexpr (Base::kTakesBoth) probabilities.start_adding(of_values, rows_in(stage, 1));
    await_product<Base::kTakesBoth ? 1 : 0>(gradients);
    if (problem.dropout.active) drop(gradients, static_cast<float>(problem.dropout.scale));
    if (are_usual) {
      gradients.map([&](int half, int slot, float dot) {
        return weighted(scores.at(half, slot), dot + pair_at(notes.offsets, slot));
      });
    } else {
      gradients.map([&](int half, int slot, float dot) {
        return gradient_of(scores.at(half, slot), dot, notes.terms[column_of(slot)]);
      });
    }
    Weights<T, kBox>(gradients).start_adding(of_keys, rows_in(stage, 0));
    await_product<0>(of_keys);
    pin(of_values);
  }

  __device__ __forceinline__ Tile load_added(const Notes& notes, int first_key, int warp) const {
    Tile added;
    if (!problem.masking.adds()) return added;
    const int last = static_cast<int>(problem.length()) - first_key - 1;
    const auto load = [&]<class Element>(Element /*type*/) {
      added.map([&](int half, int slot, float /*nothing*/) {
        const auto* row = reinterpret_cast<const Element*>(notes.masks[column_of(slot)]);
        return widen(in_global_memory(row)[min(warp * kWarpRows + row_in_warp(half), last)]);
      });
    };
    problem.masking.mask.dtype == DType::kFloat32 ? load(float{}) : load(T{});
    return added;
  }

  __device__ __forceinline__ static void exponentiate(const Notes& notes, int warp, bool are_usual,
                                                      Tile& scores) {
    if (same_in_warp(static_cast<int>(notes.see_all)) == 0) {
      const auto* words = reinterpret_cast<const unsigned*>(notes.shown[warp]);
      const auto shown = RowBits::from([&](int pair) { return words[pair]; });
      scores.map([&](int half, int slot, float score) {
        return shown.has(half, slot) ? score : -kInfinity<float>;
      });
    }
    exponentiate_tile(
        scores, are_usual, [&](int /*half*/, int slot) { return pair_at(notes.exponents, slot); },
        [&](int /*half*/, int slot) { return notes.terms[column_of(slot)]; });
  }
};

}  // namespace

void launch_general_key_gradient(const Queue& queue, const AttentionGradientProblem& problem,
                                 const MatmulPlan& plan) {
  launch_mainloop<GeneralKeyMainloop, 4 * kBox>(queue, problem, plan, kBox);
}

}  // namespace softfuse::cuda::sm90
