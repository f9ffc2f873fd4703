// Events, and the ordering of a call's launches with other streams. Doing this beside the launches takes a fraction of
// the host time that the same calls take from Python.
#pragma once

#include <optional>

#include "host/cuda.hpp"

namespace deep_ep {

// A CUDA event without timing. Its handle comes from a pool and goes back there, since creating one takes microseconds.
// That is safe at any time: a wait refers to the record before it, and not to later ones.
class Event {
 public:
  explicit Event(int device);
  ~Event();
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(cudaStream_t stream) const;
  // Makes `stream` wait for the point that was recorded last.
  void wait(cudaStream_t stream) const;

 private:
  int device_;
  cudaEvent_t handle_;
};

// Where a call runs. It mirrors Streams in deep_ep/_common/streams.py.
struct Streams {
  cudaStream_t launch;
  std::optional<cudaStream_t> after;  // The launches wait for the work so far on this stream.
  const Event* done;                  // Recorded after the launches, unless it is null.

  // Calls `launches(launch)` with `device` as the current one.
  template <class Launches>
  void run(int device, Launches launches) const {
    const DeviceGuard guard(device);
    if (after) {
      const Event before(device);
      before.record(*after), before.wait(launch);
    }
    launches(launch);
    if (done) done->record(launch);
  }
};

}  // namespace deep_ep
