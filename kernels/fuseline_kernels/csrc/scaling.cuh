// Scales are integer exponents: as floats, their products would leave float32's range.
#pragma once

namespace fuseline {

// Below every sum of real exponents, so that a zero never sets a scale.
constexpr int kZeroExponent = -4000;
// A scaled row's largest value lies in [2^14, 2^15): the top of float16, with room to round up.
constexpr int kTopExponent = 14;

// floor(log2(|value|)), subnormals included.
__device__ __forceinline__ int exponent_of(float value) {
  const unsigned bits = __float_as_uint(value) & 0x7fffffff;
  if (bits >= 0x00800000) return static_cast<int>(bits >> 23) - 127;
  return bits ? -118 - __clz(bits) : kZeroExponent;
}

// value · 2^exponent, exact unless it underflows. Inf and NaN stay as they are, whatever the exponent.
__device__ __forceinline__ float scale(float value, int exponent) {
  const int clamped = max(-252, min(254, exponent));
  const int first = clamped >> 1;
  return __fmul_rn(value * __int_as_float((first + 127) << 23), __int_as_float((clamped - first + 127) << 23));
}

}  // namespace fuseline
