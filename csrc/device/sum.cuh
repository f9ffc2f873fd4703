// Sums of rows in fp32. Each thread accumulates its own 16-byte vectors of a row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "layout/basics.hpp"

namespace deep_ep {

// Converts the elements of type T in one 32-bit word to fp32 and back, rounding to nearest-even. A word holds two
// 16-bit elements or one float.
template <class T>
struct Word;

template <>
struct Word<__nv_bfloat16> {
  __device__ static float2 widen(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
  __device__ static uint32_t narrow(float2 values) {
    const __nv_bfloat162 pair = __float22bfloat162_rn(values);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

template <>
struct Word<__half> {
  __device__ static float2 widen(uint32_t word) { return __half22float2(reinterpret_cast<const __half2&>(word)); }
  __device__ static uint32_t narrow(float2 values) {
    const __half2 pair = __float22half2_rn(values);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

template <>
struct Word<float> {
  __device__ static float2 widen(uint32_t word) { return {__uint_as_float(word), 0}; }
  __device__ static uint32_t narrow(float2 values) { return __float_as_uint(values.x); }
};

// The dot product of two 16-byte vectors of elements of type T.
template <class T>
__device__ float dot(uint4 left, uint4 right) {
  const auto of_words = [](uint32_t left_word, uint32_t right_word) {
    const float2 a = Word<T>::widen(left_word), b = Word<T>::widen(right_word);
    return a.x * b.x + a.y * b.y;
  };
  return of_words(left.x, right.x) + of_words(left.y, right.y) + of_words(left.z, right.z) + of_words(left.w, right.w);
}

// An fp32 accumulator for one 16-byte vector of elements of type T.
template <class T>
class VectorSum {
 public:
  // The product is rounded before it is added, as it is on a CPU, so that every backend gives the same bits.
  __device__ void add(uint4 vector, float weight) {
    add_mapped(vector, [weight](float value) { return __fmul_rn(value, weight); });
  }

  __device__ void add(uint4 vector) {
    add_mapped(vector, [](float value) { return value; });
  }

  __device__ uint4 rounded() const {
    return {Word<T>::narrow(sums_[0]), Word<T>::narrow(sums_[1]), Word<T>::narrow(sums_[2]), Word<T>::narrow(sums_[3])};
  }

 private:
  template <class Map>
  __device__ void add_mapped(uint4 vector, Map map) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = Word<T>::widen(words[i]);
      sums_[i].x += map(values.x), sums_[i].y += map(values.y);
    }
  }

  float2 sums_[4] = {};
};

}  // namespace deep_ep
