// A large product, cut into blocks that stay in L2. Its operands are made a tile at a time, and never stored whole.
#pragma once

#include "multiply.h"
#include "tile.h"

namespace soag {
namespace {

// How a result of `rows` × `columns` is cut: into blocks that are small enough, and that keep every worker busy.
template <class R> struct Blocks {
  Blocks(const Team& team, Index rows, Index columns, Index row_unit, Index most_rows = kBlockRows)
      : team(team),
        rows(rows),
        columns(columns),
        row_unit(row_unit),
        down(ceil_div(rows, most_rows)),
        across(ceil_div(columns, least(kBlockBytes / sizeof(R) / ceil_div(rows, down), kMostBlockColumns))) {
    while ((round_up(down * across, team.workers) - down * across) * 8 > down * across) {
      const Index height = rows / down, width = columns / across;
      if (most(height, width) < 4 * kBlockUnit) break;
      ++(height > width ? down : across);
    }
  }

  Range row_range(Index index) const { return piece(rows, down, index, row_unit); }
  Range column_range(Index index) const { return piece(columns, across, index, kBlockUnit); }

  const Team& team;
  Index rows, columns, row_unit, down, across;
};

// Multiplies a left operand by a right one, `depth` deep. A worker owns whole blocks.
// - `left(rows, columns, depths, tile)` writes [rows][depths], or with `left_transposed` [depths][rows].
// - `right(depths, columns, tile)` writes [depths][columns], in whole vectors.
// - `ahead(depths, columns, steps)` gives a Lookahead for what `right` will read for that tile.
// - `finish(index, rows, columns, block)` takes a finished block, the `index`th from the top.
template <class R, class MakeLeft, class MakeRight, class Ahead, class Finish>
void multiply_blocks(const Blocks<R>& blocks, Index depth, bool left_transposed, MakeLeft left, MakeRight right,
                     Ahead ahead, Finish finish) {
  const Index count = blocks.down * blocks.across, busy = least(blocks.team.workers, count);
  const Index height = blocks.row_range(0).size(), width = blocks.column_range(0).size();
  const bool restarts = depth > kPartPixels;
  const Scratch<R> lefts(busy, left_transposed ? kDepth : height, left_transposed ? height + kLanes<R> : kDepth),
      rights(busy, kDepth, kTileColumns), sums(busy, height, width), totals(restarts ? busy : 0, height, width);

  auto add_depths = [&](Index worker, Range rows, Range columns, Range depths, bool add) {
    const Rows<R> tile = lefts[worker];
    left(rows, columns, depths, tile);
    for_pieces(columns, kTileColumns, kBlockUnit, [&](Range panel) {
      right(depths, panel, rights[worker]);
      const bool last = panel.end == columns.end;
      const Index k = last ? depths.end : depths.begin, c = last ? columns.begin : panel.end;
      Lookahead next = ahead(Range{k, least(k + kDepth, depth)}, Range{c, least(c + kTileColumns, columns.end)},
                             rows.size() * depths.size() * ceil_div(panel.size(), kLanes<R>));
      multiply(rows.size(), panel.size(), depths.size(), left_transposed ? transposed(tile) : as_is(tile),
               rights[worker], sums[worker].at(0, panel.begin - columns.begin), add, &next);
    });
  };
  blocks.team.run([&](Index worker) {
    const Range mine = blocks.team.share(count, worker);
    for (Index block = mine.begin; block < mine.end; ++block) {
      const Range rows = blocks.row_range(block % blocks.down), columns = blocks.column_range(block / blocks.down);
      const Rows<R> sum = sums[worker], total = restarts ? totals[worker] : sum;
      for_pieces({0, depth}, kPartPixels, kDepth, [&](Range part) {
        for_pieces(part, kDepth, kBlockUnit,
                   [&](Range depths) { add_depths(worker, rows, columns, depths, depths.begin > part.begin); });
        if (!restarts) return;
        write_padded(total, rows.size(), columns.size(), [=](Index r, Index c, Index) SOAG_LAMBDA {
          return part.begin > 0 ? load(total[r] + c) + load(sum[r] + c) : load(sum[r] + c);
        });
      });
      finish(block % blocks.down, rows, columns, total);
    }
  });
}

}  // namespace
}  // namespace soag
