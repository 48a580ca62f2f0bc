// BatchNorm and LayerNorm on z, in fp64. The loops are plain enough for the compiler to vectorise.
#pragma once

#include "work.h"

namespace soag {
namespace {

template <class R> void read_entries(Entries from, Index width, double absent, double* to) {
  for (Index n = 0; n < width; ++n) to[n] = absent;
  if (!from.data) return;
  with_type_in<R>(from.type, [&](auto value) {
    for_vectors<R>(width, [=](Index n, Index count) SOAG_LAMBDA {
      const Vec<R> values = load(static_cast<const decltype(value)*>(from.data) + n, count);
      for (Index l = 0; l < count; ++l) to[n + l] = values[l];
    });
  });
}

template <class R> void write_entries(const double* from, Index width, Entries to) {
  if (!to.data) return;
  with_type_in<R>(to.type, [&](auto value) {
    for_vectors<R>(width, [=](Index n, Index count) SOAG_LAMBDA {
      Vec<R> values{};
      for (Index l = 0; l < count; ++l) values[l] = R(from[n + l]);
      store(static_cast<decltype(value)*>(to.data) + n, values, count);
    });
  });
}

// The mean of term(0), term(1) and so on.
template <class Term> SOAG_INLINE double mean_of(Index size, Term term) {
  double sums[16] = {}, total = 0;
  Index n = 0;
  for (; n + 16 <= size; n += 16) {
    for (int l = 0; l < 16; ++l) sums[l] += term(n + l);
  }
  for (; n < size; ++n) total += term(n);
  for (double sum : sums) total += sum;
  return total / size;
}

// A worker owns a range of samples for what LayerNorm does along a row, and otherwise a range of entries.
// `statistics` has the means and then the reciprocal deviations, of each sample for LayerNorm and else of each entry.
template <class R> class Normaliser {
 public:
  Normaliser(Threads threads, const Rule& rule, Index batch, const R* z, const Gate& gate)
      : team_(threads, 16.0 * batch * gate.first.inputs / kLanes<R>),
        rule_(rule),
        batch_(batch),
        width_(gate.first.inputs),
        z_{z, width_},
        scratch_(1, 4, width_) {
    read_entries<R>(gate.norm_weight, width_, 1, scratch_[0][0]);
    read_entries<R>(gate.norm_bias, width_, 0, scratch_[0][1]);
  }

  void forward(const Running& running, double* statistics, Rows<R> out) const {
    const Index width = width_;
    const double *weight = scratch_[0][0], *bias = scratch_[0][1];
    if (rule_.norm == Norm::layer) {
      return for_samples([=](Index s, const R* z) {
        const double mean = statistics[s] = mean_of(width, [=](Index n) { return z[n]; });
        const double inverse = statistics[batch_ + s] =
            inverse_deviation(mean_of(width, [=](Index n) { return (z[n] - mean) * (z[n] - mean); }));
        for (Index n = 0; n < width; ++n) out[s][n] = R((z[n] - mean) * inverse * weight[n] + bias[n]);
      });
    }
    double *mean = statistics, *inverse = statistics + width, *variance = scratch_[0][2];
    const bool measured = rule_.norm == Norm::batch;
    read_entries<R>(measured ? Entries{} : running.mean, width, 0, mean);
    read_entries<R>(measured ? Entries{} : running.variance, width, 0, variance);
    for_entries([=](Range mine) {
      if (measured) {
        down(mine, [=](Index, Index n, double z) { mean[n] += z; });
        for (Index n = mine.begin; n < mine.end; ++n) mean[n] /= batch_;
        down(mine, [=](Index, Index n, double z) { variance[n] += (z - mean[n]) * (z - mean[n]); });
        for (Index n = mine.begin; n < mine.end; ++n) variance[n] /= batch_;
      }
      for (Index n = mine.begin; n < mine.end; ++n) inverse[n] = inverse_deviation(variance[n]);
      down(mine, [=](Index s, Index n, double z) { out[s][n] = R((z - mean[n]) * inverse[n] * weight[n] + bias[n]); });
    });
    if (!measured) return;
    move(running.mean, mean, 1, running.momentum);
    move(running.variance, variance, batch_ / (batch_ - 1.0), running.momentum);
    if (running.count) ++*running.count;
  }

  // Turns `d` from the gradient of the norm's output into that of z. `grads` may be null.
  void backward(const double* statistics, Rows<R> d, const Gate* grads) const {
    const Index width = width_;
    const bool by_sample = rule_.norm == Norm::layer;
    const double *weight = scratch_[0][0], *mean = statistics, *inverse = statistics + (by_sample ? batch_ : width);
    double *dweight = scratch_[0][2], *dbias = scratch_[0][3];
    for_entries([=](Range mine) {
      for (Index n = mine.begin; n < mine.end; ++n) dweight[n] = dbias[n] = 0;
      down(mine, [=](Index s, Index n, double) { dbias[n] += d[s][n]; });
      if (by_sample)
        return down(mine, [=](Index s, Index n, double z) { dweight[n] += d[s][n] * (z - mean[s]) * inverse[s]; });
      down(mine, [=](Index s, Index n, double z) { dweight[n] += d[s][n] * (z - mean[n]) * inverse[n]; });
      if (rule_.norm == Norm::running)
        return down(mine, [=](Index s, Index n, double) { d[s][n] = R(d[s][n] * weight[n] * inverse[n]); });
      down(mine, [=, share = 1.0 / batch_](Index s, Index n, double z) {
        d[s][n] = R((d[s][n] - share * (dbias[n] + (z - mean[n]) * inverse[n] * dweight[n])) * weight[n] * inverse[n]);
      });
    });
    if (by_sample) {
      for_samples([=](Index s, const R* z) {
        auto scaled = [=](Index n) { return d[s][n] * weight[n]; };
        auto standard = [=, centre = mean[s], factor = inverse[s]](Index n) { return (z[n] - centre) * factor; };
        const double shift = mean_of(width, scaled),
                     slope = mean_of(width, [=](Index n) { return scaled(n) * standard(n); });
        for (Index n = 0; n < width; ++n) d[s][n] = R((scaled(n) - shift - standard(n) * slope) * inverse[s]);
      });
    }
    if (!grads) return;
    write_entries<R>(dweight, width, grads->norm_weight);
    write_entries<R>(dbias, width, grads->norm_bias);
  }

 private:
  double inverse_deviation(double variance) const { return 1 / __builtin_sqrt(variance + rule_.eps); }

  void move(Entries running, const double* towards, double factor, double momentum) const {
    double* values = scratch_[0][3];
    read_entries<R>(running, width_, 0, values);
    for (Index n = 0; n < width_; ++n) values[n] = momentum * factor * towards[n] + (1 - momentum) * values[n];
    write_entries<R>(values, width_, running);
  }

  template <class Body> void for_samples(Body body) const {
    team_.run([&](Index worker) {
      const Range mine = team_.share(batch_, worker);
      for (Index s = mine.begin; s < mine.end; ++s) body(s, z_[s]);
    });
  }

  template <class Body> void for_entries(Body body) const {
    team_.run([&](Index worker) { body(team_.share(width_, worker, kLanes<R>)); });
  }

  // Calls `body(s, n, z[s][n])` for some entries of every sample.
  template <class Body> SOAG_INLINE void down(Range entries, Body body) const {
    for (Index s = 0; s < batch_; ++s) {
      const R* z = z_[s];
      for (Index n = entries.begin; n < entries.end; ++n) body(s, n, z[n]);
    }
  }

  Team team_;
  Rule rule_;
  Index batch_, width_;
  Rows<const R> z_;
  Scratch<double> scratch_;  // The weight, the bias, and two rows of sums.
};

}  // namespace
}  // namespace soag
