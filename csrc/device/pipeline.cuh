// A circular queue of stages in shared memory. One warp at a time, the writer, fills the stages, and several reader
// warps each read all of them. Every warp has its own Pipeline object, which holds its position, and calls it as a
// whole warp.
#pragma once

#include "device/copy.cuh"
#include "layout/ring.hpp"

namespace deep_ep {

// Where a pipeline lies in shared memory.
struct PipelineLayout {
  int first, end;          // Its stages.
  int data_start, stride;  // As in StageLayout.

  __device__ PipelineLayout(const StageLayout& stages, int first, int depth)
      : first(first), end(first + depth), data_start(stages.data_start), stride(stages.stride) {}
};

// `Metadata` is what the writer tells the readers about each stage. With kManyWriters, several warps take turns to
// write. They then keep their position in the header of the stage after the pipeline's own, so a writer may make a new
// Pipeline object at any time.
template <class Metadata, bool kManyWriters = false>
class Pipeline {
 public:
  __device__ explicit Pipeline(const PipelineLayout& layout) : layout_(layout), stage_(layout.first) {}

  // Called by one warp, before a __syncthreads. The arguments count warps.
  __device__ void init(int readers, int writers) const {
    if (kManyWriters && lane() == 0) *turn() = Turn{layout_.first, 0, writers}.pack();
    for (int stage = layout_.first + lane(); stage < layout_.end; stage += kWarpSize) {
      header(stage).landed.init(1);
      header(stage).drained.init(readers * kWarpSize);
    }
  }

  // A writer's pushes between these two calls stay together. It must not wait for anything else in that time.
  __device__ void begin_writing() {
    if constexpr (kManyWriters) {
      uint64_t word = kTaken;
      while (lane() == 0 && (word = swap_and_acquire_block(turn(), kTaken)) == kTaken) __nanosleep(kSleepNs);
      __syncwarp();
      const Turn left = Turn::unpack(from_lane(0, uint32_t(word)));
      stage_ = left.stage, parity_ = left.parity, writers_ = left.writers;
    }
  }
  __device__ void end_writing() {
    if constexpr (kManyWriters) {
      __syncwarp();
      if (lane() == 0) release_if_equal_block(turn(), kTaken, Turn{stage_, parity_, writers_}.pack());
    }
  }

  // Called once by every writer, when it has no more to write. The last of them pushes `stop`.
  __device__ void close(const Metadata& stop) {
    begin_writing();
    if (--writers_ == 0) push(stop);
    end_writing();
  }

  // Called by the writer. Waits until all readers have left the next stage, and then starts to fill it.
  // `load(data, landed)` must make exactly one copy_in or arrive_without_copy.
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
    push(metadata, [](byte*, Barrier& landed) { arrive_without_copy(landed); });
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

  __device__ byte* data() const { return shared_memory() + layout_.data_start + stage_ * layout_.stride; }
  __device__ const PipelineLayout& layout() const { return layout_; }

 private:
  // What one writer leaves for the next.
  struct Turn {
    int stage;
    unsigned parity;
    int writers;  // Those that have not closed yet.

    __device__ static Turn unpack(uint32_t word) { return {int(word & 0xff), word >> 8 & 1, int(word >> 16)}; }
    __device__ uint32_t pack() const { return stage | parity << 8 | writers << 16; }
  };
  static constexpr uint64_t kTaken = ~uint64_t{0};
  static constexpr unsigned kSleepNs = 40;

  struct Header {
    Barrier landed, drained;  // They complete when the data has arrived, and when all readers have popped the stage.
    Metadata metadata;
  };
  static_assert(sizeof(Header) <= StageLayout::kHeaderBytes);

  __device__ Header& header(int stage) const {
    return *reinterpret_cast<Header*>(shared_memory() + StageLayout::header_at(stage));
  }

  __device__ uint64_t* turn() const { return reinterpret_cast<uint64_t*>(&header(layout_.end)); }

  __device__ void advance() {
    if (++stage_ == layout_.end) stage_ = layout_.first, parity_ ^= 1;
  }

  PipelineLayout layout_;
  int stage_;
  unsigned parity_ = 0;
  int writers_ = 1;
};

}  // namespace deep_ep
