// Flags that a kernel ran with and that its dump leaves out, such as the l2 norm of q and k.
#include <algorithm>
#include <cmath>
#include <optional>

#include "reference/core/evaluate.h"
#include "reference/tensor/chunk.h"
#include "verify/explain/diagnose/cut.h"
#include "verify/explain/diagnose/diagnosis.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

// RMS error over RMS value. Rounding stays far below the first, and a missing activation far above the
// second.
constexpr double kClose = 0.05, kFar = 0.2;
constexpr int64_t kFewestValues = 16;

bool is_finite(double x) { return std::isfinite(x); }

// The first chunk of the first head group and sequence whose stored output has enough finite values.
std::optional<CaseFile> sample_of(const CaseFile& file, const std::string& output) {
  const CaseFile forward = {file.call.forward_only(), {{output, file.results.at(output)}}};
  for (int64_t head = 0; head < file.call.wide_heads(); head += file.call.heads_per_group()) {
    const CaseFile group = cut_group(forward, head);
    for (int64_t n = 0; n < std::ssize(file.call.sequences()); ++n) {
      const Sequence& sequence = file.call.sequences()[n];
      if (sequence.state < 0 || sequence.length() == 0) continue;
      CaseFile part =
          cut_tokens(cut_sequence(group, n), 0, std::min<int64_t>(sequence.length(), kUsualChunk));
      if (part.results.contains(output) &&
          std::ranges::count_if(part.results.at(output).values(), is_finite) >= kFewestValues) {
        return part;
      }
    }
  }
  return std::nullopt;
}

double relative_error(const Tensor& stored, const Tensor& exact) {
  const std::vector<double> got = stored.values(), wanted = exact.values();
  double error = 0, size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!is_finite(got[i])) continue;
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    size += got[i] * got[i];
  }
  return std::isnan(error / size) ? HUGE_VAL : std::sqrt(error / size);
}

}  // namespace

std::vector<std::string> flags_shown_by_output(const CaseFile& file) {
  const Operator& op = file.call.op();
  const std::string& output = op.outputs.front().name;
  std::vector<std::string> off;
  for (const Field& field : file.call.arguments()) {
    const OptionSpec* flag = field.input == nullptr ? nullptr : op.find_option(field.input->raw_when);
    if (flag != nullptr && !file.call.holds(flag->name)) off.push_back(flag->name);
  }
  const auto sample = off.empty() || !file.results.contains(output) ? std::nullopt : sample_of(file, output);
  if (!sample) return {};
  const auto error_with = [&](const std::vector<std::string>& flags) {
    Call call = sample->call;
    for (const std::string& flag : flags) call = call.with_option(flag, "true");
    return relative_error(sample->results.at(output), evaluate_oracle(call).at(output));
  };
  if (error_with({}) < kFar) return {};

  // A further flag must halve the error: normalising rows of length 1 changes nothing.
  std::vector<std::string> best;
  double needed = kClose;
  for (unsigned subset = 1; subset < 1U << off.size(); ++subset) {
    std::vector<std::string> flags;
    for (std::size_t i = 0; i < off.size(); ++i) {
      if ((subset >> i & 1U) != 0) flags.push_back(off[i]);
    }
    if (const double error = error_with(flags); error < needed) best = flags, needed = error / 2;
  }
  return best;
}

std::string describe_flags(const Operator& op, const std::vector<std::string>& flags) {
  std::vector<std::string> normalised, clauses;
  for (const InputSpec& input : op.inputs) {
    if (!contains(flags, input.raw_when)) continue;
    if (input.role == Role::step) clauses.push_back("took the sigmoid of " + input.name);
    if (input.role != Role::step) normalised.push_back(input.name);
  }
  if (!normalised.empty()) clauses.insert(clauses.begin(), "normalised " + join_words(normalised));
  return join_words(clauses);
}

}  // namespace fla_verify
