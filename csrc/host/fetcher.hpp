// Reads device memory while kernels run, or hang.
#pragma once

#include "host/cuda.hpp"

namespace deep_ep {

class Fetcher {
 public:
  explicit Fetcher(int device) : device_(device) {
    const DeviceGuard guard(device);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
  }
  ~Fetcher() { cudaStreamDestroy(stream_); }
  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  // Into pinned memory.
  void copy(void* to, const void* from, size_t bytes) const {
    const DeviceGuard guard(device_);
    // By default a wait in this thread would break a graph capture in any other.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_);
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream_);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(status, "read the trace");
  }

 private:
  int device_;
  cudaStream_t stream_;
};

}  // namespace deep_ep
