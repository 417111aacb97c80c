// The tensor-core instruction, and which thread holds what.
//
// With g = lane / 4 and q = lane % 4, m16n8k16 on halves and m16n8k8 on TF32 agree word for word:
//   A word i  is row g + 8 (i % 2), at word q + 4 (i / 2) of the inner dimension;
//   B word j  is column g, at word q + 4 j;
//   C value i is row g + 8 (i / 2), column 2 q + i % 2.
// A sum does not depend on the order of the inner dimension, so we choose the one in which a
// thread's B words for two instructions are adjacent in memory.
#pragma once

#include "cuda/mma_tiling.h"
#include "cuda/scalars.cuh"

namespace cwt::cuda {

struct alignas(kFragmentBytes) Fragment {
  uint32_t word[4];
};

CWT_DEVICE Fragment as_words(const Quad<float>& values) {
  return {{__float_as_uint(values.at[0]), __float_as_uint(values.at[1]),
           __float_as_uint(values.at[2]), __float_as_uint(values.at[3])}};
}

// Where a word of a tile's A fragments belongs. Fragment f is for instruction f / 2 of the two,
// and for runs 2 (f % 2) and 2 (f % 2) + 1 of the warp's outputs.
struct FragmentWord {
  int run, output, inner;

  CWT_DEVICE FragmentWord(int fragment, int word, int lane)
      : run(fragment % 2 * 2 + word % 2),
        output(lane / 4),
        inner(lane % 4 * 4 + fragment / 2 * 2 + word / 2) {}
};

// Tensor cores drop the low 13 bits of a float. Adding half of the last place kept makes that
// round to nearest. Halves are rounded when they are stored.
CWT_DEVICE float as_operand(float value, Dtype dtype) {
  const uint32_t bits = __float_as_uint(value), exponent = 0x7f800000;
  const bool finite = (bits & exponent) != exponent;
  return dtype == Dtype::kFloat32 && finite ? __uint_as_float(bits + 0x1000) : value;
}

// c += a × b. Every thread of the warp calls this.
template <Dtype kDtype>
CWT_DEVICE void mma(float (&c)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#define CWT_MMA(shape, type)                                                          \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
#ifndef __CUDACC__  // the tests' host emulation
#undef CWT_MMA
#define CWT_MMA(shape, type) emulation::mma(shape, type, c, a.word, b0, b1)
#endif
  if constexpr (kDtype == Dtype::kFloat16) {
    CWT_MMA("m16n8k16", "f16");
  } else if constexpr (kDtype == Dtype::kBfloat16) {
    CWT_MMA("m16n8k16", "bf16");
  } else {
    CWT_MMA("m16n8k8", "tf32");
  }
#undef CWT_MMA
}

}  // namespace cwt::cuda
