// Both gradients of softmax_matmul, for matrices that would leave the tensor cores' tiles mostly
// empty. A block has all rows of a matrix and some of its keys, reads each operand once, and uses
// plain multiply-adds.
//
// A block that has whole rows takes their residues out itself. Otherwise each leaves its share of
// them, and a second kernel corrects the gradient of a in place.
#include "cuda/matmul/score_tile.cuh"

namespace softfuse::cuda {
namespace {

constexpr int kSide = SmallGradientTiles::kSide;
constexpr int kMostCorrectingThreads = 256;

struct SmallGradient : ValueGradientProblem {
  Matrix gradient_rows;  // a_gradient, as a fragment takes it.
  float* residues;       // For each row and tile of keys, if there are several.
  int lanes;             // That share a row of a tile.

  [[nodiscard]] __device__ __forceinline__ SourceRow<float> source_row(int64_t index) const {
    SourceRow<float> own = row<float>(index);
    own.scorer.softcap = 0;  // Known here, so that its code is left out.
    return own;
  }
};

// Says only how many slots there are, to arithmetic that needs no options.
template <int kSlots>
__device__ PlainFragment<kSlots, kSlots> slots_of(const MatmulSource& problem) {
  return {problem.entries, 0, 0, kSlots, kSlots};
}

// Calls `visit(slot, row, column)` for each place of a grid, and `then` for the same places after
// every kBatch. Neighbouring threads go along its rows.
template <int kBatch, class Visit, class Then>
__device__ __forceinline__ void share_out(int rows, unsigned columns, const Visit& visit,
                                          const Then& then) {
  // Exact for as many places as shared memory has.
  const unsigned inverse = 0x80000000U / columns + 1;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < rows * columns; first += kBatch * blockDim.x) {
    const auto for_each_place = [&](const auto& step) {
#pragma unroll
      for (int slot = 0; slot < kBatch; ++slot) {
        const unsigned at = first + slot * blockDim.x;
        const unsigned row = __umulhi(2 * at, inverse);
        if (at < rows * columns) step(slot, row, at - row * columns);
      }
    };
    for_each_place(visit);
    for_each_place(then);
  }
}

template <class Visit>
__device__ __forceinline__ void share_out(int rows, unsigned columns, const Visit& visit) {
  share_out<1>(
      rows, columns, [&](int /*slot*/, unsigned row, unsigned column) { visit(row, column); },
      [](auto... /*place*/) {});
}

template <class T>
__device__ T& element_of(const MatrixView& matrix, unsigned row, unsigned column) {
  return in_global_memory(
      reinterpret_cast<T*>(matrix.data))[row * matrix.row_step + column * matrix.column_step];
}

template <class T>
class Block {
 public:
  __device__ __forceinline__ Block(const SmallGradient& problem, int64_t matrix, Span keys)
      : problem_(problem),
        matrix_(matrix),
        first_key_(static_cast<int>(keys.first)),
        height_(static_cast<int>(problem.height())),
        length_(static_cast<int>(overlap(keys, {0, problem.length()}).size())),
        width_(static_cast<int>(problem.width())),
        tiles_(height_, length_, width_ * sizeof(T)) {}

  __device__ __forceinline__ void load() const {
    constexpr int kInFlight = 8;
    const Span keys{first_key_, first_key_ + length_};
    const Span seen = overlap(keys, keys_in_warp(problem_, matrix_, {0, height_}));
    stage(values(0), of_matrix(problem_.v).cut({keys.first, seen.last}, {0, width_}));
    stage(upstream(0), of_matrix(problem_.upstream));
    commit_staged();
    const MatrixView a = of_matrix(problem_.a).columns_from(first_key_, length_);
    T raw[kInFlight];
    share_out<kInFlight>(
        height_, length_,
        [&](int slot, unsigned row, unsigned key) { raw[slot] = element_of<T>(a, row, key); },
        [&](int slot, unsigned row, unsigned key) { weights(row)[key] = widen(raw[slot]); });
    await_staged();
  }

  // Upstream times v transposed.
  __device__ __forceinline__ void multiply() const {
    if (height_ * length_ <= kSide * static_cast<int>(blockDim.x)) {
      multiply_in_squares<1>();
    } else {
      multiply_in_squares<kSide>();
    }
  }

