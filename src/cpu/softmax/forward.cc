// softmax, log_softmax, logsumexp and softmax_state: shares tiles and long rows among threads.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "cpu/backend.h"
#include "cpu/merge_tree.h"
#include "cpu/parallel.h"
#include "cpu/softmax/tiles.h"

namespace softfuse::cpu {
namespace {

constexpr int kLongestRowInLanes = 8;  // Shorter rows would leave most of a vector unused.
constexpr int kFewestColumns = 4;
constexpr int kPiecesPerThread = 8;

using TileStates = std::array<State<double>, kColumns>;

// The layout of the work, which the thread count decides without changing any sum's order.
struct Schedule {
  Schedule(const RowProblem& problem, int most_threads)
      : in_columns(prefers_columns(problem)),
        tiles(in_columns ? ColumnTile::count(problem.rows) : problem.rows.count),
        chunks(ceil_div(problem.length(), in_columns ? kColumnChunk : kRowChunk)),
        threads(useful_threads(most_threads, problem.rows.count * problem.length())),
        splits_rows(threads > 1 && chunks > 1 && tiles < int64_t{2} * threads &&
                    tiles % threads != 0),
        fused(!splits_rows && !problem.state_given() && chunks >= 1 &&
              chunks <= (in_columns ? 1 : most_kept_chunks(problem, threads))) {
    const bool keeps_weights = fused && problem.epilogue == RowEpilogue::kSoftmax;
    const int64_t values = in_columns ? kColumns * std::min<int64_t>(problem.length(), kColumnChunk)
                                      : kRowChunk * (keeps_weights && chunks > 1 ? chunks : 0);
    scratch_bytes = values * (problem.wide ? sizeof(double) : sizeof(float));
    if (splits_rows) {
      const auto even =
          static_cast<std::uint64_t>(ceil_div(chunks, int64_t{threads} * kPiecesPerThread));
      piece_chunks = static_cast<int64_t>(std::bit_ceil(even));
      pieces = ceil_div(chunks, piece_chunks);
    }
  }

  // Kept exponentials pay while they stay in cache: each thread's own, or one that all share.
  static int most_kept_chunks(const RowProblem& problem, int threads) {
    constexpr int kPrivateChunks = 64;
    constexpr int kSharedChunks = 2048;
    if (problem.epilogue != RowEpilogue::kSoftmax) return kKeptChunks;
    return std::clamp(kSharedChunks / threads, kPrivateChunks, kKeptChunks);
  }

  static bool prefers_columns(const RowProblem& problem) {
    const int64_t row_step = std::abs(problem.x.strides.step[0]);
    return problem.length() <= kLongestRowInLanes ||
           (problem.rows.size[0] >= kFewestColumns && row_step > 0 &&
            row_step < std::abs(problem.x.entries.step[0]));
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    const std::size_t bytes = threads * scratch_bytes + pieces * sizeof(TileStates);
    return bytes == 0 ? 0 : bytes + kCacheLine;
  }

  bool in_columns;
  int64_t tiles;
  int64_t chunks;
  int threads;
  bool splits_rows;  // Too few tiles to go round, so the threads share each one.
  bool fused;
  std::size_t scratch_bytes = 0;  // Per thread.
  int64_t piece_chunks = 0;       // A power of two, so that a piece is a subtree of its row.
  int64_t pieces = 0;
};

// The online softmax of one tile: a pass for its states, and a pass to normalise.
class OnlineTile {
 public:
  OnlineTile(const RowProblem& problem, const Schedule& schedule, const TileKernels& kernels,
             int64_t tile)
      : problem_(problem),
        schedule_(schedule),
        kernels_(kernels),
        tile_(tile),
        rows_(schedule.in_columns ? ColumnTile::at(problem.rows, tile) : ColumnTile{tile, 1}) {}

  void solve(std::byte* scratch) const {
    finish([&](TileStates& states) { reduce(0, schedule_.chunks, states, scratch); },
           [&](const TileStates& states) {
             kernels_.normalise(problem_, tile_, 0, schedule_.chunks, states.data(), scratch);
           });
  }

