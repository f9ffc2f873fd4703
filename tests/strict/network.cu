// The nvshmem module's kernels, on a network that keeps NVSHMEM's promises and does nothing else that might help.
//
// On one GPU, NVSHMEM turns a put into an immediate copy. Here a put is only noted, on a stack that its sender and its
// target share. It is carried out, and its source read, when the target has to wait or the sender asks for quiet; and
// then the newest goes first. A put from outside the symmetric heap is dropped. NVSHMEM only provides the memory.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "transport/network.cuh"

namespace deep_ep::network {

// Ignoring a call is the same as deleting it from the kernels.
enum Fault { kNone, kNoFence, kNoQuiet, kSignalApart };

struct Meter {
  unsigned long long puts, bytes, signals, refused;
};

// Places are given from the start of the stacks, which is the same on every rank.
struct Parcel {
  ptrdiff_t to, from, word;
  uint64_t value;
  int bytes;
  int epoch;  // The sender's fences so far.
  Signal::Update update;
  bool has_signal;
};

struct Stack {
  static constexpr int kDepth = 1024;

  uint32_t lock, count;
  Parcel parcels[kDepth];
};

__device__ Stack* stacks;  // By sender, on the target.
__device__ Fault fault;
__device__ Meter meter;
__device__ int fences;

class Wire {
 public:
  __device__ Wire(int sender, int target)
      : there_(static_cast<byte*>(nvshmem_ptr(stacks, sender))),
        here_(static_cast<byte*>(nvshmem_ptr(stacks, target))),
        stack_(reinterpret_cast<Stack*>(here_)[sender]) {}

  __device__ void push(const Parcel& parcel) {
    while (!try_locked([&] {
      if (stack_.count == Stack::kDepth) deliver_one();
      stack_.parcels[stack_.count++] = parcel;
    })) {
    }
  }

  __device__ void nudge() {
    if (load_relaxed(&stack_.count) == 0) return;
    try_locked([&] {
      if (stack_.count != 0) deliver_one();
    });
  }

  __device__ void drain() {
    while (!try_locked([&] {
      while (stack_.count != 0) deliver_one();
    })) {
    }
  }

 private:
  template <class Work>
  __device__ bool try_locked(Work work) {
    if (load_relaxed(&stack_.lock) || atomicCAS_system(&stack_.lock, 0, 1)) return __nanosleep(200), false;
    __threadfence_system();
    work();
    __threadfence_system();
    atomicExch_system(&stack_.lock, 0);
    return true;
  }

  // The newest parcel that no fence holds back.
  __device__ void deliver_one() {
    int at = --stack_.count;
    while (stack_.parcels[at].epoch != stack_.parcels[0].epoch) --at;
    const Parcel parcel = stack_.parcels[at];
    for (; at < stack_.count; ++at) stack_.parcels[at] = stack_.parcels[at + 1];

    copy(here_ + parcel.to, there_ + parcel.from, parcel.bytes);
    if (!parcel.has_signal) return;
    __threadfence_system();
    auto* word = reinterpret_cast<unsigned long long*>(here_ + parcel.word);
    parcel.update == Signal::kAdd ? atomicAdd_system(word, parcel.value) : atomicExch_system(word, parcel.value);
  }

  __device__ static void copy(byte* __restrict__ to, const byte* __restrict__ from, int bytes) {
    const int vectors = bytes / kVectorBytes;
#pragma unroll 8
    for (int i = 0; i < vectors; ++i)
      reinterpret_cast<uint4*>(to)[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
    for (int i = vectors * kVectorBytes; i < bytes; ++i) to[i] = from[i];
  }

  byte *there_, *here_;
  Stack& stack_;
};

__device__ ptrdiff_t place(const void* address) {
  return static_cast<const byte*>(address) - reinterpret_cast<const byte*>(stacks);
}

__device__ bool is_symmetric(const void* address, int bytes) {
  const int pe = nvshmem_my_pe();
  return nvshmem_ptr(address, pe) && nvshmem_ptr(static_cast<const byte*>(address) + max(bytes - 1, 0), pe);
}

__device__ __noinline__ void put_by_thread(void* to, const void* from, int bytes, Signal signal, int pe) {
  if (!is_symmetric(from, bytes) || !is_symmetric(to, bytes) || !is_symmetric(signal.word, sizeof(uint64_t))) {
    atomicAdd(&meter.refused, 1);
    return;
  }
  atomicAdd(bytes ? &meter.puts : &meter.signals, 1);
  atomicAdd(&meter.bytes, bytes);

  Wire wire(nvshmem_my_pe(), pe);
  Parcel parcel{place(to), place(from), place(signal.word), signal.value, bytes, atomicAdd(&fences, 0), signal.update};
  if (fault == kSignalApart && bytes) wire.push(parcel), parcel.bytes = 0;
  parcel.has_signal = true;
  wire.push(parcel);
}

__device__ __noinline__ void put_by_warp(void* to, const void* from, int bytes, Signal signal, int pe) {
  __syncwarp();
  if (lane() == 0) put_by_thread(to, from, bytes, signal, pe);
  __syncwarp();
}

__device__ __noinline__ void signal(Signal signal, int pe) { put_by_thread(signal.word, signal.word, 0, signal, pe); }

__device__ __noinline__ void fence() {
  __syncwarp();
  if (lane() == 0 && fault != kNoFence) atomicAdd(&fences, 1);
  __syncwarp();
}

__device__ __noinline__ void quiet() {
  __syncwarp();
  for (int pe = lane(); pe < nvshmem_n_pes() && fault != kNoQuiet; pe += kWarpSize) Wire(nvshmem_my_pe(), pe).drain();
  __syncwarp();
}

__device__ __noinline__ void progress() {
  for (int pe = lane(); pe < nvshmem_n_pes(); pe += kWarpSize) Wire(pe, nvshmem_my_pe()).nudge();
  __syncwarp();
}

__global__ void put_kernel(const void* from) {
  put_by_thread(stacks, from, 16, {reinterpret_cast<uint64_t*>(stacks)}, 0);
}

}  // namespace deep_ep::network

#include "modules/kernels.cuh"

namespace deep_ep {

void join_network() {
  nvshmemx_init_attr(0, nullptr);
  void* stacks = nvshmem_calloc(nvshmem_n_pes(), sizeof(network::Stack));
  check(cudaMemcpyToSymbol(network::stacks, &stacks, sizeof(stacks)), "set up the strict network");
  check(cudaDeviceSynchronize(), "set up the strict network");
}

// The tests' controls. Each waits for the GPU, and returns CUDA's status.
#pragma GCC visibility push(default)
extern "C" {

int set_fault(network::Fault fault) {
  cudaDeviceSynchronize();
  cudaMemcpyToSymbol(network::fault, &fault, sizeof(fault));
  return cudaDeviceSynchronize();
}

// Also resets it.
int read_meter(network::Meter* meter) {
  const network::Meter zero{};
  cudaDeviceSynchronize();
  cudaMemcpyFromSymbol(meter, network::meter, sizeof(zero));
  cudaMemcpyToSymbol(network::meter, &zero, sizeof(zero));
  return cudaDeviceSynchronize();
}

int put_from(const void* source) {
  network::put_kernel<<<1, 1>>>(source);
  return cudaDeviceSynchronize();
}
}
#pragma GCC visibility pop

}  // namespace deep_ep
