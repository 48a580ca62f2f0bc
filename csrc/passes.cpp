// Gives the passes their element types. setup.py compiles this file once for each instruction set, named by SOAG_ISA.
#include "channelwise.h"
#include "contract.h"
#include "linear.h"
#include "moments.h"
#include "moments_backward.h"

namespace soag {

const Passes SOAG_ISA = {
    [](Threads threads, Shape shape, const void* x, void* stats) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        moments<T>(threads, shape, (const T*)x, (Real<T>*)stats);
      });
    },
    [](Threads threads, Shape shape, const void* x, const void* stats, const void* dstats, const void* dy,
       const void* gate, void* dx) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        using R = Real<T>;
        moments_backward<T>(threads, shape, (const T*)x, (const R*)stats, (const R*)dstats, (const T*)dy,
                            (const R*)gate, (T*)dx);
      });
    },
    [](Threads threads, Index batch, const void* stats, Weights weights, void* z) {
      with_type(weights.type, [&](auto value) {
        using R = Real<decltype(value)>;
        contract<R>(threads, batch, {(const R*)stats, stats_size(weights.channels)}, weights, (R*)z);
      });
    },
    [](Threads threads, Index batch, const void* stats, Weights weights, const void* dz, void* dstats,
       const Weights* grads) {
      with_type(weights.type, [&](auto value) {
        using R = Real<decltype(value)>;
        contract_backward<R>(threads, batch, {(const R*)stats, stats_size(weights.channels)}, weights, (const R*)dz,
                             (R*)dstats, grads);
      });
    },
    [](Threads threads, Shape shape, const void* x, const void* gate, double offset, const void* addend, void* y) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        scale<T>(threads, shape, (const T*)x, (const Real<T>*)gate, Real<T>(offset), (const T*)addend, (T*)y);
      });
    },
    [](Threads threads, Shape shape, const void* x, const void* dy, const void* gate, void* sums) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        scale_backward<T>(threads, shape, (const T*)x, (const T*)dy, (const Real<T>*)gate, (Real<T>*)sums);
      });
    },
    [](Threads threads, Shape shape, const void* projections, void* z) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        pool_product<T>(threads, shape, (const T*)projections, (Real<T>*)z);
      });
    },
    [](Threads threads, Shape shape, const void* x, void* out) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        swap_layout<T>(threads, shape, (const T*)x, (T*)out);
      });
    },
    [](Threads threads, Index batch, const void* in, Linear layer, bool relu, void* out) {
      with_type(layer.type, [&](auto value) {
        using T = decltype(value);
        linear<T>(threads, batch, (const Real<T>*)in, layer, relu, (Real<T>*)out);
      });
    },
    [](Threads threads, Index batch, const void* in, Linear layer, bool after_relu, const void* dout, void* din,
       const Linear* grads) {
      with_type(layer.type, [&](auto value) {
        using T = decltype(value);
        using R = Real<T>;
        linear_backward<T>(threads, batch, (const R*)in, layer, after_relu, (const R*)dout, (R*)din, grads);
      });
    },
};

}  // namespace soag
