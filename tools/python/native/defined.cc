// What fla_verify.define and the pytest plugin need: the registry, the noise, and the way to the judge.
#include "verify/execute/defined.h"

#include <malloc.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "reference/core/stand_in.h"
#include "reference/tensor/error.h"
#include "tools/python/native/module.h"
#include "verify/check/suite/suite.h"

namespace fla_verify::python {
namespace {

using Given = nb::ndarray<const double, nb::c_contig, nb::device::cpu>;
using Changed = nb::ndarray<double, nb::c_contig, nb::device::cpu>;
using Made = nb::ndarray<nb::numpy, double>;

constexpr double kFp16Underflow = 0x1p-25;  // half its smallest step

Made new_array(const std::vector<std::size_t>& shape, std::size_t size) {
  auto* values = new double[size];
  const nb::capsule owner(values, [](void* p) noexcept { delete[] static_cast<double*>(p); });
  return {values, shape.size(), shape.data(), owner};
}

Made to_array(const Tensor& tensor) {
  const std::vector<double> values = tensor.values();
  Made array = new_array({tensor.shape().begin(), tensor.shape().end()}, values.size());
  std::ranges::copy(values, array.data());
  return array;
}

Shape shape_of(const Given& array) { return {array.shape_ptr(), array.shape_ptr() + array.ndim()}; }

// One noisy run. If it has a `peak`, it raises that to the largest value that it rounds.
struct Noise {
  Made round(const Given& array, uint64_t site) {
    const std::span values(array.data(), array.size());
    if (peak != nullptr) {
      for (const double x : values) *peak = std::max(*peak, std::abs(x));
    }
    Made rounded = new_array({array.shape_ptr(), array.shape_ptr() + array.ndim()}, values.size());
    apply_rounding<double>(rounding, {site, ++stream}, values, rounded.data());
    return rounded;
  }

  void cancel(const Changed& sums, const Given& terms) {
    add_error_of_cancelling(rounding.seed, ++sum_stream, {terms.data(), terms.size()},
                            {sums.data(), sums.size()});
  }

  Rounding rounding;
  double* peak = nullptr;
  uint64_t stream = 0, sum_stream = 0;
};

// Autograd holds every token's state until the backward, and fresh pages for them cost more than their
// arithmetic. Afterwards the limits are those that glibc itself reaches in a program with large tensors.
void keep_freed_memory(bool keep) {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, keep ? -1 : 64 << 20);
  mallopt(M_TOP_PAD, keep ? 64 << 20 : 128 << 10);  // a thread's heaps have 64 MiB each
  if (!keep) malloc_trim(0);
}

template <class Work>
auto in_python(Work work) {
  const nb::gil_scoped_acquire lock;
  try {
    return work();
  } catch (const nb::python_error& error) {
    const nb::object parts = nb::module_::import_("fla_verify._errors").attr("parts_of")(error.value());
    const auto texts = nb::cast<std::vector<std::string>>(parts);
    throw InputError(texts.at(0), texts.at(1), texts.at(2));
  }
}

std::vector<Tensors> evaluate_in(const nb::object& definition, const Tensors& tensors, const Options& options,
                                 const std::vector<Rounding>& runs, double* peak) {
  nb::dict arrays;
  for (const auto& [name, tensor] : tensors) arrays[name.c_str()] = to_array(tensor);
  nb::list noises;
  for (const Rounding& run : runs) noises.append(Noise{run, peak});
  const nb::object given = definition.attr("evaluate")(arrays, options, noises);
  std::vector<Tensors> answers;
  for (const auto& results : nb::cast<std::vector<std::map<std::string, Given>>>(given)) {
    Tensors& answer = answers.emplace_back();
    for (const auto& [name, array] : results)
      answer[name] = Tensor(DType::fp64, shape_of(array), {array.data(), array.size()});
  }
  return answers;
}

void serve_definition(int socket, const nb::callable& load) {
  nb::object definition;
  const nb::gil_scoped_release unlocked;
  serve_reference(
      socket,
      [&] { return in_python([&] { return nb::cast<std::string>((definition = load()).attr("spec")); }); },
      [&](const Tensors& tensors, const Options& options, const std::vector<Rounding>& runs, double* peak) {
        return in_python([&] { return evaluate_in(definition, tensors, options, runs, peak); });
      });
}

std::vector<std::string> suite_lines(const std::string& name, const std::vector<std::string>& limits,
                                     const Space::Keys& pins) {
  const Operator& op = find_operator(name);
  std::vector<std::string> lines;
  for (const Case& c : suite(op, {.fixed = pins}, Limits(op, limits))) lines.push_back(c.line());
  return lines;
}

}  // namespace

void bind_defined(nb::module_& module) {
  nb::class_<Noise>(module, "Noise")
      .def("round", &Noise::round)
      .def("add_error_of_cancelling", &Noise::cancel, nb::arg().noconvert(), nb::arg())
      .def_prop_ro("exact", [](const Noise& n) { return n.rounding.kind == Rounding::Kind::none; })
      .def_prop_ro("keyed", [](const Noise& n) { return n.rounding.kind == Rounding::Kind::keyed; })
      .def_prop_ro("random", [](const Noise& n) { return is_random(n.rounding); })
      .def_prop_ro("underflow",
                   [](const Noise& n) { return n.rounding.has_fp16_range() ? kFp16Underflow : 0; })
      .def_prop_ro("finds_peak", [](const Noise& n) { return n.peak != nullptr; })
      .def_prop_ro("identity",
                   [](const Noise& n) {
                     const Rounding& r = n.rounding;
                     return std::tuple(static_cast<int>(r.kind), static_cast<int>(r.precision), r.seed,
                                       r.fp16_inputs);
                   })
      .def_prop_ro("seed", [](const Noise& n) { return n.rounding.seed; })
      .def_prop_ro("roundoff", [](const Noise& n) { return format_of(n.rounding.precision).unit_roundoff; });

  module.def("add_defined_operator", [](const std::string& spec) { add_defined_operator(spec, ""); });
  module.def("keep_freed_memory", &keep_freed_memory);
  module.def("restore_operators", &restore_operators);
  module.def("inherit_defined_operators", &inherit_defined_operators);
  module.def("serve_reference", &serve_definition);
  module.def("suite", &suite_lines);
}

}  // namespace fla_verify::python
