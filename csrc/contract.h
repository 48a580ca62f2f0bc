// The moments form's contraction with the weights, and its backward.
//
// Entry t = (i, j) of the packed triangle meets K[t][n] = A[n][i] B[n][j] + A[n][j] B[n][i]. K is built a tile at a
// time, in L1, and never stored whole.
#pragma once

#include "multiply.h"
#include "stats.h"
#include "tile.h"

namespace soag {
namespace {

// Calls `body(which, weight, bias)` for both projections, with pointers of the weights' own type.
template <class R, class Body> void for_projections(const Weights& weights, Body body) {
  with_type(weights.type, [&](auto value) {
    using W = decltype(value);
    if constexpr (std::is_same_v<Real<W>, R>) {
      body(0, Rows<W>{static_cast<W*>(weights.weight_a), weights.channels}, static_cast<W*>(weights.bias_a));
      body(1, Rows<W>{static_cast<W*>(weights.weight_b), weights.channels}, static_cast<W*>(weights.bias_b));
    }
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
        const From* __restrict source = from[r] + c;
        To* __restrict target = to[r] + c;
        for (int l = 0; l < kLanes<R>; ++l) target[l] = To(source[l]);
      }
    }
  }

  static constexpr Index kRows = 24;
  Index channels_;
  Scratch<double> scratch_;
};

// The next `count` rows of K, for a panel's filters.
template <class R> void build_k(Cursor& cursor, Index count, Panel<R> panel, Index filters, Rows<R> k) {
  with_vectors<R>(filters, [&](auto vectors) SOAG_LAMBDA {
    cursor.advance(count, [=](Index t, Index i, Range columns) SOAG_LAMBDA {
      Vec<R> a[vectors], b[vectors];
      SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) {
        a[v] = load(panel.of[0][i] + v * kLanes<R>), b[v] = load(panel.of[1][i] + v * kLanes<R>);
      }
      for (Index j = columns.begin; j < columns.end; ++j, ++t) {
        SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) {
          Index n = v * kLanes<R>;
          store(k[t] + n, a[v] * load(panel.of[1][j] + n) + b[v] * load(panel.of[0][j] + n));
        }
      }
    });
  });
}

// The backward of build_k: adds what the next `count` rows of dK give to the panel's gradient.
template <class R> void fold_dk(Cursor& cursor, Index count, Panel<R> panel, Index filters, Rows<R> dk, Panel<R> grad) {
  with_vectors<R>(filters, [&](auto vectors) SOAG_LAMBDA {
    cursor.advance(count, [=](Index t, Index i, Range columns) SOAG_LAMBDA {
      SOAG_UNROLL for (int which = 0; which < 2; ++which) {
        const Rows<R> other = panel.of[1 - which], to = grad.of[which];
        Vec<R> at_i[vectors], sums[vectors] = {};
        SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) at_i[v] = load(other[i] + v * kLanes<R>);
        for (Index j = columns.begin, row = t; j < columns.end; ++j, ++row) {
          SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) {
            Index n = v * kLanes<R>;
            Vec<R> d = load(dk[row] + n);
            sums[v] += d * load(other[j] + n);
            store(to[j] + n, load(to[j] + n) + d * at_i[v]);
          }
        }
        SOAG_UNROLL for (int v = 0; v < vectors.value; ++v)
            store(to[i] + v * kLanes<R>, load(to[i] + v * kLanes<R>) + sums[v]);
      }
    });
  });
}

// The next `count` columns of Kᵀ, for `filters` rows of A and B. A run's last vector spills into the next run, which
// overwrites it, or into the padding.
template <class R>
void build_k_transposed(Cursor& cursor, Index count, Rows<R> a, Rows<R> b, Index filters, Rows<R> k) {
  cursor.advance(count, [=](Index t, Index i, Range columns) SOAG_LAMBDA {
    for (Index j = columns.begin; j < columns.end; j += kLanes<R>, t += kLanes<R>) {
      for (Index n = 0; n < filters; ++n) store(k[n] + t, a[n][i] * load(b[n] + j) + b[n][i] * load(a[n] + j));
    }
  });
}

template <class R> Team contraction_team(Threads threads, Index batch, const Weights& weights) {
  return Team(threads, double(batch + 3) * stats_size(weights.channels) * weights.width / kLanes<R>);
}

// z = S K + u ⊙ v, where u = A μ + a and v = B μ + b. A worker owns a range of filters.
template <class R> void contract(Threads threads, Index batch, Rows<const R> stats, Weights weights, R* z) {
  const Index channels = weights.channels;
  const Team team = contraction_team<R>(threads, batch, weights);
  const Scratch<R> panels(2 * team.workers, channels + 1, kPanel<R>), tiles(team.workers, kDepth, kPanel<R>);
  const Scratch<R> sums(3 * team.workers, least(batch, kBatchBlock), kPanel<R>);
  const MeanProjector<R> projector(team, channels);

  team.run([&](Index worker) {
    const Panel<R> panel(panels, worker);
    const Rows<R> k = tiles[worker], u = sums[3 * worker], v = sums[3 * worker + 1], sum = sums[3 * worker + 2];
    for_pieces(team.share(weights.width, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range filters) {
      panel.read(weights, filters);
      projector.read(worker, panel, filters.size());
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        const Left<R> left = as_is(stats).at(samples.begin, 0);
        projector.project(worker, 0, stats.at(samples.begin, 0), samples.size(), filters.size(), u);
        projector.project(worker, 1, stats.at(samples.begin, 0), samples.size(), filters.size(), v);
        Cursor cursor(channels);
        for_pieces({0, triangle_size(channels)}, k_depth(batch), kStrip, [&](Range t) {
          build_k(cursor, t.size(), panel, filters.size(), k);
          multiply(samples.size(), filters.size(), t.size(), left.at(0, triangle_start(channels) + t.begin), k, sum,
                   t.begin > 0);
        });
        for (Index s = 0; s < samples.size(); ++s) {
          R* to = z + (samples.begin + s) * weights.width + filters.begin;
          for_vectors<R>(filters.size(), [=](Index n, Index count) SOAG_LAMBDA {
            store(to + n, load(sum[s] + n) + load(u[s] + n) * load(v[s] + n), count);
          });
        }
      });
    });
  });
}

