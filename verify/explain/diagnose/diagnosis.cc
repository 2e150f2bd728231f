#include "verify/explain/diagnose/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

#include "reference/core/domain.h"
#include "reference/tensor/chunk.h"
#include "reference/tensor/error.h"
#include "verify/explain/diagnose/compare.h"
#include "verify/explain/diagnose/cut.h"
#include "verify/explain/diagnose/survey.h"
#include "verify/explain/diagnose/traces.h"
#include "verify/findings/summary.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

constexpr double kAbsorbingGate = -1e5;  // beside it, fp32 keeps other gates to 1% at best
constexpr double kLeftBehind = 1e-2;     // of a runaway's size

constexpr std::array<std::array<std::string_view, 2>, 5> kCulprits = {{
    {"bad_inputs", "the inputs were already bad"},
    {"diverges", "the exact recurrence diverges"},
    {"precision", "this precision is not enough"},
    {"kernel", "the kernel is wrong"},
    {"undetermined", "undetermined"},
}};

// Events count wide heads; a reader looks the head up in the tensor that is named.
std::string place(const Call& call, Event event) {
  const Field& field = *call.find_field(event.tensor);
  if (event.at.head >= 0) event.at.head /= call.wide_heads() / field.heads();
  return fmt::format("{}: {}", event.tensor, describe_location(event.at));
}

// What is wrong with the tensor that goes bad first, which need not be the first that domain_error looks at.
InputError earliest_error(const Call& call, const std::vector<Event>& events) {
  Tensors mended;
  for (const Event& event : std::span(events).subspan(1)) {
    mended[event.tensor] = Tensor(call.tensor(event.tensor).dtype(), call.tensor(event.tensor).shape());
  }
  return domain_error(call.with(mended)).value();
}

// The same call with a cotangent of random signs on its main output.
Call with_substitute(const Call& call) {
  const Field& output = call.results().front();
  std::mt19937 bits(0);  // NOLINT(bugprone-random-generator-seed): a diagnosis is the same every time
  std::vector<double> signs(element_count(output.shape));
  for (double& sign : signs) sign = bits() % 2 == 0 ? 1 : -1;
  return call.with({{"d" + output.name, Tensor(output.dtype, output.shape, signs)}});
}

bool can_go_backward(const Call& call) {
  const Operator& op = call.op();
  return op.has_backward && (op.forward_only_when.empty() || !call.holds(op.forward_only_when));
}

// The head group and the sequence of a place, as traces take them.
Call head_call(const Call& call, const Location& at) {
  return cut_sequence(cut_group({call}, at.head), at.sequence).call;
}

struct Explanation {
  std::string cause, fix;
};

// Chunked kernels subtract running sums of the gates. What these gates do to that, near the first failing
// row.
std::optional<Explanation> explain_by_gates(const Call& call, const Location& at, bool finite) {
  const Trace gates = log_decays(head_call(call, at), at.head % call.heads_per_group());
  if (gates.empty()) return std::nullopt;
  const std::string& name = call.op().find_input(Role::gate)->name;
  const int64_t first = std::max<int64_t>(at.token, 0) / kUsualChunk * kUsualChunk;
  const auto begin = gates.begin() + std::min(first, std::ssize(gates));
  const auto end = gates.begin() + std::min(first + kUsualChunk, std::ssize(gates));

  // A fault in a gradient or a state may start anywhere in the sequence.
  const auto is_absorbing = [](double g) { return g < kAbsorbingGate; };
  auto steep = std::find_if(begin, end, is_absorbing);
  if (steep == end) steep = finite ? gates.end() : std::ranges::find_if(gates, is_absorbing);
  if (steep != gates.end()) {
    const Location where = {.sequence = at.sequence, .head = at.head, .token = steep - gates.begin()};
    return Explanation{
        fmt::format("the gate {} is {:.3g} at {}. {}", name, *steep, describe_location(where),
                    std::isinf(*steep)
                        ? "Every later running sum of gates is then -inf, and the difference of two is NaN"
                        : "A running sum in fp32 then loses the gates after it"),
        fmt::format(
            "to clear the state there, start a new sequence with cu_seqlens, or clamp {} to -30 or more",
            name)};
  }
  const double sum = std::accumulate(begin, end, 0.0);
  if (finite || -sum < std::log(format_of(Precision::fp32).largest)) return std::nullopt;
  return Explanation{
      fmt::format("that chunk's steepest gates sum to {:.0f}, and the exponential of {:.0f} overflows fp32",
                  sum, -sum),
      "take exponentials only of differences of gate sums, and mask those above 0 first"};
}

