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

// to[r][c] = from[r][c], and zeros to the end of each row's last vector.
template <class T, class R> void copy_padded(Rows<T> from, Index rows, Index columns, Rows<R> to) {
  write_padded(to, rows, columns, [=](Index r, Index c, Index count) SOAG_LAMBDA { return load(from[r] + c, count); });
}

// to[c][r] = element (r, c) for r < written, where rows from `rows` on are zeros. `read(r, c, count)` loads a vector.
template <class To, class Read>
SOAG_INLINE void transpose_from(Read read, Index rows, Index columns, Rows<To> to, Index written) {
  constexpr int lanes = kLanes<To>;
  auto square = [=](Index r, Index c, Index row_count, Index column_count, Index written_count) SOAG_LAMBDA {
    Vec<To> block[lanes];
    SOAG_UNROLL for (int i = 0; i < lanes; ++i) block[i] = i < row_count ? read(r + i, c, column_count) : Vec<To>{};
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

template <class From, class To> void transpose(Rows<From> from, Index rows, Index columns, Rows<To> to, Index written) {
  transpose_from([=](Index r, Index c, Index count) SOAG_LAMBDA { return load(from[r] + c, count); }, rows, columns, to,
                 written);
}

template <class R> void fill_zeros(Rows<R> to, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) std::memset(to[r], 0, columns * sizeof(R));
}

}  // namespace
}  // namespace soag
