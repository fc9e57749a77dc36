// What ops/ sees of the CUDA backend. Needs no CUDA headers.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps.h"
#include "cuda/common/limits.h"
#include "softfuse/runtime.h"

namespace softfuse::cuda {

// Whether Hopper's kernels are linked. Without them, no plan names one.
inline constexpr bool kWithHopper = SOFTFUSE_WITH_HOPPER != 0;

std::vector<CudaDevice> devices();

// Nothing if softfuse can run on the device.
std::optional<std::string> why_unusable(int device);

// A stream on a usable device, which is the current device while the queue lives.
class Queue {
 public:
  Queue(int device, void* stream);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  [[nodiscard]] void* stream() const { return stream_; }
  [[nodiscard]] const DeviceLimits& limits() const { return limits_; }

  // Stream-ordered memory, freed with the queue. At most one call.
  std::byte* allocate(std::size_t bytes);

 private:
  int device_;
  int previous_device_ = 0;
  void* stream_;
  DeviceLimits limits_;
  void* memory_ = nullptr;
};

std::size_t workspace_size(const Queue& queue, const RowProblem& problem);
std::string_view kernel_name(const Queue& queue, const RowProblem& problem);
void run(const Queue& queue, const RowProblem& problem, std::byte* workspace);

std::size_t workspace_size(const Queue& queue, const TopKProblem& problem);
void run(const Queue& queue, const TopKProblem& problem, std::byte* workspace);

// The steps of core/topk/ranked.h.
template <class Step>
void run_on_chunks(const Queue& queue, const Step& step);
template <class Step>
void run_on_rows(const Queue& queue, const Step& step);

std::size_t workspace_size(const Queue& queue, const MatmulProblem& problem);
std::size_t workspace_size(const Queue& queue, const ValueGradientProblem& problem);
// The other backward passes keep their tiles on chip.
inline std::size_t workspace_size(const Queue& /*queue*/, const MatmulSource& /*problem*/) {
  return 0;
}
Tiling tiling(const Queue& queue, const MatmulProblem& problem);
void run(const Queue& queue, const MatmulProblem& problem, std::byte* workspace);
Tiling tiling(const Queue& queue, const ScoreGradientProblem& problem);
void run(const Queue& queue, const ScoreGradientProblem& problem, std::byte* workspace);
Tiling tiling(const Queue& queue, const ValueGradientProblem& problem);
void run(const Queue& queue, const ValueGradientProblem& problem, std::byte* workspace);

Tiling tiling(const Queue& queue, const AttentionProblem& problem);
std::size_t workspace_size(const Queue& queue, const AttentionProblem& problem);
void run(const Queue& queue, const AttentionProblem& problem, std::byte* workspace);
Tiling tiling(const Queue& queue, const PagedProblem& problem);
std::size_t workspace_size(const Queue& queue, const PagedProblem& problem);
void run(const Queue& queue, const PagedProblem& problem, std::byte* workspace);
Tiling tiling(const Queue& queue, const AttentionGradientProblem& problem);
std::size_t workspace_size(const Queue& queue, const AttentionGradientProblem& problem);
void run(const Queue& queue, const AttentionGradientProblem& problem, std::byte* workspace);

// Whether an aligned copy pays for an operand of a product, each of whose elements has so many
// uses.
bool prefers_copy(const Queue& queue, const MatrixView& factor, int64_t uses);
// The same for a transposed x, and a copy that has contiguous rows.
bool prefers_rows(const Queue& queue, const MatrixView& x, int64_t uses);
// Whether the fused kernel reads the problem's transposed x as fast as it would such a copy.
bool reads_transposed_x(const Queue& queue, const LinearProblem& problem);
// Whether a plain product into scratch memory, and a row operation on that, beat the fused kernel.
bool prefers_logits(const Queue& queue, const LinearProblem& problem);
bool prefers_logits(const Queue& queue, const LinearTopKProblem& problem);
Tiling tiling(const Queue& queue, const LinearProblem& problem);
std::size_t workspace_size(const Queue& queue, const LinearProblem& problem);
void run(const Queue& queue, const LinearProblem& problem, std::byte* workspace);
Tiling tiling(const Queue& queue, const LinearTopKProblem& problem);
std::size_t workspace_size(const Queue& queue, const LinearTopKProblem& problem);
void run(const Queue& queue, const LinearTopKProblem& problem, std::byte* workspace);
Tiling tiling(const Queue& queue, const ProductProblem& problem);
std::size_t workspace_size(const Queue& queue, const ProductProblem& problem);
void run(const Queue& queue, const ProductProblem& problem, std::byte* workspace);

// Whether a loss of these logits, and its gradient, have kernels that keep the logits on chip.
bool fuses_loss(const Queue& queue, const ScoreSource& source, const Targets& targets,
                const Logits& logits);
Tiling tiling(const Queue& queue, const LinearLossProblem& problem);
void run(const Queue& queue, const LinearLossProblem& problem);
Tiling tiling(const Queue& queue, const LinearGradientProblem& problem);
void run(const Queue& queue, const LinearGradientProblem& problem);

// Whether a kernel can summarise these logits, and draw within their chunks, on chip.
bool fuses_draw(const Queue& queue, const LinearSampleProblem& problem);
Tiling tiling(const Queue& queue, const LinearSampleProblem& problem);
void run(const Queue& queue, const LinearSampleProblem& problem);

MapShape map_shape(const Queue& queue);
template <class Map>
void run_map(const Queue& queue, const Map& map);

// Whether a row reduction of Pass::kWhole can stand for a map that finds a few numbers for each
// row. For short rows, those would be most of the traffic.
bool absorbs_map(const Queue& queue, const LossProblem& problem);
bool absorbs_map(const Queue& queue, const GradientProblem& problem);
bool absorbs_map(const Queue& queue, const DivergenceProblem& problem);
// The entries in a chunk of a row reduction.
int64_t chunk_length(const Queue& queue, const LossProblem& problem);
int64_t chunk_length(const Queue& queue, const GradientProblem& problem);
int64_t chunk_length(const Queue& queue, const DivergenceProblem& problem);
void reduce_rows(const Queue& queue, const DivergenceProblem& problem, Pass pass);
void reduce_rows(const Queue& queue, const LossProblem& problem, Pass pass);
void reduce_rows(const Queue& queue, const GradientProblem& problem, Pass pass);

}  // namespace softfuse::cuda
