// A transport for NVSHMEM 3.4.5, with which its request channel and proxy thread run between ranks that share one GPU.
// It counts each operation, and queues it for the simulated NIC (nic.cu). Atomics that fetch a value, and registered
// buffers, are not implemented.
//
// NVSHMEM loads only its own transports, so this one is preloaded under the name of the one for libfabric.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <random>

#include "internal/host_transport/transport.h"
#include "queue.hpp"

struct ProxySettings {
  uint64_t cost_ns;   // The proxy thread spends this long on each put and each atomic.
  uint64_t fence_ns;  // If not 0, a fence blocks as with libfabric: until all that was sent has landed and is this old.
  uint64_t jitter_ns;  // The NIC waits up to this long before it reads a source or makes an atomic.
  uint64_t no_fences;  // If not 0, fences do nothing.
};

// NVSHMEM turns one fence of a kernel into a call for every other rank. A busy one had something to order.
struct ProxyCounts {
  uint64_t puts, bytes, sets, adds, fences, busy_fences, quiets, gets;
};

// The tests change the first and read the second through ctypes, between calls.
extern "C" {
ProxySettings proxy_settings;
ProxyCounts proxy_counts;
}

namespace {

uint64_t now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void spin_until(uint64_t ns) {
  while (now_ns() < ns) {
  }
}

struct Peer {
  uint64_t sent, fenced;  // Operations so far, and at the last fence.
  uint64_t last[2];       // The number of the latest from the host's calls, and from the proxy thread.
  uint64_t last_ns;
};

// Nothing here has a destructor: the proxy thread may outlive main().
Shared* shared;
Queue* queue;
int shared_file, my_pe;
std::mutex lock;
Peer peers[kMaxPes];
uint64_t posted, retired;
std::minstd_rand random_numbers;

uint64_t on_nic(const void* address, int pe) {
  const Heap& heap = shared->heaps[pe];
  return reinterpret_cast<uint64_t>(address) - heap.own_address + heap.nic_address;
}

void await_landing(uint64_t number) {
  while (retired < number) {
    if (queue->landed[(retired + 1) % kSlots].number == retired + 1) ++retired;
  }
}

void post(Kind kind, int pe, uint64_t to, uint64_t from_or_value, int width, int elements, bool by_proxy) {
  Peer& peer = peers[pe];
  const uint64_t number = ++posted, jitter_ns = proxy_settings.jitter_ns;
  if (number > kSlots) await_landing(number - kSlots);
  const uint32_t delay_ns = jitter_ns ? random_numbers() % jitter_ns : 0;
  queue->operations[number % kSlots] = {
      to, from_or_value, peer.fenced, delay_ns, uint16_t(elements), uint8_t(width), kind, pe};
  std::atomic_thread_fence(std::memory_order_release);
  queue->posted[number % kSlots].number = number;
  ++peer.sent, peer.last[by_proxy] = number;
  if (proxy_settings.fence_ns) peer.last_ns = now_ns();
}

void post_copy(int pe, uint64_t to, uint64_t from, uint64_t bytes, bool by_proxy) {
  const uint64_t bits = to | from | bytes | 16, width = bits & -bits, piece = width * kPieceElements;
  for (uint64_t at = 0; at < bytes; at += piece) {
    post(kCopy, pe, to + at, from + at, width, std::min(piece, bytes - at) / width, by_proxy);
  }
}

void spend_cost() {
  if (proxy_settings.cost_ns) spin_until(now_ns() + proxy_settings.cost_ns);
}

int rma(nvshmem_transport*, int pe, rma_verb_t verb, rma_memdesc_t* remote, rma_memdesc_t* local, rma_bytesdesc_t size,
        int by_proxy) {
  spend_cost();
  const std::lock_guard guard(lock);
  const uint64_t there = on_nic(remote->ptr, pe), bytes = size.nelems * size.elembytes;
  if (verb.desc == NVSHMEMI_OP_P) {
    uint64_t value = 0;
    memcpy(&value, local->ptr, bytes);
    post(kStore, pe, there, value, bytes, 1, by_proxy);
    ++proxy_counts.sets;
  } else if (verb.desc == NVSHMEMI_OP_PUT) {
    post_copy(pe, there, on_nic(local->ptr, my_pe), bytes, by_proxy);
    ++proxy_counts.puts, proxy_counts.bytes += bytes;
  } else {
    post_copy(pe, on_nic(local->ptr, my_pe), there, bytes, by_proxy);
    ++proxy_counts.gets;
  }
  if (!verb.is_nbi && verb.desc != NVSHMEMI_OP_P) await_landing(posted);
  return 0;
}

int amo(nvshmem_transport*, int pe, void*, amo_verb_t verb, amo_memdesc_t* target, amo_bytesdesc_t size, int by_proxy) {
  const nvshmemi_amo_t op = verb.desc;
  const bool adds = op == NVSHMEMI_AMO_ADD || op == NVSHMEMI_AMO_SIGNAL_ADD;
  require(adds || op == NVSHMEMI_AMO_SET || op == NVSHMEMI_AMO_SIGNAL || op == NVSHMEMI_AMO_SIGNAL_SET,
          "only set and add are implemented");
  spend_cost();
  const std::lock_guard guard(lock);
  post(adds ? kAdd : kStore, pe, on_nic(target->remote_memdesc.ptr, pe), target->val, size.elembytes, 1, by_proxy);
  ++(adds ? proxy_counts.adds : proxy_counts.sets);
  return 0;
}

int fence(nvshmem_transport*, int pe, int by_proxy) {
  const std::lock_guard guard(lock);
  Peer& peer = peers[pe];
  ++proxy_counts.fences;
  if (peer.fenced == peer.sent || proxy_settings.no_fences) return 0;
  ++proxy_counts.busy_fences;
  peer.fenced = peer.sent;
  if (proxy_settings.fence_ns) await_landing(peer.last[by_proxy]), spin_until(peer.last_ns + proxy_settings.fence_ns);
  return 0;
}

int quiet(nvshmem_transport*, int pe, int by_proxy) {
  const std::lock_guard guard(lock);
  ++proxy_counts.quiets;
  await_landing(peers[pe].last[by_proxy]);
  return 0;
}

void start_nic(char* shared_name) {
  char* arguments[] = {getenv("PROXY_NIC"), shared_name, nullptr};
  pid_t nic;
  require(arguments[0] && posix_spawn(&nic, arguments[0], nullptr, nullptr, arguments, environ) == 0,
          "PROXY_NIC must be the path of the NIC");
  while (!shared->ready) require(waitpid(nic, nullptr, WNOHANG) == 0, "the NIC has ended"), usleep(1000);
}

int connect_endpoints(nvshmem_transport* transport, int*, int) {
  bootstrap_handle_t* boot = transport->boot_handle;
  require(transport->n_pes <= kMaxPes, "there are too many ranks");
  my_pe = transport->my_pe;
  random_numbers.seed(my_pe + 1);

  Heap heap{{}, reinterpret_cast<uint64_t>(transport->heap_base)};
  const auto export_memory =
      reinterpret_cast<int (*)(void*, uint64_t)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuIpcGetMemHandle"));
  require(export_memory(&heap.handle, heap.own_address) == 0, "cannot export the heap; set NVSHMEM_DISABLE_CUDA_VMM=1");

  int process = getpid(), processes[kMaxPes];
  require(boot->allgather(&process, processes, sizeof process, boot) == 0, "the ranks cannot reach each other");
  char name[64];
  snprintf(name, sizeof name, "/proxy-transport-%d", processes[0]);
  shared_file = shm_open(name, O_RDWR | O_CREAT, 0600);
  require(shared_file >= 0 && ftruncate(shared_file, sizeof(Shared)) == 0 && flock(shared_file, LOCK_SH) == 0,
          "cannot make the shared memory");
  shared = map_shared(shared_file), queue = &shared->queues[my_pe];
  shared->pes = transport->n_pes, shared->heaps[my_pe] = heap;

  boot->barrier(boot);
  if (my_pe == 0) start_nic(name);
  return boot->barrier(boot);
}

}  // namespace