  void solve_with_all_threads(std::byte* scratch) const {
    const auto scratch_of = [&](int thread) { return scratch + thread * schedule_.scratch_bytes; };
    auto* pieces = reinterpret_cast<TileStates*>(scratch_of(schedule_.threads));
    const auto reduce_pieces = [&](int64_t first, int64_t last, int thread) {
      for (int64_t piece = first; piece < last; ++piece) {
        const int64_t chunk = piece * schedule_.piece_chunks;
        reduce(chunk, std::min(chunk + schedule_.piece_chunks, schedule_.chunks), pieces[piece],
               scratch_of(thread));
      }
    };
    finish(
        [&](TileStates& states) {
          parallel_for(schedule_.pieces, schedule_.threads, reduce_pieces);
          merge_tree(0, schedule_.pieces, states, [&](int64_t piece, TileStates& result) {
            std::copy_n(pieces[piece].begin(), rows_.rows, result.begin());
          });
        },
        [&](const TileStates& states) {
          parallel_for(
              schedule_.chunks, schedule_.threads, [&](int64_t first, int64_t last, int thread) {
                kernels_.normalise(problem_, tile_, first, last, states.data(), scratch_of(thread));
              });
        });
  }

 private:
  template <class Reduce, class Normalise>
  void finish(const Reduce& reduce_all, const Normalise& normalise_all) const {
    TileStates states;
    if (!problem_.state_given()) reduce_all(states);
    for (int i = 0; i < rows_.rows; ++i) {
      const int64_t row = rows_.first_row + i;
      if (problem_.state_given()) states[i] = problem_.state.read<double>(problem_.rows, row);
      if (problem_.reduces()) problem_.write_result(row, states[i]);
      states[i] = settled(states[i], problem_.masking.given);
    }
    if (!problem_.reduces()) normalise_all(states);
  }

  void reduce(int64_t first, int64_t last, TileStates& states, std::byte* scratch) const {
    if (first == last) {
      states.fill(State<double>::empty());
      return;
    }
    merge_tree(first, last, states, [&](int64_t chunk, TileStates& result) {
      kernels_.reduce_chunk(problem_, tile_, chunk, result.data(), scratch);
    });
  }

  template <class Chunk>
  void merge_tree(int64_t first, int64_t last, TileStates& states, const Chunk& chunk) const {
    if (last - first == 1) {
      chunk(first, states);
      return;
    }
    const int64_t middle = tree_middle(first, last);
    TileStates later;
    merge_tree(first, middle, states, chunk);
    merge_tree(middle, last, later, chunk);
    for (int i = 0; i < rows_.rows; ++i) states[i] = merge(states[i], later[i]);
  }

  const RowProblem& problem_;
  const Schedule& schedule_;
  const TileKernels& kernels_;
  int64_t tile_;
  ColumnTile rows_;
};

}  // namespace

std::size_t workspace_size(int threads, const RowProblem& problem) {
  return Schedule(problem, threads).workspace_bytes();
}

std::string_view kernel_name(int threads, const RowProblem& problem) {
  const Schedule schedule(problem, threads);
  if (schedule.in_columns) return "columns";
  if (schedule.splits_rows) return "online, split";
  return schedule.fused ? "fused" : "online";
}

void run(int threads, const RowProblem& problem, std::byte* workspace) {
  const Schedule schedule(problem, threads);
  const TileKernels kernels = (schedule.in_columns ? column_kernels : row_kernels)(problem);
  workspace += -reinterpret_cast<std::uintptr_t>(workspace) % kCacheLine;

  if (schedule.splits_rows) {
    for (int64_t tile = 0; tile < schedule.tiles; ++tile) {
      OnlineTile(problem, schedule, kernels, tile).solve_with_all_threads(workspace);
    }
    return;
  }
  parallel_for(schedule.tiles, schedule.threads, [&](int64_t first, int64_t last, int thread) {
    std::byte* scratch = workspace + thread * schedule.scratch_bytes;
    if (schedule.fused) {
      kernels.solve(problem, first, last, scratch);
      return;
    }
    for (int64_t tile = first; tile < last; ++tile) {
      OnlineTile(problem, schedule, kernels, tile).solve(scratch);
    }
  });
}

}  // namespace softfuse::cpu
