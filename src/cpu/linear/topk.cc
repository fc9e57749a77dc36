// linear_softmax_topk: each row of a work tile keeps its choice while the tiles of a chunk pass by.
#include <memory>

#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/linear/logits.h"
#include "cpu/merge_tree.h"
#include "cpu/topk/candidate.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/topk.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/topk/choice-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
struct RowInProgress {
  Choice<Real> choice;
  State<double> state;
};

// With several chunks, each leaves its state and its best entries. Those of a row are adjacent.
struct Chunks {
  int64_t per_row;
  int64_t room;
  State<double>* states;
  Candidate* lists;

  Chunks(const LinearTopKProblem& problem, std::byte* memory)
      : per_row(problem.logits.chunks),
        room(std::min<int64_t>(problem.k, problem.logits.tiling.columns)),
        states(reinterpret_cast<State<double>*>(memory)),
        lists(reinterpret_cast<Candidate*>(states + problem.rows.count * per_row)) {}
};

template <class Real>
void choose(const LinearTopKProblem& problem, const LinearWorkTile& work_tile, std::byte* scratch,
            std::byte* shared) {
  static_assert(sizeof(RowInProgress<Real>) <= kCacheLine);
  const LogitTile tile(problem);
  const int64_t room = room_for_choice(problem.k, work_tile.classes.size());
  auto* rows = reinterpret_cast<RowInProgress<Real>*>(scratch + tile.bytes());
  auto* rooms = reinterpret_cast<Candidate*>(rows + work_tile.rows.size());
  for (int64_t i = 0; i < work_tile.rows.size(); ++i) {
    std::construct_at(rows + i,
                      RowInProgress<Real>{{problem.k, rooms + i * room}, State<double>::empty()});
  }

  HeldTile held;
  tile.pour(work_tile, scratch, held, {}, [&](const LinearWorkTile& part) HWY_ATTR {
    const Span classes = part.classes;
    for (int64_t i = 0; i < work_tile.rows.size(); ++i) {
      const SourceRow<Real> row = problem.row<Real>(work_tile.rows.first + i);
      for_each_fragment(problem.entries, classes, [&](const Fragment& fragment) HWY_ATTR {
        Real* scores = reinterpret_cast<Real*>(scratch) + i * tile.pitch() +
                       (fragment.entry(0) - classes.first);
        alignas(kCacheLine) Real slopes[Fragment::kSize];
        problem.score<Until::kRanking>(row, problem.visible_part(row, fragment), scores, slopes);
        const auto next = reinterpret_cast<std::uintptr_t>(scores + tile.pitch());
        const Scorer<Real> rest = problem.after_ranking(row.scorer);
        rows[i].state = merge(rows[i].state,
                              rows[i].choice.take_in(fragment, scores, slopes, rest, {next, next}));
      });
    }
  });

  for (int64_t i = 0; i < work_tile.rows.size(); ++i) {
    const int64_t row = work_tile.rows.first + i;
    if (problem.logits.chunks == 1) {
      rows[i].choice.write(problem, row, rows[i].state);
      continue;
    }
    const Chunks chunks(problem, shared);
    const int64_t at = row * chunks.per_row + work_tile.chunk;
    chunks.states[at] = rows[i].state;
    std::ranges::copy(rows[i].choice.keep_best(), chunks.lists + at * chunks.room);
  }
}

template <class Real>
void merge_chunks(const LinearTopKProblem& problem, int64_t row, std::byte* shared) {
  const Chunks chunks(problem, shared);
  const int64_t first = row * chunks.per_row;
  const int64_t full = chunks.per_row - 1;
  const int64_t in_last =
      std::min(problem.length() - full * problem.logits.tiling.columns, chunks.room);
  Choice<Real>(problem.k, chunks.lists + first * chunks.room, full * chunks.room + in_last)
      .write(problem, row, merge_in_order(first, first + chunks.per_row, [&](int64_t chunk) {
               return chunks.states[chunk];
             }));
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int64_t row_bytes(const LinearTopKProblem& problem, int64_t chunk_length) {
  const int64_t room = room_for_choice(problem.k, std::min(chunk_length, problem.length()));
  return round_up<int64_t>(room * sizeof(Candidate), kCacheLine) + kCacheLine;
}

int64_t thread_bytes(const LinearTopKProblem& problem) {
  const Tiling& tiling = problem.logits.tiling;
  return std::min<int64_t>(tiling.rows, problem.rows.count) * row_bytes(problem, tiling.columns);
}

int64_t shared_bytes(const LinearTopKProblem& problem) {
  const Logits& logits = problem.logits;
  const int64_t room = std::min<int64_t>(problem.k, logits.tiling.columns);
  return logits.chunks == 1 ? 0
                            : problem.rows.count * logits.chunks *
                                  (sizeof(State<double>) + room * sizeof(Candidate));
}

}  // namespace

// Chunks are as long as still leaves enough work tiles.
Tiling tiling(int /*threads*/, const LinearTopKProblem& problem) {
  constexpr int64_t kMostBytes = 4 << 20;  // For a thread's candidates.
  Tiling result = tiling_of(problem);
  const auto chunks =
      ceil_div<int64_t>(kFewestLinearWorkTiles, ceil_div(problem.rows.count, result.rows));
  result.columns = static_cast<int>(std::clamp<int64_t>(
      round_up(ceil_div(problem.length(), chunks), kCacheLine), result.columns, kLongestChunk));
  result.rows = static_cast<int>(
      std::clamp<int64_t>(kMostBytes / row_bytes(problem, result.columns), 1, result.rows));
  return result;
}

std::size_t workspace_size(int threads, const LinearTopKProblem& problem) {
  return shared_bytes(problem) + LogitTile(problem).workspace_size(threads, thread_bytes(problem));
}

void run(int threads, const LinearTopKProblem& problem, std::byte* workspace) {
  auto* solve = problem.wide ? SOFTFUSE_DISPATCH(choose<double>) : SOFTFUSE_DISPATCH(choose<float>);
  LogitTile(problem).share_out(threads, workspace + shared_bytes(problem), thread_bytes(problem),
                               [&](const LinearWorkTile& work_tile, std::byte* scratch) {
                                 solve(problem, work_tile, scratch, workspace);
                               });
  if (problem.logits.chunks == 1) return;
  auto* merge = problem.wide ? SOFTFUSE_DISPATCH(merge_chunks<double>)
                             : SOFTFUSE_DISPATCH(merge_chunks<float>);
  parallel_for(problem.rows.count, useful_threads(threads, shared_bytes(problem)),
               [&](int64_t first, int64_t last, int /*thread*/) {
                 for (int64_t row = first; row < last; ++row) merge(problem, row, workspace);
               });
}

}  // namespace softfuse::cpu
#endif
