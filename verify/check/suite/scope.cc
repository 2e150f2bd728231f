#include "verify/check/suite/scope.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "verify/cases/distinct.h"
#include "verify/cases/keys.h"
#include "verify/check/suite/extent.h"
#include "verify/check/suite/obligations.h"
#include "verify/judge/sample/sample.h"
#include "verify/text/lists.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

using Rank = Obligation::Rank;
using Names = std::vector<std::string>;

constexpr const char *kPinned = "pinned", *kDeclared = "declared", *kDeclined = "declined",
                     *kInconclusive = "inconclusive", *kUnreached = "unreached";
constexpr const char* kDeclaredWhy = "outside the kernel's signature or declared limits";
constexpr const char* kForwardOnlyFix =
    "to judge the forward alone, add --forward-only (grads=False in Python)";

// The start of a kernel's message, for a line of ours.
std::string quote(const std::string& message) {
  constexpr size_t kLongest = 100;
  std::string line = message.substr(0, message.find('\n'));
  if (line.size() > kLongest) line = line.substr(0, std::min(line.rfind(' ', kLongest), kLongest)) + "…";
  return '"' + line + '"';
}

// A gate of 0 and an absent gate show the same, whatever the regime. A case that is judged forward only shows
// nothing of its cotangents.
Traits shown_by(const Case& c, bool gradients) {
  Traits traits = traits_of(c, gradients);
  for (const InputSpec& input : c.op().inputs) {
    if (input.role == Role::gate && (!c.present(input.name) || c.text("gate") == "none")) {
      traits.choices["gate"] = "none";
      traits.features.erase(input.name);
    }
    if (input.role == Role::step && !c.present(input.name)) traits.choices.erase("beta");
  }
  for (const OutputSpec& output : c.op().outputs) {
    if (!gradients) traits.features.erase("d" + output.name);
  }
  return traits;
}

bool needs_gradients(const Obligation& obligation) {
  return contains(obligation.shows.all(), kGradients, &Limit::key);
}

bool refuses_backward(const Refusal& refusal) { return refusal.declined == refusal.taken; }

Traits shown_by(const CaseReport& report, bool gradients_asked) {
  const Case c = Case::parse(report.name);
  const auto is_judged_gradient = [&](const TensorVerdict& tensor) {
    return tensor.status != Status::skipped && c.op().find_output(tensor.name) == nullptr;
  };
  const bool compared = !report.tensors.empty();  // else it crashed, or only the laws were checked
  Traits traits =
      shown_by(c, compared ? std::ranges::any_of(report.tensors, is_judged_gradient)
                           : gradients_asked && std::ranges::none_of(report.refusals, refuses_backward));
  if (!contains(report.checks, "copies")) traits.numbers["copies"] = {1};
  return traits;
}

// One operator's part of a report.
class Assessment {
 public:
  Assessment(const Report& report, const Operator& op, Extent& overall)
      : report_(report), op_(op), gradients_asked_(!report.settings.contains("gradients")) {
    for (const Obligation& obligation : obligations(op, report.settings.contains("extreme"))) {
      const auto is_same = [&](const Obligation* other) { return other->what == obligation.what; };
      if (!obligation.what.empty() && !(obligation.serving && std::ranges::any_of(unmet_, is_same)))
        unmet_.push_back(&obligation);
    }
    for (const CaseReport& c : report.cases) {
      if (c.op != op.name) continue;
      cases_.push_back(&c);
      if (!is_conclusive(c.status)) continue;
      const Traits traits = shown_by(c, gradients_asked_);
      const bool sampled = contains(c.checks, kSample) || Case::parse(c.name).gives(kDistinct);
      extent.add(op, traits, sampled);
      overall.add(op, traits, sampled);
      std::erase_if(unmet_, [&](const Obligation* obligation) { return obligation->is_met_by(traits); });
    }
  }

  void find_gaps() {
    check_calls();
    if (extent.text().empty()) return explain_nothing_judged();
    check_obligations();
    check_results();
    for (const OutputSpec& output : op_.outputs) check_returned_always(output.name);
    check_variants();
    if (unverified.empty()) check_unimplemented();
  }

  Extent extent;
  std::vector<Gap> gaps;
  Names unverified;

 private:
  void add_reason(const std::string& text) {
    unverified.push_back(report_.operators.size() > 1 ? op_.name + ": " + text : text);
  }

