// What the binding and the kernels share. The kernels work on raw pointers and know nothing of torch or Python.
#pragma once

#include <cstdint>

namespace soag {

using Index = std::int64_t;

enum class Type { f32, f64, bf16, f16 };
static constexpr Index element_bytes(Type type) { return type == Type::f64 ? 8 : type == Type::f32 ? 4 : 2; }

// A dense tensor: [batch, channels, pixels], or [batch, pixels, channels].
struct Shape {
  Index batch, channels, pixels;
  bool channels_last;
  Type type;
  const std::uint8_t* mask;  // [batch, pixels], and not 0 at real pixels. If null, all are real.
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

// How much of `z` may cancel before a sample's digits count as lost. See digits.h.
struct Limits {
  double sample, filter, mild, batch, alone;
};

enum class Norm { none, batch, running, layer };

struct Rule {
  Norm norm;
  double eps;
  bool silu;
  double low, high;
};

// One number for each entry of `z`, or null.
struct Entries {
  void* data;
  Type type;
};

// The gate's parameters or their gradients.
struct Gate {
  Entries norm_weight, norm_bias;
  Linear first, second;
};

struct Running {
  Entries mean, variance;
  std::int64_t* count;
  double momentum;
};

// Where the gate keeps each thing for its backward pass. A norm's means and reciprocal deviations come first, in fp64.
struct Kept {
  Index normed, hidden, slope, sigmoid, size;
};
static constexpr Kept kept_offsets(Rule rule, Index batch, Index width, Index hidden, Index channels) {
  const Index groups = rule.norm == Norm::none ? 0 : rule.norm == Norm::layer ? batch : width;
  Kept at{(4 * groups + 15) / 16 * 16, 0, 0, 0, 0};
  at.hidden = at.normed + (groups ? batch * width : 0);
  at.slope = at.hidden + batch * hidden;
  at.sigmoid = at.slope + (rule.silu ? batch * hidden : 0);
  at.size = at.sigmoid + batch * channels;
  return at;
}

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
//   what is left would be too coarse for the weights' gradients;
// - then its number of real pixels, in fp64.
// A sample with no real pixel has a row of zeros. So has one whose digits were lost, but its number is kLost.
// `dstats` has the gradient of the mean and the triangle of M + Mᵀ in the first two places. A vector may be read or
// written past the triangle. A row is an odd number of cache lines long, so that rows do not share cache sets.
static constexpr Index triangle_start(Index channels) { return (channels + 16) / 16 * 16; }
static constexpr Index triangle_size(Index channels) { return channels * (channels + 1) / 2; }
static constexpr Index exact_start(Index channels) {
  return triangle_start(channels) + (triangle_size(channels) + 15) / 16 * 16;
}
static constexpr Index stats_size(Index channels) {
  return ((exact_start(channels) + 2 * channels + 19) / 16 | 1) * 16;
}
constexpr double kLost = -1;

// The streamed form keeps this many numbers for each pixel: both projections, in bands of filters. See streamed.h.
constexpr Index kBand = 16;
static constexpr Index stacked_width(Index width) { return 2 * ((width + kBand - 1) / kBand * kBand); }

// Whatever has one row for each sample, such as `stats`, `z` and `factor`, is fp64 beside fp64 data, and otherwise
// fp32. Each pass is described where it is defined. Any may throw std::bad_alloc.
struct Passes {
  void (*pool)(Threads, Shape, const void* x, Weights, Limits, void* stats, void* z);
  void (*pool_backward)(Threads, Shape, const void* x, Weights, const void* stats, const void* dz, const void* dy,
                        const void* factor, void* dx, const Weights* grads);
  void (*stream)(Threads, Shape, const void* x, Weights, void* kept, void* z);
  void (*stream_backward)(Threads, Shape, const void* x, Weights, const void* kept, const void* dz, void* dx,
                          const Weights* grads);
  void (*gate)(Threads, Rule, Index batch, const void* z, Gate, Running, void* kept, void* factor);
  void (*gate_backward)(Threads, Rule, Index batch, const void* z, Gate, const void* kept, const void* dfactor,
                        void* dz, const Gate* grads);
  void (*scale)(Threads, Shape, const void* x, const void* factor, const void* addend, bool zero_masked, void* y);
  void (*scale_backward)(Threads, Shape, const void* x, const void* dy, void* dfactor);
  void (*pool_product)(Threads, Shape, const void* projections, void* z);
  void (*swap_layout)(Threads, Shape, const void* x, void* out);
};

// passes.cpp defines one of these each time that it is compiled.
extern const Passes baseline, avx2, avx512, avx512_bf16;

}  // namespace soag
