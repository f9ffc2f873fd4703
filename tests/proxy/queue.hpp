// The shared memory through which each rank's transport (transport.cpp) passes operations to the simulated NIC
// (nic.cu).
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr int kMaxPes = 16;
constexpr int kSlots = 4096;
constexpr int kPieceElements = 256;  // What a warp holds in registers.

enum Kind : uint8_t { kCopy, kStore, kAdd };

// Addresses are the NIC's.
struct alignas(64) Operation {
  uint64_t to;
  uint64_t from_or_value;
  uint64_t after;  // How many of this queue's operations on `pe` must have landed first.
  uint32_t delay_ns;
  uint16_t elements;
  uint8_t width;  // Of an element, in bytes.
  Kind kind;
  int pe;
};

struct Queue {
  Operation operations[kSlots];  // Operation n, counted from 1, has slot n % kSlots.
  struct alignas(64) {
    volatile uint64_t number;
  } posted[kSlots], landed[kSlots];
};

struct Heap {
  cudaIpcMemHandle_t handle;
  uint64_t own_address, nic_address;
};

struct Shared {
  int pes;
  volatile int ready, stop;
  Heap heaps[kMaxPes];
  Queue queues[kMaxPes];
};

inline void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "proxy transport: %s\n", what);
  _exit(1);
}

inline Shared* map_shared(int file) {
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(memory != MAP_FAILED, "cannot map the shared memory");
  return static_cast<Shared*>(memory);
}
