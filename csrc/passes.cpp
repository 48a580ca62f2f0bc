// Gives the passes their element types. setup.py compiles this file once for each instruction set, named by SOAG_ISA.
#include "channelwise.h"
#include "contract.h"
#include "gate.h"
#include "moments.h"
#include "moments_backward.h"
#include "streamed.h"

namespace soag {

const Passes SOAG_ISA = {
    [](Threads threads, Shape shape, const void* x, Weights weights, Limits limits, void* stats, void* z) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        using R = Real<T>;
        moments<T>(threads, shape, (const T*)x, (R*)stats);
        contract<R>(threads, shape.batch, {(R*)stats, stats_size(shape.channels)}, weights, limits,
                    kLanesFor<T> == Lanes::pairs, (R*)z);
      });
    },
    [](Threads threads, Shape shape, const void* x, Weights weights, const void* stats, const void* dz, const void* dy,
       const void* factor, void* dx, const Weights* grads) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        using R = Real<T>;
        const Scratch<R> dstats(1, dx ? shape.batch : 0, exact_start(shape.channels) + kLanes<R>);
        contract_backward<R>(threads, shape.batch, {(const R*)stats, stats_size(shape.channels)}, weights, (const R*)dz,
                             dx ? dstats[0] : Rows<R>{}, grads);
        if (!dx) return;
        moments_backward<T>(threads, shape, (const T*)x, (const R*)stats, dstats[0], (const T*)dy, (const R*)factor,
                            (T*)dx);
      });
    },
    [](Threads threads, Shape shape, const void* x, Weights weights, void* kept, void* z) {
      with_type(shape.type, [&](auto value) {
        using R = Real<decltype(value)>;
        Stream<R>(threads, shape, x, weights).forward((R*)kept, (R*)z);
      });
    },
    [](Threads threads, Shape shape, const void* x, Weights weights, const void* kept, const void* dz, void* dx,
       const Weights* grads) {
      with_type(shape.type, [&](auto value) {
        using R = Real<decltype(value)>;
        const Stream<R> stream(threads, shape, x, weights);
        if (grads) stream.weight_gradients((const R*)kept, (const R*)dz, *grads);
        if (dx) stream.input_gradient((const R*)kept, (const R*)dz, dx);
      });
    },
    [](Threads threads, Rule rule, Index batch, const void* z, Gate parameters, Running running, void* kept,
       void* factor) {
      with_type(parameters.first.type, [&](auto value) {
        using R = Real<decltype(value)>;
        gate<R>(threads, rule, batch, (const R*)z, parameters, running, (R*)kept, (R*)factor);
      });
    },
    [](Threads threads, Rule rule, Index batch, const void* z, Gate parameters, const void* kept, const void* dfactor,
       void* dz, const Gate* grads) {
      with_type(parameters.first.type, [&](auto value) {
        using R = Real<decltype(value)>;
        gate_backward<R>(threads, rule, batch, (const R*)z, parameters, (const R*)kept, (const R*)dfactor, (R*)dz,
                         grads);
      });
    },
    [](Threads threads, Shape shape, const void* x, const void* factor, const void* addend, bool zero_masked, void* y) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        scale<T>(threads, shape, (const T*)x, (const Real<T>*)factor, (const T*)addend, zero_masked, (T*)y);
      });
    },
    [](Threads threads, Shape shape, const void* x, const void* dy, void* dfactor) {
      with_type(shape.type, [&](auto value) {
        using T = decltype(value);
        dot(threads, shape, shape.channels, (const T*)x, (const T*)dy, false, (Real<T>*)dfactor);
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
};

}  // namespace soag
