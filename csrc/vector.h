// The vector type, and how each element type moves in and out of it. Only this file knows the instruction set.
//
// Everything in the kernels' headers has internal linkage and avoids the standard library's templates. Otherwise
// the linker could keep the AVX-512 copy of a shared function, and run it on a CPU without AVX-512.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "passes.h"

#define SOAG_INLINE inline __attribute__((always_inline))
#define SOAG_NOINLINE __attribute__((noinline))
#define SOAG_LAMBDA __attribute__((always_inline))
#define SOAG_UNROLL _Pragma("GCC unroll 16")

namespace soag {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
constexpr int kLineBytes = 64;

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Bf16 : std::uint16_t {};
enum class F16 : std::uint16_t {};

// The type in which elements of type T are computed.
template <class T> using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T> constexpr Index kLanes = kVectorBytes / sizeof(Real<T>);

template <class T, int Bytes> struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T> using Vec = typename VectorOf<Real<T>, kVectorBytes>::type;
using Words = VectorOf<std::uint32_t, kVectorBytes>::type;
using Halves = VectorOf<std::uint16_t, kVectorBytes / 2>::type;
// One vector's worth of T, as it lies in memory.
template <class T> using Stored = std::conditional_t<sizeof(T) == 2, Halves, Vec<T>>;

// Calls `body` with a value of the C++ type that `type` names.
template <class Body> void with_type(Type type, Body body) {
  switch (type) {
    case Type::f32:
      return body(float{});
    case Type::f64:
      return body(double{});
    case Type::bf16:
      return body(Bf16{});
    case Type::f16:
      return body(F16{});
  }
}

// The same, for a type that is known to be computed in R.
template <class R, class Body> void with_type_in(Type type, Body body) {
  with_type(type, [&](auto value) {
    if constexpr (std::is_same_v<Real<decltype(value)>, R>) body(value);
  });
}

SOAG_INLINE Words extend(Halves h) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Words);
#endif
}

SOAG_INLINE Halves truncate(Words w) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)w);
#else
  return __builtin_convertvector(w, Halves);
#endif
}

template <class T> SOAG_INLINE Vec<T> widen(Stored<T> s) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return (Vec<T>)(extend(s) << 16);
  } else if constexpr (std::is_same_v<T, F16>) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)s);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)s);
#elif defined(__aarch64__)
    return vcvt_f32_f16((float16x4_t)s);
#else
    // Multiplying by 2^112 moves the exponent's bias from 15 to 127, and normalises subnormals.
    Words bits = extend(s), magnitude = (bits & 0x7fff) << 13;
    Words finite = (Words)((Vec<T>)magnitude * 0x1p112f);
    return (Vec<T>)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
  } else {
    return s;
  }
}

// Rounds to nearest, ties to even.
template <class T> SOAG_INLINE Stored<T> narrow(Vec<T> v) {
  if constexpr (std::is_same_v<T, Bf16>) {
#if defined(__AVX512BF16__)
    return (Halves)_mm512_cvtneps_pbh(v);
#else
    Words bits = (Words)v;
    return truncate(v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0);
#endif
  } else if constexpr (std::is_same_v<T, F16>) {
#if defined(__AVX512F__)
    return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
    return (Halves)vcvt_f16_f32(v);
#else
    // Below 2^-14, adding 0.5 leaves the rounded subnormal in the low bits. From 2^16 the result is infinite.
    Words bits = (Words)v, magnitude = bits & 0x7fffffff;
    Words subnormal = (Words)((Vec<T>)magnitude + 0.5f) - 0x3f000000;
    Words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    Words half = magnitude < 0x38800000 ? subnormal : magnitude < 0x47800000 ? normal : special;
    return truncate(half | (bits >> 16 & 0x8000));
#endif
  } else {
    return v;
  }
}

#if defined(__AVX2__) && !defined(__AVX512F__)
SOAG_INLINE __m256i first_words(Index count) { return (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} < unsigned(count)); }
#endif

// The first `count` elements at `from`, unconverted, and zeros after them. Nothing past them is read.
template <class T> SOAG_INLINE Stored<T> load_stored(const T* from, Index count = kLanes<T>) {
  Stored<T> s{};
  if (count >= kLanes<T>) {
    std::memcpy(&s, from, sizeof s);
    return s;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return (Stored<T>)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
  else return (Stored<T>)_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) > 2)
    return (Stored<T>)_mm256_maskload_epi32((const int*)from, first_words(count * sizeof(T) / 4));
#endif
  std::memcpy(&s, from, count * sizeof(T));
  return s;
}

template <class T> SOAG_INLINE Vec<T> load(const T* from, Index count = kLanes<T>) {
  return widen<T>(load_stored(from, count));
}

