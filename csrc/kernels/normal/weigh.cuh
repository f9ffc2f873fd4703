// weigh_kernel, the backward pass of multiplying each row by a factor, which a combine with the Summed placement does
// in the forward pass. It reads each tensor once, and does not communicate.
#pragma once

#include "device/memory.cuh"
#include "device/sum.cuh"
#include "device/warp.cuh"
#include "kernels/normal/params.hpp"

namespace deep_ep {

// One warp handles one row. T is the element type.
template <class T>
__global__ void __launch_bounds__(WeighParams::kThreads) weigh_kernel(const __grid_constant__ WeighParams p) {
  constexpr int kBatch = 4;
  const int64_t row = int64_t{blockIdx.x} * warps() + warp();
  if (row >= p.count) return;
  const int vectors = p.rows.row_bytes / kVectorBytes;
  const float factor = p.factors[row];
  uint4* gradient = p.gradients.row<uint4>(row);
  float product = 0;

#pragma unroll 1
  for (int first = lane(); first < vectors; first += kBatch * kWarpSize) {
    uint4 gradients[kBatch] = {}, values[kBatch] = {};
#pragma unroll
    for (int i = 0, at = first; i < kBatch; ++i, at += kWarpSize) {
      if (at < vectors) gradients[i] = load_vector(gradient + at), values[i] = load_vector(p.rows.row<uint4>(row) + at);
    }
#pragma unroll
    for (int i = 0, at = first; i < kBatch; ++i, at += kWarpSize) {
      product += dot<T>(gradients[i], values[i]);
      VectorSum<T> scaled;
      scaled.add(gradients[i], factor);
      if (at < vectors) store_vector(gradient + at, scaled.rounded());
    }
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) product += __shfl_xor_sync(kAllLanes, product, distance);
  if (lane() == 0) p.factor_gradients[row] = product;
}

}  // namespace deep_ep
