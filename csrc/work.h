// How work and scratch memory are shared between threads.
//
// Every sum has a fixed order for a given number of threads, so results repeat bit for bit.
#pragma once

#include <cstdlib>
#include <new>

#include "tuning.h"

namespace soag {
namespace {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Piece `index` of `size` items cut into `pieces` nearly equal pieces, at multiples of `unit`.
inline Range piece(Index size, Index pieces, Index index, Index unit = 1) {
  Index units = ceil_div(size, unit), each = units / pieces, longer = units % pieces;
  Index begin = index * each + least(index, longer);
  return {least(begin * unit, size), least((begin + each + (index < longer)) * unit, size)};
}

// Calls `body` on the fewest nearly equal pieces of `range` that are at most `limit`, a multiple of `unit`, long.
template <class Body> SOAG_INLINE void for_pieces(Range range, Index limit, Index unit, Body body) {
  for (Index begin = range.begin; begin < range.end;) {
    Index left = range.end - begin;
    Index size = left <= limit ? left : round_up(ceil_div(left, ceil_div(left, limit)), unit);
    body(Range{begin, begin + size});
    begin += size;
  }
}

// The threads of one pass. `cost` is roughly its number of vector operations.
class Team {
 public:
  Team(Threads threads, double cost)
      : threads_(threads), workers(threads.fork && cost >= kCostWorthThreads ? threads.count : 1) {}

  // Calls `body(worker)` once for each worker. `body` must not throw.
  template <class Body> void run(Body body) const {
    if (workers == 1) return body(0);
    auto each = [&] {
      // The runtime may grant fewer threads than were asked for.
      for (Index worker = threads_.rank(); worker < workers; worker += threads_.size()) body(worker);
    };
    threads_.fork([](void* call) { (*static_cast<decltype(each)*>(call))(); }, &each, unsigned(workers), 0);
  }

  Range share(Index size, Index worker, Index unit = 1) const { return piece(size, workers, worker, unit); }

 private:
  Threads threads_;

 public:
  const Index workers;
};

// Cuts each sample's pixels into parts: enough to keep all workers busy, and to keep running sums short.
struct Parts {
  // A pass whose parts each need channels² of scratch gives `least_pixels`, so that scratch does not outgrow X.
  Parts(const Team& team, const Shape& shape, Index least_pixels = 0) : team(team), pixels(shape.pixels) {
    per_sample = ceil_div(pixels, kPartPixels);
    auto idle = [&] { return round_up(shape.batch * per_sample, team.workers) - shape.batch * per_sample; };
    while (idle() * 8 > shape.batch * per_sample && pixels >= (per_sample + 1) * most(kLeastPartPixels, least_pixels))
      ++per_sample;
    count = shape.batch * per_sample;
  }

  Range range(Index part) const { return piece(pixels, per_sample, part % per_sample, 16); }

  // Calls `body(worker, part, sample, pixels)` for every part.
  template <class Body> void run(Body body) const {
    team.run([&](Index worker) {
      Range mine = team.share(count, worker);
      for (Index part = mine.begin; part < mine.end; ++part) body(worker, part, part / per_sample, range(part));
    });
  }

  const Team& team;
  Index pixels, per_sample, count;
};

// Rows of T that lie `stride` elements apart.
template <class T> struct Rows {
  T* data;
  Index stride;
  T* operator[](Index row) const { return data + row * stride; }
  Rows at(Index row, Index column) const { return {data + row * stride + column, stride}; }
};

// `copies` uninitialised matrices. A row is an odd number of cache lines, so that rows do not share cache sets,
// and one vector may be read past the last.
template <class R> class Scratch {
 public:
  Scratch(Index copies, Index rows, Index columns)
      : stride_((ceil_div(columns * sizeof(R), kLineBytes) | 1) * kLineBytes / sizeof(R)), size_(rows * stride_) {
    double bytes = double(copies) * rows * stride_ * sizeof(R) + 2 * kLineBytes;
    memory_ = bytes < 0x1p52 ? std::malloc(std::size_t(bytes)) : nullptr;
    if (!memory_) throw std::bad_alloc();
    data_ =
        reinterpret_cast<R*>((reinterpret_cast<std::uintptr_t>(memory_) + kLineBytes - 1) / kLineBytes * kLineBytes);
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(memory_); }

  Rows<R> operator[](Index copy) const { return {data_ + copy * size_, stride_}; }

 private:
  Index stride_, size_;
  void* memory_;
  R* data_;
};

}  // namespace
}  // namespace soag
