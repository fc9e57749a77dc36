// Attention's backward pass, which makes its tiles of scores again, and then their gradient.
//
// A thread that has a key head to itself gets the gradients of q, k and v from five products.
// Otherwise the rows' residues, q's gradient and the other two each have a mainloop, which makes up
// to nine. Both ways add in one order, so the choice may depend on the number of threads.
#include "core/attention/attention.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/matmul/work_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/backward.cc"
#include <hwy/foreach_target.h>  // Before every other Highway header.

#include "cpu/attention/gradient_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace softfuse::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
Real sum_of_keys(const AttentionGradientProblem& problem, const Real* row) {
  return Fragment(problem.entries, 0, static_cast<int>(TileSizes(problem).keys)).sum(row);
}

template <class Real>
void mainloop(const AttentionGradientProblem& problem, int64_t index, std::byte* scratch) {
  const TileSizes sizes(problem);
  GradientTile<Real> steps(problem, sizes, scratch);
  const TileDots<Real> dots{{scratch, sizes.rows, sizes.keys}, {scratch, sizes.rows, sizes.keys}};
  // A sum along an empty axis still has a row or column of zeros.
  const Tile<Real> acc(scratch, std::max(sizes.rows, sizes.keys) + 1,
                       std::max(problem.depth(), sizes.keys));
  const Tile<Real> value_acc(scratch, sizes.keys, problem.width());

  const FoldWorkTile work_tile = problem.work_tile(index);
  const MatrixView& target = work_tile.target;
  if (problem.wants_scores()) acc.clear(target.rows);
  if (problem.wants_values()) value_acc.clear(target.rows);
  const auto add = [&](const ScoreTile& tile) HWY_ATTR {
    steps.make_dots(tile, dots);
    if (problem.side == Side::kScores) {
      steps.add_scores(problem, tile, dots, acc);
      return;
    }
    Accumulators<Real> to;
    if (problem.side == Side::kQueries) {
      to.of_queries = acc.from(tile.rows.first - work_tile.rows.first, 0);
    } else if (problem.wants_scores()) {
      to.of_keys = acc;
    }
    if (problem.wants_values()) to.of_values = value_acc;
    steps.add_products(tile, dots, to);
  };
  if (problem.side == Side::kScores) {
    for_each_tile(problem, work_tile, add);
  } else {
    for_each_seen_tile(problem, work_tile, add);
  }

  for (int64_t i = 0; problem.sums_keys && i < target.rows; ++i) {
    acc[i][0] = sum_of_keys(problem, acc[i]);
  }
  if (problem.wants_scores()) store_queries(problem, work_tile, acc);
  if (!problem.wants_values()) return;
  store_values(problem, problem.wants_scores() ? problem.value_target(index) : target, value_acc);
}

// All gradients of one key head and its query heads. A tile of rows keeps its dots with every key,
// and so has its residues before it needs them.
template <class Real>
class HeadLoop {
 public:
  HeadLoop(const AttentionHeadsProblem& all, std::byte* scratch)
      : all_(all),
        problem_(all.of_keys),
        sizes_(problem_),
        steps_(problem_, sizes_, scratch),
        dots_(scratch, 2 * problem_.key_tiles * sizes_.rows, sizes_.keys),
        residues_(scratch, sizes_.rows, sizes_.keys),
        query_acc_(scratch, sizes_.rows, problem_.depth()),
        key_acc_(scratch, problem_.length(), problem_.depth()),
        value_acc_(scratch, problem_.length(), problem_.width()) {}

  void solve(int64_t head) {
    key_acc_.clear(problem_.length());
    value_acc_.clear(problem_.length());
    const int64_t row_tiles = problem_.row_tiles;
    for (int64_t member = 0; member < problem_.fold.summed.count; ++member) {
      // Work tiles count from a matrix's last rows.
      const int64_t first = (problem_.fold.matrix(head, member) + 1) * row_tiles - 1;
      for (int64_t i = 0; i < row_tiles; ++i) add_rows(all_.of_queries.work_tile(first - i));
    }
    for (int64_t index = head * problem_.key_tiles; index < (head + 1) * problem_.key_tiles;
         ++index) {
      const FoldWorkTile keys = problem_.work_tile(index);
      key_acc_.from(keys.rows.first, 0).store(keys.target);
      store_values(problem_, problem_.value_target(index), value_acc_.from(keys.rows.first, 0));
    }
  }

 private:
  void add_rows(const FoldWorkTile& work_tile) {
    const int64_t rows = work_tile.target.rows;
    const AttentionGradientProblem* of_residues = all_.of_residues;
    const auto within = [&](const Tile<Real>& acc, const ScoreTile& tile) {
      return acc.from(tile.rows.first - work_tile.rows.first, 0);
    };
    if (of_residues != nullptr) {
      residues_.clear(rows);
      for_each_seen_tile(all_.of_queries, work_tile, [&](const ScoreTile& tile) HWY_ATTR {
        steps_.make_dots(tile, dots_of(tile));
        steps_.add_scores(*of_residues, tile, dots_of(tile), within(residues_, tile));
      });
      for (int64_t i = 0; i < rows; ++i) {
        const int64_t row = work_tile.kept * problem_.height() + work_tile.rows.first + i;
        Real& offset = problem_.terms<Real>(row).offset;
        offset = static_cast<Real>(offset - double{sum_of_keys(problem_, residues_[i])});
      }
    }
    query_acc_.clear(rows);
    for_each_seen_tile(all_.of_queries, work_tile, [&](const ScoreTile& tile) HWY_ATTR {
      if (of_residues == nullptr) steps_.make_dots(tile, dots_of(tile));
      steps_.add_products(tile, dots_of(tile),
                          {within(query_acc_, tile), key_acc_.from(tile.keys.first, 0),
                           value_acc_.from(tile.keys.first, 0)});
    });
    store_queries(all_.of_queries, work_tile, query_acc_);
  }

