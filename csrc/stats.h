// Finding things in a row of stats, whose layout is in passes.h.
//
// The triangle is cut into strips of kStrip columns, and each strip into one run for each row. First come the runs
// above the diagonal blocks, strip by strip, and then the blocks' triangles. So a strip's columns of the weights stay
// in L1 while its rows go by, and nearly every run is a whole, aligned vector.
#pragma once

#include "work.h"

namespace soag {
namespace {

constexpr Index kStrip = 16;

// Walks along the packed triangle.
class Cursor {
 public:
  explicit Cursor(Index channels) : channels_(channels) { start_strip(kStrip); }

  // Calls `body(t, i, columns)` for each run among the next `count` entries, which are numbered from 0.
  template <class Body> SOAG_INLINE void advance(Index count, Body body) {
    for (Index t = 0; t < count;) {
      const Index end = least(strip_ + kStrip, channels_), run = least(count - t, end - j_);
      body(t, i_, Range{j_, j_ + run});
      t += run;
      if ((j_ += run) < end) continue;
      if (++i_ == (diagonal_ ? end : strip_)) start_strip(strip_ + kStrip);
      else j_ = most(i_, strip_);
    }
  }

  void skip(Index count) {
    advance(count, [](Index, Index, Range) {});
  }

 private:
  void start_strip(Index strip) {
    if (strip >= channels_) strip = 0, diagonal_ = true;
    strip_ = j_ = strip;
    i_ = diagonal_ ? strip : 0;
  }

  Index channels_, strip_, i_, j_;
  bool diagonal_ = false;
};

template <class R> auto exact_means(Rows<R> stats, Index channels) {
  using Exact = std::conditional_t<std::is_const_v<R>, const double, double>;
  return Rows<Exact>{reinterpret_cast<Exact*>(stats.data + exact_start(channels)),
                     Index(stats.stride * sizeof(R) / sizeof(double))};
}

// A sample's number of real pixels, or kLost.
template <class R> auto& real_pixels(R* row, Index channels) {
  return exact_means(Rows<R>{row, 0}, channels).data[channels + 1];
}

// Makes a sample add nothing to any result.
template <class R> void clear_stats(R* row, Index channels, double pixels) {
  std::memset(row, 0, stats_size(channels) * sizeof(R));
  real_pixels(row, channels) = pixels;
}

// Calls `body(t, i, j, count)` for each vector of the triangle, in order. A run's last vector overlaps the next run.
template <class R, class Body> SOAG_INLINE void for_packed_vectors(Index channels, Body body) {
  Cursor(channels).advance(triangle_size(channels), [=](Index t, Index i, Range columns) SOAG_LAMBDA {
    for (Index j = 0; j < kStrip && j < columns.size(); j += kLanes<R>)
      body(triangle_start(channels) + t + j, i, columns.begin + j, columns.size() - j);
  });
}

// Writes the triangle of `square`, times `factor`, into a row of stats.
template <class R> void pack(Rows<R> square, Index channels, R factor, R* row) {
  Vec<R> diagonal = splat(factor);
  diagonal[0] /= 2;
  for_packed_vectors<R>(channels, [=](Index t, Index i, Index j, Index) SOAG_LAMBDA {
    store(row + t, load(square[i] + j) * (i == j ? diagonal : splat(factor)));
  });
}

// Writes everything in a row of stats but the triangle.
template <class R, class Mean> void write_mean(Index channels, double pixels, R* row, Mean mean) {
  const Index used = triangle_start(channels) + triangle_size(channels);
  std::memset(row + channels, 0, (triangle_start(channels) - channels) * sizeof(R));
  std::memset(row + used, 0, (stats_size(channels) - used) * sizeof(R));
  double* exact = exact_means(Rows<R>{row, 0}, channels).data;
  for (Index c = 0; c < channels; ++c) row[c] = R(exact[c] = mean(c));
  row[channels] = exact[channels] = 1;
  real_pixels(row, channels) = pixels;
}

// The symmetric matrix whose triangle is packed in a row of dstats, times `factor`. `square` needs whole vectors of
// rows and columns. What its padding holds reaches only the padding of a product.
template <class R> void unpack(const R* row, Index channels, R factor, Rows<R> square) {
  constexpr int lanes = kLanes<R>;
  for_packed_vectors<R>(channels, [=](Index t, Index i, Index j, Index count)
                                      SOAG_LAMBDA { store(square[i] + j, load(row + t) * factor, count); });
  Vec<R> lane;
  for (int l = 0; l < lanes; ++l) lane[l] = l;
  for (Index i = 0; i < channels; i += lanes) {
    for (Index j = i; j < channels; j += lanes) {
      Vec<R> block[lanes];
      SOAG_UNROLL for (int r = 0; r < lanes; ++r) block[r] = load(square[i + r] + j);
      transpose_square(block);
      SOAG_UNROLL for (int r = 0; r < lanes; ++r) {
        store(square[j + r] + i, j > i ? block[r] : lane < R(r) ? block[r] : load(square[j + r] + i));
      }
    }
  }
}

}  // namespace
}  // namespace soag
