// The Python module. It reads sizes and addresses from tensors through their Python attributes, so it links no
// libtorch. Every buffer's size is checked here, before a kernel sees its address. Callers make the tensors dense.
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "passes.h"

namespace py = pybind11;
using namespace soag;
using Tensor = py::handle;

namespace {

struct Variant {
  std::string name;
  const Passes* passes;
};

// The instruction sets that this CPU can run, best first.
std::vector<Variant> runnable() {
  std::vector<Variant> variants;
#if defined(__x86_64__)
  bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // Every such CPU has F16C.
  bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512) variants.push_back({"avx512", &avx512});
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) {
    // Products of bf16 pairs are twice as fast on Zen 5. They are unmeasured on Intel, and so not its default.
    variants.insert(__builtin_cpu_is("amd") ? variants.begin() : variants.end(), {"avx512_bf16", &avx512_bf16});
  }
  if (has_avx2) variants.push_back({"avx2", &avx2});
#endif
  variants.push_back({"baseline", &baseline});
  return variants;
}

Variant current;
Threads openmp;
// Looked up once and never released.
struct {
  py::handle data_ptr, nbytes, shape, dtype, get_num_threads, dtypes[4];
} torch;

py::object call(Tensor tensor, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Type precise(Type type) { return type == Type::f64 ? Type::f64 : Type::f32; }

Type type_of(Tensor tensor) {
  py::object dtype = tensor.attr(torch.dtype);
  for (int type = 0; type < 4; ++type) {
    if (dtype.is(torch.dtypes[type])) return Type(type);
  }
  throw py::type_error("the CPU kernels do not take " + std::string(py::str(dtype)));
}

Index size_of(Tensor tensor, int axis) { return py::tuple(tensor.attr(torch.shape))[axis].cast<Index>(); }

void* address(const char* name, Tensor tensor, Index expected) {
  Index bytes = tensor.attr(torch.nbytes).cast<Index>();
  if (bytes != expected) {
    throw py::value_error(std::string(name) + " has " + std::to_string(bytes) + " bytes, expected " +
                          std::to_string(expected));
  }
  auto data = call(tensor, torch.data_ptr).cast<std::uintptr_t>();
  if (!data || !bytes) throw py::value_error(std::string(name) + " has no data: it is empty, or its storage was freed");
  return reinterpret_cast<void*>(data);
}

void* address(const char* name, Tensor tensor, Index elements, Type type) {
  return address(name, tensor, elements * element_bytes(type));
}

// `image` starts as an `operands.Image` does. With one pixel both layouts are the same, and channels make longer rows.
Shape shape_of(const py::tuple& image, Tensor x, Tensor mask) {
  const Index batch = image[0].cast<Index>(), pixels = image[2].cast<Index>();
  const void* flags = mask.is_none() ? nullptr : address("mask", mask, batch * pixels);
  return {batch,      image[1].cast<Index>(),
          pixels,     pixels == 1 || image[3].cast<bool>(),
          type_of(x), static_cast<const std::uint8_t*>(flags)};
}

// The type of a parameter that is computed with in the same type as `beside`.
Type type_beside(const char* name, Tensor tensor, Type beside) {
  const Type type = type_of(tensor);
  if (precise(type) != precise(beside)) throw py::type_error(std::string(name) + " mixes float64 with another type");
  return type;
}

void* like_x(const char* name, Tensor tensor, const Shape& shape) {
  return address(name, tensor, shape.batch * shape.channels * shape.pixels, shape.type);
}

void* per_sample(const char* name, Tensor tensor, const Shape& shape, Index size) {
  return address(name, tensor, shape.batch * size, precise(shape.type));
}

Weights weights_of(const py::tuple& tensors, Index width, Index channels, Type type) {
  auto bias = [&](const char* name, Tensor tensor) {
    return tensor.is_none() ? nullptr : address(name, tensor, width, type);
  };
  return {address("weight_a", tensors[0], width * channels, type),
          address("weight_b", tensors[1], width * channels, type),
          bias("bias_a", tensors[2]),
          bias("bias_b", tensors[3]),
          width,
          channels,
          type};
}

Weights weights_of(const py::tuple& tensors, const Shape& shape) {
  return weights_of(tensors, size_of(tensors[0], 0), shape.channels, type_beside("weight_a", tensors[0], shape.type));
}

// The samples that a pass has left to the caller.
py::list lost_samples(const Shape& shape, const void* stats) {
  py::list samples;
  const Index bytes = element_bytes(precise(shape.type)), channels = shape.channels;
  for (Index sample = 0; sample < shape.batch; ++sample) {
    const char* exact =
        static_cast<const char*>(stats) + (sample * stats_size(channels) + exact_start(channels)) * bytes;
    if (reinterpret_cast<const double*>(exact)[channels + 1] == kLost) samples.append(sample);
  }
  return samples;
}

// A gate's rule and sizes: (norm, eps, silu, low, high, batch, width, hidden, channels).
struct GatePlan {
  explicit GatePlan(const py::tuple& plan)
      : rule{Norm(plan[0].cast<int>()), plan[1].cast<double>(), plan[2].cast<bool>(), plan[3].cast<double>(),
             plan[4].cast<double>()},
        batch(plan[5].cast<Index>()),
        width(plan[6].cast<Index>()),
        hidden(plan[7].cast<Index>()),
        channels(plan[8].cast<Index>()),
        kept(kept_offsets(rule, batch, width, hidden, channels).size) {}

  Entries entries(const char* name, Tensor tensor, Type real) const {
    if (tensor.is_none()) return {};
    const Type type = type_beside(name, tensor, real);
    return {address(name, tensor, width, type), type};
  }

  Gate gate(const py::tuple& tensors, Type real) const {
    const Type type = type_beside("weight1", tensors[2], real);
    auto linear = [&](int at, Index outputs, Index inputs) {
      return Linear{address("the gate's weight", tensors[at], outputs * inputs, type),
                    address("the gate's bias", tensors[at + 1], outputs, type), outputs, inputs, type};
    };
    return {entries("norm_weight", tensors[0], real), entries("norm_bias", tensors[1], real), linear(2, hidden, width),
            linear(4, channels, hidden)};
  }

  Rule rule;
  Index batch, width, hidden, channels, kept;
};

// Runs a pass without the GIL, on as many threads as torch is set to use now.
template <class Pass, class... Arguments> void run(Pass Passes::* pass, Arguments... arguments) {
  Threads threads = openmp;
  threads.count = py::cast<int>(torch.get_num_threads());
  Pass function = current.passes->*pass;
  py::gil_scoped_release released;
  function(threads, arguments...);
}

Threads openmp_in(void* scope) {
  Threads found{reinterpret_cast<decltype(Threads::fork)>(dlsym(scope, "GOMP_parallel")),
                reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_thread_num")),
                reinterpret_cast<int (*)()>(dlsym(scope, "omp_get_num_threads")), 1};
  return found.fork && found.rank && found.size ? found : Threads{};
}

// Finds the OpenMP runtime that torch calls. GCC's, LLVM's and Intel's all export these functions. Any other runtime
// would start a second pool of threads, which would fight torch's for the cores.
Threads find_openmp(const std::string& torch_library) {
  void* library = dlopen(torch_library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const Threads linked = library ? openmp_in(library) : Threads{};
#if defined(__ELF__)
  // The loader looks in the global scope before a library's own dependencies, so torch calls a preloaded runtime.
  if (const Threads global = openmp_in(RTLD_DEFAULT); linked.fork && global.fork) return global;
#endif
  return linked;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  py::module_ module = py::module_::import("torch");
  auto name = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
  auto member = [&](const char* text) { return py::object(module.attr(text)).release(); };
  torch = {name("data_ptr"),
           name("nbytes"),
           name("shape"),
           name("dtype"),
           member("get_num_threads"),
           {member("float32"), member("float64"), member("bfloat16"), member("float16")}};
  openmp =
      find_openmp(py::module_::import("os").attr("fsencode")(module.attr("_C").attr("__file__")).cast<std::string>());
  current = runnable().front();

  m.attr("threaded") = openmp.fork != nullptr;
  m.def("instruction_sets", [] {
    py::list names;
    for (const Variant& variant : runnable()) names.append(variant.name);
    return names;
  });
  m.def("instruction_set", [] { return current.name; });
  m.def("set_instruction_set", [](const std::string& name) {
    for (const Variant& variant : runnable()) {
      if (variant.name == name) return void(current = variant);
    }
    throw py::value_error("this CPU cannot run the instruction set " + name);
  });
  m.def("stats_size", [](Index channels) { return stats_size(channels); });

  m.def("stacked_width", [](Index width) { return stacked_width(width); });
  m.def("kept_size", [](py::tuple plan) { return GatePlan(plan).kept; });

  m.def("pool",
        [](py::tuple image, Tensor x, Tensor mask, py::tuple tensors, py::tuple limits, Tensor stats, Tensor z) {
          auto limit = [&](int index) { return limits[index].cast<double>(); };
          const Shape shape = shape_of(image, x, mask);
          const Weights weights = weights_of(tensors, shape);
          void* rows = per_sample("stats", stats, shape, stats_size(shape.channels));
          run(&Passes::pool, shape, like_x("x", x, shape), weights,
              Limits{limit(0), limit(1), limit(2), limit(3), limit(4)}, rows, per_sample("z", z, shape, weights.width));
          return lost_samples(shape, rows);
        });
  m.def("pool_backward", [](py::tuple image, Tensor x, Tensor mask, py::tuple tensors, Tensor stats, Tensor dz,
                            Tensor dy, Tensor factor, Tensor dx, py::object grad_tensors) {
    const Shape shape = shape_of(image, x, mask);
    Weights weights = weights_of(tensors, shape), grads{};
    if (!grad_tensors.is_none()) grads = weights_of(grad_tensors, weights.width, weights.channels, weights.type);
    const void* rows = per_sample("stats", stats, shape, stats_size(shape.channels));
    run(&Passes::pool_backward, shape, like_x("x", x, shape), weights, rows, per_sample("dz", dz, shape, weights.width),
        dy.is_none() ? nullptr : like_x("dy", dy, shape),
        dy.is_none() ? nullptr : per_sample("factor", factor, shape, shape.channels),
        dx.is_none() ? nullptr : like_x("dx", dx, shape), grad_tensors.is_none() ? nullptr : &grads);
    return lost_samples(shape, rows);
  });
  m.def("stream", [](py::tuple image, Tensor x, Tensor mask, py::tuple tensors, Tensor kept, Tensor z) {
    const Shape shape = shape_of(image, x, mask);
    const Weights weights = weights_of(tensors, shape);
    run(&Passes::stream, shape, like_x("x", x, shape), weights,
        kept.is_none() ? nullptr : per_sample("kept", kept, shape, shape.pixels * stacked_width(weights.width)),
        per_sample("z", z, shape, weights.width));
  });
  m.def("stream_backward", [](py::tuple image, Tensor x, Tensor mask, py::tuple tensors, Tensor kept, Tensor dz,
                              Tensor dx, py::object grad_tensors) {
    const Shape shape = shape_of(image, x, mask);
    Weights weights = weights_of(tensors, shape), grads{};
    if (!grad_tensors.is_none()) grads = weights_of(grad_tensors, weights.width, weights.channels, weights.type);
    run(&Passes::stream_backward, shape, like_x("x", x, shape), weights,
        per_sample("kept", kept, shape, shape.pixels * stacked_width(weights.width)),
        per_sample("dz", dz, shape, weights.width), dx.is_none() ? nullptr : like_x("dx", dx, shape),
        grad_tensors.is_none() ? nullptr : &grads);
  });
  m.def("gate", [](py::tuple sizes, Tensor z, py::tuple tensors, py::tuple buffers, double momentum, Tensor kept,
                   Tensor factor) {
    const GatePlan plan(sizes);
    const Type real = precise(type_of(z));
    void* count = buffers[2].is_none() ? nullptr : address("the norm's count", buffers[2], sizeof(std::int64_t));
    const Running running{plan.entries("running_mean", buffers[0], real), plan.entries("running_var", buffers[1], real),
                          static_cast<std::int64_t*>(count), momentum};
    run(&Passes::gate, plan.rule, plan.batch, address("z", z, plan.batch * plan.width, real), plan.gate(tensors, real),
        running, address("kept", kept, plan.kept, real), address("factor", factor, plan.batch * plan.channels, real));
  });
  m.def("gate_backward", [](py::tuple sizes, Tensor z, py::tuple tensors, Tensor kept, Tensor dfactor, Tensor dz,
                            py::object grad_tensors) {
    const GatePlan plan(sizes);
    const Type real = precise(type_of(z));
    const Gate grads = grad_tensors.is_none() ? Gate{} : plan.gate(grad_tensors, real);
    run(&Passes::gate_backward, plan.rule, plan.batch, address("z", z, plan.batch * plan.width, real),
        plan.gate(tensors, real), address("kept", kept, plan.kept, real),
        address("dfactor", dfactor, plan.batch * plan.channels, real), address("dz", dz, plan.batch * plan.width, real),
        grad_tensors.is_none() ? nullptr : &grads);
  });
  m.def("scale", [](py::tuple image, Tensor x, Tensor mask, Tensor factor, Tensor addend, bool zero_masked, Tensor y) {
    const Shape shape = shape_of(image, x, mask);
    run(&Passes::scale, shape, like_x("x", x, shape), per_sample("factor", factor, shape, shape.channels),
        addend.is_none() ? nullptr : like_x("addend", addend, shape), zero_masked, like_x("y", y, shape));
  });
  m.def("scale_backward", [](py::tuple image, Tensor x, Tensor mask, Tensor dy, Tensor dfactor) {
    const Shape shape = shape_of(image, x, mask);
    run(&Passes::scale_backward, shape, like_x("x", x, shape), like_x("dy", dy, shape),
        per_sample("dfactor", dfactor, shape, shape.channels));
  });
  m.def("pool_product", [](py::tuple image, Tensor projections, Tensor mask, Tensor z) {
    const Shape shape = shape_of(image, projections, mask);
    run(&Passes::pool_product, shape, like_x("projections", projections, shape),
        per_sample("z", z, shape, shape.channels / 2));
  });
  m.def("swap_layout", [](py::tuple image, Tensor x, Tensor out) {
    const Shape shape = shape_of(image, x, py::none());
    run(&Passes::swap_layout, shape, like_x("x", x, shape), like_x("out", out, shape));
  });
}
