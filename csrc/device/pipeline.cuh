// A circular queue of stages in shared memory. One warp, the writer, fills the stages, and several reader warps each
// read all of them. Every warp has its own Pipeline object, which holds its position, and calls it as a whole warp.
#pragma once

#include "device/stage.cuh"

namespace deep_ep {

// `Metadata` is what the writer tells the readers about each stage.
template <class Metadata>
class Pipeline {
 public:
  __device__ Pipeline(const StageLayout& layout, int first_stage, int depth)
      : layout_(layout), first_(first_stage), end_(first_stage + depth), stage_(first_stage) {}

  // Called by the writer, before a __syncthreads. `readers` is the number of reader warps.
  __device__ void init(int readers) const {
    for (int stage = first_ + lane(); stage < end_; stage += kWarpSize) {
      header(stage).landed.init(1);
      header(stage).drained.init(readers * kWarpSize);
    }
  }

  // Called by the writer. Waits until all readers have left the next stage, and then starts to fill it.
  // `load(data, landed)` must make exactly one copy_in.
  template <class Load>
  __device__ void push(const Metadata& metadata, Load load) {
    Header& next = header(stage_);
    next.drained.wait(parity_ ^ 1);  // Returns at once on the first pass through the stages.
    if (lane() == 0) next.metadata = metadata;
    load(data(), next.landed);
    advance();
  }

  // Pushes a stage that has metadata but no data.
  __device__ void push(const Metadata& metadata) {
    push(metadata, [](byte*, Barrier& landed) {
      if (lane() == 0) landed.arrive();
    });
  }

  // Called by a reader. Waits for the next stage, whose data() then stays valid until pop().
  __device__ Metadata front() const {
    header(stage_).landed.wait(parity_);
    return header(stage_).metadata;
  }

  __device__ void pop() {
    header(stage_).drained.arrive();  // Each lane arrives for its own reads, so that racecheck can follow the ordering.
    advance();
  }

  __device__ byte* data() const { return shared_memory() + layout_.data_at(stage_); }

 private:
  struct Header {
    Barrier landed, drained;  // They complete when the data has arrived, and when all readers have popped the stage.
    Metadata metadata;
  };
  static_assert(sizeof(Header) <= StageLayout::kHeaderBytes);

  __device__ Header& header(int stage) const {
    return *reinterpret_cast<Header*>(shared_memory() + layout_.header_at(stage));
  }

  __device__ void advance() {
    if (++stage_ == end_) stage_ = first_, parity_ ^= 1;
  }

  const StageLayout& layout_;
  int first_, end_, stage_;
  unsigned parity_ = 0;
};

}  // namespace deep_ep
