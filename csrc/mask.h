// Telling real pixels from masked ones. A masked pixel may hold NaN, so it is passed over and never multiplied by 0.
#pragma once

#include "work.h"

namespace soag {
namespace {

inline const std::uint8_t* mask_of(const Shape& shape, Index sample, Range pixels) {
  return shape.mask + sample * shape.pixels + pixels.begin;
}

inline Index count_real(const Shape& shape, Index sample, Range pixels) {
  if (!shape.mask) return pixels.size();
  const std::uint8_t* mask = mask_of(shape, sample, pixels);
  Index count = 0, p = 0;
  for (; p + 8 <= pixels.size(); p += 8) {
    constexpr std::uint64_t ones = 0x0101010101010101;
    std::uint64_t bytes;
    std::memcpy(&bytes, mask + p, 8);
    // A bool that views other data may be any byte. The product sums one bit from each that is not 0.
    count += ((((bytes & 127 * ones) + 127 * ones) | bytes) >> 7 & ones) * ones >> 56;
  }
  for (; p < pixels.size(); ++p) count += mask[p] != 0;
  return count;
}

// One part's mask as numbers, which load as the pixels' own values do.
template <class R> class PartMask {
 public:
  PartMask(const Shape& shape, Index sample, Range pixels) : count(count_real(shape, sample, pixels)), pixels_(pixels) {
    if (count == pixels.size()) return;
    const std::uint8_t* __restrict mask = mask_of(shape, sample, pixels);
    for (Index p = 0; p < pixels.size(); ++p) real_[p] = mask[p];
    store(real_ + pixels.size(), Vec<R>{});
  }

  // The numbers from the start of `range`, or null if the whole part is real.
  const R* of(Range range) const { return count == pixels_.size() ? nullptr : real_ + (range.begin - pixels_.begin); }

  const Index count;

 private:
  Range pixels_;
  alignas(kLineBytes) R real_[kPartPixels + kLanes<R>];
};

// What a vector's lanes run across.
enum class Across { channels, pixels };

// Calls `body(pick)`. For the vector at pixel `p`, `pick(p, a, b)` is `a` at real pixels and `b` at the others.
template <Across Axis, class R, class Body> SOAG_INLINE void with_mask(const R* real, Body body) {
  if (!real) return body([](Index, Vec<R> a, Vec<R>) SOAG_LAMBDA { return a; });
  body([=](Index p, Vec<R> a, Vec<R> b)
           SOAG_LAMBDA { return (Axis == Across::pixels ? load(real + p) : splat(real[p])) != 0 ? a : b; });
}

}  // namespace
}  // namespace soag
