// softmax(q times k transposed) times v, without an array of scores.
#pragma once

#include <optional>

#include "softfuse/export.h"
#include "softfuse/matmul.h"
#include "softfuse/runtime.h"
#include "softfuse/scores.h"
#include "softfuse/view.h"

namespace softfuse {

// The operands' leading axes broadcast, and a group of neighbouring query heads may share each key
// head. The scores are (..., heads, queries, keys). k and v share a type: q's, or a narrower one if
// q is not float64. With a narrower type, pages or scales, there is no backward pass.
struct AttentionInputs {
  ConstView q{};  // (..., heads, queries, size)
  ConstView k{};  // (..., key heads, keys, size)
  ConstView v{};  // (..., key heads, keys, value size)
  // (heads,): one more score in each row, which has no value and which no option changes.
  std::optional<ConstView> sinks{};
  // With these integers, k and v are (pages, key heads, page size, size), and q has four axes or is
  // packed.
  std::optional<ConstView> page_table{};   // (sequences, most pages)
  std::optional<ConstView> key_lengths{};  // (sequences,), which count the new tokens
  // What is stored in k and v is multiplied by these. An array broadcasts to (sequences, key
  // heads).
  NumberOrArray k_scale{};
  NumberOrArray v_scale{};
};

struct AttentionOptions {
  std::optional<double> scale{};  // Set this or `score.scale`. By default 1 / sqrt(size).
  ScoreOptions score{};
  Dropout dropout{};
  bool tf32 = false;  // As in MatmulOptions.
  // For sequences that are packed end to end: (sequences + 1,) integers, which say where each one's
  // queries begin and where the last one's end. A query sees only the keys of its own sequence.
  std::optional<ConstView> cu_seqlens{};
  std::optional<ConstView> cu_seqlens_k{};  // The same for the keys. By default, cu_seqlens.
  // A query's result has the same bits in any batch, and with any pages.
  bool batch_invariant = false;
};

// As in Gradients.
struct AttentionGradients {
  std::optional<View> q{};
  std::optional<View> k{};
  std::optional<View> v{};
  std::optional<View> sinks{};
  std::optional<View> mask{};
  std::optional<View> temperature{};
};

// `out` is (..., heads, queries, value size), of any type. On CUDA, the size of the workspace also
// depends on which arrays are aligned to 16 bytes, and on whether v is the first columns of k.
SOFTFUSE_API void attention(const AttentionInputs& inputs, const View& out,
                            const AttentionOptions& options = {}, const Context& context = {});
// Also gives the state, which counts the sinks, for merge_outputs or a backward pass.
SOFTFUSE_API void attention_and_state(const AttentionInputs& inputs, const PartView& result,
                                      const AttentionOptions& options = {},
                                      const Context& context = {});

// `upstream.out` has the type of q.
SOFTFUSE_API void attention_backward(const AttentionInputs& inputs, const ConstPartView& result,
                                     const PartUpstream& upstream,
                                     const AttentionGradients& gradients,
                                     const AttentionOptions& options = {},
                                     const Context& context = {});

}  // namespace softfuse
