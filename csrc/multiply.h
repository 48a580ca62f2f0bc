// The register-tiled product behind every contraction.
#pragma once

#include "image.h"

namespace soag {
namespace {

// The left operand of a product, which is read one element at a time and so may have any strides.
template <class R> struct Left {
  const R* data;
  Index row_stride, depth_stride;
  Left at(Index row, Index depth) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};
template <class R> Left<std::remove_const_t<R>> as_is(Rows<R> m) { return {m.data, m.stride, 1}; }
template <class R> Left<std::remove_const_t<R>> transposed(Rows<R> m) { return {m.data, 1, m.stride}; }

// Whole tiles of Height rows by Vectors vectors, each summed in registers; then lower tiles for the rows left over.
// It is not inlined, so that its loop has every register to itself.
template <Lanes Kind, class R, int Vectors, int Height = tile_rows(Vectors)>
SOAG_NOINLINE void multiply_panel(Index rows, Index depth, Left<R> left, Rows<R> right, Rows<R> out, bool add,
                                  Lookahead* ahead) {
  Index row = 0;
  for (; row + Height <= rows; row += Height) {
    if (ahead) ahead->advance(depth * Height * Vectors);
    Vec<R> sums[Height][Vectors] = {};
    const R *a = left.at(row, 0).data, *b = right.data;
    for (Index k = depth; k > 0; --k, a += left.depth_stride, b += right.stride) {
      Vec<R> columns[Vectors];
      SOAG_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(b + v * kLanes<R>);
      SOAG_UNROLL for (int r = 0; r < Height; ++r) {
        Vec<R> factor = splat(a[r * left.row_stride]);
        SOAG_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add<Kind>(factor, columns[v], sums[r][v]);
      }
    }
    R* to = out[row];
    SOAG_UNROLL for (int r = 0; r < Height; ++r, to += out.stride) {
      SOAG_UNROLL for (int v = 0; v < Vectors; ++v)
          store(to + v * kLanes<R>, add ? sums[r][v] + load(to + v * kLanes<R>) : sums[r][v]);
    }
  }
  if constexpr (Height > 1) {
    constexpr int lower = Height > 4 ? 4 : Height / 2;
    if (row < rows)
      multiply_panel<Kind, R, Vectors, lower>(rows - row, depth, left.at(row, 0), right, out.at(row, 0), add, ahead);
  }
}

// Calls `body` with the number of vectors in `columns`, as a constant, so that loops over them unroll.
template <class R, int Vectors = kPanelVectors, class Body> SOAG_INLINE void with_vectors(Index columns, Body body) {
  if (columns > (Vectors - 1) * kLanes<R>) body(std::integral_constant<int, Vectors>{});
  else if constexpr (Vectors > 1) with_vectors<R, Vectors - 1>(columns, body);
}

// out = left × right, or out += left × right. `columns` is rounded up to whole vectors, in `right` and in `out`.
template <Lanes Kind = Lanes::numbers, class R>
SOAG_NOINLINE void multiply(Index rows, Index columns, Index depth, Left<R> left, Rows<R> right, Rows<R> out, bool add,
                            Lookahead* ahead = nullptr) {
  for_pieces({0, depth}, kDepth, 1, [&](Range k) {
    for_pieces({0, columns}, kPanel<R>, kLanes<R>, [&](Range c) {
      with_vectors<R>(c.size(), [&](auto vectors) SOAG_LAMBDA {
        multiply_panel<Kind, R, vectors.value>(rows, k.size(), left.at(0, k.begin), right.at(k.begin, c.begin),
                                               out.at(0, c.begin), add || k.begin > 0, ahead);
      });
    });
  });
}

}  // namespace
}  // namespace soag
