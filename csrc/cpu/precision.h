// How narrow a pass's products may be, and what a processor makes of that.
#pragma once

#include <cstdint>

#include "cpu/share.h"

namespace cwt::cpu {

// Asked of frozen weights.
enum class Precision { kFloat32, kBfloat16, kInt8 };

// The words of a product's depth that are summed at once, for a format that needs no blocks.
constexpr int64_t kOneBlock = 1 << 30;

// Narrowing a row has a fixed cost, and 32 bits must hold the sum of its products.
constexpr bool repays_narrowing(int64_t width, int64_t columns) {
  return width >= 32 && width <= 1 << 17 && width * columns >= 8192;
}

// Crossing floats gains less than narrowing does.
constexpr int64_t kLeastCrossedWidth = 128;

// Weights that become integers on every call must meet this many rows for each copy that is made.
constexpr int64_t kFewestScaledRows = 192;

struct Packing {
  int64_t lanes;      // of a vector of sums
  int64_t group = 1;  // weights in the room of one sum, for the terms that are narrowed
  int64_t block = kOneBlock;
  bool frozen = false;
  bool crossed = false;    // whether products take Winograd's form
  bool has_gains = false;  // whether narrow terms scale their sources, as simd/narrow.h explains

  bool narrows(int64_t width, int64_t columns) const {
    return (group > 1 || (crossed && width >= kLeastCrossedWidth)) &&
           repays_narrowing(width, columns);
  }
};

// What comes before a narrowed row's words. Its offset is what weights of zero would give.
enum RowHeader { kRowOffset = -2, kRowScale };

// The rows that follow a narrowed panel's words. There is an offset for each block.
enum FooterRow { kBiasRow, kScaleRow, kOffsetRows };

constexpr int64_t depth_with_footer(int64_t words, int64_t block) {
  return words + kOffsetRows + ceil_div(words, block);
}

}  // namespace cwt::cpu
