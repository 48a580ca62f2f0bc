// The gate: factor = low + (high − low) sigmoid(fc2(activation(fc1(norm(z))))).
#pragma once

#include "linear.h"
#include "norm.h"

namespace soag {
namespace {

// It takes exp(−|v|) = 2^k exp(r), with k whole and |r| ≤ ln(2) / 2, where a short Taylor series is exact.
template <class R> SOAG_INLINE Vec<R> sigmoid(Vec<R> v) {
  constexpr bool single = sizeof(R) == 4;
  using Bits = typename VectorOf<std::conditional_t<single, std::uint32_t, std::uint64_t>, kVectorBytes>::type;
  constexpr R rounder = single ? 0x1.8p23 : 0x1.8p52, underflow = single ? -87 : -708;
  const Vec<R> power = v < 0 ? v : -v, one = splat(R(1));
  const Vec<R> rounded = power * R(1.4426950408889634) + rounder, k = rounded - rounder;
  const Vec<R> r = power - k * R(0.693359375) + k * R(2.1219444005469058e-4);  // The first product is exact.
  Vec<R> series = one;
  SOAG_UNROLL for (int term = single ? 7 : 13; term > 0; --term) series = one + series * (r * (R(1) / term));
  const Vec<R> two_to_k = (Vec<R>)(((Bits)rounded << (single ? 23 : 52)) + (Bits)one);
  const Vec<R> small = power < underflow ? Vec<R>{} : series * two_to_k;
  return (v < 0 ? small : one) / (one + small);
}

inline Kept kept_offsets(const Rule& rule, Index batch, const Gate& gate) {
  return soag::kept_offsets(rule, batch, gate.first.inputs, gate.first.outputs, gate.second.outputs);
}

template <class R>
void gate(Threads threads, Rule rule, Index batch, const R* z, Gate parameters, Running running, R* kept, R* factor) {
  const Kept offsets = kept_offsets(rule, batch, parameters);
  R *normed = kept + offsets.normed, *hidden = kept + offsets.hidden, *slope = kept + offsets.slope;
  std::memset(kept, 0, offsets.normed * sizeof(R));
  if (rule.norm != Norm::none) {
    Normaliser<R>(threads, rule, batch, z, parameters)
        .forward(running, reinterpret_cast<double*>(kept), {normed, parameters.first.inputs});
  }
  linear<R>(threads, batch, rule.norm == Norm::none ? z : normed, parameters.first,
            [=, silu = rule.silu](Index at, Vec<R> value, Index count) SOAG_LAMBDA {
              if (!silu) return store(hidden + at, value < 0 ? Vec<R>{} : value, count);
              const Vec<R> share = sigmoid<R>(value);
              store(hidden + at, value * share, count);
              store(slope + at, share * (1 + value * (1 - share)), count);
            });
  const R low = rule.low, range = rule.high - rule.low;
  linear<R>(threads, batch, hidden, parameters.second, [=](Index at, Vec<R> logit, Index count) SOAG_LAMBDA {
    const Vec<R> share = sigmoid<R>(logit);
    store(kept + offsets.sigmoid + at, share, count);
    store(factor + at, low + range * share, count);
  });
}

// `grads` may be null.
template <class R>
void gate_backward(Threads threads, Rule rule, Index batch, const R* z, Gate parameters, const R* kept,
                   const R* dfactor, R* dz, const Gate* grads) {
  const Kept offsets = kept_offsets(rule, batch, parameters);
  const R *hidden = kept + offsets.hidden, *slope = kept + offsets.slope, *share = kept + offsets.sigmoid;
  const Index logits = batch * parameters.second.outputs;
  const Scratch<R> first(1, 1, batch * parameters.first.outputs), second(1, 1, logits);
  R *dbefore = first[0][0], *dlogits = second[0][0];
  const R range = rule.high - rule.low;
  for (Index at = 0; at < logits; ++at) dlogits[at] = dfactor[at] * range * (1 - share[at]) * share[at];
  linear_backward<R>(threads, batch, hidden, parameters.second, dlogits, grads ? &grads->second : nullptr,
                     [=, silu = rule.silu](Index at, Vec<R> value, Index count) SOAG_LAMBDA {
                       if (silu) store(dbefore + at, value * load(slope + at, count), count);
                       else store(dbefore + at, load(hidden + at, count) <= 0 ? Vec<R>{} : value, count);
                     });
  linear_backward<R>(threads, batch, rule.norm == Norm::none ? z : kept + offsets.normed, parameters.first, dbefore,
                     grads ? &grads->first : nullptr,
                     [=](Index at, Vec<R> value, Index count) SOAG_LAMBDA { store(dz + at, value, count); });
  if (rule.norm == Norm::none) return;
  Normaliser<R>(threads, rule, batch, z, parameters)
      .backward(reinterpret_cast<const double*>(kept), {dz, parameters.first.inputs}, grads);
}

}  // namespace
}  // namespace soag
