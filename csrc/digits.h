// Finds the samples for which the moments form has lost too many digits.
//
// With σ² the covariance's diagonal, rounding costs z[n] about one last digit of e[n] = √((A[n]² · σ²)(B[n]² · σ²)),
// which is what u and v would spread by if no channel cancelled another. A sample is lost if:
// - the sum of e is over `limits.sample` times that of |z|, or either is not finite;
// - one entry's e is over that many times its z, where both filters are the same, and z is a mean of squares;
// - one entry's e is over `limits.filter` times |z| plus the true spread of u and v over the batch. A norm may scale
//   any entry up, so a few filters that cancel cannot hide among the others;
// - one entry's e is over both `limits.mild` times that spread and `limits.batch` times the deviation of z over the
//   batch, which BatchNorm divides by;
// - one filter's A[n]² · σ² is over `limits.alone` times the true variance of its u, or likewise for v. The other
//   filter's gradient is made of A[n] S, and loses digits even where z does not show it.
// Each entry's e would cost a twentieth of the contraction, so it is computed only for filters that are in doubt.
#pragma once

#include "triangle.h"

namespace soag {
namespace {

template <class R> class DigitCheck {
 public:
  // With `uncentred`, products may have been summed before the mean was taken out, and it costs digits too.
  DigitCheck(const Team& team, Index batch, Index channels, Rows<const R> stats, Limits limits, bool uncentred)
      : workers_(team.workers),
        batch_(batch),
        channels_(channels),
        limits_(limits),
        variances_(1, batch + 1, channels + 1),
        forms_(team, few() ? batch : 1, channels),
        tiles_(workers_, channels + kNotes, kPanel<R>),
        norms_(workers_, 2, channels),
        totals_(workers_, 1, batch) {
    read_variances(team, stats, uncentred);
    read_covariances(team, stats);
    fill_zeros(norms_[0], 2 * workers_, channels);
    fill_zeros(totals_[0], workers_, batch);
  }

  // Whether `read` goes through each sample's covariance, and not just through their average.
  bool few() const { return batch_ <= kFewSamples; }

  // Takes in a panel's filters, and returns whether any is in doubt. With few samples it also writes their A S Bᵀ.
  bool read(Index worker, Panel<R> panel, Index filters, Rows<R> second) const {
    const Rows<R> notes = tiles_[worker].at(channels_, 0);
    fill_zeros(notes.at(kTrue, 0), 2, filters);
    for (Index s = 0; s < (few() ? batch_ : 1); ++s) {
      const Rows<R> forms = forms_.of(worker, s, panel, filters);
      if (few()) copy_padded(forms, 1, filters, second.at(s, 0));
      const R share = few() ? variances_[0][s][channels_] : 1;
      for (int which = 0; which < 2 && share > 0; ++which) {
        for (Index n = 0; n < filters; ++n) notes[kTrue + which][n] += share * forms[1 + which][n];
      }
    }
    for (int which = 0; which < 2; ++which) read_projection(worker, which, panel.of[which], filters);
    const R filter_limit = limits_.filter, mild_limit = batch_ == 1 ? filter_limit : limits_.mild;
    bool doubtful = false;
    for (Index n = 0; n < filters; ++n) {
      Index c = 0;
      while (c <= channels_ && panel.of[0][c][n] == panel.of[1][c][n]) ++c;
      const R spread = notes[kTrue][n] * notes[kTrue + 1][n], e = notes[kApart][n] * notes[kApart + 1][n];
      const bool same = c > channels_, cancels = !(e <= mild_limit * spread);
      notes[kSame][n] = same;
      notes[kSpread][n] = e <= filter_limit * spread ? kInfinity : spread;
      notes[kFloor][n] = cancels && batch_ > 1 ? mild_limit * spread : kInfinity;
      doubtful |= same || cancels;
      for (int which = 0; which < 2; ++which) {
        const R most = R(limits_.alone) * notes[kTrue + which][n] * notes[kTrue + which][n];
        const bool alone = notes[kApart + which][n] * notes[kApart + which][n] > most;
        notes[kMost + which][n] = alone ? most : kInfinity;
        doubtful |= alone;
      }
    }
    return doubtful;
  }

  // Takes in those filters' entries of z.
  void add(Index worker, Range samples, Index filters, Rows<R> z) const {
    for (Index s = 0; s < samples.size(); ++s) {
      Vec<R> sum{};
      for_vectors<R>(filters, [&](Index n, Index count) SOAG_LAMBDA { sum += magnitude(load(z[s] + n, count)); });
      totals_[worker][0][samples.begin + s] += sum_lanes<R>(sum);
    }
  }

  // Judges those entries one by one. `first` and `second` are scratch, as large as `z`.
  void judge_entries(Index worker, Range samples, Panel<R> panel, Index filters, Rows<R> z, Rows<R> first,
                     Rows<R> second) const {
    const Rows<R> squares = tiles_[worker], notes = squares.at(channels_, 0);
    for (int which = 0; which < 2; ++which) {
      write_padded(squares, channels_, filters, [weight = panel.of[which]](Index c, Index n, Index) SOAG_LAMBDA {
        return load(weight[c] + n) * load(weight[c] + n);
      });
      multiply(samples.size(), filters, channels_, as_is(variances_[0]).at(samples.begin, 0), squares,
               which ? second : first, false);
    }
    const R sample_limit = limits_.sample, filter_limit = limits_.filter;
    raise_floors(samples.size(), filters, z, notes);
    for (Index s = 0; s < samples.size(); ++s) {
      int lost = 0;
      for (Index n = 0; n < filters; ++n) {
        const R e = root(first[s][n]) * root(second[s][n]);
        lost += first[s][n] > notes[kMost][n];
        lost += second[s][n] > notes[kMost + 1][n];
        lost += e > notes[kFloor][n];
        lost += e > filter_limit * (notes[kSpread][n] + magnitude(z[s][n]));
        lost += e > (notes[kSame][n] != 0 ? sample_limit * z[s][n] : kInfinity);
      }
      if (lost) totals_[worker][0][samples.begin + s] = kInfinity;
    }
  }

  // Calls `body(sample)` for each lost sample, once every filter has been taken in.
  template <class Body> void for_lost(Body body) const {
    const Rows<R> norms = norms_[0];
    for (Index row = 2; row < 2 * workers_; ++row) {
      for (Index c = 0; c < channels_; ++c) norms[row % 2][c] += norms[row][c];
    }
    for (Index s = 0; s < batch_; ++s) {
      Vec<R> first{}, second{};
      for_vectors<R>(channels_, [&](Index c, Index count) SOAG_LAMBDA {
        const Vec<R> variance = load(variances_[0][s] + c, count);
        first += variance * load(norms[0] + c, count), second += variance * load(norms[1] + c, count);
      });
      double total = 0;
      for (Index worker = 0; worker < workers_; ++worker) total += totals_[worker][0][s];
      // By Cauchy and Schwarz, the sum of e is no more than this.
      const double e = root(sum_lanes<R>(first)) * root(sum_lanes<R>(second));
      if (!(e <= limits_.sample * total && total < kInfinity)) body(s);
    }
  }

 private:
  // Rows of notes on a panel's filters. The first two pairs are the deviations of u and of v.
  enum { kApart = 0, kTrue = 2, kMost = 4, kSame = 6, kSpread, kFloor, kDeviation, kNotes };
  static constexpr R kInfinity = __builtin_inf(), kEpsilon = sizeof(R) == 4 ? 0x1p-23 : 0x1p-52;

  template <class V> static SOAG_INLINE V magnitude(V v) { return v < 0 ? -v : v; }
  static SOAG_INLINE float root(float value) { return __builtin_sqrtf(value < 0 ? 0 : value); }
  static SOAG_INLINE double root(double value) { return __builtin_sqrt(value < 0 ? 0 : value); }

  // Each sample's σ², and after it whether the sample joins the batch's average, which is the last row.
  void read_variances(const Team& team, Rows<const R> stats, bool uncentred) const {
    const Rows<R> variances = variances_[0];
    const Index channels = channels_, end = triangle_start(channels) + triangle_size(channels);
    team.run([&](Index worker) {
      const Range mine = team.share(batch_, worker);
      for (Index s = mine.begin; s < mine.end; ++s) {
        R total = 0;
        for (Index c = channels - 1, t = end; c >= 0; --c) {  // The runs that start on the diagonal come last.
          t -= least(c - c % kStrip + kStrip, channels) - c;
          const R variance = 2 * magnitude(stats[s][t]), square = stats[s][c] * stats[s][c];
          const R most = kMostCancellation * variance;
          total += variances[s][c] = !uncentred ? variance : variance + (square < most ? square : most);
        }
        variances[s][channels] = total > 0 && total < kInfinity;
      }
    });
    R* average = variances[batch_];
    fill_zeros(variances.at(batch_, 0), 1, channels + 1);
    for (Index s = 0; s < batch_; ++s) average[channels] += variances[s][channels];
    for (Index s = 0; s < batch_; ++s) {
      if (variances[s][channels] == 0) continue;
      const R share = variances[s][channels] /= average[channels];
      for (Index c = 0; c < channels; ++c) average[c] += share * variances[s][c];
    }
  }

  // Raises each entry's floor to its share of the deviation of z. Among a few samples one entry's may be small by
  // chance, so it counts as no less than the panel's. Samples that are all the same have the same errors, which cancel.
  void raise_floors(Index samples, Index filters, Rows<R> z, Rows<R> notes) const {
    for_vectors<R>(filters, [&](Index n, Index count) {
      const Vec<R> origin = load(z[0] + n, count);
      Vec<R> mean{}, deviation{};
      for (Index s = 0; s < samples; ++s) mean += (load(z[s] + n, count) - origin) * (R(1) / samples);
      for (Index s = 0; s < samples; ++s) deviation += magnitude(load(z[s] + n, count) - origin - mean);
      store(notes[kDeviation] + n, deviation * (R(1) / samples));
    });
    auto spread = [=](Index n) { return notes[kTrue][n] * notes[kTrue + 1][n]; };
    R deviations = 0, spreads = 0;
    for (Index n = 0; n < filters; ++n) deviations += notes[kDeviation][n], spreads += spread(n);
    const R share = samples < kSteadyBatch && spreads > 0 ? deviations / spreads : 0;
    for (Index n = 0; n < filters; ++n) {
      const R own = notes[kDeviation][n],
              floor = R(limits_.batch) * (own < share * spread(n) ? share * spread(n) : own);
      if (deviations == 0) notes[kFloor][n] = kInfinity;
      else if (!(floor <= notes[kFloor][n])) notes[kFloor][n] = floor;
    }
  }

  // Gives `forms_` each sample's covariance if they are few, and otherwise their average.
  void read_covariances(const Team& team, Rows<const R> stats) const {
    const Rows<R> shares = variances_[0].at(0, channels_);
    const Scratch<R> scratch(1, 1, few() ? 0 : triangle_size(channels_));
    team.run([&](Index worker) {
      const Range mine = team.share(triangle_size(channels_), worker, kStrip);
      for (Index s = 0; s < batch_ && few(); ++s) forms_.read(s, mine, stats[s] + triangle_start(channels_));
      if (few()) return;
      R* sums = scratch[0][0] + mine.begin;
      std::memset(sums, 0, mine.size() * sizeof(R));
      for (Index s = 0; s < batch_; ++s) {
        const R share = *shares[s], *row = stats[s] + triangle_start(channels_) + mine.begin;
        if (share == 0) continue;
        for (Index t = 0; t < mine.size(); ++t) sums[t] += share * row[t];
      }
      forms_.read(0, mine, scratch[0][0]);
    });
  }

  void read_projection(Index worker, int which, Rows<R> weight, Index filters) const {
    const Index channels = channels_;
    const Rows<R> notes = tiles_[worker].at(channels, 0);
    const R* variances = variances_[0][batch_];
    R* norms = norms_[worker][which];
    with_vectors<R>(filters, [&](auto vectors) SOAG_LAMBDA {
      Vec<R> apart[vectors] = {};
      for (Index c = 0; c < channels; ++c) {
        Vec<R> norm{};
        SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) {
          const Vec<R> value = load(weight[c] + v * kLanes<R>), square = value * value;
          norm += square, apart[v] += square * variances[c];
        }
        norms[c] += sum_lanes<R>(norm);
      }
      SOAG_UNROLL for (int v = 0; v < vectors.value; ++v) store(notes[kApart + which] + v * kLanes<R>, apart[v]);
    });
    R *apart = notes[kApart + which], *together = notes[kTrue + which];
    for (Index n = 0; n < filters; ++n) {
      together[n] = root(together[n] - 16 * kEpsilon * apart[n]);  // Less what may be rounding.
      apart[n] = root(apart[n]);
    }
  }

  Index workers_, batch_, channels_;
  Limits limits_;
  Scratch<R> variances_;
  Forms<R> forms_;
  Scratch<R> tiles_;
  Scratch<R> norms_, totals_;  // Each worker's sums: over its filters of A² and B², and of each sample's |z|.
};

}  // namespace
}  // namespace soag
