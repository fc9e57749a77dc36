// The binding of attention.
#pragma once

#include "ops/matmul/bindings.h"

namespace softfuse::bindings {

struct Attention : Part {
  AttentionInputs inputs;
  AttentionOptions options;
  AttentionGradients gradients;

  void declare(auto& its) {
    its.argument("x", inputs.q, gradients.q);
    its.argument("k", As{"cache", inputs.k}, gradients.k);
    its.argument("v", As{"cache", inputs.v}, gradients.v);
    its.argument("sinks", inputs.sinks, gradients.sinks);
    its.argument("return_state", ForResults{"bool"});
    its.argument("tf32", options.tf32);
    declare_dropout(its, options.dropout);
    its.argument("own_scale", options.scale);  // Unlike the others' scale, it has no default of 1.
    its.argument("softcap", options.score.softcap);
    declare_masks_and_temperature(its, options.score, gradients);
    its.argument("cu_seqlens", As{"integers?", options.cu_seqlens});
    its.argument("cu_seqlens_k", As{"integers?", options.cu_seqlens_k});
    its.argument("page_table", As{"integers?", inputs.page_table});
    its.argument("key_lengths", As{"integers?", inputs.key_lengths});
    its.argument("k_scale", inputs.k_scale);
    its.argument("k_scales", As{"floats?", inputs.k_scale});
    its.argument("v_scale", inputs.v_scale);
    its.argument("v_scales", As{"floats?", inputs.v_scale});
    its.argument("batch_invariant", options.batch_invariant);
    declare_results(its);
  }
  void forward(const Context& context) const {
    if (state) {
      attention_and_state(inputs, with_state(), options, context);
    } else {
      attention(inputs, out, options, context);
    }
  }
  void backward(const Context& context) const {
    attention_backward(inputs, with_state(), upstream, gradients, options, context);
  }
};

}  // namespace softfuse::bindings
