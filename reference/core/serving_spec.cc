// The serving inputs, options and outputs as a spec lists them.
#include <algorithm>

#include "reference/core/serving.h"

namespace fla_verify {
namespace {

using Names = std::vector<std::string>;

std::string no(const char* name) { return std::string("!") + name; }

InputSpec index_input(const char* name, Names axes, Names needs = {}, Names aliases = {}) {
  return {.name = name,
          .axes = std::move(axes),
          .role = Role::index,
          .type = "index_dtype",
          .presence = Presence::rare,
          .needs = std::move(needs),
          .aliases = std::move(aliases),
          .serving = true};
}

OptionSpec flag(const char* name, const char* summary, Names needs = {}) {
  return {.name = name,
          .summary = summary,
          .default_text = "false",
          .samples = {"true"},
          .needs = std::move(needs),
          .serving = true};
}

void add_inputs(Operator& op, const std::string& state, const std::string& slots) {
  op.inputs.insert(
      op.inputs.end(),
      {index_input(kHasInitialState, {"N"}, {state}),
       index_input(kFinalStateIndices, {"N"}, {slots}, {"output_state_indices"}),
       index_input(kAcceptedTokens, {"N"}, {slots, no(kFinalStateIndices), no(kTokenStateIndices)}),
       index_input(kTokenStateIndices, {"B", "T"}, {slots}),
       index_input(kParentTokens, {"B", "T"}, {}, {"retrieve_parent_token", "verify_parents"}),
       index_input(kCheckpointOffsets, {"N"})});
}

void add_options(Operator& op, const std::string& slots) {
  op.options.insert(
      op.options.end(),
      {{.name = kStateDtype,
        .kind = OptionKind::dtype,
        .summary = "the type in which states are read and stored: fp32, bf16, fp16, fp8_e4m3 or fp8_e5m2",
        .default_text = "fp32",
        .samples = {"bf16", "fp16", "fp8_e4m3", "fp8_e5m2"},
        .serving = true},
       flag(kRoundEachToken, "the kernel may round the state to state_dtype after each token", {kStateDtype}),
       flag(kDisableStateUpdate, "leaves the state pool as it is",
            {slots, no(kFinalStateIndices), no(kTokenStateIndices)}),
       flag(kOutputTokenStates, "also returns the state after each token"),
       {.name = kCheckpointInterval,
        .kind = OptionKind::integer,
        .summary = "also returns the state after every so many tokens",
        .samples = {"64", "128"},
        .aliases = {"checkpoint_every_n_tokens"},
        .serving = true},
       flag(kOutputChunkStates, "also returns the state that enters each chunk of 64 tokens",
            {no(kCheckpointInterval)})});
}

}  // namespace

InputSpec has_initial_state_input() { return index_input(kHasInitialState, {"N"}, {"initial_state"}); }

const OutputSpec& resumed_state(const Operator& op) {
  return *std::ranges::find_if(op.outputs, [](const OutputSpec& output) { return !output.resumes.empty(); });
}

void add_serving(Operator& op) {
  const OutputSpec state = resumed_state(op);  // a copy, since the outputs grow
  const std::string slots = op.find_input(Role::slots)->name, main_type = op.outputs.front().type;
  add_inputs(op, state.resumes, slots);
  add_options(op, slots);

  const auto add_output = [&](const char* name, Names axes, const std::string& type, const char* when,
                              Names aliases = {}) {
    axes.insert(axes.end(), state.axes.begin() + 1, state.axes.end());
    op.outputs.push_back({.name = name,
                          .axes = std::move(axes),
                          .type = type,
                          .when = when,
                          .cotangent = Presence::rare,
                          .causal = false,
                          .linear_in = state.linear_in,
                          .aliases = std::move(aliases),
                          .serving = true});
  };
  add_output("token_states", {"B", "T"}, state.type, kOutputTokenStates,
             {"intermediate_states", "intermediate_states_buffer"});
  add_output("checkpoint_state", {"NS"}, state.type, kCheckpointOffsets);
  add_output("checkpoints", {"NC"}, state.type, kCheckpointInterval, {"state_checkpoints"});
  add_output("chunk_states", {"NC"}, main_type, kOutputChunkStates);
}

std::vector<std::string> serving_features(const Operator& op) {
  Names names;
  for (const InputSpec& input : op.inputs) {
    if (input.serving) names.push_back(input.name);
  }
  for (const OptionSpec& option : op.options) {
    if (option.serving) names.push_back(option.name);
  }
  return names;
}

}  // namespace fla_verify