  // Without residues, every tile has the same memory, which stays in the cache.
  [[nodiscard]] TileDots<Real> dots_of(const ScoreTile& tile) const {
    const int64_t place = all_.of_residues != nullptr ? tile.keys.first / problem_.tiling.keys : 0;
    return {dots_.from(2 * place * sizes_.rows, 0), dots_.from((2 * place + 1) * sizes_.rows, 0)};
  }

  const AttentionHeadsProblem& all_;
  const AttentionGradientProblem& problem_;
  TileSizes sizes_;
  GradientTile<Real> steps_;
  Tile<Real> dots_;
  Tile<Real> residues_;
  Tile<Real> query_acc_;
  Tile<Real> key_acc_;
  Tile<Real> value_acc_;
};

void solve(const AttentionGradientProblem& problem, int64_t index, std::byte* scratch) {
  (problem.wide ? mainloop<double> : mainloop<float>)(problem, index, scratch);
}

void solve_head(const AttentionHeadsProblem& all, int64_t head, std::byte* scratch) {
  if (all.of_keys.wide) {
    HeadLoop<double>(all, scratch).solve(head);
  } else {
    HeadLoop<float>(all, scratch).solve(head);
  }
}

}  // namespace
}  // namespace softfuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace softfuse::cpu {
namespace {

int64_t operand_bytes(const AttentionGradientProblem& problem) {
  const TileSizes sizes(problem);
  const int64_t side = std::max(sizes.rows, sizes.keys);
  int64_t bytes = sizes.left_bytes(side, side) + sizes.right_bytes(sizes.keys, problem.depth());
  for (const int64_t size : {problem.depth(), problem.width()}) {
    bytes += sizes.left_bytes(sizes.rows, size) + sizes.right_bytes(sizes.rows, size) +
             sizes.right_bytes(size, sizes.keys);
  }
  return bytes;
}

int64_t thread_bytes(const AttentionGradientProblem& problem) {
  const TileSizes sizes(problem);
  return operand_bytes(problem) + sizes.bytes(2 * sizes.rows, sizes.keys) +
         sizes.bytes(std::max(sizes.rows, sizes.keys) + 1, std::max(problem.depth(), sizes.keys)) +
         sizes.bytes(sizes.keys, problem.width());
}

int64_t thread_bytes(const AttentionHeadsProblem& all) {
  const AttentionGradientProblem& problem = all.of_keys;
  const TileSizes sizes(problem);
  return operand_bytes(problem) +
         sizes.bytes((2 * problem.key_tiles + 1) * sizes.rows, sizes.keys) +
         sizes.bytes(sizes.rows + problem.length(), problem.depth()) +
         sizes.bytes(problem.length(), problem.width());
}

int team_for_heads(int threads, const AttentionGradientProblem& of_keys) {
  return static_cast<int>(std::min<int64_t>(team_for(threads, of_keys), of_keys.fold.kept.count));
}

}  // namespace

// A tile has all columns.
Tiling tiling(int /*threads*/, const AttentionGradientProblem& problem) {
  return {.rows = engine_of(problem) == Engine::kAmx ? 4 * kAmxBlock : kProductRows / 2,
          .keys = kProductKeys / 2,
          .columns = static_cast<int>(std::max<int64_t>({problem.depth(), problem.width(), 1})),
          .slots = 32,
          .takes_both = true};
}

std::size_t workspace_size(int threads, const AttentionGradientProblem& problem) {
  return team_bytes(threads, problem, thread_bytes(problem));
}

void run(int threads, const AttentionGradientProblem& problem, std::byte* workspace) {
  solve_work_tiles(threads, problem, workspace, thread_bytes(problem), SOFTFUSE_DISPATCH(solve));
}

bool prefers_heads(int threads, const AttentionHeadsProblem& all) {
  constexpr int64_t kMostThreadBytes = 32 << 20;
  const auto& [of_queries, of_keys, of_residues] = all;
  const bool are_whole = of_queries.fold.summed.count == 1 && of_queries.fold.parts == 1 &&
                         of_keys.fold.parts == 1 &&
                         (of_residues == nullptr || of_residues->fold.parts == 1);
  // It makes fewer products, but threads stand idle once the heads run out.
  const int64_t heads = of_keys.fold.kept.count;
  const int64_t products = of_residues != nullptr ? 9 : 7;
  return are_whole && thread_bytes(all) <= kMostThreadBytes &&
         6 * round_up(heads, team_for(threads, of_keys)) < products * heads;
}

std::size_t workspace_size(int threads, const AttentionHeadsProblem& all) {
  return team_for_heads(threads, all.of_keys) * thread_bytes(all) + kCacheLine;
}

void run(int threads, const AttentionHeadsProblem& all, std::byte* workspace) {
  const auto solve = SOFTFUSE_DISPATCH(solve_head);
  share_work_tiles(team_for_heads(threads, all.of_keys), all.of_keys.fold.kept.count, workspace,
                   thread_bytes(all),
                   [&](int64_t head, std::byte* scratch) { solve(all, head, scratch); });
}

}  // namespace softfuse::cpu
#endif
