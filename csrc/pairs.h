// Tiles of bf16 pairs, for CPUs that multiply two pairs in one instruction. A pair is held in a float's bits.
//
// These tiles are not centred: the products of bf16 values are exact in fp32, and centring would round them again.
#pragma once

#include "tile.h"

namespace soag {
namespace {

// One square of the next function.
SOAG_NOINLINE inline void transpose_pairs(Rows<const Bf16> from, Index rows, Index columns, Rows<float> to) {
  constexpr int lanes = kLanes<float>;
  Vec<float> block[lanes];
  SOAG_UNROLL for (int i = 0; i < lanes; ++i) block[i] = load_pairs(from[least(i, rows - 1)], i < rows ? columns : 0);
  transpose_square(block);
  SOAG_UNROLL for (int i = 0; i < lanes; ++i) {
    if (2 * i < columns) store(to[i], block[i]);
  }
}

// to[c][r] = (from[r][2c], from[r][2c + 1]), where a last pair may end in a zero.
inline void pair_columns_transposed(Rows<const Bf16> from, Index rows, Index columns, Rows<float> to) {
  constexpr int lanes = kLanes<float>;
  for (Index r = 0; r < rows; r += lanes) {
    for (Index c = 0; 2 * c < columns; c += lanes)
      transpose_pairs(from.at(r, 2 * c), least(rows - r, lanes), least(columns - 2 * c, 2 * lanes), to.at(c, r));
  }
}

// to[r][c] = (from[2r][c], from[2r + 1][c]).
inline void pair_rows(Rows<const Bf16> from, Index rows, Index columns, Rows<float> to) {
  auto read = [=](Index r, Index c, Index count) SOAG_LAMBDA { return extend(load_stored(from[r] + c, count)); };
  for (Index r = 0; r < rows; r += 2) {
    for_vectors<float>(columns, [=](Index c, Index count) SOAG_LAMBDA {
      store(to[r / 2] + c, (Vec<float>)(read(r, c, count) | (r + 1 < rows ? read(r + 1, c, count) << 16 : Words{})));
    });
  }
}

// Zeroes the masked halves of a tile's pairs.
inline void zero_masked_pairs(Rows<float> tile, Index pixels, Index channels, const std::uint8_t* mask) {
  std::uint32_t bits[kTileRows] = {};
  for (Index r = 0; r < pixels / 2; ++r) bits[r] = (mask[2 * r] ? 0xffff : 0) | (mask[2 * r + 1] ? 0xffff0000 : 0);
  if (pixels % 2 && mask[pixels - 1]) bits[pixels / 2] = 0xffff;
  for (Index c = 0; c < channels; c += kLanes<float>) {
    for (Index r = 0; r < ceil_div(pixels, 2); ++r)
      store(tile[r] + c, (Vec<float>)((Words)load(tile[r] + c) & bits[r]));
  }
}

}  // namespace
}  // namespace soag
