// The moments form's contraction with the weights, and its backward.
#pragma once

#include "digits.h"
#include "triangle.h"

namespace soag {
namespace {

// z = A S Bᵀ + u ⊙ v, where u = A μ + a and v = B μ + b. A worker owns a range of filters.
template <class R>
void contract_filters(const Team& team, Index batch, Rows<const R> stats, const Weights& weights,
                      const DigitCheck<R>& check, Rows<R> z) {
  const ThroughK<R> triangle(team, batch, weights.channels, stats);
  const Scratch<R> panels(2 * team.workers, weights.channels + 1, kPanel<R>),
      sums(3 * team.workers, least(batch, kBatchBlock), kPanel<R>);
  const MeanProjector<R> projector(team, weights.channels);

  team.run([&](Index worker) {
    const Panel<R> panel(panels, worker);
    const Rows<R> u = sums[3 * worker], v = sums[3 * worker + 1], second = sums[3 * worker + 2];
    for_pieces(team.share(weights.width, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range filters) {
      panel.read(weights, filters);
      projector.read(worker, panel, filters.size());
      const bool doubtful = check.read(worker, panel, filters.size(), second);
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        projector.project(worker, 0, stats.at(samples.begin, 0), samples.size(), filters.size(), u);
        projector.project(worker, 1, stats.at(samples.begin, 0), samples.size(), filters.size(), v);
        if (!check.few()) triangle.forward(worker, samples, panel, filters.size(), second);
        write_tile(z.at(samples.begin, filters.begin), samples.size(), filters.size(),
                   [=](Index s, Index n, Index)
                       SOAG_LAMBDA { return load(second[s] + n) + load(u[s] + n) * load(v[s] + n); });
        check.add(worker, samples, filters.size(), z.at(samples.begin, filters.begin));
        if (doubtful)
          check.judge_entries(worker, samples, panel, filters.size(), z.at(samples.begin, filters.begin), u, v);
      });
    });
  });
}

// du = dz ⊙ v and dv = dz ⊙ u into `dmeans`. With `grads`, also dA = duᵀ μ plus the covariance's share, and likewise
// dB. A worker owns a range of filters, and sums over the batch in order.
template <class R, class Triangle>
void filter_gradients(const Team& team, const Triangle& triangle, Index batch, Rows<const R> stats,
                      const Weights& weights, Rows<const R> dz, const Scratch<R>& dmeans, const Weights* grads) {
  const Index channels = weights.channels;
  const Scratch<R> panels(4 * team.workers, channels + 1, kPanel<R>),
      upstreams(team.workers, least(batch, kBatchBlock), kPanel<R>);
  const MeanProjector<R> projector(team, channels);

  team.run([&](Index worker) {
    const Panel<R> panel(panels, 2 * worker), grad(panels, 2 * worker + 1);
    const Rows<R> upstream = upstreams[worker];
    for_pieces(team.share(weights.width, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range filters) {
      panel.read(weights, filters);
      projector.read(worker, panel, filters.size());
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        const Rows<const R> rows = stats.at(samples.begin, 0);
        copy_padded(dz.at(samples.begin, filters.begin), samples.size(), filters.size(), upstream);
        for (Index s = 0; s < samples.size(); ++s) {  // Even an infinite dz gives nothing for a cleared sample.
          if (real_pixels(rows[s], channels) <= 0) fill_zeros(upstream.at(s, 0), 1, filters.size());
        }
        for (int which = 0; which < 2; ++which) {
          const Rows<R> dmean = dmeans[which].at(samples.begin, filters.begin);
          projector.project(worker, 1 - which, rows, samples.size(), filters.size(), dmean);
          write_padded(dmean, samples.size(), filters.size(),
                       [=](Index s, Index n, Index) SOAG_LAMBDA { return load(dmean[s] + n) * load(upstream[s] + n); });
          if (grads)
            multiply(channels + 1, filters.size(), samples.size(), transposed(rows), dmean, grad.of[which],
                     samples.begin > 0);
        }
        if (grads) triangle.add_gradient(worker, samples, panel, filters.size(), upstream, grad);
      });
      if (grads) grad.write(*grads, filters);
    });
  });
}

// dμ = du A + dv B, where a worker owns a range of samples, and then the triangle of M + Mᵀ.
template <class R, class Triangle>
void stats_gradient(const Team& team, const Triangle& triangle, Index batch, const Weights& weights, Rows<const R> dz,
                    const Scratch<R>& dmeans, Rows<R> dstats) {
  const Index channels = weights.channels, width = weights.width;
  const Scratch<R> padded(2, width, channels + kLanes<R>);
  team.run([&](Index worker) {
    const Range filters = team.share(width, worker);
    for_projections<R>(weights, [&](int which, auto weight, auto*) {
      fill_zeros(padded[which].at(filters.begin, channels), filters.size(), kLanes<R>);
      copy_padded(weight.at(filters.begin, 0), filters.size(), channels, padded[which].at(filters.begin, 0));
    });
  });
  team.run([&](Index worker) {
    const Range samples = team.share(batch, worker);
    for (int which = 0; which < 2 && samples.size() > 0; ++which) {
      multiply(samples.size(), channels, width, as_is(dmeans[which]).at(samples.begin, 0), padded[which],
               dstats.at(samples.begin, 0), which > 0);
    }
  });
  triangle.stats_gradient(padded[0], padded[1], width, dz, dstats);
}

template <class R> Team contraction_team(Threads threads, Index batch, const Weights& weights) {
  return Team(threads, double(batch + 3) * stats_size(weights.channels) * weights.width / kLanes<R>);
}

// It also clears the stats of each sample whose digits were lost, and marks them so. `uncentred` is DigitCheck's.
template <class R>
void contract(Threads threads, Index batch, Rows<R> stats, Weights weights, Limits limits, bool uncentred, R* z) {
  const Rows<const R> rows{stats.data, stats.stride};
  const Team team = contraction_team<R>(threads, batch, weights);
  const DigitCheck<R> check(team, batch, weights.channels, rows, limits, uncentred);
  contract_filters<R>(team, batch, rows, weights, check, {z, weights.width});
  check.for_lost([&](Index sample) {
    // An fp32 sum may have overflowed. If a mean is not finite in fp64, nor is X, and there is nothing to recover.
    for (Index c = 0; c < weights.channels && sizeof(R) == 8; ++c) {
      if (!__builtin_isfinite(stats[sample][c])) return;
    }
    clear_stats(stats[sample], weights.channels, kLost);
  });
}

// The backward of `contract`. Either of `dstats` and `grads` may be null. The padding of `dstats` is left unwritten.
template <class R>
void contract_backward(Threads threads, Index batch, Rows<const R> stats, Weights weights, const R* dz, Rows<R> dstats,
                       const Weights* grads) {
  const Scratch<R> dmeans(2, batch, weights.width);
  const Team team = contraction_team<R>(threads, batch, weights);
  auto through = [&](const auto& triangle) {
    filter_gradients<R>(team, triangle, batch, stats, weights, {dz, weights.width}, dmeans, grads);
    if (dstats.data) stats_gradient<R>(team, triangle, batch, weights, {dz, weights.width}, dmeans, dstats);
  };
  if (batch <= kFewSamples) through(ThroughS<R>(team, batch, weights.channels, stats));
  else through(ThroughK<R>(team, batch, weights.channels, stats));
}

}  // namespace
}  // namespace soag
