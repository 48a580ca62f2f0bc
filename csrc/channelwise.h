// Passes that do little but move data. They serve the scale and the streamed form.
#pragma once

#include "image.h"
#include "tile.h"

namespace soag {
namespace {

template <class T> Team channelwise_team(Threads threads, const Shape& shape) {
  return Team(threads, 4.0 * shape.batch * shape.channels * shape.pixels / kLanes<T>);
}

// y = x ⊙ factor + addend, where `addend` may be null or `y` itself. At masked pixels it is x, or with `zero_masked` 0.
// A worker owns whole parts.
template <class T, class R = Real<T>>
void scale(Threads threads, Shape shape, const T* x, const R* factor, const T* addend, bool zero_masked, T* y) {
  const Team team = channelwise_team<T>(threads, shape);
  Parts(team, shape).run([&](Index, Index, Index sample, Range pixels) {
    const Span span(shape, sample, pixels);
    const PartMask<R> mask(shape, sample, pixels);
    span.visit<R>(mask.of(pixels), [=, factors = factor + sample * shape.channels](auto per_channel) SOAG_LAMBDA {
      return [=, gain = per_channel(factors)](Index r, Index c, Index count, auto pick) SOAG_LAMBDA {
        const Vec<R> value = load(span.of(x)[r] + c, count);
        const Vec<R> scaled = addend ? value * gain + load(span.of(addend)[r] + c, count) : value * gain;
        store(span.of(y)[r] + c, pick(scaled, zero_masked ? Vec<R>{} : value), count);
      };
    });
  });
}

// sums[c] = Σ over the real ones of `pixels` rows of a[p][c] b[p][c].
template <class T, class R>
void dot_columns(Rows<const T> a, Rows<const T> b, Index pixels, Index channels, const R* real, R* sums) {
  std::memset(sums, 0, round_up(channels, kLanes<R>) * sizeof(R));
  with_mask<Across::channels>(real, [=](auto pick) SOAG_LAMBDA {
    auto add = [=](Index first, int rows) SOAG_LAMBDA {
      for_vectors<R>(channels, [=](Index c, Index count) SOAG_LAMBDA {
        Vec<R> sum{};
        SOAG_UNROLL for (int p = 0; p < rows; ++p) sum =
            pick(first + p, sum + load(a[first + p] + c, count) * load(b[first + p] + c, count), sum);
        store(sums + c, load(sums + c) + sum);
      });
    };
    Index p = 0;
    for (; p + 8 <= pixels; p += 8) add(p, 8);
    for (; p < pixels; ++p) add(p, 1);
  });
}

// sums[c] = Σ over the real ones of `pixels` columns of a[c][p] b[c][p].
template <class T, class R>
void dot_rows(Rows<const T> a, Rows<const T> b, Index pixels, Index channels, const R* real, R* sums) {
  with_mask<Across::pixels>(real, [=](auto pick) SOAG_LAMBDA {
    for (Index c = 0; c < channels; ++c) {
      Vec<R> sum{}, other{};  // They swap roles at each step, so that no addition waits for the one before.
      for_vectors<R>(pixels, [&](Index p, Index count) SOAG_LAMBDA {
        const Vec<R> next = pick(p, other + load(a[c] + p, count) * load(b[c] + p, count), other);
        other = sum;
        sum = next;
      });
      sums[c] = sum_lanes<R>(sum + other);
    }
  });
}

// out[sample][c] = the sum or the `mean` over real pixels of a ⊙ b, for the first `channels` of the channels that
// `shape` has. A worker owns whole parts, whose sums are then added in fp64.
template <class T, class R>
void dot(Threads threads, Shape shape, Index channels, const T* a, const T* b, bool mean, R* out) {
  const Team team = channelwise_team<T>(threads, shape);
  const Parts parts(team, shape);
  const bool split = parts.per_sample > 1;
  const Scratch<R> partial(split ? parts.count : team.workers, 1, channels);
  auto share = [&](Index sample) { return mean ? R(1) / most(count_real(shape, sample, {0, shape.pixels}), 1) : R(1); };
  parts.run([&](Index worker, Index part, Index sample, Range pixels) {
    R* sums = partial[split ? part : worker][0];
    const Span span(shape, sample, pixels);
    const PartMask<R> mask(shape, sample, pixels);
    (shape.channels_last ? dot_columns<T, R> : dot_rows<T, R>)(span.of(a), span.of(b), pixels.size(), channels,
                                                               mask.of(pixels), sums);
    if (split) return;
    const R factor = share(sample);
    for (Index c = 0; c < channels; ++c) out[sample * channels + c] = sums[c] * factor;
  });
  for (Index sample = 0; sample < shape.batch && split; ++sample) {
    const R factor = share(sample);
    for (Index c = 0; c < channels; ++c) {
      double sum = 0;
      for (Index part = 0; part < parts.per_sample; ++part) sum += partial[sample * parts.per_sample + part][0][c];
      out[sample * channels + c] = R(sum * factor);
    }
  }
}

// z = mean over real pixels of U ⊙ V, where U and V are the two halves of the channels of `projections`.
template <class T, class R = Real<T>> void pool_product(Threads threads, Shape shape, const T* projections, R* z) {
  const Index width = shape.channels / 2;
  dot(threads, shape, width, projections, projections + (shape.channels_last ? width : width * shape.pixels), true, z);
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
