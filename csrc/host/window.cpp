#include "host/window.hpp"

#include <utility>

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

Window::Window(int device, const Group& group, WindowLayout layout, double timeout_seconds)
    : device_(device),
      group_(group),
      layout_(layout),
      timeout_ns_(uint64_t(timeout_seconds * 1e9)),
      report_(nullptr, {device, cudaFreeHost}) {
  const DeviceGuard guard(device);
  void* memory;
  check(cudaHostAlloc(&memory, sizeof(Report), cudaHostAllocMapped), "allocate pinned host memory");
  report_.reset(new (memory) Report{});
  check(cudaMemsetAsync(base(), 0, layout.bytes(), cudaStreamPerThread), "clear the window");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clear the window");
}

Context Window::context(const Signature& signature) const {
  return {group_,       &group_.control().health, &report_->normal, report_.get(), timeout_ns_, false, signature,
          normal_trace_};
}

bool Window::has_news() const {
  return load_acquire(report_->low_latency.cause) != Cause::kNone ||
         load_acquire(report_->complaint.written) != report_->complaint.read;
}

std::optional<Failure> Window::failure() const {
  if (load_acquire(report_->normal.cause) == Cause::kNone) return std::nullopt;
  return report_->normal;
}

std::optional<Failure> Window::take_low_latency_failure() {
  if (load_acquire(report_->low_latency.cause) == Cause::kNone) return std::nullopt;
  return std::exchange(report_->low_latency, {});
}

std::optional<BadEntry> Window::take_bad_entry() {
  Complaint& record = report_->complaint;
  if (load_acquire(record.written) == record.read) return std::nullopt;
  const Complaint copy = record;
  __atomic_store_n(&record.read, copy.written, __ATOMIC_RELEASE);
  return copy.entry;
}

const Counts* Window::counts(uint64_t ticket) const {
  return load_acquire(report_->counts.ticket) == ticket ? &report_->counts : nullptr;
}

void Window::abandon(bool normal, bool low_latency) {
  __atomic_store_n(&report_->normal.abandon, normal, __ATOMIC_RELAXED);
  __atomic_store_n(&report_->low_latency.abandon, low_latency, __ATOMIC_RELAXED);
}

}  // namespace deep_ep
