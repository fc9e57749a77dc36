#include "ops/matmul/folded_product.h"

#include "ops/matmul/call.h"

namespace softfuse {

ConstView with_rank(const ConstView& view, std::size_t rank) {
  ConstView result{.data = view.data, .dtype = view.dtype, .device = view.device};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    result.shape.push_back(broadcast_size(view, axis, rank));
    result.strides.push_back(broadcast_stride(view, axis, rank));
  }
  return result;
}

ConstView as_column(const ConstView& per_row) {
  ConstView result = with_rank(per_row, per_row.shape.size());
  result.shape.push_back(1);
  result.strides.push_back(0);
  return result;
}

// 16-bit steps round as much themselves, which evens out over many rows.
bool needs_residues(const MatmulSource& problem) {
  constexpr int64_t kManyRows = 256;
  const int64_t rows = problem.rows.count;
  return rows > 0 && (size_of(problem.x.dtype) > 2 || rows < kManyRows);
}

ConstView residue_column(const double* residues, const Dims& score_shape) {
  ConstView column{.data = residues, .dtype = DType::kFloat64, .shape = score_shape};
  column.shape[column.shape.size() - 1] = 1;
  column.strides = dense_strides(column.shape);
  return column;
}

FoldedGradient::FoldedGradient(const Checks& checks, const Dims& score_shape,
                               const ConstView& gradient, int64_t height, int64_t width,
                               bool is_wanted)
    : checks_(checks),
      score_shape_(score_shape),
      gradient_(gradient),
      height_(height),
      width_(width) {
  fold_.is_wanted = is_wanted;
  lay_out(gradient);
}

int64_t FoldedGradient::part_bytes() const {
  return fold_.kept.count * height_ * width_ * int64_t{sizeof(double)};
}

void FoldedGradient::split(int64_t parts) {
  fold_.parts = parts;
  if (!fold_.is_wanted) return;
  if (parts == 1 && height_ == fold_.out.first.rows && width_ == fold_.out.first.columns) return;

  ConstView terms{.dtype = DType::kFloat64, .shape = gradient_.shape};
  const std::size_t rank = terms.shape.size();
  terms.shape[rank - 2] = height_;
  terms.shape[rank - 1] = width_;
  terms.strides = dense_strides(terms.shape);
  for (std::size_t axis = 0; axis < rank; ++axis) terms.strides[axis] *= parts;
  lay_out(terms);
  terms.shape.push_back(parts);
  sum_.emplace(checks_, terms.shape, gradient_);
}

void FoldedGradient::place(Arena& arena) {
  if (!sum_) return;
  sum_->place(arena);
  fold_.out.first.data = reinterpret_cast<std::byte*>(sum_->terms());
}

void FoldedGradient::finish(const Backend& backend) const {
  if (sum_) sum_->run(backend);
}

void FoldedGradient::lay_out(const ConstView& target) {
  const Dims batch(std::span(score_shape_.begin(), score_shape_.size() - 2));
  const Dims steps = dense_strides(batch);
  AxisList kept(2, Order::kLogical);
  AxisList summed(1, Order::kLogical);
  for (std::size_t axis = 0; axis < batch.size(); ++axis) {
    (target.shape[axis] == 1 ? summed : kept).add(batch[axis], {steps[axis], target.strides[axis]});
  }
  fold_.kept = checked_extent(checks_, "a gradient has", kept);
  fold_.summed = checked_extent(checks_, "a gradient is summed along", summed);
  fold_.kept_batch = kept.strides(0);
  fold_.summed_batch = summed.strides(0);
  fold_.out = batched_view_of(target);
  fold_.out.strides = kept.strides(1);
}

}  // namespace softfuse