  // Turns the products into the gradient of a, and the raw values into probabilities.
  __device__ __forceinline__ void differentiate() const {
    using Keys = GlobalFragment<kSide, kSide, RowKind::kOneAxis>;
    const int lanes = problem_.lanes;
    const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
    const int own = static_cast<int>(threadIdx.x) >> (__ffs(lanes) - 1);
    if (all_in_warp(own >= height_)) return;
    // Lanes past the last row have no keys, but join the shuffles.
    const int length = own < height_ ? length_ : 0;
    const int row = min(own, height_ - 1);
    const int64_t index = matrix_ * height_ + row;
    const SourceRow<float> source = problem_.source_row(index);
    RowTerms<float> terms = problem_.terms<float>(index);
    // Calls `visit(first key, scores, products)`.
    const auto for_each_fragment = [&](const auto& visit) {
#pragma unroll 1
      for (int at = kSide * lane; at < length; at += kSide * lanes) {
        float scores[kSide];
        float gradients[kSide];
        load_aligned<kSide>(weights(row) + at, scores);
        load_aligned<kSide>(products(row) + at, gradients);
        visit(at, scores, gradients);
      }
    };

    // The residue is the sum of the gradients, without the state's share or any scale.
    const auto slots = slots_of<kSide>(problem_);
    const RowTerms<float> bare{terms.max, terms.inverse_sum, 0, terms.offset - terms.of_state};
    float residue = 0;
    for_each_fragment([&](int at, float* scores, float* gradients) {
      const Keys keys(problem_.entries, first_key_ + at, length - at);
      problem_.score(source, problem_.visible_part(source, keys), scores);
      store_aligned<kSide>(weights(row) + at, scores);
      problem_.differentiate<float>(GradientOf::kA, {}, bare, slots, scores, nullptr, gradients);
      residue += Keys::sum(gradients);
    });
    residue = LaneScope(lanes).sum(residue);
    if (problem_.key_tiles == 1) {
      terms.offset -= residue;
    } else if (lane == 0 && length > 0) {
      problem_.residues[index * problem_.key_tiles + first_key_ / problem_.tiling.keys] = residue;
    }

    for_each_fragment([&](int at, float* scores, float* gradients) {
      problem_.differentiate<float>(GradientOf::kA, source, terms, slots, scores, nullptr,
                                    gradients);
      problem_.exponentiate(index, terms, slots, scores);
      store_aligned<kSide>(weights(row) + at, scores);
      store_aligned<kSide>(products(row) + at, gradients);
    });
    if (length == 0 || !terms.is_silent()) return;
#pragma unroll 1
    for (int column = lane; column < width_; column += lanes) upstream(row)[column] = {};
  }

  __device__ __forceinline__ void write_score_gradient() const {
    const MatrixView target = of_matrix(problem_.a_gradient).columns_from(first_key_, length_);
    share_out(height_, length_, [&](unsigned row, unsigned key) {
      element_of<T>(target, row, key) = narrow<T>(products(row)[key]);
    });
  }

  // The probabilities transposed, times upstream.
  __device__ __forceinline__ void write_value_gradient(const MatrixView& target) const {
    share_out(tiles_.keys / kSide, width_ / kVector<T>, [&](int group, int vector) {
      const int key = group * kSide;
      const int column = vector * kVector<T>;
      float sums[kSide][kVector<T>] = {};
#pragma unroll sizeof(T)
      for (int row = 0; row < height_; ++row) {
        float left[kSide];
        float right[kVector<T>];
        load_aligned<kSide>(weights(row) + key, left);
        load_aligned<kVector<T>>(upstream(row) + column, right);
#pragma unroll
        for (int i = 0; i < kSide * kVector<T>; ++i) {
          float& sum = sums[i / kVector<T>][i % kVector<T>];
          sum = fmaf(left[i / kVector<T>], right[i % kVector<T>], sum);
        }
      }
      T* first = reinterpret_cast<T*>(target.data) + (key * target.row_step + column);
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        if (key + i < length_) store_vector(first + i * target.row_step, sums[i]);
      }
    });
  }

 private:
  [[nodiscard]] __device__ T* upstream(int row) const {
    return reinterpret_cast<T*>(dynamic_shared_memory() + row * tiles_.operand_bytes);
  }
  [[nodiscard]] __device__ T* values(int key) const { return upstream(tiles_.rows + key); }
  [[nodiscard]] __device__ float* products(int row) const {
    return reinterpret_cast<float*>(values(tiles_.keys)) + row * tiles_.pitch();
  }
  [[nodiscard]] __device__ float* weights(int row) const { return products(tiles_.rows + row); }

  [[nodiscard]] __device__ MatrixView of_matrix(const BatchedView& batched) const {
    return operand<T>(batched, problem_.batch, matrix_);
  }

  __device__ __forceinline__ void stage(T* target, const MatrixView& source) const {
    const int pitch = tiles_.operand_bytes / sizeof(T);
    const auto rows = static_cast<int>(source.rows);
    if (has_vectors<T>(source)) {
      share_out(rows, width_ / kVector<T>, [&](int row, int vector) {
        const int column = vector * kVector<T>;
        copy_vector(target + (row * pitch + column), &element_of<T>(source, row, column));
      });
    } else {
      share_out(rows, width_, [&](int row, int column) {
        target[row * pitch + column] = element_of<T>(source, row, column);
      });
    }
  }

