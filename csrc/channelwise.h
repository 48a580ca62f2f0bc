// Passes that do little but move data. They serve the scale and the streamed form.
#pragma once

#include "image.h"
#include "tile.h"

namespace soag {
namespace {

template <class T> Team channelwise_team(Threads threads, const Shape& shape) {
  return Team(threads, 4.0 * shape.batch * shape.channels * shape.pixels / kLanes<T>);
}

// y = x ⊙ (offset + gate) + addend, where `addend` may be null or `y` itself. A worker owns whole parts.
template <class T, class R = Real<T>>
void scale(Threads threads, Shape shape, const T* x, const R* gate, R offset, const T* addend, T* y) {
  const Team team = channelwise_team<T>(threads, shape);
  Parts(team, shape).run([&](Index, Index, Index sample, Range pixels) {
    const Span span(shape, sample, pixels);
    span.visit<R>([=, gates = gate + sample * shape.channels](auto per_channel) SOAG_LAMBDA {
      return [=, factor = offset + per_channel(gates)](Index r, Index c, Index count) SOAG_LAMBDA {
        Vec<R> scaled = load(span.of(x)[r] + c, count) * factor;
        store(span.of(y)[r] + c, addend ? scaled + load(span.of(addend)[r] + c, count) : scaled, count);
      };
    });
  });
}

// sums[c] = Σ over `pixels` rows of a[p][c] b[p][c].
template <class T, class R> void dot_columns(Rows<const T> a, Rows<const T> b, Index pixels, Index channels, R* sums) {
  std::memset(sums, 0, round_up(channels, kLanes<R>) * sizeof(R));
  auto add = [=](Index first, int rows) SOAG_LAMBDA {
    for_vectors<R>(channels, [=](Index c, Index count) SOAG_LAMBDA {
      Vec<R> sum{};
      SOAG_UNROLL for (int p = 0; p < rows; ++p) sum += load(a[first + p] + c, count) * load(b[first + p] + c, count);
      store(sums + c, load(sums + c) + sum);
    });
  };
  Index p = 0;
  for (; p + 8 <= pixels; p += 8) add(p, 8);
  for (; p < pixels; ++p) add(p, 1);
}

// sums[c] = Σ over `pixels` columns of a[c][p] b[c][p].
template <class T, class R> void dot_rows(Rows<const T> a, Rows<const T> b, Index pixels, Index channels, R* sums) {
  for (Index c = 0; c < channels; ++c) {
    Vec<R> sum{}, other{};  // They swap roles at each step, so that no addition waits for the one before.
    for_vectors<R>(pixels, [&](Index p, Index count) SOAG_LAMBDA {
      Vec<R> next = other + load(a[c] + p, count) * load(b[c] + p, count);
      other = sum;
      sum = next;
    });
    sums[c] = sum_lanes<R>(sum + other);
  }
}

// out[sample][c] = factor(sample × channels + c) × Σ over pixels of a ⊙ b, over the first `channels` of the channels
// that `shape` has. A worker owns whole parts, whose sums are then added in fp64.
template <class T, class R, class Factor>
void dot(Threads threads, Shape shape, Index channels, const T* a, const T* b, R* out, Factor factor) {
  const Team team = channelwise_team<T>(threads, shape);
  const Parts parts(team, shape);
  const bool split = parts.per_sample > 1;
  const Scratch<R> partial(split ? parts.count : team.workers, 1, channels);
  parts.run([&](Index worker, Index part, Index sample, Range pixels) {
    R* sums = partial[split ? part : worker][0];
    const Span span(shape, sample, pixels);
    (shape.channels_last ? dot_columns<T, R> : dot_rows<T, R>)(span.of(a), span.of(b), pixels.size(), channels, sums);
    for (Index c = 0; c < channels && !split; ++c) out[sample * channels + c] = sums[c] * factor(sample * channels + c);
  });
  for (Index sample = 0; sample < shape.batch && split; ++sample) {
    for (Index c = 0; c < channels; ++c) {
      double sum = 0;
      for (Index part = 0; part < parts.per_sample; ++part) sum += partial[sample * parts.per_sample + part][0][c];
      out[sample * channels + c] = R(sum * factor(sample * channels + c));
    }
  }
}

// dlogits = gate (1 − gate) Σ over pixels of dY ⊙ X.
template <class T, class R = Real<T>>
void scale_backward(Threads threads, Shape shape, const T* x, const T* dy, const R* gate, R* dlogits) {
  dot(threads, shape, shape.channels, x, dy, dlogits, [=](Index at) { return gate[at] * (1 - gate[at]); });
}

// z = mean over pixels of U ⊙ V, where U and V are the two halves of the channels of `projections`.
template <class T, class R = Real<T>> void pool_product(Threads threads, Shape shape, const T* projections, R* z) {
  const Index width = shape.channels / 2;
  const R inverse = R(1) / shape.pixels;
  dot(threads, shape, width, projections, projections + (shape.channels_last ? width : width * shape.pixels), z,
      [=](Index) { return inverse; });
}

// Copies `x` into the other layout. A worker owns whole parts.
template <class T> void swap_layout(Threads threads, Shape shape, const T* x, T* out) {
  const Team team = channelwise_team<T>(threads, shape);
  Shape swapped = shape;
  swapped.channels_last = !shape.channels_last;
  Parts(team, shape).run([&](Index, Index, Index sample, Range pixels) {
    for_pieces(pixels, kSwapPixels, kLanes<T>, [&](Range range) {
      const Span from(shape, sample, range);
      transpose(from.of(x), from.rows, from.columns, Span(swapped, sample, range).of(out), from.rows);
    });
  });
}

}  // namespace
}  // namespace soag
