// A stage is room for one packet in shared memory. A block can have as many loads in flight as it has stages.
#pragma once

#include "device/copy.cuh"
#include "layout/ring.hpp"

namespace deep_ep {

// A stage that one warp both fills and empties. Every function is called by that whole warp. A load first waits until
// the warp's earlier stores have read the stage.
class Stage {
 public:
  __device__ Stage(const StageLayout& layout, int index)
      : data_(shared_memory() + layout.data_at(index)),
        landed_(*reinterpret_cast<Barrier*>(shared_memory() + layout.header_at(index))) {
    if (lane() == 0) landed_.init(1);
    __syncwarp();
  }

  // Starts to assemble a packet from the caller's tensors: the chunk from row `row`, and the trailer from row `token`.
  // The two indices differ only for expanded rows.
  __device__ void load_row(const Packet& packet, const Payload& from, int token, int row, int chunk_in_row) {
    await_reads();
    if (packet.has_trailer(chunk_in_row)) {
      copy_words_in(data_ + packet.indices_at, from.indices, token, landed_);
      copy_words_in(data_ + packet.weights_at, from.weights, token, landed_);
      copy_words_in(data_ + packet.scales_at, from.scales, token, landed_);
    }
    copy_in(data_, from.rows.row(row) + packet.offset_in_row(chunk_in_row), packet.bytes_of_row(chunk_in_row),
            Cache::stream(), landed_);
  }

  // Starts to load a packet that is already assembled, from a ring or a link.
  __device__ void load_packet(const Packet& packet, const byte* from, int chunk_in_row, Cache cache) {
    await_reads();
    copy_in(data_, from, packet.bytes_on_wire(chunk_in_row), cache, landed_);
  }

  // Must be called exactly once for each load, even by a warp that is giving up, because a block must not exit while a
  // copy into its shared memory is in flight.
  __device__ void await_load() {
    landed_.wait(parity_);
    parity_ ^= 1;
  }

  // Starts to store the packet into a ring.
  __device__ void store_packet(const Packet& packet, byte* to, int chunk_in_row) const {
    copy_out(to, data_, packet.bytes_on_wire(chunk_in_row), Cache::keep());
  }

  __device__ const byte* data() const { return data_; }

 private:
  byte* data_;
  Barrier& landed_;
  unsigned parity_ = 0;
};

}  // namespace deep_ep
