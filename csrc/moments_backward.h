// The moments form's backward pass over X.
#pragma once

#include "moments.h"

namespace soag {
namespace {

// The symmetric matrix whose upper triangle is packed in a row of dstats, times `factor`.
// Its padding holds neighbouring entries, which reach only the padding of a product.
template <class R> void unpack(const R* row, Index channels, R factor, Rows<R> square) {
  constexpr int lanes = kLanes<R>;
  Vec<R> lane;
  for (int l = 0; l < lanes; ++l) lane[l] = l;
  for (Index i = 0; i < channels; i += lanes) {
    for (Index j = i; j < channels; j += lanes) {
      Vec<R> block[lanes];
      SOAG_UNROLL for (int r = 0; r < lanes; ++r) {
        block[r] = load(row + packed_row(channels, least(i + r, channels - 1)) + j) * factor;
        store(square[i + r] + j, block[r]);
      }
      transpose_square(block);
      SOAG_UNROLL for (int r = 0; r < lanes; ++r) {
        store(square[j + r] + i, j > i ? block[r] : lane < R(r) ? block[r] : load(square[j + r] + i));
      }
    }
  }
}

// A value for each channel, as it applies to the vector at [row][column] of a tile.
template <bool ChannelsLast, class R> SOAG_INLINE Vec<R> per_channel(const R* values, Index row, Index column, Index count) {
  if constexpr (ChannelsLast) return load(values + column, count);
  else return splat(values[row]);
}

// Calls `body` with std::true_type or std::false_type.
template <class Body> SOAG_INLINE void with_flag(bool flag, Body body) {
  if (flag) body(std::true_type{});
  else body(std::false_type{});
}

// dX = ((M + Mᵀ)(X − μ) + dμ) / pixels + dY ⊙ (1 + gate), where `dy` and `gate` may be null.
// A worker owns whole parts. Tiles keep the layout of X, so the two layouts swap the product's operands.
template <class T, class R = Real<T>>
void moments_backward(Threads threads, Shape shape, const T* x, const R* stats, const R* dstats, const T* dy, const R* gate, T* dx) {
  const Index channels = shape.channels, padded = round_up(channels, kLanes<R>);
  const Team team(threads, double(shape.batch) * shape.pixels * (channels + 8) * padded / kLanes<R>);
  const Parts parts(team, shape);
  const Index busy = least(team.workers, parts.count), tile_pixels = shape.channels_last ? 96 : 128;
  const Scratch<R> squares(busy, padded, channels);
  const Scratch<R> tiles(2 * busy, shape.channels_last ? tile_pixels : channels, shape.channels_last ? channels : tile_pixels);
  const R inverse = R(1) / shape.pixels;

  with_flag(shape.channels_last, [&](auto last) {
    parts.run([&](Index worker, Index, Index sample, Range pixels) {
      const Rows<R> square = squares[worker], centred = tiles[2 * worker], product = tiles[2 * worker + 1];
      const R *mean = stats + sample * stats_size(channels), *dmean = dstats + sample * stats_size(channels);
      unpack(dmean, channels, inverse, square);
      for_pieces(pixels, tile_pixels, kLanes<R>, [&](Range span) {
        const Index rows = last ? span.size() : channels, columns = last ? channels : span.size();
        const Rows<const T> from = pixels_from(x, shape, sample, span.begin);
        for (Index r = 0; r < rows; ++r) {
          for_vectors<R>(columns, [=](Index c, Index count) SOAG_LAMBDA {
            store(centred[r] + c, load(from[r] + c, count) - per_channel<last>(mean, r, c, count));
          });
        }
        multiply(rows, columns, channels, as_is(last ? centred : square), last ? square : centred, product, false);
        const Rows<T> to = pixels_from(dx, shape, sample, span.begin);
        const T* upstream = dy ? dy + (to.data - dx) : nullptr;
        const R* gates = dy ? gate + sample * channels : nullptr;
        for (Index r = 0; r < rows; ++r) {
          for_vectors<R>(columns, [=](Index c, Index count) SOAG_LAMBDA {
            Vec<R> sum = load(product[r] + c) + per_channel<last>(dmean, r, c, count) * inverse;
            if (upstream) sum += load(upstream + r * to.stride + c, count) * (1 + per_channel<last>(gates, r, c, count));
            store(to[r] + c, sum, count);
          });
        }
      });
    });
  });
}

}  // namespace
}  // namespace soag
