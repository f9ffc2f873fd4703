#include "host/window.hpp"

#include <utility>

#include "host/cuda.hpp"

namespace deep_ep {

namespace {

// Pairs with the fence that a kernel puts before the field it stores last.
template <class T>
T load_acquire(const T& field) {
  T value;
  __atomic_load(&field, &value, __ATOMIC_ACQUIRE);
  return value;
}

}  // namespace

void Window::Release::operator()(void* memory) const {
  // Errors are dropped: at exit the runtime may be gone already, and then so is the memory.
  int previous = device;
  cudaGetDevice(&previous);
  cudaSetDevice(device);
  function(memory);
  cudaSetDevice(previous);
  cudaGetLastError();
}

Window::Window(int device, int rank, int ranks, WindowLayout layout, double timeout_seconds)
    : device_(device),
      layout_(layout),
      timeout_ns_(uint64_t(timeout_seconds * 1e9)),
      peers_{rank, ranks, {}},
      report_(nullptr, {device, cudaFreeHost}),
      memory_(nullptr, {device, cudaFree}) {
  if (ranks < 1 || ranks > kMaxRanks || rank < 0 || rank >= ranks) throw std::out_of_range("no such rank");
  const DeviceGuard guard(device);
  void* memory;
  check(cudaHostAlloc(&memory, sizeof(Report), cudaHostAllocMapped), "allocate pinned host memory");
  report_.reset(new (memory) Report{});

  check(cudaMalloc(&memory, layout.bytes()),
        ("allocate a window of " + std::to_string(layout.bytes()) + " bytes").c_str());
  memory_.reset(memory);
  peers_.windows[rank] = static_cast<byte*>(memory);
  // Finished before any peer learns the handle, or it could wipe out their first flags.
  check(cudaMemsetAsync(memory, 0, layout.bytes(), cudaStreamPerThread), "clear the window");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clear the window");
}

std::string Window::ipc_handle() const {
  const DeviceGuard guard(device_);
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, memory_.get()), "share the window");
  return {handle.reserved, sizeof(handle)};
}

void Window::connect(const std::vector<std::string>& handles) {
  const DeviceGuard guard(device_);
  for (int peer = 0; peer < peers_.size; ++peer) {
    if (peer == peers_.rank) continue;
    cudaIpcMemHandle_t handle{};
    handles.at(peer).copy(handle.reserved, sizeof(handle));
    void* memory;
    check(cudaIpcOpenMemHandle(&memory, handle, cudaIpcMemLazyEnablePeerAccess),
          ("map the window of rank " + std::to_string(peer)).c_str());
    mappings_.emplace_back(memory, Release{device_, cudaIpcCloseMemHandle});
    peers_.windows[peer] = static_cast<byte*>(memory);
  }
}

Context Window::context(const Signature& signature) const {
  return {peers_, &peers_.control().health, &report_->normal, report_.get(), timeout_ns_, false, signature};
}

bool Window::has_news() const {
  return load_acquire(report_->low_latency.cause) != Cause::kNone ||
         load_acquire(report_->bad_expert.written) != report_->bad_expert.read;
}

std::optional<Failure> Window::failure() const {
  if (load_acquire(report_->normal.cause) == Cause::kNone) return std::nullopt;
  return report_->normal;
}

std::optional<Failure> Window::take_low_latency_failure() {
  if (load_acquire(report_->low_latency.cause) == Cause::kNone) return std::nullopt;
  return std::exchange(report_->low_latency, {});
}

std::optional<BadExpert> Window::take_bad_expert() {
  BadExpert& record = report_->bad_expert;
  if (load_acquire(record.written) == record.read) return std::nullopt;
  const BadExpert copy = record;
  __atomic_store_n(&record.read, copy.written, __ATOMIC_RELEASE);
  return copy;
}

const Counts* Window::counts(uint64_t ticket) const {
  return load_acquire(report_->counts.ticket) == ticket ? &report_->counts : nullptr;
}

void Window::abandon() { __atomic_store_n(&report_->normal.abandon, 1, __ATOMIC_RELAXED); }

}  // namespace deep_ep