// Whether a head's stored output is finite throughout, and nowhere near the size that the exact one reaches.
bool stays_small(const CaseFile& file, const Event& runaway) {
  if (!file.results.contains(runaway.tensor)) return false;
  const CaseFile part = cut_sequence(cut_group(file, runaway.at.head), runaway.at.sequence);
  const auto is_small = [&](double x) { return std::abs(x) < kLeftBehind * runaway.size; };
  return std::ranges::all_of(part.results.at(runaway.tensor).values(), is_small);
}

// Asks its questions in the order in which one fault causes the next: inputs, the exact result, the kernel's
// answer, rounding. The upstream gradient comes last, because a wrong forward spoils it.
class Doctor {
 public:
  Doctor(const CaseFile& file, const std::string& name)
      : file_(file),
        whole_(file.call),
        precision_(file.allowed_precision()),
        found_{.report = blank_report(file.call, name)} {
    found_.report.precision = name_of(precision_);
  }

  Diagnosis run() && {
    const Call given = file_.call;
    if (blame_inputs(given.forward_only())) return std::move(found_);
    const bool bad_cotangents = domain_error(given).has_value();
    if (bad_cotangents) {
      file_.call = given.forward_only();
      std::erase_if(file_.results,
                    [&](const auto& result) { return file_.call.find_field(result.first) == nullptr; });
    }
    found_.report = compare_results(file_, found_.report.name);
    found_.report.message.clear();

    // Only a runaway of the forward could excuse a failure, so the backward is then not surveyed.
    const bool failed = found_.report.status == Status::fail;
    const bool substitute = !failed && !given.backward() && can_go_backward(given);
    if (substitute) {
      whole_ = with_substitute(given);
      found_.notes.push_back(fmt::format("there is no upstream gradient, so random signs stand in for d{}",
                                         given.results().front().name));
    }
    survey_ = survey(substitute ? whole_ : failed ? given.forward_only() : file_.call, precision_);

    if (!blame_recurrence() && !blame_kernel() && !blame_size() && !blame_precision() && !blame_inputs(given))
      give_up();
    return std::move(found_);
  }

 private:
  bool conclude(Culprit culprit, const Event& event, std::string message, std::string cause,
                std::string fix) {
    found_.culprit = culprit;
    found_.at = event.at;
    CaseReport& report = found_.report;
    if (report.status != Status::fail) report.status = Status::inconclusive;
    report.where = place(whole_, event);
    report.message = std::move(message);
    report.cause = std::move(cause);
    report.fix = std::move(fix);
    return true;
  }

  bool blame_inputs(const Call& call) {
    if (!domain_error(call)) return false;
    const std::vector<Event> events = bad_values(call);
    const InputError error = earliest_error(call, events);
    const auto counts =
        mapped(events, [](const Event& e) { return with_commas(std::llround(e.size)) + " in " + e.tensor; });
    const Event& first = events.at(0);
    const bool upstream = call.find_field(first.tensor)->kind == Field::Kind::cotangent;
    const bool advises = error.fix().find("diagnose") == std::string::npos;
    return conclude(
        Culprit::inputs, first, "values outside the operator's domain: " + join_words(counts),
        fmt::format("{} {}", error.problem(), advises ? error.cause() : "The fault lies before this call."),
        advises ? error.fix()
        : upstream
            ? "the upstream gradient arrived so: examine the later layers, and the loss scale"
            : fmt::format("find where {} is made: examine the layer before, and the weights", first.tensor));
  }

