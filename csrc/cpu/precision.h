// How narrow a pass's products may be, and what a processor makes of that.
#pragma once

#include <cstdint>

namespace cwt::cpu {

// Asked of frozen weights.
enum class Precision { kFloat32, kBfloat16, kInt8 };

struct Packing {
  int64_t lanes;      // of a vector of sums
  int64_t group = 1;  // weights in the room of one sum, for the terms that are narrowed
  bool frozen = false;
};

// Narrowing a row has a fixed cost, and 32 bits must hold the sum of its products.
constexpr bool repays_narrowing(int64_t width, int64_t columns) {
  return width >= 32 && width <= 1 << 17 && width * columns >= 8192;
}

// The rows that follow a narrowed panel's words.
enum FooterRow { kBiasRow, kScaleRow, kOffsetRow, kFooterRows };

}  // namespace cwt::cpu
