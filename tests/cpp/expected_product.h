// softmax(scores) times v and its gradients, in double. Matrices are dense, row after row.
#pragma once

#include <cmath>
#include <numeric>

#include "arrays.h"

namespace softfuse::testing {

struct ExpectedProduct {
  Numbers out;
  Numbers of_scores;
  Numbers of_v;

  // With `n` keys. Every row sees one of them.
  ExpectedProduct(int64_t n, const Numbers& scores, const Numbers& v, const Numbers& upstream)
      : out(upstream.size()), of_scores(scores.size()), of_v(v.size()) {
    const int64_t m = std::ssize(scores) / n;
    const int64_t d = std::ssize(v) / n;
    Numbers weights(n);
    Numbers from(n);
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j < n; ++j) weights[j] = std::exp(scores[i * n + j]);
      const double sum = std::reduce(weights.begin(), weights.end());
      for (int64_t j = 0; j < n; ++j) {
        weights[j] /= sum;
        from[j] = 0;
        for (int64_t k = 0; k < d; ++k) {
          out[i * d + k] += weights[j] * v[j * d + k];
          of_v[j * d + k] += weights[j] * upstream[i * d + k];
          from[j] += upstream[i * d + k] * v[j * d + k];
        }
      }
      const double dot = std::inner_product(from.begin(), from.end(), weights.begin(), 0.0);
      for (int64_t j = 0; j < n; ++j) of_scores[i * n + j] = weights[j] * (from[j] - dot);
    }
  }
};

}  // namespace softfuse::testing
