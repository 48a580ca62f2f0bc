// The streamed form, as three products that read X, the weights and the kept projections where they lie.
//
// Their rows are all the pixels of the batch. Both projections are stacked along one axis, in bands: kBand filters of
// the first, and then the same filters of the second. The kept projections are [bands][rows][2 × kBand].
#pragma once

#include "blocks.h"
#include "panel.h"

namespace soag {
namespace {

template <class R> class Stream {
 public:
  Stream(Threads threads, const Shape& shape, const void* x, const Weights& weights)
      : shape_(shape),
        x_(x),
        weights_(weights),
        rows_(shape.batch * shape.pixels),
        stacked_(stacked_width(weights.width)),
        team_(threads, double(rows_ + 8) * (shape.channels + 8) * stacked_ / kLanes<R>),
        shares_(1, 1, shape.batch) {
    for (Index s = 0; s < shape.batch; ++s) shares_[0][0][s] = R(1) / most(count_real(shape, s, {0, shape.pixels}), 1);
  }

  // z = mean over real pixels of U ⊙ V. It writes U and V to `kept`, unless that is null.
  void forward(R* kept, R* z) const {
    const Blocks<R> blocks(team_, rows_, stacked_, 6, kTallBlockRows);
    const Index width = weights_.width;
    // A sample's sum over the `index`th block of rows is in row sample + index, which no other pair shares.
    const Scratch<R> partial(1, shape_.batch + blocks.down, stacked_ / 2), biases(1, 1, stacked_);
    fill_zeros(biases[0], 1, stacked_);
    for_filters(weights_, {0, stacked_}, [&](Index at, Range filters, auto, auto* bias) {
      if (bias) store_filters(biases[0][0] + at, bias + filters.begin, filters.size());
    });
    multiply_blocks(
        blocks, shape_.channels, !shape_.channels_last,
        [&](Range rows, Range, Range channels, Rows<R> tile) {
          for_spans(x_, rows, channels, [&](auto span, Index pixels, Index at) {
            if (shape_.channels_last) copy_padded(span, pixels, channels.size(), tile);
            else copy_padded(span, channels.size(), pixels, tile.at(0, at));
          });
        },
        [&](Range channels, Range stacked, Rows<R> tile) {
          if (stacked.end > 2 * width) fill_zeros(tile, channels.size(), stacked.size());
          for_filters(weights_, stacked, [&](Index at, Range filters, auto weight, auto*) {
            transpose(weight.at(filters.begin, channels.begin), filters.size(), channels.size(), tile.at(0, at), kBand);
          });
        },
        [&](Range channels, Range stacked, Index steps) { return weights_ahead(stacked, channels, steps); },
        [&](Index index, Range rows, Range stacked, Rows<R> block) {
          for_samples(rows, [&](Index sample, Range pixels, Index at) {
            const Index first = rows.begin + at;
            for_band_vectors(stacked, [&](Index j, Index filter) SOAG_LAMBDA {
              const Vec<R> a = load(biases[0][0] + j), b = load(biases[0][0] + j + kBand);
              const Rows<R> from = block.at(at, j - stacked.begin), to = kept ? band(kept, first, j) : Rows<R>{};
              Vec<R> sum{};
              for (Index p = 0; p < pixels.size(); ++p) {
                const Vec<R> u = load(from[p]) + a, v = load(from[p] + kBand) + b;
                if (kept) store(to[p], u), store(to[p] + kBand, v);
                sum = is_real(first + p) ? sum + u * v : sum;
              }
              store(partial[0][sample + index] + filter, sum);
            });
          });
        });
    const Scratch<double> totals(1, 1, width);
    double* total = totals[0][0];
    for (Index index = 0; index < blocks.down; ++index) {
      for_samples(blocks.row_range(index), [&](Index sample, Range pixels, Index) {
        const R *sums = partial[0][sample + index], share = shares_[0][0][sample];
        if (pixels.begin == 0) std::memset(total, 0, width * sizeof(double));
        for (Index n = 0; n < width; ++n) z[sample * width + n] = R((total[n] += sums[n]) * share);
      });
    }
  }

  // dX = dU A + dV B, which is 0 at masked pixels.
  void input_gradient(const R* kept, const R* dz, void* dx) const {
    multiply_blocks(
        Blocks<R>(team_, rows_, shape_.channels, 6), stacked_, false,
        [&](Range rows, Range, Range stacked, Rows<R> tile) { read_gradients(kept, dz, rows, stacked, tile); },
        [&](Range stacked, Range channels, Rows<R> tile) {
          if (stacked.end > 2 * weights_.width) fill_zeros(tile, stacked.size(), kTileColumns);
          for_filters(weights_, stacked, [&](Index at, Range filters, auto weight, auto*) {
            copy_padded(weight.at(filters.begin, channels.begin), filters.size(), channels.size(), tile.at(at, 0));
          });
        },
        [&](Range stacked, Range channels, Index steps) { return weights_ahead(stacked, channels, steps); },
        [&](Index, Range rows, Range channels, Rows<R> block) {
          for_spans(dx, rows, channels, [&](auto span, Index pixels, Index at) {
            if (shape_.channels_last) copy_tile(block.at(at, 0), pixels, channels.size(), span);
            else transpose(block.at(at, 0), pixels, channels.size(), span, pixels);
          });
        });
  }

  // dA = dUᵀ X and da = Σ dU, and likewise for B.
  void weight_gradients(const R* kept, const R* dz, const Weights& grads) const {
    const Scratch<double> scratch(1, 1, stacked_);
    double* dbias = scratch[0][0];
    std::memset(dbias, 0, stacked_ * sizeof(double));
    multiply_blocks(
        Blocks<R>(team_, stacked_, shape_.channels, kBlockUnit), rows_, true,
        [&](Range stacked, Range channels, Range rows, Rows<R> tile) {
          read_gradients(kept, dz, rows, stacked, tile);
          for (Index j = 0; j < stacked.size() && channels.begin == 0; j += kLanes<R>) {
            Vec<R> sum{};
            for (Index r = 0; r < rows.size(); ++r) sum += load(tile[r] + j);
            for (Index l = 0; l < kLanes<R>; ++l) dbias[stacked.begin + j + l] += sum[l];
          }
        },
        [&](Range rows, Range channels, Rows<R> tile) { read_pixels(rows, channels, tile); },
        [&](Range rows, Range channels, Index steps) { return pixels_ahead(rows, channels, steps); },
        [&](Index, Range stacked, Range channels, Rows<R> block) {
          for_filters(grads, stacked, [&](Index at, Range filters, auto weight, auto* bias) {
            copy_tile(block.at(at, 0), filters.size(), channels.size(), weight.at(filters.begin, channels.begin));
            if (!bias || channels.begin > 0) return;
            R values[kBand];
            for (Index l = 0; l < kBand; ++l) values[l] = R(dbias[stacked.begin + at + l]);
            store_filters(bias + filters.begin, values, filters.size());
          });
        });
  }

 private:
  static_assert(kBlockUnit == 2 * kBand, "a block holds whole bands");

  bool is_real(Index row) const { return !shape_.mask || shape_.mask[row]; }

  template <class K> Rows<K> band(K* kept, Index row, Index j) const {
    return {kept + (j - j % kBlockUnit) * rows_ + row * kBlockUnit + j % kBlockUnit, kBlockUnit};
  }

  template <class To, class From> static void store_filters(To* to, From* from, Index count) {
    copy_tile(Rows<From>{from, 0}, 1, count, Rows<To>{to, 0});
  }

  // Calls `body(j, filter)` for each vector of the first projection's filters. The second's is at j + kBand.
  template <class Body> static SOAG_INLINE void for_band_vectors(Range stacked, Body body) {
    for (Index j = stacked.begin; j < stacked.end; j += 2 * kBand) {
      for (Index l = 0; l < kBand; l += kLanes<R>) body(j + l, j / 2 + l);
    }
  }

  // Calls `body(at, filters, weight, bias)` for each half of each band, where `at` counts from the start of `stacked`.
  template <class Body> static void for_filters(const Weights& weights, Range stacked, Body body) {
    for_projections<R>(weights, [&](int which, auto weight, auto* bias) {
      for (Index j = stacked.begin; j < stacked.end; j += 2 * kBand)
        body(j - stacked.begin + which * kBand, Range{j / 2, least(j / 2 + kBand, weights.width)}, weight, bias);
    });
  }

  // Calls `body(sample, pixels, at)` for each sample's share of `rows`, where `at` counts from their start.
  template <class Body> SOAG_INLINE void for_samples(Range rows, Body body) const {
    for (Index row = rows.begin; row < rows.end;) {
      const Index pixel = row % shape_.pixels, size = least(shape_.pixels - pixel, rows.end - row);
      body(row / shape_.pixels, Range{pixel, pixel + size}, row - rows.begin);
      row += size;
    }
  }

  // Calls `body(span, pixels, at)` on some channels of a tensor like X. With channels last, all rows are one span.
  template <class Body> void for_spans(const void* tensor, Range rows, Range channels, Body body) const {
    with_type_in<R>(shape_.type, [&](auto value) {
      using T = decltype(value);
      T* data = static_cast<T*>(const_cast<void*>(tensor));
      if (shape_.channels_last)
        return body(Rows<T>{data, shape_.channels}.at(rows.begin, channels.begin), rows.size(), 0);
      for_samples(rows, [&](Index sample, Range pixels, Index at) {
        body(Span(shape_, sample, pixels).of(data).at(channels.begin, 0), pixels.size(), at);
      });
    });
  }

  // tile[row][channel] = X, or 0 at masked pixels.
  SOAG_NOINLINE void read_pixels(Range rows, Range channels, Rows<R> tile) const {
    const Index padded = round_up(channels.size(), kLanes<R>);
    for_spans(x_, rows, channels, [&](auto span, Index pixels, Index at) {
      if (shape_.channels_last) copy_padded(span, pixels, channels.size(), tile);
      else transpose(span, channels.size(), pixels, tile.at(at, 0), padded);
    });
    for (Index r = 0; r < rows.size() && shape_.mask; ++r) {
      if (!is_real(rows.begin + r)) fill_zeros(tile.at(r, 0), 1, padded);
    }
  }

  // tile[row][j] = dU = dz ⊙ V / pixels and dV = dz ⊙ U / pixels, or 0 at masked pixels.
  SOAG_NOINLINE void read_gradients(const R* kept, const R* dz, Range rows, Range stacked, Rows<R> tile) const {
    for_band_vectors(stacked, [&](Index j, Index filter) SOAG_LAMBDA {
      const Index count = least(most(weights_.width - filter, 0), kLanes<R>);
      for_samples(rows, [&](Index sample, Range pixels, Index at) SOAG_LAMBDA {
        const Vec<R> factor =
            count ? load(dz + sample * weights_.width + filter, count) * shares_[0][0][sample] : Vec<R>{};
        const Rows<const R> from = band(kept, rows.begin + at, j);
        const Rows<R> to = tile.at(at, j - stacked.begin);
        for (Index p = 0; p < pixels.size(); ++p) {
          const bool real = is_real(rows.begin + at + p);
          store(to[p], real ? factor * load(from[p] + kBand) : Vec<R>{});
          store(to[p] + kBand, real ? factor * load(from[p]) : Vec<R>{});
        }
      });
    });
  }

  Lookahead weights_ahead(Range stacked, Range channels, Index steps) const {
    const Range filters{stacked.begin / 2, least(stacked.end / 2, weights_.width)};
    return Lookahead(weights_.type, weights_.channels, filters, channels, steps, weights_.weight_a, weights_.weight_b);
  }

  // With channels first, a tile is a few long runs, which the processor prefetches by itself.
  Lookahead pixels_ahead(Range rows, Range channels, Index steps) const {
    return Lookahead(shape_.type, shape_.channels, shape_.channels_last ? rows : Range{}, channels, steps, x_, nullptr);
  }

  Shape shape_;
  const void* x_;
  Weights weights_;
  Index rows_, stacked_;
  Team team_;
  Scratch<R> shares_;  // 1 over each sample's real pixels.
};

}  // namespace
}  // namespace soag
