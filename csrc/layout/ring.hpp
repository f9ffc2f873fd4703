// How rows are cut up to travel, and where the pieces lie in a window's ring and in shared memory.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

constexpr int kMaxChunkBytes = 16 << 10;

// What belongs to a token. Only `rows` is always there.
struct Payload {
  Matrix rows, indices, weights, scales;
};

// A row travels as one or more pieces, and the token's other fields ride behind the first, or if need be behind each:
//
//   | piece 0 | indices | weights | scales |      | piece 1 |      ...
struct Packet {
  int row_bytes;
  int chunk_bytes;  // The last piece may be shorter.
  Divisor chunks_per_row;
  int indices_at, weights_at, scales_at;
  int full_bytes;  // A piece with its trailer.
  int trailers;    // The pieces that have one.

  static Packet of(const Payload& payload, int max_chunk_bytes, bool trail_all) {
    Packet packet;
    packet.row_bytes = payload.rows.row_bytes;
    const int even_bytes = ceil_div(packet.row_bytes, ceil_div(packet.row_bytes, max_chunk_bytes));
    packet.chunk_bytes = even_bytes == packet.row_bytes ? even_bytes : round_up(even_bytes, kLineBytes);
    packet.chunks_per_row = Divisor(ceil_div(packet.row_bytes, packet.chunk_bytes));
    packet.indices_at = packet.chunk_bytes;
    packet.weights_at = packet.indices_at + payload.indices.row_bytes;
    packet.scales_at = packet.weights_at + payload.weights.row_bytes;
    packet.full_bytes = round_up(packet.scales_at + payload.scales.row_bytes, kVectorBytes);
    packet.trailers = packet.full_bytes == packet.chunk_bytes ? 0 : trail_all ? int(packet.chunks_per_row) : 1;
    return packet;
  }

  __host__ __device__ int stride() const { return round_up(full_bytes, kLineBytes); }
  __host__ __device__ bool has_trailer(int chunk_in_row) const { return chunk_in_row < trailers; }
  __host__ __device__ int offset_in_row(int chunk_in_row) const { return chunk_in_row * chunk_bytes; }
  __host__ __device__ int bytes_of_row(int chunk_in_row) const {
    const int rest = row_bytes - offset_in_row(chunk_in_row);
    return rest < chunk_bytes ? rest : chunk_bytes;
  }
  __host__ __device__ int bytes_on_wire(int chunk_in_row) const {
    return has_trailer(chunk_in_row) ? full_bytes : bytes_of_row(chunk_in_row);
  }
};

// A unit is one piece of one token, numbered token x pieces + piece. Unit u of a ring's owner uses slot u mod slots. In
// dispatch a slot has one part, which all destinations read; in combine it has parts for the peers to write.
struct Ring {
  byte* base;  // In our own window.
  Divisor slots;
  int parts;
  int part_stride;

  __host__ __device__ unsigned slot_of(unsigned chunk_index) const { return chunk_index % slots; }
  __host__ __device__ byte* part(unsigned slot, int index = 0) const {
    return base + (size_t{slot} * parts + index) * part_stride;
  }
};

// A stage is room for one packet in shared memory:  | header of each stage | data of each stage |
struct StageLayout {
  static constexpr int kHeaderBytes = 32;

  int count;
  int stride;

  static int how_many_fit(int shared_bytes, int stride) {
    const int count = shared_bytes / (kHeaderBytes + stride);
    return StageLayout{count, stride}.bytes() <= shared_bytes ? count : count - 1;
  }

  __host__ __device__ int header_at(int stage) const { return stage * kHeaderBytes; }
  __host__ __device__ int data_at(int stage) const { return round_up(header_at(count), kLineBytes) + stage * stride; }
  __host__ __device__ int bytes() const { return data_at(count); }
};

}  // namespace deep_ep
