// Operations on tiles that fit in cache: copies, transposes and the register-tiled product behind every contraction.
#pragma once

#include "work.h"

namespace soag {
namespace {

// to[r][c] = from[r][c], and zeros to the end of each row's last vector.
template <class T, class R> void copy_padded(Rows<T> from, Index rows, Index columns, Rows<R> to) {
  for (Index r = 0; r < rows; ++r) {
    for_vectors<R>(columns, [=](Index c, Index count) SOAG_LAMBDA { store(to[r] + c, load(from[r] + c, count)); });
  }
}

// to[c][r] = from[r][c] for r < written, where rows that `from` lacks are zeros.
template <class From, class To> void transpose(Rows<From> from, Index rows, Index columns, Rows<To> to, Index written) {
  constexpr int lanes = kLanes<To>;
  auto square = [=](Index r, Index c, Index row_count, Index column_count, Index written_count) SOAG_LAMBDA {
    Vec<To> block[lanes];
    SOAG_UNROLL for (int i = 0; i < lanes; ++i) block[i] = i < row_count ? load(from[r + i] + c, column_count) : Vec<To>{};
    transpose_square(block);
    SOAG_UNROLL for (int i = 0; i < lanes; ++i) {
      if (i < column_count) store(to[c + i] + r, block[i], written_count);
    }
  };
  for (Index r = 0; r < rows; r += lanes) {
    for (Index c = 0; c < columns; c += lanes) {
      if (r + lanes <= rows && c + lanes <= columns) square(r, c, lanes, lanes, lanes);
      else square(r, c, rows - r, columns - c, written - r);
    }
  }
}

template <class R> void fill_zeros(Rows<R> to, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) std::memset(to[r], 0, columns * sizeof(R));
}

// The left operand of a product, which is read one element at a time and so may have any strides.
template <class R> struct Left {
  const R* data;
  Index row_stride, depth_stride;
  Left at(Index row, Index depth) const { return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride}; }
};
template <class R> Left<std::remove_const_t<R>> as_is(Rows<R> m) { return {m.data, m.stride, 1}; }
template <class R> Left<std::remove_const_t<R>> transposed(Rows<R> m) { return {m.data, 1, m.stride}; }

// Whole tiles of Height rows by Vectors vectors, each summed in registers; then lower tiles for the rows left over.
template <class R, int Vectors, int Height = tile_rows(Vectors)>
void multiply_panel(Index rows, Index depth, Left<R> left, Rows<R> right, Rows<R> out, bool add) {
  Index row = 0;
  for (; row + Height <= rows; row += Height) {
    Vec<R> sums[Height][Vectors] = {};
    const R *a = left.at(row, 0).data, *b = right.data;
    for (Index k = depth; k > 0; --k, a += left.depth_stride, b += right.stride) {
      Vec<R> columns[Vectors];
      SOAG_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load(b + v * kLanes<R>);
      SOAG_UNROLL for (int r = 0; r < Height; ++r) {
        Vec<R> factor = splat(a[r * left.row_stride]);
        SOAG_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * columns[v];
      }
    }
    SOAG_UNROLL for (int r = 0; r < Height; ++r) {
      SOAG_UNROLL for (int v = 0; v < Vectors; ++v) {
        R* to = out[row + r] + v * kLanes<R>;
        store(to, add ? sums[r][v] + load(to) : sums[r][v]);
      }
    }
  }
  if constexpr (Height > 1) {
    constexpr int lower = Height > 4 ? 4 : Height / 2;
    if (row < rows) multiply_panel<R, Vectors, lower>(rows - row, depth, left.at(row, 0), right, out.at(row, 0), add);
  }
}

template <class R, int Vectors = kPanelVectors>
SOAG_INLINE void multiply_vectors(Index vectors, Index rows, Index depth, Left<R> left, Rows<R> right, Rows<R> out, bool add) {
  if (vectors == Vectors) multiply_panel<R, Vectors>(rows, depth, left, right, out, add);
  else if constexpr (Vectors > 1) multiply_vectors<R, Vectors - 1>(vectors, rows, depth, left, right, out, add);
}

// out = left × right, or out += left × right. `columns` is rounded up to whole vectors, in `right` and in `out`.
template <class R> void multiply(Index rows, Index columns, Index depth, Left<R> left, Rows<R> right, Rows<R> out, bool add) {
  for_pieces({0, depth}, columns <= kPanel<R> / 2 ? 2 * kDepth : kDepth, 1, [&](Range k) {
    for_pieces({0, columns}, kPanel<R>, kLanes<R>, [&](Range c) {
      multiply_vectors(ceil_div(c.size(), kLanes<R>), rows, k.size(), left.at(0, k.begin), right.at(k.begin, c.begin),
                       out.at(0, c.begin), add || k.begin > 0);
    });
  });
}

}  // namespace
}  // namespace soag
