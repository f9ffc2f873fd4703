// The nvshmem module's kernels on a test network that keeps NVSHMEM's promises and gives no other guarantee.
//
// On one GPU, NVSHMEM turns a put into an immediate copy, which hides ordering bugs. Here a put is only recorded, on a
// stack that its sender and its target share. It is carried out, and its source is read, when the target has to wait,
// the sender calls quiet, or the stack is full. The newest put is then delivered first. A put from outside the
// symmetric heap is dropped. NVSHMEM only provides the memory.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "device/memory.cuh"
#include "device/warp.cuh"
#include "transport/network.cuh"

namespace deep_ep::network {

// A promise that a test can make the network break. Ignoring fence or quiet has the same effect as deleting those calls
// from the kernels. kSignalApart sends a put's signal separately, so that it can overtake the bytes.
//
// kLateBytes breaks no promise. It acts like a GPU before Hopper: a put's bytes appear only when its target calls
// `acquire`, or its sender calls quiet.
enum Fault { kNone, kNoFence, kNoQuiet, kSignalApart, kLateBytes };

// Counts this rank's traffic. `refused` counts the puts that were dropped for an address outside the symmetric heap.
struct Meter {
  unsigned long long puts, bytes, signals, refused;
};

// A put or signal that has not been delivered yet. Addresses are stored as offsets from `stacks`, because offsets in
// the symmetric heap are the same on every rank.
struct Message {
  ptrdiff_t to, from, word;
  uint64_t value;
  int bytes;
  int epoch;  // How many fences the sender had made before this message.
  Signal::Update update;
  bool has_signal;
};

struct Stack {
  static constexpr int kDepth = 1024;

  uint32_t lock, count, late_count;
  Message messages[kDepth];
  Message late[kDepth];  // Puts whose signals have been delivered, but not their bytes.
};

__device__ Stack* stacks;  // In the symmetric heap. Each target holds one stack for each sender.
__device__ Fault fault;
__device__ Meter meter;
__device__ int fences;

// The undelivered messages from one sender to one target. A single thread on either rank may call these functions.
class Connection {
 public:
  __device__ Connection(int sender, int target)
      : sender_base_(static_cast<byte*>(nvshmem_ptr(stacks, sender))),
        target_base_(static_cast<byte*>(nvshmem_ptr(stacks, target))),
        stack_(reinterpret_cast<Stack*>(target_base_)[sender]) {}

  __device__ void push(const Message& message) {
    while (!try_locked([&] {
      if (stack_.count == Stack::kDepth) deliver_one();
      stack_.messages[stack_.count++] = message;
    })) {
    }
  }

  // Never waits: it does nothing if the stack is empty or locked.
  __device__ void try_deliver_one() {
    if (load_relaxed(&stack_.count) == 0) return;
    try_locked([&] {
      if (stack_.count != 0) deliver_one();
    });
  }

  __device__ void drain() {
    while (!try_locked([&] {
      while (stack_.count != 0) deliver_one();
      copy_late_bytes();
    })) {
    }
  }

  __device__ void acquire() {
    while (!try_locked([&] { copy_late_bytes(); })) {
    }
  }

 private:
  // Runs `work` under the stack's lock, or returns false if the lock is taken. The first fence acquires the previous
  // holder's writes, and the second releases this holder's.
  template <class Work>
  __device__ bool try_locked(Work work) {
    if (load_relaxed(&stack_.lock) || atomicCAS_system(&stack_.lock, 0, 1)) return __nanosleep(200), false;
    __threadfence_system();
    work();
    __threadfence_system();
    atomicExch_system(&stack_.lock, 0);
    return true;
  }

  // Delivers the newest message that no fence holds back, which is the newest of the oldest epoch.
  __device__ void deliver_one() {
    int at = --stack_.count;
    while (stack_.messages[at].epoch != stack_.messages[0].epoch) --at;
    const Message message = stack_.messages[at];
    for (; at < stack_.count; ++at) stack_.messages[at] = stack_.messages[at + 1];

    if (fault == kLateBytes && message.bytes != 0 && stack_.late_count != Stack::kDepth) {
      stack_.late[stack_.late_count++] = message;
    } else {
      copy(message);
    }
    if (!message.has_signal) return;
    __threadfence_system();  // The signal must land after the bytes.
    auto* word = reinterpret_cast<unsigned long long*>(target_base_ + message.word);
    message.update == Signal::kAdd ? atomicAdd_system(word, message.value) : atomicExch_system(word, message.value);
  }

  __device__ void copy_late_bytes() {
    for (int i = 0; i < stack_.late_count; ++i) copy(stack_.late[i]);
    stack_.late_count = 0;
  }

  __device__ void copy(const Message& message) const {
    byte* __restrict__ to = target_base_ + message.to;
    const byte* __restrict__ from = sender_base_ + message.from;
    const int bytes = message.bytes, vectors = bytes / kVectorBytes;
#pragma unroll 8
    for (int i = 0; i < vectors; ++i)
      reinterpret_cast<uint4*>(to)[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
    for (int i = vectors * kVectorBytes; i < bytes; ++i) to[i] = from[i];
  }

  byte *sender_base_, *target_base_;
  Stack& stack_;
};

__device__ ptrdiff_t offset_of(const void* address) {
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

  Connection connection(nvshmem_my_pe(), pe);
  Message message{offset_of(to), offset_of(from),       offset_of(signal.word), signal.value,
                  bytes,         atomicAdd(&fences, 0), signal.update};
  if (fault == kSignalApart && bytes) connection.push(message), message.bytes = 0;
  message.has_signal = true;
  connection.push(message);
}

__device__ __noinline__ void put_by_warp(void* to, const void* from, int bytes, Signal signal, int pe) {
  __syncwarp();
  if (lane() == 0) put_by_thread(to, from, bytes, signal, pe);
  __syncwarp();
}

__device__ __noinline__ void signal(Signal signal, int pe) { put_by_thread(signal.word, signal.word, 0, signal, pe); }

__device__ __noinline__ void acquire(uint64_t*) {
  __syncwarp();
  for (int pe = lane(); pe < nvshmem_n_pes(); pe += kWarpSize) Connection(pe, nvshmem_my_pe()).acquire();
  __syncwarp();
}

__device__ __noinline__ void fence() {
  __syncwarp();
  if (lane() == 0 && fault != kNoFence) atomicAdd(&fences, 1);
  __syncwarp();
}

__device__ __noinline__ void quiet() {
  __syncwarp();
  for (int pe = lane(); pe < nvshmem_n_pes() && fault != kNoQuiet; pe += kWarpSize)
    Connection(nvshmem_my_pe(), pe).drain();
  __syncwarp();
}

__device__ __noinline__ void progress() {
  for (int pe = lane(); pe < nvshmem_n_pes(); pe += kWarpSize) Connection(pe, nvshmem_my_pe()).try_deliver_one();
  __syncwarp();
}

// Makes one put from any address, so that a test can check that a source outside the symmetric heap is refused.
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

// The tests call these functions through ctypes. Each waits for the GPU, and returns CUDA's status.
#pragma GCC visibility push(default)
extern "C" {

int set_fault(network::Fault fault) {
  cudaDeviceSynchronize();
  cudaMemcpyToSymbol(network::fault, &fault, sizeof(fault));
  return cudaDeviceSynchronize();
}

// Copies the meter to the host, and resets it.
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
