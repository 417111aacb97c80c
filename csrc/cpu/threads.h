// Running on torch's OpenMP threads, whichever compiler built this.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "cpu/share.h"

namespace cwt::cpu {

// Finds the OpenMP runtime that an already loaded library uses. Without one, all runs on one
// thread.
bool borrow_threads_of(const std::string& library);

// Runs body(0) to body(wanted - 1) at the same time, on a pool of `pool` threads, with denormals
// flushed. Returns how many threads there were; if fewer than wanted, nothing has run. What a body
// throws is thrown again once all have ended.
int64_t run_together(int64_t wanted, int64_t pool, const std::function<void(int64_t)>& body);

// How many meetings of one kind a thread has come to. Each thread writes only its own count, so a
// meeting costs a single trip between cores.
struct alignas(2 * kCacheLine) Arrivals {
  std::atomic<int64_t> count{0};

  // For a thread that has failed, so that no other waits for it.
  void withdraw() { count = INT64_MAX; }
};

// Waits for all `parties`, spinning, since a wait is usually far shorter than a system call.
void meet(Arrivals& own, std::span<const Arrivals> parties);

}  // namespace cwt::cpu
