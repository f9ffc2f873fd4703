// Error checking, device selection and memory ownership for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace deep_ep {

class CudaError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws a CudaError that says "could not <action>" unless `status` is success.
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the next, unrelated call would otherwise report again.
  throw CudaError(std::string("could not ") + action + ": " + cudaGetErrorString(status));
}

// Makes a device current for a scope. Autograd calls from its own threads, which may have no current device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current GPU");
    if (previous_ != device_) check(cudaSetDevice(device_), "select the buffer's GPU");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

// A deleter that frees or unmaps memory with `function`. It first waits for the GPU, so that no kernel still uses the
// memory.
struct Release {
  int device;
  cudaError_t (*function)(void*);

  // Errors are ignored: at process exit the runtime may already have shut down, and then the memory is gone too.
  void operator()(void* memory) const {
    int previous = device;
    cudaGetDevice(&previous);
    cudaSetDevice(device);
    cudaDeviceSynchronize();
    function(memory);
    cudaSetDevice(previous);
    cudaGetLastError();
  }
};

template <class T>
using Owned = std::unique_ptr<T, Release>;

}  // namespace deep_ep
