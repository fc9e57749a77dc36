// What attention finds out before its products, so that they can skip tiles: the keys of each
// packed query, and the empty and full blocks of a mask.
#pragma once

#include <optional>

#include "core/attention/attention.h"
#include "core/attention/block_mask_map.h"
#include "ops/common/source_call.h"
#include "softfuse/attention.h"

namespace softfuse {

// Checks the offsets' shape.
int64_t sequences_between(const Checks& checks, std::string_view name, const ConstView& offsets);

class Structure {
 public:
  // Checks the offsets' shapes, and binds them.
  void bind_packing(SourceCall& source, const AttentionInputs& inputs,
                    const AttentionOptions& options, MatmulSource& problem, Packing& packing);

  // After the call has been laid out. `mask` has the axes of `grouped_shape`.
  void plan_blocks(const Checks& checks, const Dims& grouped_shape, const ConstView& mask);

  // For offsets in host memory.
  void check_offsets(const Checks& checks) const;

  void place(Arena& arena);
  void find(const Backend& backend, const MatmulSource& problem) const;

  // After place().
  void show_to(MatmulSource& problem) const;

 private:
  bool skips_blocks_ = true;
  Packing packing_;
  VisibleKeys visible_keys_;
  std::optional<BlockMaskMap> of_blocks_;
  BlockMask block_mask_;
};

}  // namespace softfuse
