#include "tools/python/native/module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "reference/tensor/error.h"
#include "verify/execute/implementation.h"
#include "verify/execute/installation.h"
#include "verify/report/formats.h"
#include "verify/report/terminal.h"

namespace fla_verify::python {

namespace {

template <auto kList, bool kServing>
auto specs_of(const Operator& op) {
  auto specs = op.*kList;
  std::erase_if(specs, [](const auto& spec) { return spec.serving != kServing; });
  return specs;
}

void bind_descriptions(nb::module_& module) {
  nb::class_<InputSpec>(module, "Input")
      .def_ro("name", &InputSpec::name)
      .def_ro("aliases", &InputSpec::aliases)
      .def_ro("axes", &InputSpec::axes)
      .def_ro("type", &InputSpec::type)
      .def_ro("neutral", &InputSpec::neutral)
      .def_ro("serving", &InputSpec::serving)
      .def_prop_ro("is_index", &InputSpec::is_index)
      .def_ro("channel_axis", &InputSpec::channel_axis)
      .def_prop_ro("required", [](const InputSpec& s) { return s.presence == Presence::required; })
      .def_prop_ro("rare", [](const InputSpec& s) { return s.presence == Presence::rare; })
      .def_prop_ro("is_offsets", [](const InputSpec& s) { return s.role == Role::offsets; })
      .def_prop_ro("is_slots", [](const InputSpec& s) { return s.role == Role::slots; })
      .def_prop_ro("is_gate_or_step",
                   [](const InputSpec& s) { return s.role == Role::gate || s.role == Role::step; })
      .def_prop_ro("is_gate_rate", [](const InputSpec& s) { return s.role == Role::gate_rate; });

  nb::class_<OutputSpec>(module, "Output")
      .def_ro("name", &OutputSpec::name)
      .def_ro("aliases", &OutputSpec::aliases)
      .def_ro("axes", &OutputSpec::axes)
      .def_ro("type", &OutputSpec::type)
      .def_ro("serving", &OutputSpec::serving)
      .def_ro("when", &OutputSpec::when)
      .def_ro("resumes", &OutputSpec::resumes);

  nb::class_<OptionSpec>(module, "Option")
      .def_ro("name", &OptionSpec::name)
      .def_ro("aliases", &OptionSpec::aliases)
      .def_ro("default_text", &OptionSpec::default_text)
      .def_ro("serving", &OptionSpec::serving)
      .def_ro("needs", &OptionSpec::needs)
      .def_prop_ro("kind", [](const OptionSpec& s) {
        constexpr const char* kNames[] = {"flag", "real", "integer", "dtype", "word"};
        return kNames[static_cast<int>(s.kind)];
      });

  nb::class_<AxisSpec>(module, "Axis").def_ro("name", &AxisSpec::name).def_ro("option", &AxisSpec::option);
  nb::class_<TypeKey>(module, "TypeKey").def_ro("name", &TypeKey::name).def_ro("choices", &TypeKey::choices);

  nb::class_<Operator>(module, "Operator")
      .def_ro("name", &Operator::name)
      .def_ro("aliases", &Operator::aliases)
      .def_ro("wide_heads", &Operator::wide_heads)
      .def_ro("sizes", &Operator::sizes)
      .def_ro("type_keys", &Operator::type_keys)
      .def_prop_ro("inputs", specs_of<&Operator::inputs, false>)
      .def_prop_ro("outputs", specs_of<&Operator::outputs, false>)
      .def_prop_ro("options", specs_of<&Operator::options, false>)
      .def_prop_ro("serving_inputs", specs_of<&Operator::inputs, true>)
      .def_prop_ro("serving_outputs", specs_of<&Operator::outputs, true>)
      .def_prop_ro("serving_options", specs_of<&Operator::options, true>)
      .def_ro("has_backward", &Operator::has_backward);

  module.def("operators", &operators, nb::rv_policy::reference);
  module.def(
      "find_operator", [](const std::string& name) { return &find_operator(name); },
      nb::rv_policy::reference);
  module.def("suggest",
             [](const std::string& name, const std::vector<std::string>& all) { return suggest(name, all); });
}

void bind_report(nb::module_& module) {
  nb::class_<Report>(module, "Report")
      .def("__init__", [](Report* self, const std::string& json) { new (self) Report(parse_report(json)); })
      .def("text", [](const Report& report) { return to_terminal(report); })
      .def("json", [](const Report& report) { return to_json(report); })
      .def("junit", &to_junit)
      .def("markdown", &to_markdown);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  const auto type = [](const char* name) {
    return nb::object(nb::module_::import_("fla_verify._errors").attr(name));
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    PyErr_SetObject(type("InputError").ptr(),
                    nb::make_tuple(error.problem(), error.cause(), error.fix()).ptr());
  } catch (const Unavailable& error) {
    PyErr_SetString(type("Unavailable").ptr(), error.what());
  } catch (Interrupted& interrupted) {
    interrupted.error.restore();
  }
}

}  // namespace
}  // namespace fla_verify::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): nanobind's signature
  using namespace fla_verify::python;
  nb::set_leak_warnings(false);  // frameworks keep tensors and operators until after the interpreter ends
  nb::register_exception_translator(translate);
  module.attr("version") = FLA_VERIFY_VERSION;
  module.def("program", [] { return fla_verify::installed_program().string(); });
  bind_descriptions(module);
  bind_defined(module);
  bind_kernels(module);
  bind_library(module);
  bind_report(module);
}
