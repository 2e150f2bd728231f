#include "verify/formats/conventions/descriptions.h"

#include <fmt/format.h>

#include <functional>
#include <map>
#include <mutex>

#include "verify/formats/conventions/norm.h"
#include "verify/formats/conventions/slots.h"
#include "verify/formats/conventions/window.h"

namespace fla_verify {
namespace {

// A copy's key is its operator's name, one of these, and its settings.
constexpr char kJudged = ':', kKernel = '@';

std::mutex copying;
std::map<std::string, Operator> copies;  // by key

const Operator& copy_of(const Operator& op, char kind, const std::string& settings,
                        const std::function<void(Operator&)>& edit) {
  const std::lock_guard lock(copying);
  const Operator& original = find_operator(op.name);
  const auto [entry, fresh] = copies.try_emplace(fmt::format("{}{}{}", op.name, kind, settings));
  if (fresh || entry->second.evaluator != original.evaluator)
    edit(entry->second = original);  // a stand-in has its own
  return entry->second;
}

// Mamba-2's state is [V, K] as it stands.
void reorder(const Operator& op, std::vector<std::string>& axes, const Convention& convention,
             bool stored_states) {
  if (convention.has("channels=first") && axes.size() == 3 && axes[1] == "T" && is_convolution(op))
    std::swap(axes[1], axes[2]);
  const bool v_first = convention.has("state=vk") && axes.back() != "K";
  const int first = exchanged_axis(axes, stored_states, convention.has("head_first=true"), v_first);
  if (first >= 0) std::swap(axes[first], axes[first + 1]);
}

}  // namespace

int exchanged_axis(const std::vector<std::string>& axes, bool stored_states, bool head_first, bool v_first) {
  const int rank = static_cast<int>(axes.size());
  if (rank >= 4 && (stored_states || (rank == 4 && axes[0] == "N"))) return v_first ? rank - 2 : -1;
  return head_first && rank >= 3 && axes[1] == "T" && is_head_axis(axes[2]) ? 1 : -1;
}

const Operator& judged_description(const Operator& op, const Convention& convention) {
  const Norm norm = Norm::of(convention);
  if (norm == Norm()) return find_operator(op.name);
  return copy_of(op, kJudged, norm.applied_to({}).text(), [&](Operator& copy) {
    if (norm.formula != Norm().formula) {
      copy.options.push_back({.name = kNormFormulaOption,
                              .kind = OptionKind::integer,
                              .default_text = std::to_string(static_cast<int>(norm.formula))});
    }
    copy.options.push_back({.name = kNormEpsilonOption,
                            .kind = OptionKind::real,
                            .default_text = fmt::format("{}", norm.epsilon)});
  });
}

const Operator& kernel_description(const Operator& op, const Convention& convention) {
  if (convention.standard()) return find_operator(op.name);
  return copy_of(op, kKernel, convention.text(), [&](Operator& copy) {
    for (OutputSpec& output : copy.outputs) reorder(op, output.axes, convention, output.serving);
    for (InputSpec& input : copy.inputs) {
      reorder(op, input.axes, convention, false);
      if (holds_slots(input) && convention.has("padding=zero")) input.neutral = 0;
      if (input.role == Role::gate && input.neutral && convention.has("gate=linear")) input.neutral = 1;
    }
    for (OptionSpec& option : copy.options) {
      if (option.name != scale_option().name || !convention.has("scale=folded")) continue;
      option.default_text = std::to_string(1);
      option.default_of = nullptr;
    }
    if (has_short_window(op, convention)) shorten_window(copy);
  });
}

Call described_by(const Operator& description, const Tensors& tensors, Options options) {
  options.erase(kNormFormulaOption);
  options.erase(kNormEpsilonOption);
  if (is_convolution(find_operator(description.name))) options.erase(kShortWindowOption);
  return {description, tensors, options};
}

std::string description_key(const Operator& op) {
  const std::lock_guard lock(copying);
  for (const auto& [key, copy] : copies) {
    if (&copy == &op) return key;
  }
  return op.name;
}

const Operator& find_description(const std::string& key) {
  const size_t mark = key.find_first_of({kJudged, kKernel});
  if (mark == std::string::npos) return find_operator(key);
  const auto describe = key[mark] == kJudged ? judged_description : kernel_description;
  return describe(find_operator(key.substr(0, mark)), Convention::parse(key.substr(mark + 1)));
}

}  // namespace fla_verify
