#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <exception>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace cwt::cpu {
namespace {

// GNU's, LLVM's and Intel's runtimes all export these three.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
  int (*thread_number)() = nullptr;
  int (*thread_count)() = nullptr;
} runtime;

std::atomic<bool> pool_started{false};

#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
void pause() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void pause() { asm volatile("yield"); }
#else
#error "The CPU kernels support x86-64 and aarch64."
#endif

struct Region {
  const std::function<void(int64_t)>& body;
  int64_t wanted, granted = 1;
  std::atomic_flag failed = {};
  std::exception_ptr failure = nullptr;

  // Gradients fade into denormals over long sequences, which many processors handle very slowly.
  void run(int64_t thread) {
    const uint64_t callers_mode = float_mode();
    set_float_mode(callers_mode | kFlushDenormals);
    try {
      body(thread);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
    set_float_mode(callers_mode);
  }
};

void enter_region(void* argument) {
  Region& region = *static_cast<Region*>(argument);
  const int64_t thread = runtime.thread_number(), count = runtime.thread_count();
  if (thread == 0) region.granted = count;
  if (count >= region.wanted && thread < region.wanted) region.run(thread);
}

// A forked child has none of the pool's threads, and GNU's runtime would wait for them for ever.
void leave_pool_behind() {
  if (pool_started) runtime = {};
}

}  // namespace

bool borrow_threads_of(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return false;
  const OpenMp found{reinterpret_cast<decltype(OpenMp::parallel)>(dlsym(handle, "GOMP_parallel")),
                     reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_thread_num")),
                     reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_num_threads"))};
  if (!found.parallel || !found.thread_number || !found.thread_count) return false;
  runtime = found;
  pthread_atfork(nullptr, nullptr, leave_pool_behind);
  return true;
}

int64_t run_together(int64_t wanted, int64_t pool, const std::function<void(int64_t)>& body) {
  Region region{body, wanted};
  if (wanted == 1) {
    region.run(0);
  } else if (runtime.parallel) {
    if (!pool_started) pool_started = true;
    // Asking for less than the whole pool would make the runtime end threads that torch needs next.
    runtime.parallel(enter_region, &region, pool, 0);
  }
  if (region.failure) std::rethrow_exception(region.failure);
  return region.granted;
}

void meet(Arrivals& own, std::span<const Arrivals> parties) {
  constexpr int kSpinsBeforeYielding = 1024;
  const int64_t meeting = own.count.load(std::memory_order_relaxed) + 1;
  own.count.store(meeting, std::memory_order_release);
  int64_t spins = 0;
  for (const Arrivals& party : parties) {
    while (party.count.load(std::memory_order_acquire) < meeting) {
      ++spins < kSpinsBeforeYielding ? pause() : std::this_thread::yield();
    }
  }
}

}  // namespace cwt::cpu
