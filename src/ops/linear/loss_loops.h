// Loops over the tiles of a linear loss. They are steps for Backend::perform(), and choose their
// tiles by the room that they are given.
#pragma once

#include "ops/linear/loss_tile.h"

namespace softfuse {

struct Attempt {
  double room = 0;  // In bytes, as TileCosts guesses them.
  bool corners_only = false;
};

// What a forward pass writes.
struct Measurement {
  const TokenResults& out;
  Progress progress;  // Of the whole call.
  Summation* sum;
};

// `whole` is the loss as the caller gave it.
void measure_tiles(const Backend& backend, Arena& arena, const LinearLoss& call, const Loss& whole,
                   const Measurement& results, const Attempt& attempt);

// Where the logits' gradient comes from: by default from the logits, made again.
struct GradientSource {
  LossUpstream upstream{};
  // The forward pass takes place in the same loop, on tiles of whole rows.
  const Measurement* measures = nullptr;
  std::optional<View> kept{};       // The loop writes it there, or with...
  const Factor* of_kept = nullptr;  // ...this, finds it there.
};

void differentiate_tiles(const Backend& backend, Arena& arena, const LinearLoss& call,
                         const GradientSource& source, const Gradients& gradients,
                         const Attempt& attempt);

}  // namespace softfuse
