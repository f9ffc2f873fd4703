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

  // Starts to assemble a dispatch's packet from one row of the caller's tensors.
  __device__ void load_token(const Packet& packet, const Payload& from, int token, int chunk_in_row) {
    await_reads();
    if (packet.has_trailer(chunk_in_row)) {
      copy_words_in(data_ + packet.indices_at, from.indices, token, landed_);
      copy_words_in(data_ + packet.weights_at, from.weights, token, landed_);
      copy_words_in(data_ + packet.scales_at, from.scales, token, landed_);
    }
    load_chunk(packet, from.rows.row(token), chunk_in_row);
  }

  // Starts to assemble a combine's packet from a row of the input and the weights of `token`.
  __device__ void load_row_and_weights(const Packet& packet, const byte* row, const Matrix& weights, int token,
                                       int chunk_in_row) {
    await_reads();
    if (packet.has_trailer(chunk_in_row)) copy_words_in(data_ + packet.weights_at, weights, token, landed_);
    load_chunk(packet, row, chunk_in_row);
  }

  // Starts to load a packet that is already assembled, from a ring or a link.
  __device__ void load_packet(const Packet& packet, const byte* from, int chunk_in_row, Cache cache) {
    await_reads();
    follow_flags();
    copy_in(data_, from, packet.bytes_on_wire(chunk_in_row), cache, landed_);
  }

  // Makes a packet of zeros, without a load.
  __device__ void clear(const Packet& packet) {
    await_reads();
#pragma unroll 1
    for (int i = lane(); i < packet.full_bytes / kVectorBytes; i += kWarpSize) reinterpret_cast<uint4*>(data_)[i] = {};
    finish_shared_writes();
  }

  // Must be called exactly once for each load, even by a warp that is giving up, because a block must not exit while a
  // copy into its shared memory is in flight.
  __device__ void await_load() {
    landed_.wait(parity_);
    parity_ ^= 1;
  }

  // Starts to store the packet into a ring.
  __device__ void store_packet(const Packet& packet, byte* to, int chunk_in_row) const {
    follow_flags();
    copy_out(to, data_, packet.bytes_on_wire(chunk_in_row), Cache::keep());
  }

  __device__ const byte* data() const { return data_; }

 private:
  __device__ void load_chunk(const Packet& packet, const byte* row, int chunk_in_row) {
    copy_in(data_, row + packet.offset_in_row(chunk_in_row), packet.bytes_of_row(chunk_in_row), Cache::stream(),
            landed_);
  }

  byte* data_;
  Barrier& landed_;
  unsigned parity_ = 0;
};

}  // namespace deep_ep
