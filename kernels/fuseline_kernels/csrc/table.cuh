// What a table's kernels share: where its vectors lie, and the order of its strings.
#pragma once

#include "elements.cuh"
#include "layout.cuh"

namespace fuseline {

constexpr int kWholePlaneBytes = kTileStrips * kStripBytes;

// The hi of a row's 8 columns, as weight_piece_offset gives them. Any lo lies kWholePlaneBytes further on.
__device__ inline uint8_t* vector_piece(const Table& table, uint8_t* tile, int slot, int column) {
  return tile + column / kPlaneColumns * table.parts * kWholePlaneBytes + weight_piece_offset(slot, column);
}

// A query takes whole steps, each of two planes.
__device__ inline int padded_query_width(const Table& table) {
  return ceil_div(table.planes, 2) * 2 * kPlaneColumns;
}

// Negative, zero or positive, by their bytes.
__device__ inline int compare_strings(const Cell& a, const uint64_t* a_heap, const Cell& b,
                                      const uint64_t* b_heap) {
  const int words = ceil_div(min(a.length, b.length), 8);
#pragma unroll 1
  for (int word = 0; word < words; ++word) {
    const uint64_t x = a_heap[a.start + word], y = b_heap[b.start + word];
    if (x == y) continue;
    const int shift = (__ffsll(x ^ y) - 1) / 8 * 8;  // the first byte is the lowest
    return static_cast<int>(x >> shift & 0xff) - static_cast<int>(y >> shift & 0xff);
  }
  return a.length - b.length;
}

}  // namespace fuseline
