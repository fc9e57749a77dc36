// The part of a call that every operation over rows shares: x, its axes and the score options.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/problems.h"
#include "ops/common/backend.h"
#include "ops/common/checks.h"
#include "ops/common/row_layout.h"
#include "ops/common/scores.h"
#include "softfuse/scores.h"

namespace softfuse {

// Where a tile lies among the queries of a call that has been checked as a whole.
struct TileOrigin {
  int64_t first_query = 0;
  int64_t queries = 0;

  static TileOrigin of_whole(const Dims& shape) {
    return {.queries = shape.size() < 2 ? 0 : shape[shape.size() - 2]};
  }
};

// Checks each array as it is bound to an operand of the problem. Inputs come first, so that every
// output is known to overlap none of them, nor another output.
class SourceCall {
 public:
  SourceCall(std::string_view operation, std::string_view x_name, const ConstView& x,
             const Axes& dim, const ScoreOptions& score, ScoreSource& problem,
             const std::optional<TileOrigin>& tile = {});
  SourceCall(const SourceCall&) = delete;
  SourceCall& operator=(const SourceCall&) = delete;

  [[nodiscard]] const Checks& checks() const { return checks_; }
  [[nodiscard]] const ConstView& x() const { return arrays_[0].view; }
  [[nodiscard]] const ScoreOptions& score() const { return score_; }
  [[nodiscard]] RowLayout& layout() { return layout_; }
  [[nodiscard]] const RowLayout& layout() const { return layout_; }

  // Checked views, which live as long as the call.
  const ConstView& input(std::string_view name, const ConstView& view, Kind kind = Kind::kFloat);
  const ConstView& output(std::string_view name, const View& view, Kind kind = Kind::kFloat);
  // An output that may also be x itself.
  const ConstView& output_or_x(std::string_view name, const View& view);

  // The last of them may be float64 without making the arithmetic so.
  void keep_narrow() { arrays_[count_ - 1].may_widen = false; }

  const ConstView& bind_per_row(Operand& operand, std::string_view name, const ConstView& view,
                                Kind kind = Kind::kFloat);
  void bind_state(StateOperand& operand, const ConstStateView& state);
  // An output of type reduced_dtype(x), without the reduced axes or with them of size 1.
  void bind_reduction(Operand& operand, std::string_view name, const View& view);
  void bind_dropout(const Dropout& dropout);

  // A backward pass that makes the scores again has to name its forward pass's use.
  void set_use(ScoreUse use) { use_ = use; }

  // Lays the problem out, and picks its arithmetic. `wide_result` has the scores made in float64.
  void finish(Order rows, bool wide_result = false);

  // After finish(). Finds bad values in host arrays, unless the call is only a query.
  Backend& start(const Context& context);
  [[nodiscard]] bool reads_host_arrays() const;

 private:
  struct Array {
    Array() {}  // NOLINT(modernize-use-equals-default): a defaulted one would zero the view.

    std::string_view name;
    bool may_widen = true;
    union {
      ConstView view;
    };
  };

  const ConstView& keep(std::string_view name, const ConstView& view);
  void bind_masking();
  void set_band();

  Checks checks_;
  const ScoreOptions& score_;
  ScoreSource& problem_;
  std::optional<TileOrigin> tile_;
  ScoreUse use_;
  std::size_t count_ = 0;
  std::array<Array, AxisList::kMostArrays> arrays_;
  RowLayout layout_;
  const ConstView* temperature_ = nullptr;
  std::optional<Backend> backend_;
};

}  // namespace softfuse