  void explain_nothing_judged() {
    const auto* declined = first_where(cases_, [](const CaseReport* c) { return !c->refusals.empty(); });
    if (declined == nullptr || report_.selection == kGivenCases) return;
    const Refusal& refusal = (*declined)->refusals.front();
    if (refusal.declared)
      return add_reason(
          "no case fits the kernel's signature and limits; see that they agree with each other and with "
          "--set");
    add_reason(
        fmt::format("the kernel took no case ({}); say what it takes, as in --limit K=80 --limit dtype=fp16",
                    quote(refusal.message)));
  }

  // Among explanations of one gap, the one that counts has the lowest rank.
  void offer(const Obligation& obligation, int rank, Gap gap) {
    gap.op = op_.name;
    gap.what = obligation.what;
    const auto [entry, fresh] = explained_.try_emplace(&obligation, rank, gap);
    if (rank < entry->second.first) entry->second = {rank, gap};
  }

  void explain_by(const Refusal& refusal) {
    const Case declined = Case::parse(refusal.declined);
    const std::optional<Case> taken =
        refusal.taken.empty() ? std::nullopt : std::optional(Case::parse(refusal.taken));
    const Traits before = shown_by(declined, true);
    const Traits after = shown_by(taken.value_or(declined), !refuses_backward(refusal));
    for (const Obligation* obligation : unmet_) {
      if (!obligation->is_met_by(before) || (taken && obligation->is_met_by(after))) continue;
      Gap gap{.cause = kDeclared, .why = kDeclaredWhy};
      if (!refusal.declared)
        gap = {.cause = kDeclined, .why = "the kernel declined: " + quote(refusal.message)};
      if (!refusal.declared && taken) gap.limit = limit_between(declined, *taken);
      if (taken || (!refusal.declared && report_.selection != kGivenCases))
        offer(*obligation, !taken ? 4 : (refusal.declared ? 2 : 1), gap);
    }
  }

  void explain_unmet() {
    for (const Obligation* obligation : unmet_) {
      if (needs_gradients(*obligation) && !gradients_asked_)
        offer(*obligation, 0, {.cause = kPinned, .why = "--forward-only"});
      if (report_.selection != kGivenCases) {
        offer(*obligation, 5,
              {.cause = kUnreached,
               .why = report_.selection == kRandomCases ? "no case drew it" : "no case reached it"});
      }
      for (const Gap& gap : report_.gaps) {
        if (gap.op == op_.name && gap.what == obligation->what &&
            (gap.cause == kPinned || gap.cause == kDeclared))
          offer(*obligation, gap.cause == kPinned ? 0 : 2, gap);
      }
    }
    for (const CaseReport* c : cases_) {
      for (const Refusal& refusal : c->refusals) explain_by(refusal);
      if (c->status != Status::inconclusive || report_.selection == kGivenCases) continue;
      const Traits traits = shown_by(*c, gradients_asked_);
      for (const Obligation* obligation : unmet_) {
        if (obligation->is_met_by(traits))
          offer(*obligation, 3, {.cause = kInconclusive, .why = "its cases were inconclusive"});
      }
    }
  }

  void check_obligations() {
    explain_unmet();
    Names unreached;
    for (const auto& [obligation, explanation] : explained_) {
      Gap& gap = gaps.emplace_back(explanation.second);
      gap.implied = std::ranges::any_of(explained_, [&, &self = obligation](const auto& other) {
        return self->implies(*other.first) && !other.first->implies(*self);
      });
      if (gap.implied || gap.cause == kPinned || gap.cause == kDeclared) continue;
      if (gap.cause == kUnreached && report_.selection == kRandomCases) {
        if (obligation->rank != Rank::further) unreached.push_back(gap.what);
      } else if (obligation->rank == Rank::essential) {
        add_reason(essential_gap(gap, needs_gradients(*obligation)));
      }
    }
    check_enough_cases(unreached);
  }

  static std::string essential_gap(const Gap& gap, bool of_gradients) {
    std::string text = fmt::format("no judged case had {} ({})", gap.what, gap.why);
    if (of_gradients) return fmt::format("{}; {}", text, kForwardOnlyFix);
    if (gap.limit.empty()) return text;
    return fmt::format("{}; if that is meant, {}", text, how_to_declare(gap.limit));
  }

