// The moments form's backward pass over X.
#pragma once

#include "multiply.h"
#include "pairs.h"
#include "stats.h"

namespace soag {
namespace {

// Rounds `square` to bf16 pairs in place, and takes its product with `mean` from `constant`. That does the centring,
// with the same rounded matrix that then meets X.
inline void pair_and_centre(Rows<float> square, Index channels, const float* mean, float* constant) {
  for (Index r = 0; r < channels; ++r) {
    for (Index c = 0; c < channels; c += kLanes<float>) {
      store(constant + c, load(constant + c) - mean[r] * widen<Bf16>(narrow<Bf16>(load(square[r] + c))));
    }
  }
  pair_rows(square, channels, channels, square);
}

// dX = ((M + Mᵀ)(X − μ) + dμ) / pixels + dY ⊙ (1 + gate), where `dy` and `gate` may be null.
// A worker owns whole parts. Tiles keep the layout of X, so the two layouts swap the product's operands.
template <class T, class R = Real<T>>
void moments_backward(Threads threads, Shape shape, const T* x, const R* stats, const R* dstats, const T* dy,
                      const R* gate, T* dx) {
  constexpr Lanes kind = kLanesFor<T>;
  const bool last = shape.channels_last;
  const Index channels = shape.channels, padded = round_up(channels, kLanes<R>),
              tile_pixels = backward_pixels(channels, last);
  const Index depth = kind == Lanes::pairs ? ceil_div(channels, 2) : channels;
  const Team team(threads, double(shape.batch) * shape.pixels * (channels + 8) * padded / kLanes<R>);
  const Parts parts(team, shape);
  const Index busy = least(team.workers, parts.count);
  const Scratch<R> squares(busy, padded + 1, channels),
      tiles(2 * busy, last ? tile_pixels : channels, last ? channels : tile_pixels);
  const R inverse = R(1) / shape.pixels;

  parts.run([&](Index worker, Index, Index sample, Range pixels) {
    const Rows<R> square = squares[worker], tile = tiles[2 * worker], product = tiles[2 * worker + 1];
    const R *mean = stats + sample * stats_size(channels), *dmean = dstats + sample * stats_size(channels);
    const R* gates = dy ? gate + sample * channels : nullptr;
    R* constant = square[padded];
    for (Index c = 0; c < channels; c += kLanes<R>) store(constant + c, load(dmean + c) * inverse);
    unpack(dmean, channels, inverse, square);
    if constexpr (kind == Lanes::pairs) pair_and_centre(square, channels, mean, constant);

    for_pieces(pixels, tile_pixels, last ? 24 : kLanes<R>, [&](Range range) {
      const Span span(shape, sample, range);
      if constexpr (kind == Lanes::pairs) {
        if (last) pair_columns(span.of(x), span.rows, span.columns, tile);
        else pair_rows(span.of(x), span.rows, span.columns, tile);
      } else {
        span.visit<R>([=](auto per_channel) SOAG_LAMBDA {
          return [=, shift = per_channel(mean)](Index r, Index c, Index count)
                     SOAG_LAMBDA { store(tile[r] + c, load(span.of(x)[r] + c, count) - shift); };
        });
      }
      Lookahead ahead(shape, sample, range, span.rows * ceil_div(span.columns, kLanes<R>) * depth, x, dy, dx);
      const Left<R> left = last ? as_is(tile) : kind == Lanes::pairs ? transposed(square) : as_is(square);
      multiply<kind>(span.rows, span.columns, depth, left, last ? square : tile, product, false, &ahead);
      span.visit<R>([=](auto per_channel) SOAG_LAMBDA {
        return [=, shift = per_channel(constant), gain = dy ? 1 + per_channel(gates) : Vec<R>{}](
                   Index r, Index c, Index count) SOAG_LAMBDA {
          const Vec<R> sum = load(product[r] + c) + shift;
          store(span.of(dx)[r] + c, dy ? sum + load(span.of(dy)[r] + c, count) * gain : sum, count);
        };
      });
    });
  });
}

}  // namespace
}  // namespace soag
