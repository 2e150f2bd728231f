#include "fuzz/scenarios/forms.h"

#include <fmt/format.h>

#include <algorithm>

#include "reference/core/serving.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/serving.h"
#include "verify/check/checker/limited.h"
#include "verify/check/suite/obligations.h"
#include "verify/text/lists.h"

namespace fla_verify::scenarios {
namespace {

using Kind = Step::Kind;
using Lines = std::vector<std::string>;

// Each keeps those of its features that the kernel has.
const Lines kPrefills{"with=state_indices,has_initial_state checkpoint_interval=64",
                      "with=state_indices,has_initial_state,final_state_indices,checkpoint_offsets",
                      "with=has_initial_state return_intermediate_states=true"};
const Lines kDecodes{"with=state_indices", "with=state_indices,final_state_indices",
                     "with=state_indices,num_accepted_tokens", ""};
const Lines kDrafts{"with=state_indices,num_accepted_tokens", "with=state_indices,token_state_indices",
                    "with=state_indices output_token_states=true disable_state_update=true",
                    "output_token_states=true"};

// As many tokens as the longest of the others, so that it does not make a batch ragged.
std::vector<int64_t> lengths_of(const Step& step) {
  const int64_t longest = std::ranges::max(step.rows, {}, &Row::tokens).tokens;
  return mapped(step.rows, [&](const Row& row) { return row.seat == kPadding ? longest : row.tokens; });
}

bool serves(const Step& step, const Case& form) {
  const InputSpec* slots = form.op().find_input(Role::slots);
  const bool pads = slots != nullptr && form.present(slots->name) && form.text("pool") == "padded";
  const bool resized = step.kind == Kind::prefill && (form.packed() || step.rows.size() == 1) &&
                       form.lengths().size() == step.rows.size() && !contains(form.lengths(), 0);
  const OutputSpec& state = resumed_state(form.op());
  return (resized || form.lengths() == lengths_of(step)) &&
         (pads || !contains(step.rows, kPadding, &Row::seat)) &&
         form.holds(kParentTokens) == (step.kind == Kind::tree) && form.present(state.resumes) &&
         (keeps_token_states(form) ||
          (!step.has_drafts() && form.holds(state.when) && !form.holds(kDisableStateUpdate))) &&
         (step.kind != Kind::prefill || !(form.holds(kAcceptedTokens) || form.holds(kTokenStateIndices)));
}

}  // namespace

std::vector<Variant> Server::variants(const Operator& op) const {
  const std::vector<Variant> all = variants_of(*implementation, op, settings);
  if (const Variant* own = find_in(all, role, &Variant::name)) return {*own};
  const auto later = filtered(all, [](const Variant& variant) { return variant.name != "prefill"; });
  return later.empty() ? all : later;
}

Limits Server::limits(const Operator& op, const Variant& variant) const {
  return Limited(*implementation, op, settings.limits).limits(variant.name);
}

std::vector<std::string> Server::features(const Operator& op, const Variant& variant, Space space) const {
  space.serving = variant.serving;
  return explored_features(op, space, limits(op, variant));
}

Space shared_space(const Operator& op, const std::vector<Server>& servers, Space space, uint64_t seed) {
  // One shape tells K from V, and the other shows the order of grouped heads.
  Case c = case_from(op, seed % 2 == 0 ? "T=1 H=1 group=2 K=32 V=16" : "T=1 H=2 group=2 K=16 V=16");
  const auto takes_narrow_states = [&](const Server& server) {
    return contains(server.features(op, server.variants(op).front(), space), kStateDtype);
  };
  if (seed % 3 == 2 && std::ranges::all_of(servers, takes_narrow_states)) c.set(kStateDtype, "bf16");

  // A second round lets the first kernel follow what a later one needs.
  for (int round = 0; round < 2; ++round) {
    for (const Server& server : servers) c = inside(c, space, server.limits(op, server.variants(op).front()));
  }
  for (const CaseKey& key : case_keys(op)) {
    const bool shared = key.kind == CaseKey::Kind::size || (key.is_shape() && is_head_axis(key.name)) ||
                        (key.serving && key.name == kStateDtype);
    if (shared && !space.fixes(key.name)) space.fixed.emplace_back(key.name, c.text(key.name));
  }
  return space;
}

std::vector<Case> forms_of(const Step& step, const Operator& op, const Server& server, const Variant& variant,
                           const Space& space, uint64_t seed) {
  Lines lines = step.kind == Kind::prefill ? kPrefills : (step.has_drafts() ? kDrafts : kDecodes);
  std::ranges::rotate(lines, lines.begin() + static_cast<int64_t>(seed % lines.size()));
  const Limits limits = server.limits(op, variant);
  const std::vector<std::string> features = server.features(op, variant, space);
  const std::vector<int64_t> lengths = lengths_of(step);
  const bool ragged = std::ranges::count(lengths, lengths.front()) != std::ssize(lengths);
  const bool packs_first = step.kind == Kind::prefill || seed / 4 % 2 == 1;

  std::vector<Case> forms;
  for (const std::string layout : {seed % 5 < 2 ? "paged" : "dense", "dense"}) {
    for (const std::string& line : lines) {
      for (const bool packed : {packs_first || ragged, !packs_first || ragged}) {
        Case c = case_from(op, fmt::format("gate=weak accepted=none layout={} {}", layout, line));
        packed ? c.set_lengths(lengths) : c.set("B", std::ssize(lengths)).set("T", lengths.front());
        if (contains(step.rows, kPadding, &Row::seat) && find_key(op, "pool") != nullptr)
          c.set("pool", "padded");
        if (step.kind == Kind::tree && contains(features, kParentTokens)) c.set_present(kParentTokens, true);
        c = inside(with_serving_only(c, features), space, limits);
        if (c.valid() && limits.admit(c) && serves(step, c)) add_new(forms, c);
      }
    }
  }
  return forms;
}

}  // namespace fla_verify::scenarios