  // A shard is too short by design: its merge is what must be long enough.
  void check_enough_cases(const Names& unreached) {
    if (report_.selection != kRandomCases || report_.settings.contains("shard")) return;
    std::set<int64_t> drawn;
    for (const CaseReport* c : cases_) {
      if (c->index >= 0 && c->status != Status::skipped) drawn.insert(c->index);
    }
    if (unreached.empty() && std::ssize(drawn) >= kFewestRandomCases) return;
    add_reason(
        fmt::format("too few cases ran ({}){}; give it a longer --budget or more --cases, or run `check`",
                    drawn.size(), unreached.empty() ? "" : " to reach " + join_words(unreached)));
  }

  void check_calls() {
    if (const auto* not_run = find_in(cases_, true, &CaseReport::not_run)) {
      add_reason(fmt::format("fla-verify itself could not run {}, such as '{}': {}",
                             counted(std::ranges::count(cases_, true, &CaseReport::not_run), "case"),
                             (*not_run)->name, (*not_run)->message));
    }
    std::set<std::string> missing, unused;
    for (const CaseReport* c : cases_) {
      // Only the case's own results count: a law may ask for more.
      for (const TensorVerdict& tensor : c->tensors) {
        if (contains(c->missing, tensor.name)) missing.insert(tensor.name);
      }
      if (!c->unused_results.empty()) unused.insert(c->unused_results);
    }
    // A function may return a state only when it is given one.
    for (const CaseReport* c : cases_) {
      for (const TensorVerdict& tensor : c->tensors) {
        if (tensor.status != Status::skipped && op_.find_output(tensor.name) != nullptr)
          missing.erase(tensor.name);
      }
    }
    if (!missing.empty()) {
      add_reason(fmt::format("the kernel did not return {}; if that is meant, say so with --declare omit={}",
                             join_words({missing.begin(), missing.end()}), fmt::join(missing, ",")));
    }
    if (!unused.empty()) add_reason("the kernel returned something that was not judged: " + *unused.begin());
  }

  // Code that was never written may raise NotImplementedError where its author meant no limit.
  void check_unimplemented() {
    for (const CaseReport* c : cases_) {
      const Refusal* found = find_in(c->refusals, true, &Refusal::unimplemented);
      if (found == nullptr) continue;
      std::string fix = "raise fla_verify.Unsupported in its place";
      if (refuses_backward(*found)) {
        fix = kForwardOnlyFix;
      } else if (!found->taken.empty()) {
        fix = how_to_declare(limit_between(Case::parse(found->declined), Case::parse(found->taken)));
      }
      return add_reason(fmt::format("the kernel does not implement '{}' ({}); if that is meant, {}",
                                    found->declined, quote(found->message), fix));
    }
  }

  // Variants that the others' passes say nothing about.
  void check_variants() {
    std::set<std::string> seen;
    for (const CaseReport* c : cases_) {
      if (c->status != Status::skipped) seen.insert(c->variant);
    }
    for (const CaseReport* c : cases_) {
      if (report_.selection != kGivenCases && seen.insert(c->variant).second)
        gaps.push_back(
            {op_.name, "the variant " + c->variant, kDeclined, "it took no case: " + quote(c->message)});
    }
  }

  // An output that follows the arguments, as a state that is not returned for packed sequences.
  void check_returned_always(const std::string& output) {
    std::vector<Traits> returned, missing;
    for (const CaseReport* c : cases_) {
      const TensorVerdict* tensor = find_in(c->tensors, output, &TensorVerdict::name);
      if (contains(c->missing, output)) {
        missing.push_back(shown_by(*c, gradients_asked_));
      } else if (tensor != nullptr && is_conclusive(tensor->status)) {
        returned.push_back(shown_by(*c, gradients_asked_));
      }
    }
    if (returned.empty() || missing.empty()) return;
    const auto explains = [&](const Obligation& obligation) {
      const auto meets = [&](const Traits& traits) { return obligation.is_met_by(traits); };
      return !obligation.what.empty() && std::ranges::all_of(missing, meets) &&
             std::ranges::none_of(returned, meets);
    };
    const Obligation* found = first_where(obligations(op_, report_.settings.contains("extreme")), explains);
    const std::string which = found != nullptr ? found->what : counted(std::ssize(missing), "case");
    gaps.push_back(
        {op_.name, fmt::format("{} for {}", output, which), kDeclined, "the kernel did not return it"});
  }

