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
  const auto [batch, channels, pixels, channels_last, type, mask] = shape;
  const Type real = type == Type::f64 ? type : Type::f32;
  const Index size = batch * channels * pixels, matrix = width * channels;
  Buffer x(size, type), dy(size, type), out(size, type), factor(batch * channels, real), dfactor = factor;
  Buffer a(matrix, type), b(matrix, type), bias_a(width, type), bias_b(width, type);
  Buffer da = a, db = b, dbias_a = bias_a, dbias_b = bias_b;
  Buffer stats(batch * stats_size(channels), real), z(batch * width, real), dz = z, pooled(batch * channels / 2, real);
  const Weights weights{a, b, bias_a, bias_b, width, channels, type};
  const Weights grads{da, db, dbias_a, dbias_b, width, channels, type};

  baseline.pool(one, shape, x, weights, {1e3, 1e3, 1e3, 1e3, 1e3}, stats, z), z.print("z");
  baseline.pool_backward(one, shape, x, weights, stats, dz, dy, factor, out, &grads), out.print("dx");
  da.print("da"), db.print("db"), dbias_a.print("dbias_a"), dbias_b.print("dbias_b");
  Buffer projections(batch * pixels * stacked_width(width), real);
  baseline.stream(one, shape, x, weights, projections, z), z.print("streamed_z");
  baseline.stream_backward(one, shape, x, weights, projections, dz, out, &grads), out.print("streamed_dx");
  da.print("streamed_da"), dbias_b.print("streamed_dbias_b");
  baseline.scale(one, shape, x, factor, dy, false, out), out.print("scale");
  baseline.scale_backward(one, shape, x, dy, dfactor), dfactor.print("scale_backward");
  baseline.pool_product(one, shape, x, pooled), pooled.print("pool_product");
  baseline.swap_layout(one, shape, x, out), out.print("swap_layout");

  const Index hidden = 5;
  Buffer first(hidden * width, type), second(channels * hidden, type), bias1(hidden, type), bias2(channels, type);
  Buffer dfirst = first, dsecond = second, dbias1 = bias1, dbias2 = bias2;
  const Gate gate{
      {bias_a, type}, {bias_b, type}, {first, bias1, hidden, width, type}, {second, bias2, channels, hidden, type}};
  const Gate dgate{{dbias_a, type},
                   {dbias_b, type},
                   {dfirst, dbias1, hidden, width, type},
                   {dsecond, dbias2, channels, hidden, type}};
  for (Norm norm : {Norm::none, Norm::batch, Norm::layer}) {
    const Rule rule{norm, 0.1, norm != Norm::none, 1, 2};
    Buffer kept(kept_offsets(rule, batch, width, hidden, channels).size, real), rows(batch * width, real);
    baseline.gate(one, rule, batch, rows, gate, {}, kept, factor), factor.print("factor");
    baseline.gate_backward(one, rule, batch, rows, gate, kept, dfactor, dz, &dgate);
    dz.print("dz"), dfirst.print("dweight1"), dsecond.print("dweight2"), dbias2.print("dbias2");
  }
}

int main() {
  std::vector<std::uint8_t> mask(41 * 67);
  for (std::size_t p = 0; p < mask.size(); ++p) mask[p] = p % 7 > 1;
  for (Type type : {Type::f32, Type::f64, Type::bf16, Type::f16}) {
    for (bool channels_last : {false, true}) {
      print_passes({2, 70, 49, channels_last, type, nullptr}, 37);
      print_passes({41, 18, 67, channels_last, type, mask.data()}, 70);
    }
  }
}
