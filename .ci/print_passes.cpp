// Prints each pass's results on fixed inputs, so that two architectures can be compared without torch on either.
// A line is a name, the relative error to allow, and the values.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "passes.h"

using namespace soag;

// Starts with random values of either sign, from 1/4 to 1.
struct Buffer {
  Buffer(Index size, Type type) : size(size), type(type), words(size) {
    static std::mt19937 random;
    for (Index i = 0; i < size; ++i) {
      const unsigned sign = random() & 1, bits = random() & 0x7ff;
      const double value = (sign ? -1 : 1) * (0.25 + bits / 2731.0);
      if (type == Type::f64) as<double>()[i] = value;
      else if (type == Type::f32) as<float>()[i] = value;
      else as<std::uint16_t>()[i] = sign << 15 | (type == Type::f16 ? 0x3400 + bits : 0x3e80 + bits / 8);
    }
  }
  template <class T> T* as() { return reinterpret_cast<T*>(words.data()); }
  operator void*() { return words.data(); }

  double at(Index i) {
    if (type == Type::f64) return as<double>()[i];
    if (type == Type::f32) return as<float>()[i];
    const int bits = as<std::uint16_t>()[i], digits = type == Type::f16 ? 10 : 7, bias = type == Type::f16 ? 15 : 127;
    const int exponent = (bits & 0x7fff) >> digits, fraction = (bits & ((1 << digits) - 1)) | (exponent > 0) << digits;
    return std::ldexp(bits >> 15 ? -fraction : fraction, (exponent ? exponent : 1) - bias - digits);
  }

  void print(const char* name) {
    const double limits[] = {1e-5, 1e-12, 1e-3, 1e-4};
    std::printf("%s/type%d %g", name, int(type), limits[int(type)]);
    for (Index i = 0; i < size; ++i) std::printf(" %.17g", at(i));
    std::puts("");
  }

  Index size;
  Type type;
  std::vector<double> words;
};

void print_passes(Shape shape, Index width) {
  const Threads one{nullptr, nullptr, nullptr, 1};
  const auto [batch, channels, pixels, channels_last, type] = shape;
  const Type real = type == Type::f64 ? type : Type::f32;
  const Index size = batch * channels * pixels, matrix = width * channels;
  Buffer x(size, type), dy(size, type), out(size, type), gate(batch * channels, real), dgate = gate;
  Buffer a(matrix, type), b(matrix, type), bias_a(width, type), bias_b(width, type);
  Buffer da = a, db = b, dbias_a = bias_a, dbias_b = bias_b;
  Buffer stats(batch * stats_size(channels), real), dstats = stats, z(batch * width, real), dz = z;
  Buffer pooled(batch * channels / 2, real);
  const Weights weights{a, b, bias_a, bias_b, width, channels, type};
  const Weights grads{da, db, dbias_a, dbias_b, width, channels, type};
  const Linear layer{a, bias_a, width, channels, type}, dlayer{da, dbias_a, width, channels, type};

  baseline.moments(one, shape, x, stats);
  baseline.contract(one, batch, stats, weights, z), z.print("z");
  baseline.contract_backward(one, batch, stats, weights, dz, dstats, &grads);
  da.print("da"), db.print("db"), dbias_a.print("dbias_a"), dbias_b.print("dbias_b");
  baseline.moments_backward(one, shape, x, stats, dstats, dy, gate, out), out.print("dx");
  baseline.scale(one, shape, x, gate, 1, dy, out), out.print("scale");
  baseline.scale_backward(one, shape, x, dy, gate, dgate), dgate.print("scale_backward");
  baseline.pool_product(one, shape, x, pooled), pooled.print("pool_product");
  baseline.swap_layout(one, shape, x, out), out.print("swap_layout");
  baseline.linear(one, batch, gate, layer, true, z), z.print("linear");
  baseline.linear_backward(one, batch, gate, layer, true, dz, dgate, &dlayer);
  dgate.print("linear_dinput"), da.print("linear_dweight"), dbias_a.print("linear_dbias");
}

int main() {
  for (Type type : {Type::f32, Type::f64, Type::bf16, Type::f16}) {
    for (bool channels_last : {false, true}) {
      print_passes({2, 70, 49, channels_last, type}, 37);
      print_passes({41, 18, 67, channels_last, type}, 70);
    }
  }
}
