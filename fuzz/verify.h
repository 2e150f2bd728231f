// Verifies a kernel from C++. For GoogleTest, see fuzz/gtest.h.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#include "fla_plugin.h"
#include "reference/core/call.h"
#include "verify/findings/report.h"

namespace fla_verify {

struct VerifySettings {
  std::string keys;        // that every case gets, as in a case line: "dtype=fp32 K=128"
  std::string convention;  // as --convention
  std::string model;       // as --model
  bool gradients = true;
  int64_t cases = 0;  // this many random ones; 0 runs the fixed suite
  uint64_t seed = 0;
  std::string limits;  // what the kernel takes, as --limit: "K=64,128 T<=1"
};

// A kernel on host tensors. It returns each of call.results() by name, and they are rounded to their stored
// types. It throws Unsupported for a call that it does not serve, and the nearest one that it serves is
// judged.
using HostKernel = std::function<Tensors(const Call& call)>;

class Unsupported : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// These throw InputError or Unavailable. The first takes an --impl value, and runs it in a worker, whose
// crash or hang is a case's status. The others run in this process, and so does the first for an operator
// that was added with register_operator().
Report verify(const std::string& op, const std::string& implementation, const VerifySettings& settings = {});
Report verify(const std::string& op, const FlaPlugin& plugin, const VerifySettings& settings = {});
Report verify(const std::string& op, const HostKernel& kernel, const VerifySettings& settings = {});

}  // namespace fla_verify
