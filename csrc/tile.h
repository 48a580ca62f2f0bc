// Copies and transposes of tiles that fit in cache.
#pragma once

#include "work.h"

namespace soag {
namespace {

// Writes `rows` × `columns` elements, where `value(r, c, count)` gives a vector of them. With `Padded`, the whole of
// each row's last vector is written.
template <bool Padded = false, class T, class Value>
SOAG_INLINE void write_tile(Rows<T> to, Index rows, Index columns, Value value) {
  for (Index first = 0; first < rows; first += kVisitRows) {
    for_vectors<T>(columns, [=](Index c, Index count) SOAG_LAMBDA {
      for (Index r = first, end = least(first + kVisitRows, rows); r < end; ++r)
        store(to[r] + c, value(r, c, count), Padded ? kLanes<T> : count);
    });
  }
}

template <class T, class Value> SOAG_INLINE void write_padded(Rows<T> to, Index rows, Index columns, Value value) {
  write_tile<true>(to, rows, columns, value);
}

template <class From, class To> void copy_tile(Rows<From> from, Index rows, Index columns, Rows<To> to) {
  write_tile(to, rows, columns, [=](Index r, Index c, Index count) SOAG_LAMBDA { return load(from[r] + c, count); });
}

// to[r][c] = from[r][c], and zeros to the end of each row's last vector.
template <class T, class R> void copy_padded(Rows<T> from, Index rows, Index columns, Rows<R> to) {
  write_padded(to, rows, columns, [=](Index r, Index c, Index count) SOAG_LAMBDA { return load(from[r] + c, count); });
}

// One square of a transposition, which is `Whole` or else has the sizes given. Inlined into its loop, it would keep an
// address for every row, and take three times as long.
template <bool Whole, class From, class To>
SOAG_NOINLINE void transpose_block(Rows<From> from, Rows<To> to, Index rows, Index columns, Index written) {
  constexpr int lanes = kLanes<To>;
  Vec<To> block[lanes];
  SOAG_UNROLL for (int i = 0; i < lanes; ++i) block[i] =
      Whole || i < rows ? load(from[i], Whole ? lanes : columns) : Vec<To>{};
  transpose_square(block);
  SOAG_UNROLL for (int i = 0; i < lanes; ++i) {
    if (Whole || i < columns) store(to[i], block[i], Whole ? lanes : written);
  }
}

// to[c][r] = element (r, c) for r < written, where rows from `rows` on are zeros.
template <class From, class To> void transpose(Rows<From> from, Index rows, Index columns, Rows<To> to, Index written) {
  constexpr int lanes = kLanes<To>;
  for (Index r = 0; r < rows; r += lanes) {
    for (Index c = 0; c < columns; c += lanes) {
      const bool whole = r + lanes <= rows && c + lanes <= columns;
      (whole ? transpose_block<true, const From, To>
             : transpose_block<false, const From, To>)({from[r] + c, from.stride}, to.at(c, r), rows - r, columns - c,
                                                       written - r);
    }
  }
}

template <class R> void fill_zeros(Rows<R> to, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) std::memset(to[r], 0, columns * sizeof(R));
}

}  // namespace
}  // namespace soag
