#include "verify/check/suite/refit.h"

#include <fmt/format.h>

#include <algorithm>

#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/check/checker/enlargement.h"
#include "verify/check/suite/obligations.h"
#include "verify/execute/outcome.h"
#include "verify/execute/translated.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Cases = std::vector<Case>;

constexpr size_t kRememberedAnswers = 4096;

// An anchor has one entry of each list. The likelier come first, and an entry's place is its cost.
const std::vector<std::vector<std::string>> kAnchorKeys = {
    {"T=64", "T=1", "lengths=64", "lengths=1", "T=256", "lengths=64 index_dtype=int64"},
    {"K=64 V=64", "K=128 V=128", "K=32 V=32", "K=16 V=16", "K=256 V=256", "K=64 V=128", "K=128 V=256",
     "K=96 V=192", "K=128 V=64", "K=96 V=96", "K=192 V=192", "K=8 V=8"},
    {"dtype=bf16", "dtype=fp32", "dtype=fp16", "dtype=fp64"},
    {"H=2", "H=1", "H=16 group=2", "H=8"},
    {"", "without=initial_state,dfinal_state output_final_state=false", "beta_dtype=fp32",
     "with=state_indices", "with=A_log,dt_bias use_q_l2norm=true use_k_l2norm=true beta_is_logit=true",
     "gate_dtype=dtype", "without=g,gv", "without=beta"}};
constexpr size_t kMostCost = 6, kMostCostOfErrors = 1;  // an error may take long to come

// Of each list, since every try runs a forward, and may have to compile it.
constexpr size_t kBackwardEntries = 4, kCompiledBackwardEntries = 2;

// Cheapest first: those up to that cost, then with `singles` all that differ in one entry.
std::vector<std::string> anchor_candidates(size_t most_cost, bool singles) {
  struct Candidate {
    std::string keys;
    size_t cost = 0, changes = 0;
  };
  std::vector<Candidate> all(1);
  for (const std::vector<std::string>& entries : kAnchorKeys) {
    std::vector<Candidate> longer;
    for (const Candidate& start : all) {
      for (size_t i = 0; i < entries.size(); ++i) {
        const Candidate next{start.keys + " " + entries[i], start.cost + i, start.changes + (i > 0)};
        if (next.cost <= most_cost || (singles && next.changes == 1)) longer.push_back(next);
      }
    }
    all = std::move(longer);
  }
  std::ranges::stable_sort(all, {}, &Candidate::cost);
  return mapped(all, &Candidate::keys);
}

Cases nearer_sizes(const Case& c) {
  std::vector<std::pair<double, Case>> all{{0, c}};
  std::vector<int64_t> sizes{8, 16, 32, 48, 64, 96, 128, 192, 256};
  for (const AxisSpec& axis : c.op().sizes) sizes.push_back(c.size(axis.name));
  for (const AxisSpec& axis : size_axes(c.op())) {
    std::vector<std::pair<double, Case>> longer;
    for (const auto& [cost, start] : all) {
      for (const int64_t size : sizes) {
        longer.emplace_back(cost + size_distance(size, c.size(axis.name)), Case(start).set(axis.name, size));
      }
    }
    all = std::move(longer);
  }
  std::ranges::stable_sort(all, {}, &std::pair<double, Case>::first);
  return mapped(all, &std::pair<double, Case>::second);
}

Cases nearer_types(const Case& c) {
  return {Case(c).set("dtype", "fp16"), Case(c).set("dtype", "fp32"), Case(c).set("dtype", "bf16")};
}

Cases nearer_heads(const Case& c) {
  Cases cases;
  for (const int64_t group : {group_size(c), std::min<int64_t>(group_size(c), 2), int64_t{1}}) {
    for (const int64_t heads : {c.size("H"), int64_t{2}, int64_t{4}})
      set_heads(cases.emplace_back(c), heads, group);
  }
  set_heads(cases.emplace_back(c), 1, group_size(c));
  return cases;
}