  bool blame_recurrence() {
    if (!survey_.runaway) return false;
    Event start = *survey_.runaway;
    if (stays_small(file_, start)) return blame_other_call(start);
    const Call part = head_call(file_.call, start.at);
    const Trace gains = write_gains(part, start.at.head % file_.call.heads_per_group());
    const auto unstable = std::ranges::find_if(gains, [](double gain) { return gain > 2; });
    std::string message = fmt::format("in float64, {} has run away by token {}, and reaches {:.3g}",
                                      start.tensor, start.at.token, start.size);
    found_.plain_by = start.at.token;
    if (unstable == gains.end()) {
      return conclude(Culprit::recurrence, start, message,
                      "these inputs make the computation itself unstable, in any kernel",
                      "scale the inputs down");
    }
    start.tensor = key_field(part)->name;
    start.at.token = unstable - gains.begin();
    return conclude(
        Culprit::recurrence, start, message,
        fmt::format("beta |{0}|² is first above 2 there, and reaches {1:.3g}; above 2, each write amplifies "
                    "the state",
                    start.tensor, *std::ranges::max_element(gains)),
        fmt::format(
            "normalise {0}, or lower beta: with rows of {0} no longer than 1, the same call stays small",
            start.tensor));
  }

  // No rounding keeps a runaway small, so the kernel computed something else than the file describes.
  bool blame_other_call(const Event& runaway) {
    const std::vector<std::string> flags = flags_shown_by_output(file_);
    const std::string message = fmt::format("the stored {} stays small where the exact one reaches {:.3g}",
                                            runaway.tensor, runaway.size);
    if (flags.empty()) {
      return conclude(Culprit::undetermined, runaway, message,
                      "the kernel did not compute the call that this file describes",
                      "check that the file has the tensors as the kernel got them, and all of its options");
    }
    found_.report.status = Status::fail;
    return conclude(Culprit::kernel, runaway, message,
                    fmt::format("the kernel {}, though the call has {}=false",
                                describe_flags(file_.call.op(), flags), fmt::join(flags, "=false and ")),
                    "make the kernel follow its flags; or, if it always does this, state them with --set");
  }

  bool blame_kernel() {
    const CaseReport& report = found_.report;
    const auto failing = std::ranges::find(report.tensors, Status::fail, &TensorVerdict::status);
    if (failing == report.tensors.end()) return false;
    found_.culprit = Culprit::kernel;
    found_.at = failing->first.value_or(Location());
    const Field& field = *file_.call.find_field(failing->name);
    if (found_.at.head >= 0) found_.at.head *= file_.call.wide_heads() / field.heads();
    const bool finite = failing->test != "finite";
    if (found_.at.sequence < 0 || (finite && !report.cause.empty())) return true;
    if (const std::optional<Explanation> why = explain_by_gates(file_.call, found_.at, finite)) {
      found_.report.cause += (report.cause.empty() ? "" : "; ") + why->cause;
      found_.report.fix = why->fix;
    }
    return true;
  }

  // A stable computation that overflows even fp32 was fed numbers that no healthy model has.
  bool blame_size() {
    if (!survey_.overflow || survey_.overflow->size <= format_of(Precision::fp32).largest) return false;
    const Event& input = survey_.largest_input;
    return conclude(Culprit::inputs, input, fmt::format("{} reaches {:.3g}", input.tensor, input.size),
                    fmt::format("the inputs are finite, but so large that the exact {} reaches {:.3g}",
                                survey_.overflow->tensor, survey_.overflow->size),
                    fmt::format("find where {} is made", input.tensor));
  }

  bool blame_precision() {
    if (const std::optional<Event>& overflow = survey_.overflow) {
      return conclude(Culprit::precision, *overflow,
                      fmt::format("the exact {} reaches {:.3g}, which its type cannot hold", overflow->tensor,
                                  overflow->size),
                      "the computation is stable, and fp16 ends at 65,504",
                      "use bf16 or fp32, or scale the values down");
    }
    const auto open = std::ranges::find(found_.report.tensors, Status::inconclusive, &TensorVerdict::status);
    const Event& rounding = survey_.rounding;
    if (rounding.size <= kRuined && open == found_.report.tensors.end()) return false;
    return conclude(
        Culprit::precision, rounding,
        rounding.size <= kRuined
            ? open->note
            : fmt::format("an honest chunked {} kernel gets {} wrong by {:.0f}% in that head",
                          name_of(precision_), rounding.tensor, 100 * rounding.size),
        "these inputs amplify rounding errors, as aligned keys with beta near 2 and little decay do",
        "run this layer in a finer precision");
  }