extern "C" int nvshmemt_init(nvshmem_transport_t* result, nvshmemi_cuda_fn_table*, int version) {
  require(version == NVSHMEM_TRANSPORT_INTERFACE_VERSION, "it was built for another NVSHMEM");

  nvshmem_transport* transport = *result = new nvshmem_transport{};
  transport->api_version = version;
  transport->attr = NVSHMEM_TRANSPORT_ATTR_CONNECTED;
  transport->is_successfully_initialized = true;
  nvshmem_transport_host_ops& ops = transport->host_ops;
  ops.connect_endpoints = connect_endpoints;
  ops.rma = rma, ops.amo = amo, ops.fence = fence, ops.quiet = quiet;
  ops.can_reach_peer = [](int* access, auto...) {
    *access = NVSHMEM_TRANSPORT_CAP_CPU_WRITE | NVSHMEM_TRANSPORT_CAP_CPU_READ | NVSHMEM_TRANSPORT_CAP_CPU_ATOMICS;
    return 0;
  };
  ops.get_mem_handle = [](auto, auto, auto, auto, bool outside_the_heap) { return int{outside_the_heap}; };
  ops.release_mem_handle = [](auto...) { return 0; };
  ops.show_info = [](auto...) { return 0; };
  ops.finalize = [](auto) { return close(shared_file); };
  return 0;
}

// NVSHMEM maps only the ranks whose host has the same name, so PROXY_HOST decides which ranks are remote.
extern "C" int gethostname(char* name, size_t size) noexcept {
  utsname machine;
  uname(&machine);
  snprintf(name, size, "%s", getenv("PROXY_HOST") ? getenv("PROXY_HOST") : machine.nodename);
  return 0;
}