// The same lengths in other forms, then rounder ones, then shorter ones.
Cases nearer_sequences(const Case& c) {
  const std::vector<int64_t> filled = without_empty(c).lengths();
  Cases forms{c};
  if (c.packed()) forms.push_back(Case(c).set("T", ""));
  forms.push_back(Case(c).set_lengths(filled));
  if (c.packed()) forms.push_back(unpacked(c).set("B", std::min<int64_t>(std::ssize(filled), 2)));
  forms.push_back(unpacked(c).set("B", ""));
  std::erase_if(forms, [](const Case& form) { return !form.valid(); });

  Cases cases = forms;
  for (const int64_t multiple : {16, 64}) {
    const auto round_up = [=](int64_t n) {
      return std::max<int64_t>((n + multiple - 1) / multiple, 1) * multiple;
    };
    for (const Case& form : forms) cases.push_back(with_each_length(form, round_up));
  }
  for (const int64_t cap : {512, 256, 128, 64, 32, 16, 8, 4, 2, 1}) {
    for (const Case& form : forms) cases.push_back(capped_lengths(form, cap));
  }
  return cases;
}

}  // namespace

// Keys that change together, or one optional tensor.
struct Refitter::Aspect {
  std::vector<std::string> keys;
  Cases (*nearer)(const Case&) = nullptr;  // values to try before the anchor's, best first
  std::string tensor;
  std::optional<Case> donor;  // from which a declined case borrows it

  Case applied(Case c) const {
    for (const std::string& key : keys) c.set(key, donor->is_default(key) ? "" : donor->text(key));
    if (!tensor.empty()) c.set_present(tensor, donor->present(tensor));
    return c;
  }

  static Case applied(Case c, const std::vector<Aspect>& aspects) {
    for (const Aspect& aspect : aspects) c = aspect.applied(c);
    return without_unmet(c);
  }

  // What kernels object to most comes first.
  static std::vector<Aspect> all(const Case& anchor) {
    const Operator& op = anchor.op();
    std::vector<Aspect> aspects{{mapped(size_axes(op), &AxisSpec::name), nearer_sizes},
                                {{"dtype"}, nearer_types},
                                {{"B", "T", "lengths"}, nearer_sequences},
                                {{"H", op.wide_heads}, nearer_heads}};
    for (const OptionalTensor& tensor : optional_tensors(op)) aspects.push_back({.tensor = tensor.name});
    for (const CaseKey& key : case_keys(op)) {
      const bool listed = key.choices.empty() || key.name == "dtype" || key.name.starts_with("with");
      if (!listed) aspects.push_back({{key.name}});
    }
    for (Aspect& aspect : aspects) aspect.donor = anchor;
    return aspects;
  }
};

Refitter::Refitter(Implementation& implementation, const Operator& op, CheckSettings settings, Space space,
                   bool errors_decline)
    : op_(op),
      kernel_(implementation, op, settings.limits, settings.autotune),
      settings_(std::move(settings)),
      space_(std::move(space)),
      errors_decline_(errors_decline) {
  space_.usual.clear();  // a model's options may be what the kernel objects to
}

Refitter::Answer Refitter::ask(const Case& c, bool gradients) {
  if (!c.valid()) return {};
  if (answers_.size() == kRememberedAnswers) answers_.clear();
  const auto [entry, fresh] = answers_.try_emplace({c.line(), gradients});
  if (!fresh) return entry->second;
  std::optional<Run> run = kernel_.refusal(settings_.variant, traits_of(c));
  if (!run) {
    const auto [built, enlargement] = delivery_of(c, kernel_.info(), settings_.convention);
    const Call call = expressible(build_call(built, gradients), settings_.convention);
    run = Translated(kernel_, settings_.convention)
              .run(call, {.variant = settings_.variant, .layout = c.layout(), .enlargement = enlargement});
  }
  // Nobody asked for fp64, so a kernel need not decline it politely.
  const bool may_raise = errors_decline_ || c.text("dtype") == "fp64";
  const bool declined =
      run->outcome == Run::Outcome::unsupported || (may_raise && run->outcome == Run::Outcome::error);
  return entry->second = {!declined, declined ? *run : Run()};
}

