// Copies device memory to the host on a stream of its own, which works even while a kernel runs or hangs. Tracing reads
// its records this way.
#pragma once

#include "host/cuda.hpp"

namespace deep_ep {

class DeviceReader {
 public:
  explicit DeviceReader(int device) : device_(device) {
    const DeviceGuard guard(device);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
  }
  ~DeviceReader() { cudaStreamDestroy(stream_); }
  DeviceReader(const DeviceReader&) = delete;
  DeviceReader& operator=(const DeviceReader&) = delete;

  // `to` must be pinned host memory. Returns once the copy is complete.
  void copy(void* to, const void* from, size_t bytes) const {
    const DeviceGuard guard(device_);
    // In the default capture mode, a wait in this thread would break a graph capture in any other thread.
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
