#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "reference/core/evaluate.h"
#include "verify/cases/case.h"
#include "verify/findings/report.h"
#include "verify/judge/tolerance/envelope.h"

namespace fla_verify::tolerance {

// A case, and an honest answer to it that a test may then spoil.
struct Trial {
  explicit Trial(const std::string& line, Rounding::Kind kind = Rounding::Kind::nearest, int chunk = 32)
      : call(build_call(Case::parse(line))), answer{{}, call.default_precision()} {
    answer_with({.kind = kind, .precision = answer.precision, .chunk = chunk});
  }

  void answer_with(const Rounding& rounding) {
    const Tensors results = evaluate_chunked(call, rounding);
    for (const Field& field : call.results())
      answer.results[field.name] = results.at(field.name).cast(field.dtype);
  }

  // The backward costs more than the forward, and a test of an output does not need it.
  Trial& forward_only() {
    call = call.forward_only();
    return *this;
  }

  // `count` elements, `step` apart; by default all.
  void scale(const std::string& name, double factor, int64_t first = 0, int64_t count = -1,
             int64_t step = 1) {
    Tensor& tensor = answer.results.at(name);
    const int64_t end = count < 0 ? tensor.size() : first + count * step;
    for (int64_t i = first; i < end; i += step) tensor.set(i, factor * tensor.get(i));
  }

  Status status() const { return combined_status(judge(call, answer)); }

  TensorVerdict verdict(const std::string& name) const {
    const std::vector<TensorVerdict> verdicts = judge(call, answer);
    return *std::ranges::find(verdicts, name, &TensorVerdict::name);
  }

  Call call;
  Candidate answer;
};

}  // namespace fla_verify::tolerance
