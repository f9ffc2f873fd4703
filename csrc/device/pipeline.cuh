// A queue of stages in shared memory that one warp fills and several read. Each warp keeps its own cursor.
#pragma once

#include "device/stage.cuh"

namespace deep_ep {

// `Note` is what the writer tells the readers about each stage.
template <class Note>
class Pipeline {
 public:
  __device__ Pipeline(const StageLayout& layout, int first_stage, int depth)
      : layout_(layout), first_(first_stage), end_(first_stage + depth), stage_(first_stage) {}

  // By the writer, before a __syncthreads.
  __device__ void init(int readers) const {
    for (int stage = first_ + lane(); stage < end_; stage += kWarpSize) {
      header(stage).landed.init(1);
      header(stage).drained.init(readers * kWarpSize);
    }
  }

  // The writer's turn at the next stage: `load(data, landed)` must make exactly one copy_in.
  template <class Load>
  __device__ void push(const Note& note, Load load) {
    Header& next = header(stage_);
    next.drained.wait(parity_ ^ 1);  // Passes at once on the first lap.
    if (lane() == 0) next.note = note;
    load(data(), next.landed);
    advance();
  }

  // A stage that carries only its note.
  __device__ void push(const Note& note) {
    push(note, [](byte*, Barrier& landed) {
      if (lane() == 0) landed.arrive();
    });
  }

  // A reader's turn: waits for the next stage, whose data() stays valid until pop().
  __device__ Note front() const {
    header(stage_).landed.wait(parity_);
    return header(stage_).note;
  }

  __device__ void pop() {
    header(stage_).drained.arrive();  // Each lane for its own reads, which racecheck can follow.
    advance();
  }

  __device__ byte* data() const { return shared_memory() + layout_.data_at(stage_); }

 private:
  struct Header {
    Barrier landed, drained;
    Note note;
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
