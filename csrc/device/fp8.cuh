// Casting to FP8 (e4m3) with one scale for each group of channels. Every architecture gives the same bits.
#pragma once

#include <cuda_fp8.h>

#include "device/memory.cuh"
#include "device/sum.cuh"
#include "device/warp.cuh"
#include "layout/region.hpp"

namespace deep_ep {

constexpr float kLargestFp8 = 448;

// Casts two values, rounding to nearest-even and saturating, and returns them in the low 16 bits.
__device__ inline uint32_t to_fp8(float2 values) {
#if DEEP_EP_SM90
  return __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
#else
  // The toolkit's own fallback goes through fp64, which sm86 has very little of.
  const auto one = [](float value) -> uint32_t {
    const float magnitude = fminf(fabsf(value), kLargestFp8);
    const uint32_t bits = __float_as_uint(magnitude);
    // Drop 20 of the 23 mantissa bits, ties to even, and change the exponent's bias from 127 to 7.
    const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    // Floats near 2^14 are 2^-9 apart, as FP8's subnormals are, so the addition does the rounding.
    const uint32_t subnormal = __float_as_uint(__fadd_rn(magnitude, 0x1p14f)) & 0xf;
    const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
    return isnan(value) ? 0x7f : sign | (magnitude < 0x1p-6f ? subnormal : normal);
  };
  return one(values.x) | one(values.y) << 8;
#endif
}

// One lane's 16 FP8 values, and the scale of the group that they belong to.
struct Quantized {
  static constexpr int kLanesPerGroup = kScaleGroup / kVectorBytes;

  uint4 vector;
  float scale;
};

// Quantizes 16 channels of type T in each lane, given as two vectors. Called by a whole warp, in which
// kLanesPerGroup consecutive lanes share a scale. `power_of_two` rounds the scale up to a power of two.
template <class T>
__device__ Quantized quantize(uint4 low, uint4 high, bool power_of_two) {
  const uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  float2 values[8];
  float largest = 1e-4f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = Word<T>::widen(words[i]);
    largest = fmaxf(largest, fmaxf(fabsf(values[i].x), fabsf(values[i].y)));
  }
#pragma unroll
  for (int distance = 1; distance < Quantized::kLanesPerGroup; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }

  // To round as DeepEP does, the scale is computed by a multiplication and the factor by a division.
  float scale = __fmul_rn(largest, 1 / kLargestFp8);
  if (power_of_two) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
  const float factor = power_of_two ? __frcp_rn(scale) : __fdiv_rn(kLargestFp8, largest);

  const auto pair = [&](int i) { return to_fp8({__fmul_rn(values[i].x, factor), __fmul_rn(values[i].y, factor)}); };
  const auto word = [&](int i) { return pair(2 * i) | pair(2 * i + 1) << 16; };
  return {{word(0), word(1), word(2), word(3)}, scale};
}

}  // namespace deep_ep