  void give_up() {
    CaseReport& report = found_.report;
    std::vector<std::string> missing;
    for (const TensorVerdict& tensor : report.tensors) {
      if (tensor.status == Status::skipped) missing.push_back(tensor.name);
    }
    if (!file_.call.backward() && can_go_backward(file_.call))
      missing.emplace_back("the gradients, with the upstream gradient");
    found_.at = {.sequence = survey_.rounding.at.sequence, .head = survey_.rounding.at.head};
    report.message = fmt::format("the inputs are valid, the exact result is stable, and {} is enough for it",
                                 name_of(precision_));
    if (precision_ == Precision::fp16 && survey_.largest_intermediate > format_of(precision_).largest) {
      report.cause = fmt::format(
          "perhaps an overflow: an intermediate value reaches {:.3g}, which a kernel must not keep in fp16",
          survey_.largest_intermediate);
    }
    report.needs = missing.empty() ? "another call: everything that this one returned is right"
                                   : "what the kernel returned: " + join_words(missing);
    report.fix =
        missing.empty()
            ? "look at the other layers and steps; fla_verify.capture saves the first call that goes wrong"
            : "save these too, or pass --impl to run the kernel on these inputs";
  }

  CaseFile file_;  // less its gradients, if its cotangents are bad
  Call whole_;     // with a substitute, if it has none
  Precision precision_;
  Survey survey_;
  Diagnosis found_;
};

// From the smallest to the largest.
std::vector<std::function<CaseFile()>> cuts_of(const CaseFile& group, const Diagnosis& diagnosis) {
  const Location at = diagnosis.at;
  std::vector<std::function<CaseFile()>> cuts;
  if (at.sequence >= 0) {
    const int64_t tokens = group.call.sequences().at(at.sequence).length();
    const int64_t first = std::max<int64_t>(at.token, 0) / kUsualChunk * kUsualChunk;
    const int64_t last = std::max(first, diagnosis.plain_by / kUsualChunk * kUsualChunk);
    for (const auto& [before, after] :
         {std::pair<int64_t, int64_t>(0, 1), {1, 2}, {4, 8}, {tokens, 2}, {tokens, tokens}}) {
      const int64_t begin = std::max<int64_t>(first - before * kUsualChunk, 0),
                    end = std::min(last + after * kUsualChunk, tokens);
      cuts.emplace_back([=] {
        CaseFile part = cut_tokens(cut_sequence(group, at.sequence), begin, end);
        part.metadata["cut"] +=
            fmt::format(", sequence {}, tokens {} to {}", at.sequence, end - part.call.size("T"), end - 1);
        return part;
      });
    }
  }
  cuts.emplace_back([=] { return group; });
  return cuts;
}

}  // namespace

std::string_view name_of(Culprit culprit) { return kCulprits.at(static_cast<std::size_t>(culprit))[0]; }
std::string_view headline_of(Culprit culprit) { return kCulprits.at(static_cast<std::size_t>(culprit))[1]; }

Diagnosis diagnose(const CaseFile& file, const std::string& name) { return Doctor(file, name).run(); }

std::optional<CaseFile> cut_down(const CaseFile& file, const Diagnosis& diagnosis, const Refresh& refresh) {
  if (diagnosis.culprit == Culprit::undetermined || diagnosis.at.head < 0) return std::nullopt;
  CaseFile group = cut_group(file, diagnosis.at.head);
  const int64_t heads = file.call.heads_per_group(), first = diagnosis.at.head / heads * heads;
  group.metadata["cut"] =
      heads == 1 ? fmt::format("head {}", first) : fmt::format("heads {} to {}", first, first + heads - 1);
  for (const auto& cut : cuts_of(group, diagnosis)) {
    CaseFile part = cut();
    if (refresh && diagnosis.culprit == Culprit::kernel && !refresh(part)) continue;
    if (diagnose(part, "").culprit == diagnosis.culprit) return part;
  }
  return std::nullopt;
}

}  // namespace fla_verify
