// Every tuning constant of the CPU kernels. Measurements are from a Zen 5 core: 48 KiB of L1 and 1 MiB of L2.
#pragma once

#include "vector.h"

namespace soag {
namespace {

// A product's accumulators are 6 × 4 vectors with 32 registers and 6 × 2 with 16, which leaves room for operands.
constexpr int kPanelVectors = kRegisters / 8;
template <class R> constexpr Index kPanel = kPanelVectors * kLanes<R>;
// Narrower panels take 8 rows: enough sums to hide the latency of two FMA pipes, and no more than x86 can address.
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : 8; }
// 128 rows of a panel are at most 32 KiB, and stay in L1.
constexpr Index kDepth = 128;

// A block of a large product, and its left operand's tile, take three quarters of L2. Its right operand's tile is in
// L1.
constexpr Index kBlockBytes = 528 << 10, kMostBlockColumns = 1024, kTileColumns = 64, kBlockUnit = 32;
// The right operand is made once for each block of rows. Blocks are taller where that takes a transposition.
constexpr Index kBlockRows = 264, kTallBlockRows = 402;

// Pixels, or pairs of them, in a tile of the forward pass. One more row joins it to the tile before.
constexpr Index kTileRows = kDepth - 16;
// Pixels in a tile of the backward pass. With channels last they are rows, and fill whole register tiles.
constexpr Index backward_pixels(Index channels, bool channels_last) {
  return channels_last ? 96 : channels <= 16 ? 128 : 64;
}
// With channels last, this many pixels share each load of the channels' values.
constexpr Index kVisitRows = 8;

// Pixels whose layout is swapped at a time.
constexpr Index kSwapPixels = 64;

// Up to this batch, a product with each sample's covariance costs less than building K.
constexpr Index kFewSamples = 4;
// Rows in a tile of dK: whole register tiles and whole strips, with room in L1 for the weights and their gradients.
constexpr Index kFoldRows = 48;
// Up to this batch, a linear layer reads its weights in place, as copying them to a panel would be most of its work.
constexpr Index kFewRows = 8;
// Rows of a triangular matrix that go into one product. Fewer would skip more zeros, in shorter loops.
constexpr Index kTriangleRows = 12;
// From this batch on, an entry's deviation over the batch is seldom small by chance.
constexpr Index kSteadyBatch = 8;
// Samples that share one tile of K.
constexpr Index kBatchBlock = 256;

// Rows in a tile of K. Where few samples use it, building it is most of the work, and the weights need the room in L1.
constexpr Index k_depth(Index batch) { return batch > 48 ? kDepth : kDepth / 2; }

// Sums start again after this many pixels, so that fp32 rounding does not grow with the image.
constexpr Index kPartPixels = 4096;
// Each part pays for packing or unpacking a triangle, which costs about as much as 16 pixels.
constexpr Index kLeastPartPixels = 64;

// Uncentred sums serve while a channel's mean² is at most this many variances, which leaves 12 of fp32's 24 bits.
constexpr float kMostCancellation = 4096;

// Waking the other threads takes about as long as this many vector operations.
constexpr double kCostWorthThreads = 16384;

}  // namespace
}  // namespace soag
