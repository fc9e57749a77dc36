// The part of a call that softmax_matmul and its backward pass share: a, v and their batch. The
// free functions serve attention too.
#pragma once

#include <span>

#include "core/matmul/gradient.h"
#include "ops/common/source_call.h"
#include "softfuse/matmul.h"

namespace softfuse {

// The view as the last two axes of a batched view whose strides are yet to be set.
BatchedView batched_view_of(const ConstView& view);

// What an array's matrices have a row for.
enum class Along : std::uint8_t { kRows, kKeys };

struct BatchedArray {
  BatchedView* batched;
  const ConstView* view;
  Along along = Along::kRows;
};

// A matrix of so few leaves much of a kernel's tile idle.
bool has_few_rows(const ConstView& matrices);

// Sets the batched views, the first of which is the scores'. If `joins`, matrices that share their
// keys may become one, which has fewer tiles of rows to fill.
Extent lay_out_batch(const Checks& checks, const Dims& score_shape,
                     std::span<const BatchedArray> arrays, bool joins);

// Checks a forward pass's results, and returns `out`.
const ConstView& bind_result(SourceCall& source, const Dims& out_shape, const View& out,
                             const StateView* state, MatmulProblem& problem);

// A backward pass's checked arrays of the result's shape.
struct Flows {
  const ConstView* out;
  const ConstView* upstream;
};

Flows bind_flows(SourceCall& source, const Dims& out_shape, const ConstPartView& result,
                 const PartUpstream& upstream, RowTermsMap& map);

void place_partials(Arena& arena, MatmulProblem& problem);
void place_terms(Arena& arena, RowTermsMap& map);

// Chooses the tiles and parts of a MatmulProblem that has been laid out.
template <class Problem>
void plan_product(const Backend& backend, Problem& problem) {
  const Scorer<double>& scorer = problem.wide_scorer;
  problem.plain_factor = static_cast<float>(scorer.scale * scorer.temperature_scale.inverse);
  problem.set_tiling(backend.tiling(problem));
  if (!problem.may_split()) return;
  Arena one_part;
  place_partials(one_part, problem);
  problem.parts =
      problem.tiling.parts_for(problem.work_tiles(), problem.key_tiles, one_part.used());
}

// Returns the backend's scratch memory.
template <class Problem>
std::byte* place_product(const Backend& backend, Arena& arena, Problem& problem) {
  auto* scratch = arena.take<std::byte>(backend.workspace_size(problem));
  if (problem.parts > 1) place_partials(arena, problem);
  return scratch;
}

class MatmulCall {
 public:
  MatmulCall(std::string_view operation, const ConstView& a, const ConstView& v,
             const MatmulOptions& options, MatmulSource& problem);

  [[nodiscard]] SourceCall& source() { return source_; }
  [[nodiscard]] const Checks& checks() const { return source_.checks(); }
  [[nodiscard]] const Dims& score_shape() const { return source_.x().shape; }
  [[nodiscard]] const Dims& out_shape() const { return out_shape_; }

  // Lays the problem out, with its arrays of the result's shape. `joins` is for lay_out_batch().
  void finish(std::initializer_list<BatchedArray> results, bool joins);

 private:
  MatmulSource& problem_;
  SourceCall source_;
  const ConstView& v_;
  Dims out_shape_;
};

}  // namespace softfuse
