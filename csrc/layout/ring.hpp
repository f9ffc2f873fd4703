// How rows are cut up to travel, and where the pieces lie in a window's ring and in shared memory.
#pragma once

#include "layout/basics.hpp"

namespace deep_ep {

constexpr int kMaxPieceBytes = 16 << 10;

// What belongs to a token. Only `rows` is always there.
struct Payload {
  Matrix rows, indices, weights, scales;
};

// A row travels as one or more pieces, and the token's other fields ride behind the first, or if need be behind each:
//
//   | piece 0 | indices | weights | scales |      | piece 1 |      ...
struct Packet {
  int row_bytes;
  int piece_bytes;  // The last piece may be shorter.
  Divisor pieces;
  int indices_at, weights_at, scales_at;
  int full_bytes;  // A piece with its trailer.
  int trailers;    // The pieces that have one.

  static Packet of(const Payload& payload, int max_piece_bytes, bool trail_all) {
    Packet packet;
    packet.row_bytes = payload.rows.row_bytes;
    const int even_share = ceil_div(packet.row_bytes, ceil_div(packet.row_bytes, max_piece_bytes));
    packet.piece_bytes = even_share == packet.row_bytes ? even_share : round_up(even_share, kLineBytes);
    packet.pieces = Divisor(ceil_div(packet.row_bytes, packet.piece_bytes));
    packet.indices_at = packet.piece_bytes;
    packet.weights_at = packet.indices_at + payload.indices.row_bytes;
    packet.scales_at = packet.weights_at + payload.weights.row_bytes;
    packet.full_bytes = round_up(packet.scales_at + payload.scales.row_bytes, kVectorBytes);
    packet.trailers = packet.full_bytes == packet.piece_bytes ? 0 : trail_all ? int(packet.pieces) : 1;
    return packet;
  }

  __host__ __device__ int stride() const { return round_up(full_bytes, kLineBytes); }
  __host__ __device__ bool has_trailer(int piece) const { return piece < trailers; }
  __host__ __device__ int offset_in_row(int piece) const { return piece * piece_bytes; }
  __host__ __device__ int bytes_of_row(int piece) const {
    const int rest = row_bytes - offset_in_row(piece);
    return rest < piece_bytes ? rest : piece_bytes;
  }
  __host__ __device__ int bytes_on_wire(int piece) const {
    return has_trailer(piece) ? full_bytes : bytes_of_row(piece);
  }
};

// A unit is one piece of one token, numbered token x pieces + piece. Unit u of a ring's owner uses slot u mod slots. In
// dispatch a slot has one part, which all destinations read; in combine it has parts for the peers to write.
struct Ring {
  byte* base;  // In our own window.
  Divisor slots;
  int parts;
  int part_stride;

  __host__ __device__ unsigned slot_of(unsigned unit) const { return unit % slots; }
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
