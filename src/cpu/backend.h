// What ops/ sees of the CPU backend. Needs no Highway headers.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps.h"

namespace softfuse::cpu {

int default_threads();
void set_default_threads(int threads);

std::vector<std::string> instruction_sets();
std::string_view instruction_set();
void cap_instruction_set(std::string_view name);

std::size_t workspace_size(int threads, const RowProblem& problem);
std::string_view kernel_name(int threads, const RowProblem& problem);
void run(int threads, const RowProblem& problem, std::byte* workspace);

std::size_t workspace_size(int threads, const TopKProblem& problem);
void run(int threads, const TopKProblem& problem, std::byte* workspace);

// The steps of core/topk/ranked.h.
template <class Step>
void run_on_chunks(int threads, const Step& step);
template <class Step>
void run_on_rows(int threads, const Step& step);

Tiling tiling(int threads, const MatmulSource& problem);
Tiling tiling(int threads, const ValueGradientProblem& problem);
std::size_t workspace_size(int threads, const MatmulProblem& problem);
void run(int threads, const MatmulProblem& problem, std::byte* workspace);
std::size_t workspace_size(int threads, const ScoreGradientProblem& problem);
void run(int threads, const ScoreGradientProblem& problem, std::byte* workspace);
std::size_t workspace_size(int threads, const ValueGradientProblem& problem);
void run(int threads, const ValueGradientProblem& problem, std::byte* workspace);

Tiling tiling(int threads, const AttentionProblem& problem);
std::size_t workspace_size(int threads, const AttentionProblem& problem);
void run(int threads, const AttentionProblem& problem, std::byte* workspace);
std::size_t workspace_size(int threads, const PagedProblem& problem);
void run(int threads, const PagedProblem& problem, std::byte* workspace);
Tiling tiling(int threads, const AttentionGradientProblem& problem);
std::size_t workspace_size(int threads, const AttentionGradientProblem& problem);
void run(int threads, const AttentionGradientProblem& problem, std::byte* workspace);

// Mainloops that one thread can run as one, for a key head and its query heads.
struct AttentionHeadsProblem {
  const AttentionGradientProblem& of_queries;
  const AttentionGradientProblem& of_keys;      // And of the values.
  const AttentionGradientProblem* of_residues;  // If set, it takes them out of the rows' terms.
};
bool prefers_heads(int threads, const AttentionHeadsProblem& all);
std::size_t workspace_size(int threads, const AttentionHeadsProblem& all);
void run(int threads, const AttentionHeadsProblem& all, std::byte* workspace);

// Its tiles are copied in any case.
inline bool prefers_copy(int /*threads*/, const MatrixView& /*factor*/, int64_t /*uses*/) {
  return false;
}
Tiling tiling(int threads, const LinearProblem& problem);
std::size_t workspace_size(int threads, const LinearProblem& problem);
void run(int threads, const LinearProblem& problem, std::byte* workspace);
Tiling tiling(int threads, const LinearTopKProblem& problem);
std::size_t workspace_size(int threads, const LinearTopKProblem& problem);
void run(int threads, const LinearTopKProblem& problem, std::byte* workspace);
Tiling tiling(int threads, const ProductProblem& problem);
std::size_t workspace_size(int threads, const ProductProblem& problem);
void run(int threads, const ProductProblem& problem, std::byte* workspace);
bool fuses_loss(const ScoreSource& source, const Targets& targets, const Logits& logits);
Tiling tiling(int threads, const LinearLossProblem& problem);
std::size_t workspace_size(int threads, const LinearLossProblem& problem);
void run(int threads, const LinearLossProblem& problem, std::byte* workspace);
Tiling tiling(int threads, const LinearGradientProblem& problem);
std::size_t workspace_size(int threads, const LinearGradientProblem& problem);
void run(int threads, const LinearGradientProblem& problem, std::byte* workspace);

MapShape map_shape(int threads);
template <class Map>
void run_map(int threads, const Map& map);

// The entries in a chunk of a row reduction.
int64_t chunk_length(int threads, const ScoreSource& problem);
template <class Problem>
void reduce_rows(int threads, const Problem& problem, Pass pass);

}  // namespace softfuse::cpu
