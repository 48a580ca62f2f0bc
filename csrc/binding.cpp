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
  py::handle data_ptr, nbytes, shape, dtype, is_contiguous, get_num_threads, dtypes[4];
} torch;

py::object call(Tensor tensor, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

Index element_bytes(Type type) { return type == Type::f64 ? 8 : type == Type::f32 ? 4 : 2; }
Type precise(Type type) { return type == Type::f64 ? Type::f64 : Type::f32; }

Type type_of(Tensor tensor) {
  py::object dtype = tensor.attr(torch.dtype);
  for (int type = 0; type < 4; ++type) {
    if (dtype.is(torch.dtypes[type])) return Type(type);
  }
  throw py::type_error("the CPU kernels do not take " + std::string(py::str(dtype)));
}

Shape shape_of(Tensor x) {
  py::tuple sizes = x.attr(torch.shape);
  Shape shape{sizes[0].cast<Index>(), sizes[1].cast<Index>(), 1, false, type_of(x)};
  for (size_t axis = 2; axis < sizes.size(); ++axis) shape.pixels *= sizes[axis].cast<Index>();
  // With one pixel both layouts are the same, and the channels make the longer rows.
  shape.channels_last = shape.pixels == 1 || !call(x, torch.is_contiguous).cast<bool>();
  return shape;
}

void* address(const char* name, Tensor tensor, Index elements, Type type) {
  Index bytes = tensor.attr(torch.nbytes).cast<Index>(), expected = elements * element_bytes(type);
  if (bytes != expected) {
    throw py::value_error(std::string(name) + " has " + std::to_string(bytes) + " bytes, expected " +
                          std::to_string(expected));
  }
  auto data = call(tensor, torch.data_ptr).cast<std::uintptr_t>();
  if (!data || !bytes) throw py::value_error(std::string(name) + " has no data: it is empty, or its storage was freed");
  return reinterpret_cast<void*>(data);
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

Weights weights_of(const py::tuple& tensors) {
  py::tuple sizes = tensors[0].attr(torch.shape);
  return weights_of(tensors, sizes[0].cast<Index>(), sizes[1].cast<Index>(), type_of(tensors[0]));
}

Linear linear_of(Tensor weight, Tensor bias, Index outputs, Index inputs, Type type) {
  return {address("weight", weight, outputs * inputs, type), address("bias", bias, outputs, type), outputs, inputs,
          type};
}

Linear linear_of(Tensor weight, Tensor bias) {
  py::tuple sizes = weight.attr(torch.shape);
  return linear_of(weight, bias, sizes[0].cast<Index>(), sizes[1].cast<Index>(), type_of(weight));
}

// The samples that a tensor has a row for, beside weights of this type.
Shape batch_of(Tensor rows, Type type) {
  return {py::tuple(rows.attr(torch.shape))[0].cast<Index>(), 0, 0, false, type};
}

// Runs a pass without the GIL, on as many threads as torch is set to use now.
template <class Pass, class... Arguments> void run(Pass Passes::* pass, Arguments... arguments) {
  Threads threads = openmp;
  threads.count = py::cast<int>(torch.get_num_threads());
  Pass function = current.passes->*pass;
  py::gil_scoped_release released;
  function(threads, arguments...);
}

// Finds the OpenMP runtime among the libraries that torch has loaded. GCC's, LLVM's and Intel's all export these
// functions. Linking one of our own could start a second pool of threads, which would fight torch's for the cores.
Threads find_openmp(const std::string& torch_library) {
  void* library = dlopen(torch_library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return {};
  Threads found{reinterpret_cast<decltype(Threads::fork)>(dlsym(library, "GOMP_parallel")),
                reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num")),
                reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_threads")), 1};
  return found.fork && found.rank && found.size ? found : Threads{};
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
           name("is_contiguous"),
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

  m.def("moments", [](Tensor x, Tensor stats) {
    Shape shape = shape_of(x);
    run(&Passes::moments, shape, like_x("x", x, shape), per_sample("stats", stats, shape, stats_size(shape.channels)));
  });
  m.def("moments_backward", [](Tensor x, Tensor stats, Tensor dstats, Tensor dy, Tensor gate, Tensor dx) {
    Shape shape = shape_of(x);
    Index size = stats_size(shape.channels);
    run(&Passes::moments_backward, shape, like_x("x", x, shape), per_sample("stats", stats, shape, size),
        per_sample("dstats", dstats, shape, size), dy.is_none() ? nullptr : like_x("dy", dy, shape),
        dy.is_none() ? nullptr : per_sample("gate", gate, shape, shape.channels), like_x("dx", dx, shape));
  });
  m.def("contract", [](Tensor stats, py::tuple tensors, Tensor z) {
    Weights weights = weights_of(tensors);
    Shape shape = batch_of(stats, weights.type);
    run(&Passes::contract, shape.batch, per_sample("stats", stats, shape, stats_size(weights.channels)), weights,
        per_sample("z", z, shape, weights.width));
  });
  m.def("contract_backward", [](Tensor stats, py::tuple tensors, Tensor dz, Tensor dstats, py::object grad_tensors) {
    Weights weights = weights_of(tensors), grads{};
    if (!grad_tensors.is_none()) grads = weights_of(grad_tensors, weights.width, weights.channels, weights.type);
    Shape shape = batch_of(stats, weights.type);
    Index size = stats_size(weights.channels);
    run(&Passes::contract_backward, shape.batch, per_sample("stats", stats, shape, size), weights,
        per_sample("dz", dz, shape, weights.width),
        dstats.is_none() ? nullptr : per_sample("dstats", dstats, shape, size),
        grad_tensors.is_none() ? nullptr : &grads);
  });
  m.def("scale", [](Tensor x, Tensor gate, double offset, Tensor addend, Tensor y) {
    Shape shape = shape_of(x);
    run(&Passes::scale, shape, like_x("x", x, shape), per_sample("gate", gate, shape, shape.channels), offset,
        addend.is_none() ? nullptr : like_x("addend", addend, shape), like_x("y", y, shape));
  });
  m.def("scale_backward", [](Tensor x, Tensor dy, Tensor gate, Tensor dlogits) {
    Shape shape = shape_of(x);
    run(&Passes::scale_backward, shape, like_x("x", x, shape), like_x("dy", dy, shape),
        per_sample("gate", gate, shape, shape.channels), per_sample("dlogits", dlogits, shape, shape.channels));
  });
  m.def("pool_product", [](Tensor projections, Tensor z) {
    Shape shape = shape_of(projections);
    run(&Passes::pool_product, shape, like_x("projections", projections, shape),
        per_sample("z", z, shape, shape.channels / 2));
  });
  m.def("swap_layout", [](Tensor x, Tensor out) {
    Shape shape = shape_of(x);
    run(&Passes::swap_layout, shape, like_x("x", x, shape), like_x("out", out, shape));
  });
  m.def("linear", [](Tensor in, Tensor weight, Tensor bias, bool relu, Tensor out) {
    Linear layer = linear_of(weight, bias);
    Shape shape = batch_of(in, layer.type);
    run(&Passes::linear, shape.batch, per_sample("input", in, shape, layer.inputs), layer, relu,
        per_sample("output", out, shape, layer.outputs));
  });
  m.def("linear_backward", [](Tensor in, Tensor weight, Tensor bias, bool after_relu, Tensor dout, Tensor din,
                              Tensor dweight, Tensor dbias) {
    Linear layer = linear_of(weight, bias), grads{};
    if (!dweight.is_none()) grads = linear_of(dweight, dbias, layer.outputs, layer.inputs, layer.type);
    Shape shape = batch_of(in, layer.type);
    run(&Passes::linear_backward, shape.batch, per_sample("input", in, shape, layer.inputs), layer, after_relu,
        per_sample("dout", dout, shape, layer.outputs), per_sample("din", din, shape, layer.inputs),
        dweight.is_none() ? nullptr : &grads);
  });
}
