// Reading and writing spans of pixels in either layout.
#pragma once

#include "mask.h"

namespace soag {
namespace {

// Some pixels of one sample. A row is a pixel if channels are last, and otherwise a channel.
struct Span {
  Span(const Shape& shape, Index sample, Range pixels)
      : channels_last(shape.channels_last),
        rows(channels_last ? pixels.size() : shape.channels),
        columns(channels_last ? shape.channels : pixels.size()),
        stride(channels_last ? shape.channels : shape.pixels),
        start(sample * shape.channels * shape.pixels + pixels.begin * (channels_last ? shape.channels : 1)) {}

  template <class T> Rows<T> of(T* tensor) const { return {tensor + start, stride}; }

  // Visits every vector. `prepare(per_channel)` returns the function `(row, column, count, pick)` that handles one,
  // where `per_channel(values)` gives the values of its channels. So those are loaded once for many vectors.
  // `pick(a, b)` is `a` at real pixels and `b` at the others. `real` is the span's share of a PartMask.
  template <class R, class Prepare> SOAG_INLINE void visit(const R* real, Prepare prepare) const {
    const Index rows = this->rows, columns = this->columns;
    if (channels_last) {
      with_mask<Across::channels>(real, [=](auto pick) SOAG_LAMBDA {
        for (Index first = 0; first < rows; first += kVisitRows) {
          for_vectors<R>(columns, [=](Index c, Index count) SOAG_LAMBDA {
            auto body = prepare([=](const R* values) SOAG_LAMBDA { return load(values + c, count); });
            for (Index r = first, end = least(first + kVisitRows, rows); r < end; ++r)
              body(r, c, count, [=](Vec<R> a, Vec<R> b) SOAG_LAMBDA { return pick(r, a, b); });
          });
        }
      });
    } else {
      with_mask<Across::pixels>(real, [=](auto pick) SOAG_LAMBDA {
        for (Index r = 0; r < rows; ++r) {
          auto body = prepare([=](const R* values) SOAG_LAMBDA { return splat(values[r]); });
          for_vectors<R>(columns, [=](Index c, Index count) SOAG_LAMBDA {
            body(r, c, count, [=](Vec<R> a, Vec<R> b) SOAG_LAMBDA { return pick(c, a, b); });
          });
        }
      });
    }
  }

  bool channels_last;
  Index rows, columns, stride, start;
};

// Prefetches the span that follows the current one, a few lines at a time while a product runs. Otherwise memory
// would be idle during each product, and the FMA pipes during each copy.
class Lookahead {
 public:
  // `steps` is the product's number of vector multiply-adds. A tensor may be null.
  template <class T>
  Lookahead(const Shape& shape, Index sample, Range pixels, Index steps, const T* first, const T* second = nullptr,
            const T* third = nullptr) {
    const Index begin = pixels.end < shape.pixels ? pixels.end : 0;
    if ((sample += begin == 0) == shape.batch) return;
    const Span next(shape, sample, {begin, least(begin + pixels.size(), shape.pixels)});
    const bool gapless = next.columns == next.stride;
    rows_ = gapless ? 1 : next.rows;
    row_bytes_ = next.columns * (gapless ? next.rows : 1) * sizeof(T);
    stride_bytes_ = next.stride * sizeof(T);
    const T* tensors[] = {first, second, third};
    for (const T* tensor : tensors) {
      if (tensor) row_[tensors_++] = reinterpret_cast<const char*>(tensor + next.start);
    }
    rate_ = ceil_div(rows_ * row_bytes_ * kScale, steps);
  }

  // The same for a tile of one or two matrices, whose rows are `stride` elements long.
  Lookahead(Type type, Index stride, Range rows, Range columns, Index steps, const void* first, const void* second) {
    if (rows.size() <= 0) return;
    const Index bytes = element_bytes(type), start = (rows.begin * stride + columns.begin) * bytes;
    rows_ = rows.size(), row_bytes_ = columns.size() * bytes, stride_bytes_ = stride * bytes;
    row_[tensors_++] = static_cast<const char*>(first) + start;
    if (second) row_[tensors_++] = static_cast<const char*>(second) + start;
    rate_ = ceil_div(rows_ * row_bytes_ * kScale, steps);
  }

  SOAG_INLINE void advance(Index steps) {
    for (credit_ += steps * rate_; credit_ > 0 && rows_ > 0;) {
      const Index end = least(at_ + round_up(credit_, kScale * kLineBytes) / kScale, row_bytes_);
      for (int i = 0; i < tensors_; ++i) {
        for (const char *line = row_[i] + at_, *last = row_[i] + end; line < last; line += kLineBytes)
          __builtin_prefetch(line);
      }
      credit_ -= (end - at_) * kScale;
      if ((at_ = end) < row_bytes_) return;
      at_ = 0;
      if (--rows_ == 0) return;
      for (int i = 0; i < tensors_; ++i) row_[i] += stride_bytes_;
    }
  }

 private:
  static constexpr Index kScale = 1024;  // `rate_` is in bytes for this many steps.
  const char* row_[3];
  int tensors_ = 0;
  Index rows_ = 0, row_bytes_ = 0, stride_bytes_ = 0, rate_ = 0, at_ = 0, credit_ = 0;
};

}  // namespace
}  // namespace soag
