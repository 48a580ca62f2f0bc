// The projections' weights, a few filters at a time, in the layout and type that the contraction needs.
#pragma once

#include "multiply.h"
#include "stats.h"
#include "tile.h"

namespace soag {
namespace {

// Calls `body(which, weight, bias)` for both projections, with pointers of the weights' own type.
template <class R, class Body> void for_projections(const Weights& weights, Body body) {
  with_type_in<R>(weights.type, [&](auto value) {
    using W = decltype(value);
    body(0, Rows<W>{static_cast<W*>(weights.weight_a), weights.channels}, static_cast<W*>(weights.bias_a));
    body(1, Rows<W>{static_cast<W*>(weights.weight_b), weights.channels}, static_cast<W*>(weights.bias_b));
  });
}

// A few filters of both projections, transposed: [channels + 1][filters], with the bias as the last row.
template <class R> struct Panel {
  Rows<R> of[2];

  Panel(const Scratch<R>& scratch, Index worker) : of{scratch[2 * worker], scratch[2 * worker + 1]} {}

  void read(const Weights& weights, Range filters) const {
    Index padded = round_up(filters.size(), kLanes<R>);
    for_projections<R>(weights, [&](int which, auto weight, auto* bias) {
      transpose(weight.at(filters.begin, 0), filters.size(), weights.channels, of[which], padded);
      Rows<R> last = of[which].at(weights.channels, 0);
      if (bias) copy_padded(decltype(weight){bias + filters.begin, 0}, 1, filters.size(), last);
      else fill_zeros(last, 1, padded);
    });
  }

  void write(const Weights& weights, Range filters) const {
    for_projections<R>(weights, [&](int which, auto weight, auto* bias) {
      transpose(of[which], weights.channels, filters.size(), weight.at(filters.begin, 0), weights.channels);
      if (!bias) return;
      for_vectors<R>(filters.size(), [&](Index n, Index count) {
        store(bias + filters.begin + n, load(of[which][weights.channels] + n), count);
      });
    });
  }
};

// Computes u = A μ + a and v = B μ + b in fp64, for one panel on each worker.
template <class R> class MeanProjector {
 public:
  MeanProjector(const Team& team, Index channels)
      : channels_(channels), scratch_(2 * team.workers, channels + 1 + kRows, kPanel<R>) {}

  void read(Index worker, Panel<R> panel, Index filters) const {
    for (int which = 0; which < 2; ++which)
      convert(panel.of[which], channels_ + 1, filters, scratch_[2 * worker + which]);
  }

  void project(Index worker, int which, Rows<const R> stats, Index samples, Index filters, Rows<R> out) const {
    const Rows<double> weights = scratch_[2 * worker + which], product = weights.at(channels_ + 1, 0);
    for_pieces({0, samples}, kRows, 6, [&](Range rows) {
      const Left<double> means = as_is(exact_means(stats, channels_)).at(rows.begin, 0);
      multiply(rows.size(), round_up(filters, kLanes<R>), channels_ + 1, means, weights, product, false);
      convert(product, rows.size(), filters, out.at(rows.begin, 0));
    });
  }

 private:
  template <class From, class To> static void convert(Rows<From> from, Index rows, Index columns, Rows<To> to) {
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < columns; c += kLanes<R>) {
        typename VectorOf<From, kLanes<R> * sizeof(From)>::type source;
        std::memcpy(&source, from[r] + c, sizeof source);
        const auto target = __builtin_convertvector(source, typename VectorOf<To, kLanes<R> * sizeof(To)>::type);
        std::memcpy(to[r] + c, &target, sizeof target);
      }
    }
  }

  static constexpr Index kRows = 24;
  Index channels_;
  Scratch<double> scratch_;
};

}  // namespace
}  // namespace soag
