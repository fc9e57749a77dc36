// The one way that the CPU backend uses threads.
#pragma once

#include <cstdint>

namespace softfuse::cpu {

// No more threads than `threads`, nor than `elements` of work can keep busy.
int useful_threads(int threads, std::int64_t elements);

void run_ranges(std::int64_t count, int threads, const void* body,
                void (*call)(const void* body, std::int64_t first, std::int64_t last, int thread));

// Splits [0, count) into one range per thread and calls `body(first, last, thread)`, which must not
// throw. `thread` is below `threads`.
template <class Body>
void parallel_for(std::int64_t count, int threads, const Body& body) {
  run_ranges(count, threads, &body,
             [](const void* erased, std::int64_t first, std::int64_t last, int thread) {
               (*static_cast<const Body*>(erased))(first, last, thread);
             });
}

}  // namespace softfuse::cpu
