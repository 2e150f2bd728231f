// The parts of the extension module fla_verify._core. tools/lint.sh generates its stub for mypy.
#pragma once

#include <nanobind/nanobind.h>

namespace fla_verify::python {

namespace nb = nanobind;

void bind_defined(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_library(nb::module_& module);

// Carries KeyboardInterrupt and the like past the code that turns exceptions into a case's status.
struct Interrupted {
  nb::python_error error;
};

}  // namespace fla_verify::python
