#include "host/window.hpp"

#include <utility>

#include "host/kernels.hpp"

namespace deep_ep {

namespace {

// Pairs with the release fence that a kernel makes before it stores a record's last field.
template <class T>
T load_acquire(const T& field) {
  T value;
  __atomic_load(&field, &value, __ATOMIC_ACQUIRE);
  return value;
}

}  // namespace

Window::Window(int device, const Group& group, WindowLayout layout, double timeout_seconds, bool is_in_host_memory)
    : device_(device),
      group_(group),
      layout_(layout),
      timeout_ns_(uint64_t(timeout_seconds * 1e9)),
      is_in_host_memory_(is_in_host_memory),
      status_(nullptr, {device, cudaFreeHost}),
      own_(nullptr, {device, cudaFree}) {
  const DeviceGuard guard(device);
  void* memory;
  check(cudaHostAlloc(&memory, sizeof(HostStatus), cudaHostAllocMapped), "allocate pinned host memory");
  status_.reset(new (memory) HostStatus{});
  check(cudaMalloc(&memory, sizeof(OwnState)), "allocate GPU memory");
  own_.reset(group_.own = static_cast<OwnState*>(memory));
  check(cudaMemsetAsync(memory, 0, sizeof(OwnState), cudaStreamPerThread), "clear the window");
  // New host memory is all zeros already.
  if (!is_in_host_memory) check(cudaMemsetAsync(base(), 0, layout.bytes(), cudaStreamPerThread), "clear the window");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clear the window");
}

Context Window::context(const Signature& signature) const {
  // Sleeping between polls leaves the memory system to the working warps. In host memory each poll crosses PCIe, where
  // hundreds of warps that wait for slots would otherwise crowd out the rows.
  const unsigned opening_nap_ns = is_in_host_memory_ ? 1000 : 200, slot_nap_ns = is_in_host_memory_ ? 16000 : 200;
  return {group_,           &group_.control().health,
          &status_->normal, status_.get(),
          timeout_ns_,      opening_nap_ns,
          slot_nap_ns,      false,
          signature,        normal_trace_};
}

bool Window::has_errors() const {
  return load_acquire(status_->low_latency.cause) != Cause::kNone ||
         load_acquire(status_->bad_input.written) != status_->bad_input.read;
}

std::optional<Failure> Window::failure() const {
  if (load_acquire(status_->normal.cause) == Cause::kNone) return std::nullopt;
  return status_->normal;
}

std::optional<Failure> Window::take_low_latency_failure() {
  if (load_acquire(status_->low_latency.cause) == Cause::kNone) return std::nullopt;
  return std::exchange(status_->low_latency, {});
}

std::optional<BadInput> Window::take_bad_input() {
  BadInputRecord& record = status_->bad_input;
  if (load_acquire(record.written) == record.read) return std::nullopt;
  const BadInputRecord copy = record;
  // The release keeps the copy above ahead of this store, which lets kernels overwrite the record.
  __atomic_store_n(&record.read, copy.written, __ATOMIC_RELEASE);
  return copy.entry;
}

const ReceiveCounts* Window::counts(uint64_t request_id) const {
  return load_acquire(status_->counts.request_id) == request_id ? &status_->counts : nullptr;
}

void Window::abandon(Cause normal, Cause low_latency) {
  __atomic_store_n(&status_->normal.abandon, uint32_t(normal), __ATOMIC_RELAXED);
  __atomic_store_n(&status_->low_latency.abandon, uint32_t(low_latency), __ATOMIC_RELAXED);
}

void Window::probe(bool checks) const {
  const DeviceGuard guard(device_);
  kProbeKernel.launch({1, kBitmapWords}, cudaStreamPerThread, {context({}), checks});
  check(cudaStreamSynchronize(cudaStreamPerThread), "reach the peers' windows");
}

void Window::break_off(cudaStream_t stream, const Context& context, Cause cause) const {
  const DeviceGuard guard(device_);
  kBreakOffKernel.launch({1, kWarpSize}, stream, {context, cause});
}

}  // namespace deep_ep
