// What the binding and the kernels share. The kernels work on raw pointers and know nothing of torch or Python.
#pragma once

#include <cstdint>

namespace soag {

using Index = std::int64_t;

enum class Type { f32, f64, bf16, f16 };

// A dense tensor: [batch, channels, pixels], or [batch, pixels, channels].
struct Shape {
  Index batch, channels, pixels;
  bool channels_last;
  Type type;
};

// Both projections or their gradients: [width, channels] and [width]. A bias may be null.
struct Weights {
  void *weight_a, *weight_b, *bias_a, *bias_b;
  Index width, channels;
  Type type;
};

// A linear layer or its gradients: [outputs, inputs] and [outputs].
struct Linear {
  void *weight, *bias;
  Index outputs, inputs;
  Type type;
};

// The entry points of torch's own OpenMP runtime, and how many of its threads to use.
struct Threads {
  void (*fork)(void (*)(void*), void*, unsigned, unsigned);
  int (*rank)();
  int (*size)();
  int count;
};

// One row of `stats` holds, for one sample:
// - its mean, and then a 1 that multiplies the biases;
// - from `triangle_start`, the upper triangle of its covariance, in the order of stats.h, with the diagonal halved;
// - from `exact_start`, the mean and the 1 again, in fp64. Filters may cancel most of a large mean, and in fp32
//   what is left would be too coarse for the weights' gradients.
// `dstats` has the gradient of the mean and the triangle of M + Mᵀ in the first two places. A vector may be read or
// written past the triangle. A row is an odd number of cache lines long, so that rows do not share cache sets.
static constexpr Index triangle_start(Index channels) { return (channels + 16) / 16 * 16; }
static constexpr Index triangle_size(Index channels) { return channels * (channels + 1) / 2; }
static constexpr Index exact_start(Index channels) {
  return triangle_start(channels) + (triangle_size(channels) + 15) / 16 * 16;
}
static constexpr Index stats_size(Index channels) {
  return ((exact_start(channels) + 2 * channels + 17) / 16 | 1) * 16;
}

// Whatever has one row for each sample, such as `stats`, `z` and `gate`, is fp64 beside fp64 data, and otherwise fp32.
// Each pass is described where it is defined. Any may throw std::bad_alloc.
struct Passes {
  void (*moments)(Threads, Shape, const void* x, void* stats);
  void (*moments_backward)(Threads, Shape, const void* x, const void* stats, const void* dstats, const void* dy,
                           const void* gate, void* dx);
  void (*contract)(Threads, Index batch, const void* stats, Weights, void* z);
  void (*contract_backward)(Threads, Index batch, const void* stats, Weights, const void* dz, void* dstats,
                            const Weights* grads);
  void (*scale)(Threads, Shape, const void* x, const void* gate, double offset, const void* addend, void* y);
  void (*scale_backward)(Threads, Shape, const void* x, const void* dy, const void* gate, void* sums);
  void (*pool_product)(Threads, Shape, const void* projections, void* z);
  void (*swap_layout)(Threads, Shape, const void* x, void* out);
  void (*linear)(Threads, Index batch, const void* in, Linear, bool relu, void* out);
  void (*linear_backward)(Threads, Index batch, const void* in, Linear, bool after_relu, const void* dout, void* din,
                          const Linear* grads);
};

// passes.cpp defines one of these each time that it is compiled.
extern const Passes baseline, avx2, avx512, avx512_bf16;

}  // namespace soag
