// The decoding kernel's tiles of k and v. They stay in shared memory as they are stored, and a warp
// widens float8 on the way to its products. A float8 tile's time is that of its instructions.
#pragma once

#include "cuda/attention/decode_plan.h"
#include "cuda/attention/float8.cuh"
#include "cuda/attention/pages.cuh"

namespace softfuse::cuda {

inline constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
inline constexpr int kWarpKeys = kDecodeKeys / kDecodeWarps;
inline constexpr int kLines = kDecodeThreads / kLineVectors;  // Of threads, which share a row.
inline constexpr int kLineBytes = kLineVectors * kVectorBytes;

__device__ inline int line_index() { return static_cast<int>(threadIdx.x / kLineVectors); }
__device__ inline int place_in_line() { return static_cast<int>(threadIdx.x % kLineVectors); }

// Copies one sequence's tiles, with zeros for the keys that are out of sight.
class TileLoader {
  static constexpr int kLineRows = kDecodeKeys / kLines;

 public:
  __device__ TileLoader(const DecodePlan& plan, const PagedProblem& problem, int sequence,
                        Span sight)
      : plan_(plan),
        problem_(problem),
        table_(problem.table.first.moved(sequence * plan.table_step).data),
        first_(static_cast<int>(sight.first)),
        count_(static_cast<int>(sight.size())) {}

  // Each thread of a line looks up one of its rows.
  [[nodiscard]] __device__ __forceinline__ Slot look_up(int first_key) const {
    const int own = first_key + line_index() + place_in_line() % kLineRows * kLines;
    const auto key = static_cast<std::uint32_t>(min(max(own, first_), first_ + count_ - 1));
    if (table_ == nullptr) return {0, key};
    const auto entry = static_cast<std::uint32_t>(key * plan_.page_inverse >> plan_.page_shift);
    const Operand table{table_, problem_.table.first.dtype};
    return {table.integer_at(entry * problem_.table.first.column_step),
            key - entry * problem_.key_pool.size};
  }

  // The block starts to fill `stage`, from the pool that begins at `first_slot`.
  __device__ __forceinline__ void load(std::byte* stage, const StagedRows& staged,
                                       const std::byte* first_slot, int first_key,
                                       Slot slot) const {
    const std::byte* own =
        first_slot + (slot.page * staged.page_bytes + slot.place * staged.slot_bytes);
    if (!problem_.key_pool.has(slot.page)) own = row_of_nan();
    const std::byte* from[kLineRows];
    bool is_seen[kLineRows];
    int at = place_in_line() * kVectorBytes;
#pragma unroll
    for (int i = 0; i < kLineRows; ++i) {
      from[i] = pointer_from(own, i, kLineVectors) + at;
      is_seen[i] = static_cast<unsigned>(first_key + line_index() + i * kLines - first_) < count_;
    }
    auto to = static_cast<unsigned>(__cvta_generic_to_shared(stage)) + staged.offset +
              line_index() * staged.pitch() + at;
#pragma unroll 1
    for (; at < staged.padded; at += kLineBytes, to += kLineBytes) {
#pragma unroll
      for (int i = 0; i < kLineRows; ++i) {
        copy(to + i * kLines * staged.pitch(), from[i], is_seen[i] && at < staged.bytes);
        from[i] += kLineBytes;
      }
    }
  }

 private:
  // Memory is read faster in pieces of 256 bytes, as TMA reads it.
  __device__ __forceinline__ static void copy(unsigned target, const void* source, bool copies) {
    asm volatile(
        "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0;"
        "  cp.async.cg.shared.global.L2::256B [%0], [%1], 16, zeros; }" ::"r"(target),
        "l"(source), "r"(static_cast<int>(copies)));
  }

  const DecodePlan& plan_;
  const PagedProblem& problem_;
  std::byte* table_;
  int first_;
  int count_;
};

// A warp's products with a stage.
template <class T, class Stored>
class DecodeProducts {
  static constexpr bool kIsFloat8 = sizeof(Stored) == 1;

 public:
  // float8 becomes float16 in one instruction, and bfloat16 in four. Weights suit either type.
  using Weight = std::conditional_t<kIsFloat8, Float16, T>;