  // Results that cases had, and that none of them judged.
  void check_results() {
    std::map<std::string, Gap> unjudged;
    std::set<std::string> judged;
    const bool no_gradients = contains(gaps, kGradients, &Gap::what);
    for (const CaseReport* c : cases_) {
      for (const TensorVerdict& tensor : c->tensors) {
        if (is_conclusive(tensor.status)) judged.insert(tensor.name);
        if (no_gradients && op_.find_output(tensor.name) == nullptr) continue;
        const bool inconclusive = tensor.status == Status::inconclusive;
        const bool missing = contains(c->missing, tensor.name);
        unjudged.try_emplace(
            tensor.name,
            Gap{op_.name, tensor.name, inconclusive ? kInconclusive : (missing ? kDeclined : kDeclared),
                inconclusive ? "its cases were inconclusive" : tensor.note});
      }
    }
    for (const auto& [name, gap] : unjudged) {
      if (!judged.contains(name)) gaps.push_back(gap);
    }
    if (report_.settings.contains("oracle"))
      gaps.push_back({op_.name, "the values themselves", kPinned, "--laws-only"});
  }

  const Report& report_;
  const Operator& op_;
  bool gradients_asked_;
  std::vector<const CaseReport*> cases_;
  std::vector<const Obligation*> unmet_;
  std::map<const Obligation*, std::pair<int, Gap>> explained_;  // with its rank, in the obligations' order
};

}  // namespace

std::string how_to_declare(const std::string& limit) {
  return fmt::format(R"(say so with --limit {}, or with declare(limits=["{}"]) in Python)",
                     shell_quote(limit), limit);
}

std::vector<Gap> excluded_obligations(const Operator& op, const Space& space,
                                      const std::vector<Limits>& variants) {
  const auto reaches = [&](const Obligation& obligation, const Limits& limits) {
    if (obligation.serving) return example_inside(obligation, space, limits).has_value();
    const Case c = inside(obligation.example, space, limits);
    const auto forward_only = [](const Limit& l) { return l.key == kGradients; };
    return limits.admit(c) &&
           obligation.is_met_by(shown_by(c, std::ranges::none_of(limits.all(), forward_only)));
  };
  std::vector<Gap> gaps;
  for (const Obligation& obligation : obligations(op, space.extreme)) {
    if (obligation.what.empty()) continue;
    if (obligation.serving) {
      const auto is_reached = [&](const Limits& limits) { return reaches(obligation, limits); };
      if (std::ranges::none_of(variants, is_reached))
        gaps.push_back({op.name, obligation.what, kDeclared, kDeclaredWhy});
    } else if (!reaches(obligation, {})) {
      gaps.push_back({op.name, obligation.what, kPinned,
                      space.model.empty() ? "left out by --set" : "left out by --model"});
    } else if (std::ranges::none_of(variants,
                                    [&](const Limits& limits) { return reaches(obligation, limits); })) {
      gaps.push_back({op.name, obligation.what, kDeclared, kDeclaredWhy});
    }
  }
  return gaps;
}

void state_scope(Report& report) {
  Extent overall;
  std::vector<Gap> gaps;
  for (const std::string& name : report.operators) {
    Assessment assessment(report, find_operator(name), overall);
    if (const std::string text = assessment.extent.text(); !text.empty()) report.scope[name] = text;
    if (report.selection.empty()) continue;
    assessment.find_gaps();
    append(gaps, assessment.gaps);
    append(report.unverified, assessment.unverified);
  }
  if (!report.scope.empty()) report.scope["all"] = overall.text();
  report.gaps = std::move(gaps);
}

std::vector<std::string> unjudged_given_cases(std::span<const CaseReport> reports) {
  Names reasons;
  for (const std::span<const CaseReport> variants : by_case(reports)) {
    const auto backward_refusal = [](const CaseReport& c) {
      const Refusal* found = first_where(c.refusals, refuses_backward);
      return found == nullptr || found->declared ? nullptr : found;
    };
    const auto whole = [&](const CaseReport& c) {
      return is_conclusive(c.status) && backward_refusal(c) == nullptr;
    };
    if (std::ranges::any_of(variants, whole) || variants.front().not_run) continue;
    const CaseReport& c = *std::ranges::min_element(variants, {}, &CaseReport::status);
    if (is_conclusive(c.status)) {
      reasons.push_back(fmt::format("the kernel declined the backward of '{}' ({}); {}", c.name,
                                    quote(backward_refusal(c)->message), kForwardOnlyFix));
    } else {
      reasons.push_back(fmt::format("'{}' was {}{}", c.name, name_of(c.status),
                                    c.message.empty() ? "" : " (" + quote(c.message) + ")"));
    }
  }
  return reasons;
}

}  // namespace fla_verify
