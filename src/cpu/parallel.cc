#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

#include "cpu/backend.h"

namespace softfuse::cpu {
namespace {

// Whether this process was forked before the library was loaded: Linux marks one that has not
// called exec since.
bool forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> line;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

bool watch_forks() noexcept;
std::atomic<bool> is_forked_child = watch_forks();

bool watch_forks() noexcept {
  pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
  return forked_before_loading();
}

std::atomic<int> chosen_threads = 0;

}  // namespace

int default_threads() {
  const int chosen = chosen_threads.load(std::memory_order_relaxed);
  return chosen > 0 ? chosen : omp_get_max_threads();
}

void set_default_threads(int threads) { chosen_threads = threads; }

int useful_threads(int threads, std::int64_t elements) {
  constexpr std::int64_t kElementsPerThread = 16384;  // Several times the cost of waking one.
  constexpr int kMostThreads = 1024;                  // OpenMP aborts if it cannot start a team.
  return static_cast<int>(
      std::clamp<std::int64_t>(elements / kElementsPerThread, 1, std::min(threads, kMostThreads)));
}

void run_ranges(std::int64_t count, int threads, const void* body,
                void (*call)(const void*, std::int64_t, std::int64_t, int)) {
  threads = static_cast<int>(std::min<std::int64_t>(threads, count));
  if (threads <= 1) {
    call(body, 0, count, 0);
    return;
  }
  const auto run_team = [&] {
#pragma omp parallel num_threads(threads)
    {
      const int thread = omp_get_thread_num();
      const int team = omp_get_num_threads();
      const auto start = [&](int of) {
        return count / team * of + std::min<std::int64_t>(of, count % team);
      };
      call(body, start(thread), start(thread + 1), thread);
    }
  };
  // After a fork, libgomp waits for the parent's workers for ever. Its pools belong to the thread
  // that opened them, so a new thread gets a working one.
  if (is_forked_child.load(std::memory_order_relaxed)) {
    std::thread(run_team).join();
  } else {
    run_team();
  }
}

}  // namespace softfuse::cpu
