// What ops/ sees of the CPU backend. Needs no Highway headers.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/problems.h"

namespace softfuse::cpu {

int default_threads();
void set_default_threads(int threads);

std::vector<std::string> instruction_sets();
std::string_view instruction_set();
void cap_instruction_set(std::string_view name);

std::size_t workspace_size(const RowProblem& problem, int threads);
std::string_view kernel_name(const RowProblem& problem, int threads);
void run(const RowProblem& problem, int threads, std::byte* workspace);
void run(const MergeProblem& problem, int threads);

}  // namespace softfuse::cpu
