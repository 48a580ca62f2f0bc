// The moments form's backward pass over X.
#pragma once

#include "multiply.h"
#include "stats.h"

namespace soag {
namespace {

// dX = ((M + Mᵀ)(X − μ) + dμ) / pixels + dY ⊙ factor, or just dY at masked pixels. `dy` may be null.
// A worker owns whole parts. Tiles keep the layout of X, so the two layouts swap the product's operands.
// bf16 pairs are no use here: M rounded to bf16 would lose a signal that the filters cancel.
template <class T, class R = Real<T>>
void moments_backward(Threads threads, Shape shape, const T* x, const R* stats, Rows<R> dstats, const T* dy,
                      const R* factor, T* dx) {
  const bool last = shape.channels_last;
  const Index channels = shape.channels, padded = round_up(channels, kLanes<R>),
              tile_pixels = backward_pixels(channels, last);
  const Team team(threads, double(shape.batch) * shape.pixels * (channels + 8) * padded / kLanes<R>);
  const Parts parts(team, shape, channels);
  const Index busy = least(team.workers, parts.count);
  const Scratch<R> squares(busy, padded, channels),
      tiles(2 * busy, last ? tile_pixels : channels, last ? channels : tile_pixels);

  parts.run([&](Index worker, Index, Index sample, Range pixels) {
    const Rows<R> square = squares[worker], tile = tiles[2 * worker], product = tiles[2 * worker + 1];
    const R *mean = stats + sample * stats_size(channels), *dmean = dstats[sample];
    const R* factors = dy ? factor + sample * channels : nullptr;
    const R inverse = R(1) / most(Index(real_pixels(mean, channels)), 1);
    const PartMask<R> mask(shape, sample, pixels);
    unpack(dmean, channels, inverse, square);

    for_pieces(pixels, tile_pixels, last ? 24 : kLanes<R>, [&](Range range) {
      const Span span(shape, sample, range);
      const Index real = mask.count == pixels.size() ? range.size() : count_real(shape, sample, range);
      if (real > 0) {  // What a masked pixel holds reaches only its own share of the product.
        span.visit<R>(nullptr, [=](auto per_channel) SOAG_LAMBDA {
          return [=, shift = per_channel(mean)](Index r, Index c, Index count, auto)
                     SOAG_LAMBDA { store(tile[r] + c, load(span.of(x)[r] + c, count) - shift); };
        });
        Lookahead ahead(shape, sample, range, span.rows * ceil_div(span.columns, kLanes<R>) * channels, x, dy, dx);
        multiply(span.rows, span.columns, channels, as_is(last ? tile : square), last ? square : tile, product, false,
                 &ahead);
      }
      span.visit<R>(real < range.size() ? mask.of(range) : nullptr, [=](auto per_channel) SOAG_LAMBDA {
        return [=, shift = per_channel(dmean) * inverse, gain = dy ? per_channel(factors) : Vec<R>{}](
                   Index r, Index c, Index count, auto pick) SOAG_LAMBDA {
          const Vec<R> passed = dy ? load(span.of(dy)[r] + c, count) : Vec<R>{};
          store(span.of(dx)[r] + c, pick(load(product[r] + c) + shift + passed * gain, passed), count);
        };
      });
    });
  });
}

}  // namespace
}  // namespace soag
