// Stands in for CUDA's header: float16, rounded to nearest even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

struct __half {
  uint16_t bits;
};

inline float __half2float(__half value) {
  const int exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(float(fraction), -24)
                                     : std::ldexp(float(fraction + 1024), exponent - 25);
  return value.bits >> 15 ? -size : size;
}

inline __half __float2half(float value) {
  if (std::isnan(value)) return {0x7fff};
  const float size = std::min(std::fabs(value), 65536.0f);  // which becomes infinity
  const int exponent = std::max(std::ilogb(size), -14);
  const int bits = ((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return {static_cast<uint16_t>(std::signbit(value) << 15 | bits)};
}

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
