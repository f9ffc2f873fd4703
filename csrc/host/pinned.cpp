#include "host/pinned.hpp"

#include <sys/mman.h>

#include <system_error>

namespace deep_ep {

void PinnedWindows::Unmap::operator()(void* memory) const { munmap(memory, bytes); }

byte* PinnedWindows::add(int file) {
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "could not map a window");
  mappings_.emplace_back(memory, Unmap{bytes_});
  madvise(memory, bytes_, MADV_DONTFORK);  // A forked data loader would otherwise keep the memory after the rank ends.

  const DeviceGuard guard(device_);
  check(cudaHostRegister(memory, bytes_, cudaHostRegisterMapped),
        ("pin a window of " + std::to_string(bytes_) + " bytes").c_str());
  pins_.emplace_back(memory, Release{device_, cudaHostUnregister});
  check(cudaHostGetDevicePointer(&memory, memory, 0), "find a pinned window");
  return static_cast<byte*>(memory);
}

}  // namespace deep_ep
