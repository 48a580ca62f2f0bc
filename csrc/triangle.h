// The covariance's share of the contraction, z[n] = A[n] S B[n]ᵀ, in two ways with one interface.
#pragma once

#include "panel.h"

namespace soag {
namespace {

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

// Entry t = (i, j) of the packed triangle meets K[t][n] = A[n][i] B[n][j] + A[n][j] B[n][i]. K is built a tile at a
// time, in L1, and never stored whole. Each sample then costs half of what it would through S B.
template <class R> class ThroughK {
 public:
  ThroughK(const Team& team, Index batch, Index channels, Rows<const R> stats)
      : team_(team),
        batch_(batch),
        channels_(channels),
        triangles_(stats.at(0, triangle_start(channels))),
        tiles_(team.workers, kDepth, kPanel<R> + kLanes<R>) {}

  // out = S K, for some samples and a panel's filters.
  void forward(Index worker, Range samples, Panel<R> panel, Index filters, Rows<R> out) const {
    Cursor cursor(channels_);
    for_pieces({0, triangle_size(channels_)}, k_depth(batch_), kStrip, [&](Range t) {
      build_k(cursor, t.size(), panel, filters, tiles_[worker]);
      multiply(samples.size(), filters, t.size(), as_is(triangles_).at(samples.begin, t.begin), tiles_[worker], out,
               t.begin > 0);
    });
  }

  // Adds what dK = Sᵀ dz gives to the panel's gradient.
  void add_gradient(Index worker, Range samples, Panel<R> panel, Index filters, Rows<R> dz, Panel<R> grad) const {
    Cursor cursor(channels_);
    for_pieces({0, triangle_size(channels_)}, kFoldRows, kFoldRows, [&](Range t) {
      multiply(t.size(), filters, samples.size(), transposed(triangles_).at(t.begin, samples.begin), dz, tiles_[worker],
               false);
      fold_dk(cursor, t.size(), panel, filters, tiles_[worker], grad);
    });
  }

  // The triangles of dstats = dz Kᵀ, from A and B with padded rows. A worker owns a range of the triangle.
  void stats_gradient(Rows<R> a, Rows<R> b, Index width, Rows<const R> dz, Rows<R> dstats) const {
    team_.run([&](Index worker) {
      const Range mine = team_.share(triangle_size(channels_), worker, kLanes<R>);
      const Rows<R> k = tiles_[worker], out = dstats.at(0, triangle_start(channels_));
      Cursor first(channels_);
      first.skip(mine.begin);
      for_pieces({0, width}, k_depth(batch_), 1, [&](Range filters) {
        Cursor cursor = first;
        for_pieces(mine, kPanel<R>, kLanes<R>, [&](Range t) {
          if (t.size() % kLanes<R>) fill_zeros(k.at(0, t.size()), filters.size(), kLanes<R>);
          build_k_transposed(cursor, t.size(), a.at(filters.begin, 0), b.at(filters.begin, 0), filters.size(), k);
          multiply(batch_, t.size(), filters.size(), as_is(dz).at(0, filters.begin), k, out.at(0, t.begin),
                   filters.begin > 0);
        });
      });
    });
  }

 private:
  const Team& team_;
  Index batch_, channels_;
  Rows<const R> triangles_;
  Scratch<R> tiles_;
};

// Multiplies each sample's whole S by the weights. With few samples, that costs less than building K. Its forward
// pass is Forms.
template <class R> class ThroughS {
 public:
  ThroughS(const Team& team, Index batch, Index channels, Rows<const R> stats)
      : team_(team),
        batch_(batch),
        channels_(channels),
        squares_(batch, round_up(channels, kLanes<R>), channels),
        products_(team.workers, channels, kPanel<R>) {
    team.run([&](Index worker) {
      for (Index s = worker; s < batch; s += team.workers) {
        unpack(stats[s], channels, R(1), squares_[s]);
        for (Index c = 0; c < channels; ++c) squares_[s][c][c] *= 2;
      }
    });
  }

  void add_gradient(Index worker, Range samples, Panel<R> panel, Index filters, Rows<R> dz, Panel<R> grad) const {
    for (Index s = samples.begin; s < samples.end; ++s) {
      for (int which = 0; which < 2; ++which) {
        write_padded(products_[worker], channels_, filters, [&](Index c, Index n, Index) SOAG_LAMBDA {
          return load(panel.of[1 - which][c] + n) * load(dz[s - samples.begin] + n);
        });
        multiply(channels_, filters, channels_, as_is(squares_[s]), products_[worker], grad.of[which], true);
      }
    }
  }

  // M = Aᵀ diag(dz) B, a sample at a time. A worker owns a range of its rows.
  void stats_gradient(Rows<R> a, Rows<R> b, Index width, Rows<const R> dz, Rows<R> dstats) const {
    const Scratch<R> scaled(team_.workers, kDepth, ceil_div(channels_, team_.workers) + kLanes<R>),
        m(2, channels_, channels_);
    for (Index s = 0; s < batch_; ++s) {
      team_.run([&](Index worker) {
        const Range mine = team_.share(channels_, worker);
        for_pieces({0, mine.size() ? width : 0}, kDepth, 1, [&](Range filters) {
          const Rows<R> left = scaled[worker];
          write_padded(left, filters.size(), mine.size(), [&](Index n, Index c, Index) SOAG_LAMBDA {
            return dz[s][filters.begin + n] * load(a[filters.begin + n] + mine.begin + c);
          });
          multiply(mine.size(), channels_, filters.size(), transposed(left), b.at(filters.begin, 0),
                   m[0].at(mine.begin, 0), filters.begin > 0);
        });
      });
      transpose(m[0], channels_, channels_, m[1], channels_);
      for_packed_vectors<R>(channels_, [&](Index t, Index i, Index j, Index count) SOAG_LAMBDA {
        store(dstats[s] + t, load(m[0][i] + j, count) + load(m[1][i] + j, count));
      });
    }
  }

 private:
  const Team& team_;
  Index batch_, channels_;
  Scratch<R> squares_, products_;
};

// A S Bᵀ, A S Aᵀ and B S Bᵀ for a few covariances, all three for the price of one product with S. With T the upper
// triangle of S, its diagonal halved, they follow from T Aᵀ and T Bᵀ.
template <class R> class Forms {
 public:
  Forms(const Team& team, Index count, Index channels)
      : channels_(channels), uppers_(count, channels, channels), products_(team.workers, channels + 3, kPanel<R>) {
    for (Index i = 0; i < count * channels; ++i) {
      const Index row = i % channels, zeros = row % kTriangleRows;
      fill_zeros(uppers_[i / channels].at(row, row - zeros), 1, zeros);
    }
  }

  // Takes in some `entries` of a covariance's packed triangle.
  void read(Index index, Range entries, const R* packed) const {
    const Rows<R> upper = uppers_[index];
    Cursor cursor(channels_);
    cursor.skip(entries.begin);
    cursor.advance(entries.size(), [=](Index t, Index i, Range columns) SOAG_LAMBDA {
      copy_tile(Rows<const R>{packed + entries.begin + t, 0}, 1, columns.size(), upper.at(i, columns.begin));
    });
  }

  // Three rows, in the order above, for a panel's filters.
  Rows<R> of(Index worker, Index index, Panel<R> panel, Index filters) const {
    const Index channels = channels_;
    const Rows<R> product = products_[worker], out = product.at(channels, 0);
    const Left<R> upper = as_is(uppers_[index]);
    for (int which = 0; which < 2; ++which) {
      const Rows<R> own = panel.of[which], other = panel.of[1 - which];
      for_pieces({0, channels}, kDepth - kDepth % kTriangleRows, kTriangleRows, [&](Range k) {
        if (k.begin > 0) multiply(k.begin, filters, k.size(), upper.at(0, k.begin), own.at(k.begin, 0), product, true);
        for (Index i = k.begin; i < k.end; i += kTriangleRows)
          multiply(least(kTriangleRows, k.end - i), filters, k.end - i, upper.at(i, i), own.at(i, 0), product.at(i, 0),
                   false);
      });
      with_vectors<R>(filters, [&](auto vectors) SOAG_LAMBDA {
        Vec<R> mixed[vectors] = {}, same[vectors] = {};
        for (Index c = 0; c < channels; ++c) {
          SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) {
            const Vec<R> value = load(product[c] + v * kLanes<R>);
            mixed[v] += value * load(other[c] + v * kLanes<R>), same[v] += value * load(own[c] + v * kLanes<R>);
          }
        }
        SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) {
          store(out[0] + v * kLanes<R>, which ? mixed[v] + load(out[0] + v * kLanes<R>) : mixed[v]);
          store(out[1 + which] + v * kLanes<R>, 2 * same[v]);
        }
      });
    }
    return out;
  }

 private:
  Index channels_;
  Scratch<R> uppers_, products_;
};

}  // namespace
}  // namespace soag