Refit Refitter::without_unwanted(const Case& c, bool gradients) {
  Refit result{c};
  for (Answer answer = ask(c, gradients); !answer.taken; answer = ask(result.taken, gradients)) {
    Case smaller = result.taken;
    for (const OptionalTensor& tensor : optional_tensors(op_)) {
      if (contains(answer.refusal.unwanted, tensor.name)) smaller.set_present(tensor.name, false);
    }
    smaller = without_unmet(smaller);
    if (smaller == result.taken || !keeps_fixed_keys(c, smaller, space_)) break;
    result.refusals.push_back(refusal_of(answer.refusal, result.taken.line(), smaller.line()));
    result.taken = smaller;
  }
  return result;
}

std::optional<Case> Refitter::taken_with(const std::string& keys, bool gradients) {
  const Case wanted = inside(with_needs(case_from(op_, keys)), space_, kernel_.limits(settings_.variant));
  const Case c = without_unwanted(wanted, gradients).taken;
  return ask(c, gradients).taken ? std::optional(c) : std::nullopt;
}

void Refitter::find_anchor() {
  searched_ = true;
  for (const std::string& keys :
       anchor_candidates(errors_decline_ ? kMostCostOfErrors : kMostCost, !errors_decline_)) {
    anchor_ = taken_with(keys, false);
    if (anchor_) return find_backward(keys);
  }
}

// A backward may take less than its forward.
void Refitter::find_backward(const std::string& keys) {
  if (!settings_.gradients) return;
  std::vector<std::string> changes{""};
  if (!ask(without_unwanted(*anchor_, true).taken, true).refusal.declared) {
    for (const std::vector<std::string>& entries : kAnchorKeys)
      changes.insert(changes.end(), entries.begin(),
                     entries.begin() + (space_.few_shapes ? kCompiledBackwardEntries : kBackwardEntries));
  }
  for (const std::string& change : changes) {
    const std::optional<Case> c = taken_with(fmt::format("{} {}", keys, change), true);
    if (!c) continue;
    gradients_ = traits_of(*c, true).features.contains(kGradients);
    if (gradients_) anchor_ = c;
    return;
  }
}

bool Refitter::find_objections(const Case& declined, std::vector<Aspect>& changed) {
  std::vector<Aspect> others = Aspect::all(*anchor_);
  while (!takes(Aspect::applied(declined, changed))) {
    std::vector<Aspect> borrowed = changed;
    const auto tipping = std::ranges::find_if(others, [&](const Aspect& aspect) {
      borrowed.push_back(aspect);
      return takes(Aspect::applied(declined, borrowed));
    });
    if (tipping == others.end()) return false;
    changed.push_back(*tipping);
    others.erase(tipping);
  }
  return true;
}

Case Refitter::borrow_least(const Case& declined, std::vector<Aspect> changed,
                            std::vector<Refusal>& refusals) {
  for (Aspect& aspect : changed) {
    const auto with_donor = [&](const Case& donor) {
      aspect.donor = donor;
      return Aspect::applied(declined, changed);
    };
    const Case own = with_donor(declined);
    const Answer answer = ask(own, gradients_);
    if (answer.taken) continue;

    // A value is tried on the anchor first, whose answers serve every case.
    Cases donors = aspect.nearer != nullptr ? aspect.nearer(own) : Cases();
    const auto works = [&](const Case& donor) {
      const Case next = with_donor(donor);
      return keeps_fixed_keys(declined, next, space_) && takes(aspect.applied(*anchor_)) && takes(next);
    };
    if (std::ranges::none_of(donors, works)) aspect.donor = anchor_;
    refusals.push_back(refusal_of(answer.refusal, own.line(), Aspect::applied(declined, changed).line()));
  }
  return Aspect::applied(declined, changed);
}

std::optional<Refit> Refitter::refit(const Case& declined) {
  if (!searched_) find_anchor();
  if (!anchor_) return std::nullopt;
  Refit result = without_unwanted(declined, gradients_);
  std::vector<Aspect> changed;
  if (!find_objections(result.taken, changed)) return std::nullopt;
  result.taken =
      with_affordable_copies(declined, borrow_least(result.taken, changed, result.refusals), space_);
  return result;
}

}  // namespace fla_verify
