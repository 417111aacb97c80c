// The entry points of one instruction set.
#include <optional>

#include "cpu/scratch.h"
#include "cpu/simd/backward.h"
#include "cpu/simd/forward.h"

namespace cwt::cpu::CWT_ISA {
namespace {

// One direction of a pass, with all the memory that it needs.
template <template <class> class Work, class T>
struct Direction {
  const typename Work<T>::Pass& pass;
  const Plan plan;
  const Scratch<T> scratch;
  std::vector<Arrivals> arrivals;

  Direction(const typename Work<T>::Pass& pass, int64_t direction, int64_t threads)
      : pass(pass),
        plan(pass.problem, direction, threads, Work<T>::packing(pass)),
        scratch(plan.partition.teams, Work<T>::weights_size(plan), Work<T>::team_size(pass, plan),
                Work<T>::frozen(pass, plan)),
        arrivals(2 * plan.partition.threads()) {}

  // Each thread makes its own worker, whose lists then never have to travel between cores.
  void run(int64_t thread) {
    try {
      Work<T>(pass, plan, thread, scratch, arrivals).run();
    } catch (...) {
      for (const int64_t own : {thread, plan.partition.threads() + thread})
        arrivals[own].withdraw();
      throw;
    }
  }
};

template <template <class> class Work, class T>
void run_directions(const typename Work<T>::Pass& pass, int64_t pool) {
  const int64_t directions = pass.problem.directions;
  for (int64_t done = 0, threads = pool; done < directions;) {
    Direction<Work, T> first(pass, done, threads);
    const int64_t each = first.plan.partition.threads();
    // A batch too small to occupy the threads leaves some for the other direction.
    std::optional<Direction<Work, T>> second;
    if (done + 1 < directions && pass.has_separate_directions() &&
        first.plan.partition.repays_a_thread && 2 * each <= threads) {
      second.emplace(pass, done + 1, threads);
    }
    const int64_t count = second ? 2 : 1;
    const int64_t granted = run_together(count * each, pool, [&](int64_t thread) {
      (thread < each ? first : *second).run(thread % each);
    });
    // The runtime may grant fewer threads than asked for; then plan again for those.
    if (granted < count * each) {
      threads = granted;
    } else {
      done += count;
    }
  }
}

template <template <class> class Work, class Pass>
void run(const Pass& pass, int64_t threads) {
  if (pass.problem.input.dtype != Dtype::kFloat64) {
    run_directions<Work, float>(pass, threads);
  } else {
    run_directions<Work, double>(pass, threads);
  }
}

}  // namespace

void forward(const ForwardPass& pass, int64_t threads) { run<Forward>(pass, threads); }
void backward(const BackwardPass& pass, int64_t threads) { run<Backward>(pass, threads); }

std::vector<std::string> products(bool spare_adders) {
  std::vector<std::string> names{ForBfloat16::kName};
  for (const Precision precision : {Precision::kFloat32, Precision::kBfloat16, Precision::kInt8}) {
    names.push_back(Exact<float>::kName);
    with_narrow_format<float>(frozen_packing<float>(precision, spare_adders), [&]<class F>(F) {
      names.back() = std::string(kCrossed<F> ? "Winograd " : "") + F::kName;
    });
  }
  if (ForBfloat16::kGroup < ForFrozen16::kGroup) names[0] += " and " + names[2];
  return names;
}

}  // namespace cwt::cpu::CWT_ISA
