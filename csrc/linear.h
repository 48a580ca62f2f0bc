// The gate's two small linear layers. Through torch they took a third of the layer's time at the paper's first stage.
#pragma once

#include "multiply.h"
#include "tile.h"

namespace soag {
namespace {

template <class R> Team linear_team(Threads threads, Index batch, const Linear& layer) {
  return Team(threads, double(batch + 4) * layer.inputs * layer.outputs / kLanes<R>);
}

// out = in Wᵀ + bias, and then ReLU if `relu`. A worker owns a range of outputs.
template <class T, class R = Real<T>>
void linear(Threads threads, Index batch, const R* in, Linear layer, bool relu, R* out) {
  const Team team = linear_team<R>(threads, batch, layer);
  const Scratch<R> panels(team.workers, layer.inputs, kPanel<R>),
      sums(team.workers, least(batch, kBatchBlock), kPanel<R>);
  const Rows<const T> weight{static_cast<const T*>(layer.weight), layer.inputs};

  team.run([&](Index worker) {
    const Rows<R> panel = panels[worker], sum = sums[worker];
    for_pieces(team.share(layer.outputs, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range outputs) {
      const T* bias = static_cast<const T*>(layer.bias) + outputs.begin;
      transpose(weight.at(outputs.begin, 0), outputs.size(), layer.inputs, panel, round_up(outputs.size(), kLanes<R>));
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        multiply(samples.size(), outputs.size(), layer.inputs, Left<R>{in, layer.inputs, 1}.at(samples.begin, 0), panel,
                 sum, false);
        write_tile(Rows<R>{out, layer.outputs}.at(samples.begin, outputs.begin), samples.size(), outputs.size(),
                   [=](Index s, Index o, Index count) SOAG_LAMBDA {
                     const Vec<R> value = load(sum[s] + o) + load(bias + o, count);
                     return !relu ? value : value < 0 ? Vec<R>{} : value;
                   });
      });
    });
  });
}

// din = dout W, which is zero where `in` is not positive if `in` came from a ReLU. dW = doutᵀ in, and dbias = Σ dout.
// `grads` may be null. A worker owns a range of inputs, and for the bias a range of outputs.
template <class T, class R = Real<T>>
void linear_backward(Threads threads, Index batch, const R* in, Linear layer, bool after_relu, const R* dout, R* din,
                     const Linear* grads) {
  const Team team = linear_team<R>(threads, batch, layer);
  const Index inputs = layer.inputs, outputs = layer.outputs;
  const Scratch<R> panels(2 * team.workers, outputs, kPanel<R>),
      tiles(2 * team.workers, least(batch, kBatchBlock), kPanel<R>);
  const Rows<const R> upstream{dout, outputs};

  team.run([&](Index worker) {
    const Rows<R> panel = panels[2 * worker], grad = panels[2 * worker + 1], tile = tiles[2 * worker],
                  sum = tiles[2 * worker + 1];
    for_pieces(team.share(inputs, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range columns) {
      copy_padded(Rows<const T>{static_cast<const T*>(layer.weight) + columns.begin, inputs}, outputs, columns.size(),
                  panel);
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        copy_padded(Rows<const R>{in, inputs}.at(samples.begin, columns.begin), samples.size(), columns.size(), tile);
        if (grads)
          multiply(outputs, columns.size(), samples.size(), transposed(upstream).at(0, samples.begin), tile, grad,
                   samples.begin > 0);
        multiply(samples.size(), columns.size(), outputs, as_is(upstream).at(samples.begin, 0), panel, sum, false);
        write_tile(Rows<R>{din, inputs}.at(samples.begin, columns.begin), samples.size(), columns.size(),
                   [=](Index s, Index c, Index) SOAG_LAMBDA {
                     return !after_relu ? load(sum[s] + c) : load(tile[s] + c) <= 0 ? Vec<R>{} : load(sum[s] + c);
                   });
      });
      if (!grads) return;
      write_tile(Rows<T>{static_cast<T*>(grads->weight) + columns.begin, inputs}, outputs, columns.size(),
                 [=](Index o, Index c, Index) SOAG_LAMBDA { return load(grad[o] + c); });
    });
    if (!grads) return;
    const Range mine = team.share(outputs, worker, kLanes<R>);
    for_vectors<R>(mine.size(), [&](Index o, Index count) {
      Vec<R> total{};
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        Vec<R> block{};
        for (Index s = samples.begin; s < samples.end; ++s) block += load(upstream[s] + mine.begin + o, count);
        total += block;
      });
      store(static_cast<T*>(grads->bias) + mine.begin + o, total, count);
    });
  });
}

}  // namespace
}  // namespace soag
