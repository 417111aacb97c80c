#include "cpu/dispatch.h"

#include <atomic>

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace cwt::cpu {

#define CWT_DECLARE_KERNELS(set)                       \
  namespace set {                                      \
  void forward(const ForwardPass&, int64_t threads);   \
  void backward(const BackwardPass&, int64_t threads); \
  std::vector<std::string> products(bool);             \
  }
CWT_DECLARE_KERNELS(avx512_bf16)
CWT_DECLARE_KERNELS(avx512)
CWT_DECLARE_KERNELS(avx2)
CWT_DECLARE_KERNELS(neon_bf16)
CWT_DECLARE_KERNELS(baseline)

namespace {

constexpr int64_t kMostThreads = 4096;

struct Kernels {
  const char* name;
  bool supported = false;
  void (*forward)(const ForwardPass&, int64_t) = nullptr;
  void (*backward)(const BackwardPass&, int64_t) = nullptr;
  std::vector<std::string> (*products)(bool) = nullptr;
  bool spare_adders = false;
};

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512bf16");
}

// No earlier processor of AMD's has that instruction.
bool is_zen5() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect"); }
#endif

// Every name is a valid limit on every processor.
const Kernels kWidestFirst[] = {
#ifdef __x86_64__
    {"avx512_zen5", has_avx512_bf16() && is_zen5(), avx512_bf16::forward, avx512_bf16::backward,
     avx512_bf16::products, true},
    {"avx512_bf16", has_avx512_bf16(), avx512_bf16::forward, avx512_bf16::backward,
     avx512_bf16::products},
    {"avx512", has_avx512(), avx512::forward, avx512::backward, avx512::products},
    {"avx2_zen2", has_avx2() && __builtin_cpu_is("amdfam17h"), avx2::forward, avx2::backward,
     avx2::products, true},
    {"avx2", has_avx2(), avx2::forward, avx2::backward, avx2::products},
#else
    {"avx512_zen5"},
    {"avx512_bf16"},
    {"avx512"},
    {"avx2_zen2"},
    {"avx2"},
#endif
#if defined(__aarch64__) && defined(__linux__)
    {"neon_bf16", (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) && (getauxval(AT_HWCAP2) & HWCAP2_BF16),
     neon_bf16::forward, neon_bf16::backward, neon_bf16::products},
#else
    {"neon_bf16"},
#endif
    {"baseline", true, baseline::forward, baseline::backward, baseline::products},
};

const Kernels* first_supported(const Kernels* kernels) {
  while (!kernels->supported) ++kernels;
  return kernels;
}

std::atomic<const Kernels*> chosen{first_supported(kWidestFirst)};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : kWidestFirst) {
    if (kernels.supported) names.push_back(kernels.name);
  }
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

std::vector<std::string> products() {
  const Kernels* kernels = chosen;
  return kernels->products(kernels->spare_adders);
}

void limit_instruction_set(const std::string& name) {
  for (const Kernels& kernels : kWidestFirst) {
    if (name != kernels.name) continue;
    chosen = first_supported(&kernels);
    return;
  }
  refuse(
      "CWT_CPU_ISA must be avx512_zen5, avx512_bf16, avx512, avx2_zen2, avx2, "
      "neon_bf16 or baseline, not '",
      name, "'");
}

void run(ForwardPass pass, int64_t threads) {
  const Kernels* kernels = chosen;
  pass.check();
  pass.spare_adders = kernels->spare_adders;
  kernels->forward(pass, std::clamp<int64_t>(threads, 1, kMostThreads));
}

void run(const BackwardPass& pass, int64_t threads) {
  pass.check();
  chosen.load()->backward(pass, std::clamp<int64_t>(threads, 1, kMostThreads));
}

}  // namespace cwt::cpu
