// The moments form's forward pass over X.
#pragma once

#include "tile.h"

namespace soag {
namespace {

// Where row i of the packed triangle would start, if it had all its columns.
constexpr Index packed_row(Index channels, Index i) { return triangle_start(channels) + i * channels - i * (i + 1) / 2; }

// The upper triangle of tileᵀ tile, to within a vector of the diagonal.
template <class R> void multiply_upper(Rows<R> tile, Index depth, Index channels, Rows<R> out, bool add) {
  for_pieces({0, channels}, kPanel<R>, kLanes<R>, [&](Range panel) {
    for (Index row = 0, column = panel.begin; column < panel.end; column += kLanes<R>) {
      Index end = least(column + kLanes<R>, channels);
      multiply(end - row, panel.end - column, depth, transposed(tile).at(row, 0), tile.at(0, column), out.at(row, column), add);
      row = end;
    }
  });
}

// Centres `count` rows on their own mean, and merges that into the running mean of the `seen` rows before them,
// which is kept as origin + offset. Row `count` becomes the row whose square accounts for the difference between
// the two means (Chan, Golub and LeVeque). So no product ever sees the mean, however large it is.
template <class R> void centre(Rows<R> tile, Index count, Index channels, Index seen, R* origin, R* offset) {
  R inverse = R(1) / count, share = R(count) / (seen + count), weight = __builtin_sqrt(seen * share);
  for (Index c = 0; c < channels; c += kLanes<R>) {
    auto total = [=](auto term) SOAG_LAMBDA {
      Vec<R> sums[4] = {};
      Index p = 0;
      for (; p + 4 <= count; p += 4) {
        SOAG_UNROLL for (int i = 0; i < 4; ++i) sums[i] += term(tile[p + i] + c);
      }
      for (; p < count; ++p) sums[0] += term(tile[p] + c);
      return (sums[0] + sums[1] + (sums[2] + sums[3])) * inverse;
    };
    Vec<R> mean = total([](R* at) SOAG_LAMBDA { return load(at); });
    Vec<R> rounding = total([=](R* at) SOAG_LAMBDA {
      Vec<R> centred = load(at) - mean;
      store(at, centred);
      return centred;
    });
    if (seen == 0) store(origin + c, mean);
    Vec<R> before = seen == 0 ? Vec<R>{} : load(offset + c), step = mean - load(origin + c) + rounding - before;
    store(offset + c, before + step * share);
    store(tile[count] + c, step * weight);
  }
}

// Writes the triangle of `square`, times `factor`, into a row of stats, and all of that row but the mean.
template <class R> void pack(Rows<R> square, Index channels, R factor, R* row) {
  for (Index c = channels; c < triangle_start(channels); ++c) row[c] = c == channels;
  for (Index i = 0; i < channels; ++i) {
    R* to = row + packed_row(channels, i);
    // The last vector runs into the next row, which then overwrites it.
    for (Index j = i; j < channels; j += kLanes<R>) store(to + j, load(square[i] + j) * factor);
    to[i] = square[i][i] * factor / 2;
  }
  Index used = triangle_start(channels) + triangle_size(channels);
  std::memset(row + used, 0, (stats_size(channels) - used) * sizeof(R));
}

// Combines the stats of a sample's parts, whose triangles are already divided by the sample's pixels.
template <class R> void merge_parts(const Team& team, const Parts& parts, const Shape& shape, Rows<R> partial, Rows<R> stats) {
  const Index channels = shape.channels, used = triangle_start(channels) + triangle_size(channels);
  Scratch<double> sums(team.workers, 1, channels);
  auto share = [&](Index part) { return double(parts.range(part).size()) / shape.pixels; };
  // Sums `term(part, j)` over a sample's parts in fp64, into to[j] for j from `begin`.
  auto reduce = [&](Index worker, Index sample, Index begin, R* to, auto term) {
    double* sum = sums[worker][0];
    for (Index j = begin; j < channels; ++j) sum[j] = 0;
    for (Index part = 0; part < parts.per_sample; ++part) {
      auto of_part = term(partial[sample * parts.per_sample + part], share(part));
      for (Index j = begin; j < channels; ++j) sum[j] += of_part(j);
    }
    for (Index j = begin; j < channels; ++j) to[j] = R(sum[j]);
  };
  for (Index sample = 0; sample < shape.batch; ++sample) {
    std::memcpy(stats[sample], partial[sample * parts.per_sample], triangle_start(channels) * sizeof(R));
    std::memset(stats[sample] + used, 0, (stats.stride - used) * sizeof(R));
    reduce(0, sample, 0, stats[sample], [](const R* part, double weight) { return [=](Index j) { return weight * part[j]; }; });
  }
  team.run([&](Index worker) {
    for (Index task = worker; task < shape.batch * channels; task += team.workers) {
      Index sample = task / channels, i = task % channels, row = packed_row(channels, i);
      const R* mean = stats[sample];
      reduce(worker, sample, i, stats[sample] + row, [=](const R* part, double weight) {
        R step = R(weight) * (part[i] - mean[i]);
        return [=](Index j) { return part[row + j] + step * (part[j] - mean[j]) * (j == i ? R(0.5) : R(1)); };
      });
    }
  });
}

// stats = (μ, S), where μ = mean(X) and S = (X − μ)(X − μ)ᵀ / pixels.
// A worker owns whole parts, and takes each through a pixel-major tile that stays in cache.
template <class T, class R = Real<T>> void moments(Threads threads, Shape shape, const T* x, R* out) {
  const Index channels = shape.channels, padded = round_up(channels, kLanes<R>);
  const Team team(threads, double(shape.batch) * shape.pixels * (channels / 2 + 8) * padded / kLanes<R>);
  const Parts parts(team, shape);
  const Index busy = least(team.workers, parts.count), tile_pixels = (channels <= kPanel<R> / 2 ? 2 * kDepth : kDepth) - kLanes<R>;
  const Scratch<R> tiles(busy, tile_pixels + 1, channels), squares(busy, channels + 2, channels);
  const Scratch<R> partial(1, parts.per_sample > 1 ? parts.count : 0, stats_size(channels));
  const Rows<R> stats{out, stats_size(channels)};

  parts.run([&](Index worker, Index part, Index sample, Range pixels) {
    Rows<R> tile = tiles[worker], square = squares[worker];
    R *origin = square[channels], *offset = square[channels + 1];
    for_pieces(pixels, tile_pixels, kLanes<R>, [&](Range span) {
      Rows<const T> from = pixels_from(x, shape, sample, span.begin);
      if (shape.channels_last) copy_padded(from, span.size(), channels, tile);
      else transpose(from, channels, span.size(), tile, padded);
      Index seen = span.begin - pixels.begin;
      centre(tile, span.size(), channels, seen, origin, offset);
      multiply_upper(tile, span.size() + (seen > 0), channels, square, seen > 0);
    });
    R* row = parts.per_sample > 1 ? partial[0][part] : stats[sample];
    for (Index c = 0; c < channels; ++c) row[c] = origin[c] + offset[c];
    pack(square, channels, R(1) / shape.pixels, row);
  });
  if (parts.per_sample > 1) merge_parts(team, parts, shape, partial[0], stats);
}

}  // namespace
}  // namespace soag