// du = dz ⊙ v and dv = dz ⊙ u into `dmeans`. With `grads`, also dA = duᵀ μ and what dK = Sᵀ dz gives, and likewise dB.
// A worker owns a range of filters, and sums over the batch in order.
template <class R>
void filter_gradients(const Team& team, Index batch, Rows<const R> stats, const Weights& weights, Rows<const R> dz,
                      const Scratch<R>& dmeans, const Weights* grads) {
  const Index channels = weights.channels;
  const Scratch<R> panels(4 * team.workers, channels + 1, kPanel<R>), tiles(2 * team.workers, kBatchBlock, kPanel<R>);
  const MeanProjector<R> projector(team, channels);

  team.run([&](Index worker) {
    const Panel<R> panel(panels, 2 * worker), grad(panels, 2 * worker + 1);
    const Rows<R> upstream = tiles[2 * worker], dk = tiles[2 * worker + 1];
    for_pieces(team.share(weights.width, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range filters) {
      panel.read(weights, filters);
      projector.read(worker, panel, filters.size());
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        const Rows<const R> rows = stats.at(samples.begin, 0);
        copy_padded(dz.at(samples.begin, filters.begin), samples.size(), filters.size(), upstream);
        for (int which = 0; which < 2; ++which) {
          const Rows<R> dmean = dmeans[which].at(samples.begin, filters.begin);
          projector.project(worker, 1 - which, rows, samples.size(), filters.size(), dmean);
          for (Index s = 0; s < samples.size(); ++s) {
            for (Index n = 0; n < filters.size(); n += kLanes<R>)
              store(dmean[s] + n, load(dmean[s] + n) * load(upstream[s] + n));
          }
          if (grads)
            multiply(channels + 1, filters.size(), samples.size(), transposed(rows), dmean, grad.of[which],
                     samples.begin > 0);
        }
        if (!grads) return;
        Cursor cursor(channels);
        for_pieces({0, triangle_size(channels)}, 48, 48, [&](Range t) {
          multiply(t.size(), filters.size(), samples.size(), transposed(rows).at(triangle_start(channels) + t.begin, 0),
                   upstream, dk, false);
          fold_dk(cursor, t.size(), panel, filters.size(), dk, grad);
        });
      });
      if (grads) grad.write(*grads, filters);
    });
  });
}

// dstats = (du A + dv B, dz Kᵀ). A worker owns a range of samples for the first, and of the triangle for the second.
template <class R>
void stats_gradient(const Team& team, Index batch, const Weights& weights, Rows<const R> dz, const Scratch<R>& dmeans,
                    Rows<R> dstats) {
  const Index channels = weights.channels, width = weights.width, start = triangle_start(channels),
              depth = k_depth(batch);
  const Scratch<R> padded(2, width, channels + kLanes<R>), tiles(team.workers, depth, kPanel<R> + kLanes<R>);
  team.run([&](Index worker) {
    Range filters = team.share(width, worker);
    for_projections<R>(weights, [&](int which, auto weight, auto*) {
      fill_zeros(padded[which].at(filters.begin, channels), filters.size(), kLanes<R>);
      copy_padded(weight.at(filters.begin, 0), filters.size(), channels, padded[which].at(filters.begin, 0));
    });
  });
  team.run([&](Index worker) {
    Range samples = team.share(batch, worker), mine = team.share(triangle_size(channels), worker, kLanes<R>);
    for (int which = 0; which < 2 && samples.size() > 0; ++which) {
      multiply(samples.size(), channels, width, as_is(dmeans[which]).at(samples.begin, 0), padded[which],
               dstats.at(samples.begin, 0), which > 0);
    }
    const Rows<R> k = tiles[worker];
    Cursor first(channels);
    first.skip(mine.begin);
    for_pieces({0, width}, depth, 1, [&](Range filters) {
      Cursor cursor = first;
      for_pieces(mine, kPanel<R>, kLanes<R>, [&](Range t) {
        if (t.size() % kLanes<R>) fill_zeros(k.at(0, t.size()), filters.size(), kLanes<R>);
        build_k_transposed(cursor, t.size(), padded[0].at(filters.begin, 0), padded[1].at(filters.begin, 0),
                           filters.size(), k);
        multiply(batch, t.size(), filters.size(), as_is(dz).at(0, filters.begin), k, dstats.at(0, start + t.begin),
                 filters.begin > 0);
      });
    });
  });
}

// The backward of `contract`. Either of `dstats` and `grads` may be null. The padding of `dstats` is left unwritten.
template <class R>
void contract_backward(Threads threads, Index batch, Rows<const R> stats, Weights weights, const R* dz, R* dstats,
                       const Weights* grads) {
  const Team team = contraction_team<R>(threads, batch, weights);
  const Scratch<R> dmeans(2, batch, weights.width);
  filter_gradients<R>(team, batch, stats, weights, {dz, weights.width}, dmeans, grads);
  if (dstats) stats_gradient<R>(team, batch, weights, {dz, weights.width}, dmeans, {dstats, stats.stride});
}

}  // namespace
}  // namespace soag
