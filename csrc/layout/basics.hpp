// Limits and small value types that host and device code share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace deep_ep {

using std::byte;

constexpr int kWarpSize = 32;
constexpr int kMaxLocalExperts = 1024;
// Rows are moved in aligned vectors of this size.
constexpr int kVectorBytes = 16;
// Expert ids, weights and scales, which travel beside a row, are moved in words of this size.
constexpr int kWordBytes = 4;
constexpr int kLineBytes = 128;  // A cache line.

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
__host__ __device__ constexpr T round_up(T value, T divisor) {
  return ceil_div(value, divisor) * divisor;
}

// A divisor that the host prepares, so that a kernel divides by it in two instructions instead of about twenty. The
// dividend must be below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(unsigned value) : value_(value), shift_(31) {
    while (uint64_t{1} << (shift_ - 31) < value) ++shift_;
    factor_ = ceil_div<uint64_t>(uint64_t{1} << shift_, value);
  }

  __host__ __device__ operator unsigned() const { return value_; }

  __host__ __device__ friend unsigned operator/(unsigned dividend, const Divisor& divisor) {
    return uint64_t{dividend} * divisor.factor_ >> divisor.shift_;
  }
  __host__ __device__ friend unsigned operator%(unsigned dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  unsigned value_, shift_, factor_;
};

// A view of one of the caller's two-dimensional tensors. Strides and sizes are in bytes. A tensor that was not given
// has `row_bytes` 0.
struct Matrix {
  byte* data = nullptr;
  int64_t row_stride = 0;
  int64_t word_stride = kWordBytes;  // Only scales, which may be column-major, have another value.
  int row_bytes = 0;

  __host__ __device__ bool present() const { return row_bytes != 0; }
  __host__ __device__ int words() const { return row_bytes / kWordBytes; }

  template <class T = byte>
  __host__ __device__ T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * row_stride);
  }
  __host__ __device__ uint32_t& word(int64_t index, int column) const {
    return *reinterpret_cast<uint32_t*>(row(index) + column * word_stride);
  }
};

enum class Element { kBfloat16, kFloat16, kFloat32 };

// Which rank owns each expert, and how the caller's expert ids are stored. Expert e lives on rank e / per_rank.
struct Experts {
  int per_rank = 0;
  int topk = 0;
  bool wide = true;  // Whether the ids are int64 rather than int32.

  __host__ __device__ int id_bytes() const { return wide ? 8 : 4; }

  __host__ __device__ int64_t read(const byte* ids, int64_t at) const {
    return wide ? reinterpret_cast<const int64_t*>(ids)[at] : reinterpret_cast<const int32_t*>(ids)[at];
  }

  __host__ __device__ void write(byte* ids, int64_t at, int id) const {
    if (wide) {
      reinterpret_cast<int64_t*>(ids)[at] = id;
    } else {
      reinterpret_cast<int32_t*>(ids)[at] = id;
    }
  }
};

}  // namespace deep_ep
