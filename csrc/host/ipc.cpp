#include "host/ipc.hpp"

namespace deep_ep {

SharedMemory::SharedMemory(int device, size_t bytes) : device_(device), memory_(nullptr, {device, cudaFree}) {
  const DeviceGuard guard(device);
  void* memory;
  check(cudaMalloc(&memory, bytes), ("allocate a window of " + std::to_string(bytes) + " bytes").c_str());
  memory_.reset(memory);
}

std::string SharedMemory::handle() const {
  const DeviceGuard guard(device_);
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, memory_.get()), "share the window");
  return {handle.reserved, sizeof(handle)};
}

std::vector<byte*> SharedMemory::connect(int rank, const std::vector<std::string>& handles) {
  const DeviceGuard guard(device_);
  std::vector<byte*> addresses;
  for (int peer = 0; peer < int(handles.size()); ++peer) {
    void* memory = memory_.get();
    if (peer != rank) {
      cudaIpcMemHandle_t handle{};
      handles[peer].copy(handle.reserved, sizeof(handle));
      check(cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess),
            ("map the window of rank " + std::to_string(peer)).c_str());
      mappings_.emplace_back(memory, Release{device_, cudaIpcCloseMemHandle});
    }
    addresses.push_back(static_cast<byte*>(memory));
  }
  return addresses;
}

}  // namespace deep_ep