  // A thread's keys lie far apart, so that its neighbours' do not meet in a bank.
  template <int kCount>
  __device__ __forceinline__ void multiply_in_squares() const {
    const int apart = ceil_div(length_, kCount);
    share_out(ceil_div(height_, kCount), apart, [&](int group, int key) {
      float sums[kCount][kCount] = {};
#pragma unroll sizeof(T) / 2
      for (int column = 0; column < width_; column += kVector<T>) {
        float right[kCount][kVector<T>];
#pragma unroll
        for (int j = 0; j < kCount; ++j)
          load_aligned<kVector<T>>(values(key + j * apart) + column, right[j]);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          float left[kVector<T>];
          load_aligned<kVector<T>>(upstream(group * kCount + i) + column, left);
#pragma unroll
          for (int j = 0; j < kCount * kVector<T>; ++j) {
            float& sum = sums[i][j % kCount];
            sum = fmaf(left[j / kCount], right[j % kCount][j / kCount], sum);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kCount * kCount; ++i)
        products(group * kCount + i / kCount)[key + i % kCount * apart] =
            sums[i / kCount][i % kCount];
    });
  }

  const SmallGradient& problem_;
  int64_t matrix_;
  int first_key_;
  int height_;
  int length_;
  int width_;
  SmallGradientTiles tiles_;
};

template <class T>
__global__ __launch_bounds__(kSmallGradientThreads, 3) void small_gradient_kernel(
    int64_t first_block, const __grid_constant__ SmallGradient problem) {
  int64_t kept = first_block + blockIdx.x;
  const Span keys = tile_span(take_digit(kept, problem.key_tiles), problem.tiling.keys);
  const Block<T> block(problem, problem.fold.matrix(kept, 0), keys);
  block.load();
  __syncthreads();
  block.multiply();
  __syncthreads();
  block.differentiate();
  __syncthreads();
  block.write_score_gradient();
  block.write_value_gradient(
      operand<T>(problem.fold.out, problem.fold.kept, kept).rows_from(keys.first, 1));
}

// Neighbouring lanes have neighbouring keys, since rows may start anywhere.
using SpreadKeys = GlobalFragment<kFragmentSize, 1, RowKind::kOneAxis>;

// A gradient is linear in its row's offset, so the correction is the gradient of that alone. Each
// of a row's blocks takes its fragments in turn.
__global__ __launch_bounds__(kMostCorrectingThreads) void residue_kernel(
    int64_t first_block, const __grid_constant__ SmallGradient problem, int blocks_per_row) {
  const auto threads = static_cast<int>(blockDim.x);
  const int64_t at_once = int64_t{threads} * SpreadKeys::kSize;
  int64_t index = first_block + blockIdx.x;
  const int64_t block = take_digit(index, blocks_per_row);
  await_previous_kernel();
  float residue = 0;
  for (int64_t tile = threadIdx.x; tile < problem.key_tiles; tile += threads)
    residue += problem.residues[index * problem.key_tiles + tile];
  RowTerms<float> terms = problem.terms<float>(index);
  terms.of_state = 0;
  terms.offset = -ColumnScope<float>(1).sum(residue);

  const SourceRow<float> source = problem.source_row(index);
  int64_t matrix = index;
  const int64_t row = take_digit(matrix, problem.height());
  const int64_t offset = offset_of(problem.batch, problem.a_gradient.strides, matrix) +
                         row * problem.a_gradient.first.row_step;
#pragma unroll 1
  for (int64_t first = block * at_once + threadIdx.x; first < problem.length();
       first += blocks_per_row * at_once) {
    const SpreadKeys keys(problem.entries, first, 0, static_cast<int>(problem.length() - first),
                          threads);
    float scores[SpreadKeys::kSize];
    float gradients[SpreadKeys::kSize];
    float corrections[SpreadKeys::kSize] = {};
    keys.load(problem.gradient_rows, offset, gradients);
    problem.read(source, keys, scores);
    problem.differentiate<float>(GradientOf::kA, source, terms,
                                 slots_of<SpreadKeys::kSize>(problem), scores, nullptr,
                                 corrections);
#pragma unroll
    for (int i = 0; i < SpreadKeys::kSize; ++i) gradients[i] += corrections[i];
    keys.store(problem.gradient_rows, offset, gradients);
  }
}

}  // namespace

void launch_small_matmul(const Queue& queue, const ValueGradientProblem& problem,
                         const MatmulPlan& plan, std::byte* workspace) {
  constexpr int kMostBlocksPerRow = 256;  // Each adds up all of the row's shares.
  const int lanes =
      std::min(power_of_two_above(plan.threads / problem.height() + 1) / 2, kWarpSize);
  const SmallGradient own{problem, problem.a_gradient.first.as_matrix(),
                          reinterpret_cast<float*>(workspace), lanes};
  const auto kernel = visit_narrow_dtype(
      plan.operands, []<class T>(T /*element*/) { return small_gradient_kernel<T>; });
  launch(
      kernel, queue,
      {.blocks = problem.work_tiles(), .threads = plan.threads, .shared_bytes = plan.shared_bytes},
      own);
  if (problem.key_tiles == 1) return;
  const int64_t fragments = ceil_div(problem.length(), SpreadKeys::kSize);
  const int threads = round_up(at_most(fragments, kMostCorrectingThreads), kWarpSize);
  const int blocks = at_most(ceil_div(fragments, threads), kMostBlocksPerRow);
  launch(residue_kernel, queue,
         {.blocks = problem.rows.count * blocks, .threads = threads, .dependent = true}, own,
         blocks);
}

}  // namespace softfuse::cuda
