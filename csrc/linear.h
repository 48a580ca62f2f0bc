// The gate's two small linear layers. Through torch they took a third of the layer's time at the paper's first stage.
#pragma once

#include "multiply.h"
#include "tile.h"

namespace soag {
namespace {

template <class R> Team linear_team(Threads threads, Index batch, const Linear& layer) {
  return Team(threads, double(batch + 4) * layer.inputs * layer.outputs / kLanes<R>);
}

// out = in × weightᵀ as dot products, which need no transposed copy. `outputs` is rounded up to a multiple of 8 in
// `out`.
template <class T, class R>
void multiply_rows(Index batch, Index outputs, Index inputs, const R* in, Rows<const T> weight, Rows<R> out) {
  for (Index first = 0; first < outputs; first += 8) {
    const T* rows[8];
    SOAG_UNROLL for (int r = 0; r < 8; ++r) rows[r] = weight[least(first + r, outputs - 1)];
    for (Index s = 0; s < batch; ++s) {
      Vec<R> sums[8] = {};
      for_vectors<R>(inputs, [&](Index i, Index count) SOAG_LAMBDA {
        const Vec<R> value = load(in + s * inputs + i, count);
        SOAG_UNROLL for (int r = 0; r < 8; ++r) sums[r] += value * load(rows[r] + i, count);
      });
      SOAG_UNROLL for (int r = 0; r < 8; ++r) out[s][first + r] = sum_lanes<R>(sums[r]);
    }
  }
}

// Calls `finish(at, value, count)` for each vector of in Wᵀ + bias, where `at` is its place in a dense result.
// A worker owns a range of outputs.
template <class R, class Finish> void linear(Threads threads, Index batch, const R* in, Linear layer, Finish finish) {
  const Team team = linear_team<R>(threads, batch, layer);
  const Index inputs = layer.inputs;
  const bool few = batch <= kFewRows;
  const Scratch<R> panels(team.workers, few ? 0 : inputs, kPanel<R>),
      sums(team.workers, 1 + least(batch, kBatchBlock), kPanel<R>);

  team.run([&](Index worker) {
    const Rows<R> panel = panels[worker], bias = sums[worker], sum = bias.at(1, 0);
    for_pieces(team.share(layer.outputs, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range outputs) {
      with_type_in<R>(layer.type, [&](auto value) {
        using T = const decltype(value);
        const Rows<T> weight{static_cast<T*>(layer.weight) + outputs.begin * inputs, inputs};
        copy_padded(Rows<T>{static_cast<T*>(layer.bias) + outputs.begin, 0}, 1, outputs.size(), bias);
        if (few) multiply_rows(batch, outputs.size(), inputs, in, weight, sum);
        else transpose(weight, outputs.size(), inputs, panel, round_up(outputs.size(), kLanes<R>));
      });
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        if (!few)
          multiply(samples.size(), outputs.size(), inputs, Left<R>{in, inputs, 1}.at(samples.begin, 0), panel, sum,
                   false);
        for (Index s = 0; s < samples.size(); ++s) {
          const Index at = (samples.begin + s) * layer.outputs + outputs.begin;
          for_vectors<R>(outputs.size(), [=](Index o, Index count) SOAG_LAMBDA {
            finish(at + o, load(sum[s] + o, count) + load(bias[0] + o), count);
          });
        }
      });
    });
  });
}

// to = from, in the parameters' own type.
template <class R>
void write_gradient(Rows<R> from, Index rows, Index columns, Type type, void* to, Index at, Index stride) {
  with_type_in<R>(type, [&](auto value) {
    using T = decltype(value);
    copy_tile(from, rows, columns, Rows<T>{static_cast<T*>(to) + at, stride});
  });
}

// Calls `finish(at, value, count)` for each vector of din = dout W. Unless `grads` is null, also dW = doutᵀ in, and
// dbias = Σ dout. A worker owns a range of inputs, and for the bias a range of outputs.
template <class R, class Finish>
void linear_backward(Threads threads, Index batch, const R* in, Linear layer, const R* dout, const Linear* grads,
                     Finish finish) {
  const Team team = linear_team<R>(threads, batch, layer);
  const Index inputs = layer.inputs, outputs = layer.outputs;
  // A product reads and writes whole vectors of R.
  const bool whole = (layer.type == Type::f32 || layer.type == Type::f64) && inputs % kLanes<R> == 0;
  const bool in_place = whole && batch <= kFewRows;
  const Scratch<R> panels(team.workers, in_place ? 0 : outputs, kPanel<R>),
      gradients(team.workers, whole ? 0 : outputs, kPanel<R>),
      tiles(team.workers, least(batch, kBatchBlock), kPanel<R>);
  const Rows<const R> upstream{dout, outputs};

  team.run([&](Index worker) {
    const Rows<R> tile = tiles[worker];
    for_pieces(team.share(inputs, worker, kLanes<R>), kPanel<R>, kLanes<R>, [&](Range columns) {
      const Rows<R> panel = in_place ? Rows<R>{static_cast<R*>(layer.weight) + columns.begin, inputs} : panels[worker];
      const Rows<R> grad =
          whole && grads ? Rows<R>{static_cast<R*>(grads->weight) + columns.begin, inputs} : gradients[worker];
      with_type_in<R>(layer.type, [&](auto value) {
        using T = const decltype(value);
        if (!in_place)
          copy_padded(Rows<T>{static_cast<T*>(layer.weight) + columns.begin, inputs}, outputs, columns.size(), panel);
      });
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        if (grads) {
          copy_padded(Rows<const R>{in, inputs}.at(samples.begin, columns.begin), samples.size(), columns.size(), tile);
          multiply(outputs, columns.size(), samples.size(), transposed(upstream).at(0, samples.begin), tile, grad,
                   samples.begin > 0);
        }
        multiply(samples.size(), columns.size(), outputs, as_is(upstream).at(samples.begin, 0), panel, tile, false);
        for (Index s = 0; s < samples.size(); ++s) {
          const Index at = (samples.begin + s) * inputs + columns.begin;
          for_vectors<R>(columns.size(),
                         [=](Index c, Index count) SOAG_LAMBDA { finish(at + c, load(tile[s] + c), count); });
        }
      });
      if (grads && !whole)
        write_gradient(grad, outputs, columns.size(), layer.type, grads->weight, columns.begin, inputs);
    });
    for_pieces(team.share(grads ? outputs : 0, worker, kLanes<R>), kLanes<R>, kLanes<R>, [&](Range lanes) {
      Vec<R> total{};
      for_pieces({0, batch}, kBatchBlock, 1, [&](Range samples) {
        Vec<R> block{};
        for (Index s = samples.begin; s < samples.end; ++s) block += load(upstream[s] + lanes.begin, lanes.size());
        total += block;
      });
      store(tile[0], total);
      write_gradient(tile, 1, lanes.size(), layer.type, grads->bias, lanes.begin, 0);
    });
  });
}

}  // namespace
}  // namespace soag