  // A word of float8 keys has four neighbouring terms, where a product expects two pairs that lie 8
  // apart. So a line of threads puts its row of q in that order.
  __device__ __forceinline__ static void arrange_queries(std::byte* row, int bytes) {
#pragma unroll 1
    for (int at = place_in_line() * kStepBytes; kIsFloat8 && at < bytes;
         at += kLineVectors * kStepBytes) {
      auto* own = reinterpret_cast<uint4*>(row + at);
      const uint4 low = own[0];
      const uint4 high = own[1];
      own[0] = {low.x, low.z, high.x, high.z};
      own[1] = {low.y, low.w, high.y, high.w};
    }
  }

  // The 16 rows of q times 16 rows of k.
  __device__ __forceinline__ static Accumulator<float, kWarpKeys> dots(const std::byte* q,
                                                                       int query_pitch,
                                                                       const std::byte* k,
                                                                       const StagedRows& staged) {
    const int lane = lane_index();
    q += lane % 16 * query_pitch + lane / 16 * kVectorBytes;
    k += (lane / 16 * 8 + lane % 8) * staged.pitch() + lane / 8 % 2 * kVectorBytes;
    Accumulator<float, kWarpKeys> acc;
    const auto add_step = [&](int at) {
      std::uint32_t words[4];
      load_matrices<false>(k + at, words[0], words[1], words[2], words[3]);
#pragma unroll
      for (int half = 0; half < (kIsFloat8 ? 2 : 1); ++half) {
        std::uint32_t left[2][8];
        load_matrices<false>(q + (kIsFloat8 ? 2 * at + half * kStepBytes : at), left[0][0],
                             left[1][0], left[0][1], left[1][1]);
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          std::uint32_t right[] = {words[2 * block], words[2 * block + 1]};
          if constexpr (kIsFloat8) widen_word<T, Stored>(words[2 * block + half], right);
          multiply_block<HalfMma<T>>(acc.values + 4 * block, left, 0, right);
        }
      }
    };
    // Whole lines first: only without a test between them do steps overlap.
    int at = 0;
#pragma unroll 1
    for (; at + kLineBytes <= staged.padded; at += kLineBytes) {
#pragma unroll
      for (int step = 0; step < kLineBytes; step += kStepBytes) add_step(at + step);
    }
#pragma unroll 1
    for (; at < staged.padded; at += kStepBytes) add_step(at);
    return acc;
  }

  // `acc` += the weights times a tile of v, as far as `columns` unless it `kIsWhole`.
  template <bool kIsWhole, int kColumns>
  __device__ __forceinline__ static void add_values(Accumulator<float, kColumns>& acc,
                                                    const Left<Weight>& weights, const std::byte* v,
                                                    int pitch, int columns) {
    constexpr int kStep = kStepBytes / sizeof(Stored);
    v += lane_index() % 16 * pitch + lane_index() / 16 * kVectorBytes;
#pragma unroll
    for (int column = 0; column < kColumns; column += kStep) {
      if (!kIsWhole && column >= columns) break;
#pragma unroll
      for (int i = 0; i < Left<T>::kWords; i += 2) {
        std::uint32_t words[4];
        load_matrices<true>(v + 8 * i * pitch + column * sizeof(Stored), words[0], words[1],
                            words[2], words[3]);
        std::uint32_t right[kStep / 8][2];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if constexpr (kIsFloat8) {
            // A word has two columns of two keys. The even column goes to the first of two blocks.
            std::uint32_t pairs[2];
            widen_word<Weight, Stored>(__byte_perm(words[j], 0, 0x3120), pairs);
            right[j / 2 * 2][j % 2] = pairs[0];
            right[j / 2 * 2 + 1][j % 2] = pairs[1];
          } else {
            right[j / 2][j % 2] = words[j];
          }
        }
#pragma unroll
        for (int block = 0; block < kStep / 8; ++block) {
          multiply_block<HalfMma<Weight>>(acc.values + column / 2 + 4 * block, weights.words, i,
                                          right[block]);
        }
      }
    }
  }

  // Of a slot of that accumulator.
  __device__ static int value_column(int slot) {
    if (!kIsFloat8) return column_of(slot);
    return slot / 4 * 16 + 4 * place_in_quad() + slot % 2 * 2 + slot / 2 % 2;
  }
};

}  // namespace softfuse::cuda
