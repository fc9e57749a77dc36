// A few queries read their pages where those lie. A slot usually holds its heads side by side, so
// one head alone would take a few cache lines from each page of memory, and wait for every address
// to be translated. So a bundle of heads takes each few keys in turn.
#if defined(SOFTFUSE_CPU_ATTENTION_DECODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SOFTFUSE_CPU_ATTENTION_DECODE_INL_H_
#undef SOFTFUSE_CPU_ATTENTION_DECODE_INL_H_
#else
#define SOFTFUSE_CPU_ATTENTION_DECODE_INL_H_
#endif

#include <array>
#include <optional>

#include "cpu/attention/pages.h"
#include "cpu/attention/rows-inl.h"
#include "cpu/simd/few_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {

template <class Real>
class DecodingHead {
 public:
  DecodingHead(const PagedProblem& problem, const MatmulWorkTile& work_tile, std::byte*& scratch)
      : rows(problem, work_tile, decoding_sizes(problem), scratch),
        k_(problem.k_of(work_tile)),
        v_(problem.v_of(work_tile).with_columns(work_tile.columns)) {}

  void begin_dots(int64_t tile) {
    keys_ = overlap(rows.key_tile(tile), rows.sight());
    listed_.list(k_, keys_, rows.sight());
    rows.scores.clear(rows.count());
  }

  void add_dots(Span some) const {
    multiply_by_lines(rows.scores.from(0, some.first), rows.queries.tile(), rows.count(),
                      listed_.of(some), true);
  }

  void begin_values() {
    if (keys_.size() > 0) rows.exponentiate_band({0, rows.count()}, keys_);
    listed_.list(v_, keys_, rows.sight());
  }

  void add_values(Span some) const {
    multiply_by_lines(rows.acc, rows.weights.from(0, some.first), rows.count(), listed_.of(some),
                      false);
  }

  AttendingRows<Real, PagedProblem> rows;

 private:
  PagedMatrix k_;
  PagedMatrix v_;
  Span keys_{};
  PagedRows listed_;
};

// A head's bits do not depend on its bundle.
template <class Real>
void decode(const PagedProblem& problem, MatmulWorkTile work_tile, int64_t heads,
            std::byte* scratch) {
  constexpr int kKeysInTurn = 2 * kLinesAtOnce;
  std::array<std::optional<DecodingHead<Real>>, kLargestBundle> all;
  const auto for_each_head = [&](const auto& visit) HWY_ATTR {
    for (auto& head : all) {
      if (head) visit(*head);
    }
  };
  int64_t tiles = 0;
  for (int64_t i = 0; i < heads; ++i, ++work_tile.matrix)
    tiles = std::max(tiles, all[i].emplace(problem, work_tile, scratch).rows.key_tiles());
  const int64_t turns = ceil_div(decoding_sizes(problem).keys, kKeysInTurn);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    for_each_head([&](auto& head) HWY_ATTR { head.begin_dots(tile); });
    for (int64_t turn = 0; turn < turns; ++turn)
      for_each_head([&](auto& head) HWY_ATTR { head.add_dots(tile_span(turn, kKeysInTurn)); });
    for_each_head([&](auto& head) HWY_ATTR { head.begin_values(); });
    for (int64_t turn = 0; turn < turns; ++turn)
      for_each_head([&](auto& head) HWY_ATTR { head.add_values(tile_span(turn, kKeysInTurn)); });
  }
  for_each_head([&](auto& head) HWY_ATTR { head.rows.finish(); });
}

}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
