#include "host/streams.hpp"

#include <map>
#include <mutex>
#include <vector>

namespace deep_ep {

namespace {

struct Pool {
  std::mutex mutex;
  std::map<int, std::vector<cudaEvent_t>> by_device;
};

Pool& pool = *new Pool;  // Never destroyed, because Python may drop an event after static objects are gone.

}  // namespace

Event::Event(int device) : device_(device) {
  const std::lock_guard lock(pool.mutex);
  if (std::vector<cudaEvent_t>& unused = pool.by_device[device]; !unused.empty()) {
    handle_ = unused.back();
    unused.pop_back();
    return;
  }
  const DeviceGuard guard(device);
  check(cudaEventCreateWithFlags(&handle_, cudaEventDisableTiming), "create an event");
}

Event::~Event() {
  const std::lock_guard lock(pool.mutex);
  pool.by_device[device_].push_back(handle_);
}

void Event::record(cudaStream_t stream) const { check(cudaEventRecord(handle_, stream), "record an event"); }

void Event::wait(cudaStream_t stream) const { check(cudaStreamWaitEvent(stream, handle_, 0), "wait for an event"); }

}  // namespace deep_ep
