#include "ops/attention/structure.h"

#include "ops/matmul/call.h"

namespace softfuse {
namespace {

Offsets offsets_of(SourceCall& source, std::string_view name, const ConstView& given,
                   int64_t tokens) {
  const ConstView& view = source.input(name, given, Kind::kInteger);
  Operand array = operand_of(view);
  array.strides.step[0] = view.strides[0];
  return {.array = array,
          .count = sequences_between(source.checks(), name, view) + 1,
          .tokens = tokens};
}

void check_values(const Checks& checks, std::string_view name, const Offsets& offsets,
                  std::string_view tokens) {
  for (int64_t i = 0; i < offsets.count; ++i) {
    if (offsets[i] < 0 || offsets[i] > offsets.tokens) {
      checks.fail(name, " holds ", offsets[i], "; expected 0 to ", offsets.tokens,
                  ", the number of ", tokens);
    }
    if (i > 0 && offsets[i] < offsets[i - 1]) {
      checks.fail(name, " holds ", offsets[i], " after ", offsets[i - 1],
                  "; expected offsets that never decrease");
    }
  }
}

}  // namespace

int64_t sequences_between(const Checks& checks, std::string_view name, const ConstView& offsets) {
  if (offsets.shape.size() != 1 || offsets.shape[0] == 0)
    checks.fail(name, " has shape ", offsets.shape, "; expected (sequences + 1,)");
  return offsets.shape[0] - 1;
}

void Structure::bind_packing(SourceCall& source, const AttentionInputs& inputs,
                             const AttentionOptions& options, MatmulSource& problem,
                             Packing& packing) {
  const Checks& checks = source.checks();
  // Where the blocks lie, and whether there are any, depends on the batch.
  skips_blocks_ = !options.batch_invariant;
  if (!options.cu_seqlens) {
    if (options.cu_seqlens_k) checks.fail("cu_seqlens_k is given without cu_seqlens");
    return;
  }
  const Dims& shape = source.x().shape;
  for (std::size_t axis = 0; axis + 3 < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    checks.fail("cu_seqlens is given for scores of shape ", shape,
                "; expected (heads, tokens, size) operands, with any leading axes of size 1");
  }
  Masking& masking = problem.masking;
  if (options.cu_seqlens_k && masking.banded && options.score.causal <= Causal::kSquare) {
    checks.fail(options.score.causal == Causal::kNone ? "window" : "causal",
                R"( is given with cu_seqlens_k; expected causal="upper_left" or "lower_right")");
  }
  const int64_t queries = shape[shape.size() - 2];
  packing.queries = packing.keys = offsets_of(source, "cu_seqlens", *options.cu_seqlens, queries);
  packing.keys.tokens = masking.total;
  if (options.cu_seqlens_k) {
    packing.keys = offsets_of(source, "cu_seqlens_k", *options.cu_seqlens_k, masking.total);
    checks.shape("cu_seqlens_k", *options.cu_seqlens_k, options.cu_seqlens->shape);
  }
  if (inputs.key_lengths) {
    checks.shape("key_lengths", *inputs.key_lengths, {packing.sequences()});
    const ConstView& lengths = source.input("key_lengths", *inputs.key_lengths, Kind::kInteger);
    packing.key_lengths = operand_of(lengths);
    packing.key_lengths.strides.step[0] = lengths.strides[0];
  }
  packing_ = packing;
  // The heads share their spans, unless `lengths` may set them apart.
  visible_keys_.count =
      options.score.lengths ? element_count(source.layout().row_shape()) : queries;
  masking.given = masking.banded = true;
}

void Structure::plan_blocks(const Checks& checks, const Dims& grouped_shape,
                            const ConstView& mask) {
  // With less, there is little to skip, and the products read the mask only once.
  constexpr int64_t kFewest = 2 * BlockMask::kSide;
  const std::size_t rank = grouped_shape.size();
  if (!skips_blocks_ || grouped_shape[rank - 2] < kFewest || grouped_shape[rank - 1] <= kFewest ||
      element_count(grouped_shape) == 0) {
    return;
  }
  ConstView distinct = mask;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (mask.strides[axis] == 0) distinct.shape[axis] = 1;
  }
  BlockMaskMap& map = of_blocks_.emplace(BlockMaskMap{.mask = batched_view_of(distinct)});
  Dims blocks = distinct.shape;
  block_mask_.rows = blocks[rank - 2] = map.rows();
  block_mask_.columns = blocks[rank - 1] = map.columns();
  const Dims steps = dense_strides(blocks);

  AxisList own(1, Order::kLogical);
  AxisList all(1, Order::kLogical);
  for (std::size_t axis = 0; axis + 2 < rank; ++axis) {
    own.add(blocks[axis], {mask.strides[axis]});
    all.add(grouped_shape[axis], {blocks[axis] == 1 ? 0 : steps[axis]});
  }
  map.matrices = checked_extent(checks, "mask has", own);
  map.mask.strides = own.strides(0);
  block_mask_.batch = checked_extent(checks, "mask has", all);
  block_mask_.strides = all.strides(0);
}

void Structure::check_offsets(const Checks& checks) const {
  const bool are_shared = packing_.keys.array.data == packing_.queries.array.data;
  check_values(checks, "cu_seqlens", packing_.queries, "queries");
  if (packing_.key_lengths.present()) return;
  check_values(checks, are_shared ? "cu_seqlens" : "cu_seqlens_k", packing_.keys, "keys");
}

void Structure::place(Arena& arena) {
  if (packing_.present()) visible_keys_.spans = arena.take<Span>(visible_keys_.count);
  if (of_blocks_) {
    block_mask_.flags = of_blocks_->flags = arena.take<std::uint8_t>(of_blocks_->blocks());
  }
}

void Structure::find(const Backend& backend, const MatmulSource& problem) const {
  if (packing_.present() && problem.rows.count > 0) {
    backend.run_map(
        VisibleKeysMap{packing_, problem.masking, problem.rows, problem.length(), visible_keys_});
  }
  if (of_blocks_) backend.run_map(*of_blocks_);
}

void Structure::show_to(MatmulSource& problem) const {
  problem.visible_keys = visible_keys_;
  problem.block_mask = block_mask_;
}

}  // namespace softfuse
