// How normal mode splits rows into chunks and packs them into packets, and where the packets lie in a window's ring and
// in shared memory.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

constexpr int kMaxChunkBytes = 16 << 10;

// The tensors that a dispatch or combine reads or writes. Only `rows` is always present.
struct Payload {
  Matrix rows, indices, weights, scales;
};

// The format in which a token travels. Its row is split into one or more chunks, and each chunk is one packet. The
// token's other fields form a trailer behind the first chunk:
//
//   | chunk 0 | indices | weights | scales |      | chunk 1 |      ...
//
// In an expanded dispatch every chunk has the trailer, because the indices say which output rows the chunk goes to.
struct Packet {
  int row_bytes;
  int chunk_bytes;  // A row's last chunk may be shorter.
  Divisor chunks_per_row;
  int indices_at, weights_at, scales_at;  // Byte offsets in the packet.
  int full_bytes;                         // The size of a chunk with its trailer.
  int trailers;                           // How many of a row's chunks have a trailer: none, the first, or all.

  // Splits a row into as few chunks as `max_chunk_bytes` allows, of about equal size.
  static Packet of(const Payload& payload, int max_chunk_bytes, bool trailer_on_every_chunk) {
    Packet packet;
    packet.row_bytes = payload.rows.row_bytes;
    const int even_bytes = ceil_div(packet.row_bytes, ceil_div(packet.row_bytes, max_chunk_bytes));
    packet.chunk_bytes = even_bytes == packet.row_bytes ? even_bytes : round_up(even_bytes, kLineBytes);
    packet.chunks_per_row = Divisor(ceil_div(packet.row_bytes, packet.chunk_bytes));
    packet.indices_at = packet.chunk_bytes;
    packet.weights_at = packet.indices_at + payload.indices.row_bytes;
    packet.scales_at = packet.weights_at + payload.weights.row_bytes;
    packet.full_bytes = round_up(packet.scales_at + payload.scales.row_bytes, kVectorBytes);
    packet.trailers = packet.full_bytes == packet.chunk_bytes ? 0
                      : trailer_on_every_chunk                ? int(packet.chunks_per_row)
                                                              : 1;
    return packet;
  }

  // The room that one packet takes in a slot or a stage.
  __host__ __device__ int stride() const { return round_up(full_bytes, kLineBytes); }
  __host__ __device__ bool has_trailer(int chunk_in_row) const { return chunk_in_row < trailers; }
  __host__ __device__ int offset_in_row(int chunk_in_row) const { return chunk_in_row * chunk_bytes; }
  // How many bytes of the row this chunk carries.
  __host__ __device__ int bytes_of_row(int chunk_in_row) const {
    const int rest = row_bytes - offset_in_row(chunk_in_row);
    return rest < chunk_bytes ? rest : chunk_bytes;
  }
  // The size of this chunk's packet, including its trailer if it has one.
  __host__ __device__ int bytes_on_wire(int chunk_in_row) const {
    return has_trailer(chunk_in_row) ? full_bytes : bytes_of_row(chunk_in_row);
  }
};

// The circular buffer in a rank's window through which normal mode streams packets.
//
// The chunks that pass through a ring are numbered: chunk index = entry x chunks_per_row + chunk_in_row, where entries
// are as in route.hpp. Chunk index c uses slot c mod slots.
//
// A slot has one or more parts, each with room for one packet. In a dispatch it has one, which the ring's owner writes
// and all destinations read. In a combine the peers write and the owner reads, so it has one part for each other rank
// of the node, or one for each top-k column if every expanded row travels.
struct Ring {
  byte* base;  // In this rank's window.
  Divisor slots;
  int parts;
  int part_stride;

  __host__ __device__ unsigned slot_of(unsigned chunk_index) const { return chunk_index % slots; }
  __host__ __device__ byte* part(unsigned slot, int index = 0) const {
    return base + (size_t{slot} * parts + index) * part_stride;
  }
};

// How a block's dynamic shared memory is divided into stages. A stage is room for one packet. Its header holds its
// barriers and, in a pipeline, its metadata.
//
//   | header of each stage | data of each stage |
struct StageLayout {
  static constexpr int kHeaderBytes = 32;

  int count;
  int stride;
  int data_start;

  StageLayout() = default;
  StageLayout(int count, int stride)
      : count(count), stride(stride), data_start(round_up(header_at(count), kLineBytes)) {}

  // The most stages that fit. Aligning the data to a cache line can cost one of them.
  static int how_many_fit(int shared_bytes, int stride) {
    const int count = shared_bytes / (kHeaderBytes + stride);
    return StageLayout(count, stride).bytes() <= shared_bytes ? count : count - 1;
  }

  __host__ __device__ static int header_at(int stage) { return stage * kHeaderBytes; }
  __host__ __device__ int data_at(int stage) const { return data_start + stage * stride; }
  __host__ __device__ int bytes() const { return data_at(count); }
};

}  // namespace deep_ep
