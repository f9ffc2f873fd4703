// Small helpers over the CUDA runtime.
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

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next, unrelated call would report it again.
  throw CudaError(std::string("could not ") + action + ": " + cudaGetErrorString(status));
}

// Makes a device current for a scope. Autograd calls from threads of its own, which may have none.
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

// Gives memory back to the CUDA runtime in the way that it was obtained, once no kernel can be using it.
struct Release {
  int device;
  cudaError_t (*function)(void*);

  // Errors are dropped: at exit the runtime may be gone already, and then so is the memory.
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