// Writes the first `count` lanes, and nothing past them.
template <class T> SOAG_INLINE void store(T* to, Vec<T> v, Index count = kLanes<T>) {
  Stored<T> s = narrow<T>(v);
  if (count >= kLanes<T>) {
    // Unlike memcpy, a typed store does not make the compiler reload every pointer and size afterwards.
    typedef Stored<T> Unaligned __attribute__((aligned(1)));
    *(Unaligned*)to = s;
    return;
  }
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)s);
  else return _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, (__m512i)s);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) > 2) return _mm256_maskstore_epi32((int*)to, first_words(count * sizeof(T) / 4), (__m256i)s);
#endif
  std::memcpy(to, &s, count * sizeof(T));
}

template <class R> SOAG_INLINE Vec<R> splat(R value) { return value - Vec<R>{}; }

// How a product reads its operands: each lane is one number, or else two bf16 that are neighbours along the sum.
enum class Lanes { numbers, pairs };

#if defined(__AVX512BF16__)
template <class T> constexpr Lanes kLanesFor = std::is_same_v<T, Bf16> ? Lanes::pairs : Lanes::numbers;
#else
template <class T> constexpr Lanes kLanesFor = Lanes::numbers;
#endif

template <Lanes Kind, class V> SOAG_INLINE V multiply_add(V a, V b, V sum) {
#if defined(__AVX512BF16__)
  if constexpr (Kind == Lanes::pairs) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return sum + a * b;
}

// `count` bf16 as they lie, two to a lane, and zeros after them.
SOAG_INLINE Vec<float> load_pairs(const Bf16* from, Index count) {
#if defined(__AVX512F__)
  return (Vec<float>)_mm512_maskz_loadu_epi16((std::uint64_t(1) << count) - 1, from);
#else
  Vec<float> pairs{};
  std::memcpy(&pairs, from, count * sizeof(Bf16));
  return pairs;
#endif
}

// Calls `body(start, count)` for each vector of `size` elements. For whole vectors, `count` is a constant.
template <class T, class Body> SOAG_INLINE void for_vectors(Index size, Body body) {
  Index start = 0;
  for (; start + kLanes<T> <= size; start += kLanes<T>) body(start, kLanes<T>);
  if (start < size) body(start, size - start);
}

// Lane l of the result is lane Pick::lane(l) of `a` and `b` laid end to end.
template <class Pick, class V, std::size_t... L> SOAG_INLINE V shuffle(V a, V b, std::index_sequence<L...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(L, sizeof...(L))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(L, sizeof...(L))...});
#endif
}

// The even (Odd = 0) or the odd items of `a` and then of `b`. While `Step` is less than 16 bytes' worth of lanes, items
// are lanes, and stay within their 16 bytes. After that they are 16 bytes each. Every CPU has both shuffles.
template <class V, int Step, int Odd> struct Unzip {
  static constexpr int block = 16 / sizeof(V{}[0]);
  static constexpr int lane(int l, int lanes) {
    const int item = Step < block ? 1 : block, group = Step < block ? block : lanes;
    const int source = (l % group / item * 2 + Odd) * item + l % item;
    return l - l % group + source % group + source / group * lanes;
  }
  static SOAG_INLINE V of(V a, V b) {
    return shuffle<Unzip>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
  }
};

// Lane l of the result is lane l + By of `v`, counted round.
template <int By> struct Rotate {
  static constexpr int lane(int l, int lanes) { return (l + By + lanes) % lanes; }
  template <class V> static SOAG_INLINE V of(V v) {
    return shuffle<Rotate>(v, v, std::make_index_sequence<sizeof(V) / sizeof(v[0])>{});
  }
};

// Calls `body` with each of 0 to Count − 1 as a constant.
template <int Count, class Body> SOAG_INLINE void for_constants(Body body) {
  if constexpr (Count > 1) for_constants<Count - 1>(body);
  body(std::integral_constant<int, Count - 1>{});
}

// Transposes a square of vectors in registers.
template <class V, int Size, int Step = 1> SOAG_INLINE void transpose_square(V (&rows)[Size]) {
  SOAG_UNROLL for (int i = 0; i < Size; ++i) {
    if (i & Step) continue;
    const V a = rows[i], b = rows[i + Step];
    rows[i] = Unzip<V, Step, 0>::of(a, b);
    rows[i + Step] = Unzip<V, Step, 1>::of(a, b);
  }
  if constexpr (2 * Step < Size) transpose_square<V, Size, 2 * Step>(rows);
}

template <class R, int Step = 1> SOAG_INLINE R sum_lanes(Vec<R> v) {
  v = Unzip<Vec<R>, Step, 0>::of(v, v) + Unzip<Vec<R>, Step, 1>::of(v, v);
  if constexpr (2 * Step < kLanes<R>) return sum_lanes<R, 2 * Step>(v);
  else return v[0];
}

}  // namespace
}  // namespace soag
