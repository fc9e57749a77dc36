// What an operation's binding is made from.
//
// A binding is a struct that holds the C++ API's arguments for both passes. Its `declare(its)`
// names each of them once, and bindings/bind.h derives both the schema and the argument reader from
// that:
//
//   its.argument(name, target[, gradient])  `gradient` is written by the backward pass
//   its.result(name, target[, upstream])    `upstream` is read by the backward pass
//   its.backward_argument(name, target)
//   its.shard_argument(name, target)        only for a call on one rank's slice
//
// `gradient` and `upstream` are called "grad_" and then the name. Exported PyTorch programs refer
// to the arguments by name, and to the results by position.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "softfuse/softfuse.h"

namespace softfuse::bindings {

// A target whose C++ type does not tell its type in the schema, where "?" allows None.
template <class T>
struct As {
  std::string_view type;
  T& target;
};

// An argument that only decides which results there are, or their types.
struct ForResults {
  std::string_view type;
};

// One member of an optional struct, which is set if any member is given.
template <class Struct, class T>
struct Within {
  std::optional<Struct>& whole;
  T Struct::* member;
};

// In place of a gradient that is not computed.
struct NoGradient {};
inline constexpr struct {
  NoGradient mask;
  NoGradient temperature;
} kNoGradients;

// From a list of arrays, or from one array along its first axis.
template <class AnyView>
using Parts = std::vector<AnyView>;

void declare_masks_and_temperature(auto& its, ScoreOptions& score, auto& gradients) {
  its.argument("mask", As{"mask?", score.mask}, gradients.mask);
  its.argument("lengths", As{"integers?", score.lengths});
  its.argument("causal", score.causal);
  its.argument("window", score.window);
  its.argument("piece", score.piece);
  its.argument("temperature", score.temperature);
  its.argument("temperatures", As{"floats?", score.temperature}, gradients.temperature);
}

void declare_scores(auto& its, ScoreOptions& score, auto& gradients) {
  its.argument("scale", score.scale);
  its.argument("softcap", score.softcap);
  declare_masks_and_temperature(its, score, gradients);
}

void declare_dropout(auto& its, Dropout& dropout) {
  its.argument("dropout", dropout.rate);
  its.argument("seed", dropout.seed);
}

}  // namespace softfuse::bindings
