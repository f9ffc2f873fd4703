// The simulated NIC. It is a program of its own, which maps every rank's heap and carries out their operations in one
// kernel that never ends. So a rank's proxy thread never calls CUDA, whose locks a waiting rank may hold, and no copy
// has to find a free SM. Between two fences, operations land in any order, and a put lands in pieces.
#include <csignal>

#include "queue.hpp"

namespace {

constexpr int kWarps = 32, kLanes = 32;

__device__ uint64_t now_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

__device__ void await_fence(const Operation& operation, const volatile unsigned long long& landed) {
  while (landed < operation.after) {
  }
}

// A fence orders only the writes, so the source is read before it.
template <class T>
__device__ void copy(const Operation& operation, const volatile unsigned long long& landed) {
  const T* from = reinterpret_cast<const T*>(operation.from_or_value) + threadIdx.x;
  T* to = reinterpret_cast<T*>(operation.to) + threadIdx.x;
  const int left = operation.elements - threadIdx.x;
  T held[kPieceElements / kLanes] = {};
#pragma unroll
  for (int at = 0; at < kPieceElements; at += kLanes) {
    if (at < left) held[at / kLanes] = __ldcv(from + at);
  }
  await_fence(operation, landed);
#pragma unroll
  for (int at = 0; at < kPieceElements; at += kLanes) {
    if (at < left) __stcg(to + at, held[at / kLanes]);
  }
}

template <class T>
__device__ void carry_out(const Operation& operation, const volatile unsigned long long& landed) {
  if (operation.kind == kCopy) return copy<T>(operation, landed);
  await_fence(operation, landed);
  if (threadIdx.x != 0) return;
  T* to = reinterpret_cast<T*>(operation.to);
  if (operation.kind == kStore) {
    __stcg(to, T(operation.from_or_value));
  } else if constexpr (sizeof(T) >= 4) {
    atomicAdd(to, T(operation.from_or_value));
  }
}

// A block serves one rank's queue, and its warps take the operations in turn.
__global__ void __launch_bounds__(kWarps* kLanes, 1) serve(Shared* shared) {
  __shared__ unsigned long long landed[kMaxPes];
  __shared__ Operation current[kWarps];
  Queue& queue = shared->queues[blockIdx.x];
  Operation& operation = current[threadIdx.y];
  if (threadIdx.x < kMaxPes) landed[threadIdx.x] = 0;
  __syncthreads();

  for (uint64_t number = threadIdx.y + 1;; number += kWarps) {
    const int slot = number % kSlots;
    for (unsigned polls = 1; queue.posted[slot].number != number; ++polls) {
      if (polls % 1024 == 0 && shared->stop) return;
    }
    __syncwarp();
    if (threadIdx.x < sizeof(Operation) / 4) {
      reinterpret_cast<unsigned*>(&operation)[threadIdx.x] =
          __ldcv(reinterpret_cast<unsigned*>(&queue.operations[slot]) + threadIdx.x);
    }
    __syncwarp();
    if (operation.delay_ns != 0) {
      for (const uint64_t end = now_ns() + operation.delay_ns; now_ns() < end;) __nanosleep(200);
    }

    unsigned long long& count = landed[operation.pe];
    if (operation.width == 16) {
      copy<uint4>(operation, count);
    } else if (operation.width == 8) {
      carry_out<unsigned long long>(operation, count);
    } else if (operation.width == 4) {
      carry_out<unsigned>(operation, count);
    } else if (operation.width == 2) {
      carry_out<unsigned short>(operation, count);
    } else {
      carry_out<unsigned char>(operation, count);
    }
    __threadfence();
    __syncwarp();
    if (threadIdx.x == 0) atomicAdd(&count, 1), queue.landed[slot].number = number;
  }
}

void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

}  // namespace

int main(int argc, char** argv) {
  require(argc == 2, "the NIC is started by the transport");
  signal(SIGINT, SIG_IGN), signal(SIGTERM, SIG_IGN);  // It ends with the ranks, and lets its kernel finish.
  const int file = shm_open(argv[1], O_RDWR, 0);
  shm_unlink(argv[1]);
  Shared *shared = map_shared(file), *on_device;
  check(cudaHostRegister(shared, sizeof(Shared), cudaHostRegisterMapped));
  check(cudaHostGetDevicePointer(&on_device, shared, 0));
  for (int pe = 0; pe < shared->pes; ++pe) {
    Heap& heap = shared->heaps[pe];
    void* address;
    check(cudaIpcOpenMemHandle(&address, heap.handle, cudaIpcMemLazyEnablePeerAccess));
    heap.nic_address = reinterpret_cast<uint64_t>(address);
  }
  serve<<<shared->pes, dim3(kLanes, kWarps)>>>(on_device);
  check(cudaGetLastError());
  shared->ready = 1;

  flock(file, LOCK_EX);  // Each rank holds a shared lock for as long as it lives.
  shared->stop = 1;
  check(cudaDeviceSynchronize());
}
