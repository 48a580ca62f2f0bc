// The moments form's forward pass over X.
#pragma once

#include "multiply.h"
#include "pairs.h"
#include "stats.h"

namespace soag {
namespace {

// The upper triangle of tileᵀ tile for a tile one vector wide, where `multiply` would wait on a load for each product.
// Diagonal d, counted round, is the sum of x ⊙ (x rotated by d), and half of the diagonals mirror the others. Rotating
// both factors, one by up to 2 and one by multiples of 3, gives 9 diagonals from 4 rotations.
template <Lanes Kind, class R>
void multiply_diagonals(Rows<R> tile, Index depth, Index channels, Rows<R> out, bool add, Lookahead* ahead) {
  constexpr int lanes = kLanes<R>, half = lanes / 2;
  Vec<R> sums[half + 1] = {}, diagonals[lanes];
  for_pieces({0, depth}, kDepth / 4, 1, [&](Range rows) SOAG_LAMBDA {
    ahead->advance(rows.size() * channels);
    for (Index p = rows.begin; p < rows.end; ++p) {
      const Vec<R> x = load(tile[p]);
      for_constants<half + 1>([&](auto d) SOAG_LAMBDA {
        sums[d] = multiply_add<Kind>(Rotate<-(d.value % 3)>::of(x), Rotate<d.value - d.value % 3>::of(x), sums[d]);
      });
    }
  });
  for_constants<lanes>([&](auto d) SOAG_LAMBDA {
    if constexpr (d.value <= half) diagonals[d] = Rotate<d.value % 3>::of(sums[d]);
    else diagonals[d] = Rotate<d.value>::of(diagonals[lanes - d]);
  });
  transpose_square(diagonals);
  for (Index i = 0; i < channels; ++i)
    store(out[i] + i, add ? diagonals[i] + load(out[i] + i, channels - i) : diagonals[i], channels - i);
}

// The upper triangle of tileᵀ tile. What lies below it is left undefined.
template <Lanes Kind, class R>
void multiply_upper(Rows<R> tile, Index depth, Index channels, Rows<R> out, bool add, Lookahead* ahead) {
  for_pieces({0, channels}, kPanel<R>, kLanes<R>, [&](Range panel) {
    for (Index row = 0, column = panel.begin; column < panel.end; column += kLanes<R>) {
      const Index end = least(column + kLanes<R>, channels), columns = panel.end - column;
      if (row == column && columns <= kLanes<R>)
        multiply_diagonals<Kind>(tile.at(0, row), depth, columns, out.at(row, row), add, ahead);
      else
        multiply<Kind>(end - row, columns, depth, transposed(tile).at(row, 0), tile.at(0, column), out.at(row, column),
                       add, ahead);
      row = end;
    }
  });
}

// Folds `step(sum, address)` down one column of vectors, in several chains so that none waits for the one before.
template <class R, class Step> SOAG_INLINE Vec<R> sum_down(Rows<R> column, Index rows, Step step) {
  Vec<R> sums[4] = {};
  Index r = 0;
  for (; r + 4 <= rows; r += 4) {
    SOAG_UNROLL for (int i = 0; i < 4; ++i) sums[i] = step(sums[i], column[r + i]);
  }
  for (; r < rows; ++r) sums[0] = step(sums[0], column[r]);
  return sums[0] + sums[1] + (sums[2] + sums[3]);
}

// Centres `count` rows on their own mean, and merges that into the running mean of the `seen` rows before them,
// which is kept as origin + offset. Row `count` becomes the row whose square accounts for the difference between
// the two means (Chan, Golub and LeVeque). So no product ever sees the mean, however large it is.
template <class R> void centre(Rows<R> tile, Index count, Index channels, Index seen, R* origin, R* offset) {
  const R inverse = R(1) / count, share = R(count) / (seen + count), weight = __builtin_sqrt(seen * share);
  for (Index c = 0; c < channels; c += kLanes<R>) {
    const Vec<R> mean =
        inverse * sum_down(tile.at(0, c), count, [](Vec<R> sum, R* at) SOAG_LAMBDA { return sum + load(at); });
    const Vec<R> rounding = inverse * sum_down(tile.at(0, c), count, [=](Vec<R> sum, R* at) SOAG_LAMBDA {
                              const Vec<R> centred = load(at) - mean;
                              store(at, centred);
                              return sum + centred;
                            });
    if (seen == 0) store(origin + c, mean);
    const Vec<R> before = seen == 0 ? Vec<R>{} : load(offset + c), step = mean - load(origin + c) + rounding - before;
    store(offset + c, before + step * share);
    store(tile[count] + c, step * weight);
  }
}

// Adds `rows` rows of pairs, times `factor`, to `mean`.
inline void add_pairs(Rows<float> tile, Index rows, Index channels, float factor, float* mean) {
  const Vec<float> ones = (Vec<float>)(Words{} + 0x3f803f80);
  auto step = [=](Vec<float> sum, float* at) SOAG_LAMBDA { return multiply_add<Lanes::pairs>(ones, load(at), sum); };
  for (Index c = 0; c < channels; c += kLanes<float>)
    store(mean + c, load(mean + c) + factor * sum_down(tile.at(0, c), rows, step));
}

// Turns sums of products over `count` pixels into sums about their mean. Returns whether enough of each is left.
inline bool subtract_mean(Rows<float> square, Index channels, Index count, const float* mean) {
  for (Index i = 0; i < channels; ++i) {
    const float sum = mean[i] * count;
    for (Index j = i - i % kLanes<float>; j < channels; j += kLanes<float>)
      store(square[i] + j, load(square[i] + j) - sum * load(mean + j));
    if (!(sum * mean[i] <= kMostCancellation * square[i][i])) return false;
  }
  return true;
}

// Moves a tile's real rows to its top.
template <class R> void drop_masked(Rows<R> tile, Index rows, Index channels, const std::uint8_t* mask) {
  for_pieces({0, channels}, kPanel<R>, kLanes<R>, [=](Range columns) SOAG_LAMBDA {
    with_vectors<R>(columns.size(), [=](auto vectors) SOAG_LAMBDA {
      const Rows<R> panel = tile.at(0, columns.begin);
      for (Index r = 0, kept = 0; r < rows; kept += mask[r++] != 0) {
        SOAG_UNROLL for (int v = 0; v < vectors.value; ++v)
            store(panel[kept] + v * kLanes<R>, load(panel[r] + v * kLanes<R>));
      }
    });
  });
}

// One part's sums of products about its mean, and in the two rows after them that mean, as origin + offset.
// Returns whether they are accurate, which only uncentred pairs can fail to be.
template <Lanes Kind, class T, class R>
bool sum_part(const Shape& shape, Index sample, Range pixels, Index real, const T* x, Rows<R> tile, Rows<R> square) {
  constexpr Index per_lane = Kind == Lanes::pairs ? 2 : 1;
  const Index channels = shape.channels, vectors = ceil_div(channels, kLanes<R>);
  R *origin = square[channels], *offset = square[channels + 1];
  fill_zeros(square.at(channels, 0), 2, vectors * kLanes<R>);
  Index seen = 0;
  for_pieces(pixels, kTileRows * per_lane, kLanes<R> * per_lane, [&](Range range) {
    const Index size = range.size(), count = real == pixels.size() ? size : count_real(shape, sample, range);
    if (count == 0) return;
    const Rows<const T> from = Span(shape, sample, range).of(x);
    Index depth = count + (seen > 0);
    if constexpr (Kind == Lanes::pairs) {
      if (shape.channels_last) pair_rows(from, size, channels, tile);
      else pair_columns_transposed(from, channels, size, tile);
      if (count < size) zero_masked_pairs(tile, size, channels, mask_of(shape, sample, range));
      depth = ceil_div(size, 2);
      add_pairs(tile, depth, channels, R(1) / real, origin);
    } else {
      if (shape.channels_last) copy_padded(from, size, channels, tile);
      else transpose(from, channels, size, tile, vectors * kLanes<R>);
      if (count < size) drop_masked(tile, size, channels, mask_of(shape, sample, range));
      centre(tile, count, channels, seen, origin, offset);
    }
    Lookahead ahead(shape, sample, range, depth * channels * (vectors + 1) / 2, x);
    multiply_upper<Kind>(tile, depth, channels, square, seen > 0, &ahead);
    seen += count;
  });
  if constexpr (Kind == Lanes::pairs) return subtract_mean(square, channels, real, origin);
  else return true;
}

// Combines, in fp64, the stats of a sample's parts.
template <class R>
void merge_parts(const Team& team, const Parts& parts, const Shape& shape, Rows<R> partial, Rows<R> stats) {
  const Index channels = shape.channels, count = parts.per_sample;
  const Rows<double> means = exact_means(stats, channels), steps = exact_means(partial, channels);
  const Scratch<double> scratch(1, shape.batch, count);
  const Rows<double> shares = scratch[0];
  for (Index sample = 0; sample < shape.batch; ++sample) {
    const Index real = count_real(shape, sample, {0, shape.pixels});
    for (Index p = 0; p < count; ++p)
      shares[sample][p] = real_pixels(partial[sample * count + p], channels) / most(real, 1);
    write_mean(channels, real, stats[sample], [&](Index c) {
      double sum = 0;
      for (Index p = 0; p < count; ++p) sum += shares[sample][p] * steps[sample * count + p][c];
      return sum;
    });
    if (real == 0) clear_stats(stats[sample], channels, 0);
    for (Index p = sample * count; p < (sample + 1) * count; ++p) {
      for (Index c = 0; c < channels; ++c) steps[p][c] -= means[sample][c];
    }
  }
  team.run([&](Index worker) {
    const Range mine = team.share(triangle_size(channels), worker, kStrip);
    Cursor cursor(channels);
    cursor.skip(mine.begin);
    cursor.advance(mine.size(), [&](Index t, Index i, Range columns) {
      t += triangle_start(channels) + mine.begin;
      for (Index sample = 0; sample < shape.batch; ++sample) {
        double sums[kStrip] = {};
        for (Index p = 0; p < count; ++p) {
          const R* run = partial[sample * count + p] + t;
          const double *step = steps[sample * count + p], share = shares[sample][p], weight = share * step[i];
          for (Index l = 0; l < columns.size(); ++l) sums[l] += share * run[l] + weight * step[columns.begin + l];
          if (columns.begin == i) sums[0] -= weight * step[i] / 2;
        }
        for (Index l = 0; l < columns.size(); ++l) stats[sample][t + l] = R(sums[l]);
      }
    });
  });
}

// stats = (μ, S), where μ = mean(X) and S = (X − μ)(X − μ)ᵀ / pixels, over the real pixels.
// A worker owns whole parts, and takes each through a pixel-major tile that stays in cache.
template <class T, class R = Real<T>> void moments(Threads threads, Shape shape, const T* x, R* out) {
  const Index channels = shape.channels, vectors = ceil_div(channels, kLanes<R>);
  const Team team(threads, double(shape.batch) * shape.pixels * (channels / 2 + 8) * vectors);
  const Parts parts(team, shape, channels);
  const Index busy = least(team.workers, parts.count);
  const Scratch<R> tiles(busy, kTileRows + 1, channels), squares(busy, channels + 2, channels);
  const Scratch<R> partial(1, parts.per_sample > 1 ? parts.count : 0, stats_size(channels));
  const Rows<R> stats{out, stats_size(channels)};

  parts.run([&](Index worker, Index part, Index sample, Range pixels) {
    const Rows<R> tile = tiles[worker], square = squares[worker];
    R* row = parts.per_sample > 1 ? partial[0][part] : stats[sample];
    const Index real = count_real(shape, sample, pixels);
    if (real == 0) return clear_stats(row, channels, 0);
    if (!sum_part<kLanesFor<T>>(shape, sample, pixels, real, x, tile, square))
      sum_part<Lanes::numbers>(shape, sample, pixels, real, x, tile, square);
    const R *origin = square[channels], *offset = square[channels + 1];
    pack(square, channels, R(1) / real, row);
    write_mean(channels, real, row, [=](Index c) { return double(origin[c]) + offset[c]; });
  });
  if (parts.per_sample > 1) merge_parts(team, parts, shape, partial[0], stats);
}

}  // namespace
}  // namespace soag
