#include "gpu/recurrences/arguments.h"

#include "gpu/core/check.h"

namespace fla_verify::gpu {
namespace {

constexpr int kMaxHeadSize = 256;

void check_absent(const Checker& check, const std::string& name, bool given, const char* cause) {
  if (given)
    check.invalid(name + " is given, but must be absent.", cause,
                  "leave it out, or choose a recurrence that has it.");
}

void check_beta(const Checker& check, const RecurrenceArgs& args, Axis batch, Axis tokens, Axis heads,
                Axis channels) {
  check_absent(check, "beta", args.beta && !traits_of(args.op).erases,
               "this recurrence writes k v^T as it is.");
  if (args.beta.rank == 4) {
    check.input("beta", args.beta, {batch, tokens, heads, channels}, kFloatTypes);
  } else {
    check.optional_input("beta", args.beta, {batch, tokens, heads}, kFloatTypes);
  }
}

void check_gates(const Checker& check, const RecurrenceArgs& args, Axis batch, Axis tokens, Axis heads,
                 Axis keys, Axis values) {
  const RecurrenceTraits& traits = traits_of(args.op);
  const std::string gate = traits.gate_name;
  check_absent(check, gate, args.g && traits.gate == GateKind::kNone, "this recurrence does not decay.");
  if (traits.gate == GateKind::kPerHead) {
    check.optional_input(traits.gate_name, args.g, {batch, tokens, heads}, kFloatTypes);
    check.optional_input("dt_bias", args.dt_bias, {heads}, kFloatTypes);
  } else {
    const Axis channels = traits.gate == GateKind::kPerKeyChannel ? keys : values;
    check.optional_input(traits.gate_name, args.g, {batch, tokens, heads, channels}, kFloatTypes);
    check.optional_input("dt_bias", args.dt_bias, {heads, channels}, kFloatTypes);
  }
  check.optional_input("A_log", args.A_log, {heads}, kFloatTypes);
  if (args.A_log && !args.g) {
    check.invalid("A_log is given without " + gate + ".", "it turns raw gates into log decays.",
                  "pass " + gate + " too, or leave A_log absent.");
  }
  if (!args.A_log && (args.dt_bias || args.lower_bound)) {
    check.invalid(std::string(args.dt_bias ? "dt_bias" : "lower_bound") + " is given without A_log.",
                  "it applies only to raw gates, which A_log announces.", "pass A_log too, or neither.");
  }
  if (args.lower_bound && !(*args.lower_bound <= 0)) {
    check.invalid("lower_bound is " + std::to_string(*args.lower_bound) + ", but must be at most 0.",
                  "it is the lowest log decay.", "pass a negative number, such as -5.");
  }
}

void check_states(const Checker& check, const RecurrenceArgs& args, Axis sequences, Axis heads, Axis keys,
                  Axis values) {
  if (!args.state_indices) {
    check.optional_input("initial_state", args.initial_state, {sequences, heads, keys, values}, kFloatTypes);
    check.optional_output("final_state", args.final_state, {sequences, heads, keys, values}, kFloatTypes);
    return;
  }
  check.input("initial_state", args.initial_state, {{"slots"}, heads, keys, values}, kFloatTypes);
  if (args.disable_state_update && !args.final_state) return;
  check.output("final_state", args.final_state, {{"slots", args.initial_state.shape[0]}, heads, keys, values},
               kFloatTypes);
  if (args.final_state.data != args.initial_state.data ||
      args.final_state.strides != args.initial_state.strides ||
      args.final_state.dtype != args.initial_state.dtype) {
    check.invalid("state_indices is given, but final_state is not initial_state.",
                  "the indices name slots of one pool, which is updated in place.", "pass the pool as both.");
  }
}

struct Given {
  const char* name;
  bool is_set;
};

void check_needs(const Checker& check, Given argument, Given needed, const char* cause) {
  if (argument.is_set && !needed.is_set)
    check.invalid(argument.name + (" is given without " + std::string(needed.name)) + ".", cause,
                  "pass both, or neither.");
}

void check_excludes(const Checker& check, Given first, Given second) {
  if (first.is_set && second.is_set)
    check.invalid(first.name + (" and " + std::string(second.name)) + " are both given.",
                  "they contradict each other on which slots are stored.", "leave one of them out.");
}

void check_slots(const Checker& check, const RecurrenceArgs& args, Axis batch, Axis tokens, Axis sequences) {
  const Given accepted{"num_accepted_tokens", static_cast<bool>(args.num_accepted_tokens)},
      finals{"final_state_indices", static_cast<bool>(args.final_state_indices)},
      by_token{"token_state_indices", static_cast<bool>(args.token_state_indices)},
      frozen{"disable_state_update", args.disable_state_update};
  for (const Given& given : {accepted, finals, by_token, frozen})
    check_needs(check, given, {"state_indices", static_cast<bool>(args.state_indices)},
                "it applies to a pool of states.");
  for (const Given& stores : {finals, by_token}) {
    check_excludes(check, stores, accepted);
    check_excludes(check, stores, frozen);
  }
  check_needs(check, {"has_initial_state", static_cast<bool>(args.has_initial_state)},
              {"initial_state", static_cast<bool>(args.initial_state)}, "it says which of those are read.");
  check.optional_input("has_initial_state", args.has_initial_state, {sequences}, kIndexTypes);
  check.optional_input(accepted.name, args.num_accepted_tokens, {sequences}, kIndexTypes);
  check.optional_input(finals.name, args.final_state_indices, {sequences}, kIndexTypes);
  check.optional_input(by_token.name, args.token_state_indices, {batch, tokens}, kIndexTypes);
  check.optional_input("parent_tokens", args.parent_tokens, {batch, tokens}, kIndexTypes);
  if (!accepted.is_set) {
    check.optional_input("state_indices", args.state_indices, {sequences}, kIndexTypes);
    return;
  }
  check.input("state_indices", args.state_indices, {sequences, {"S"}}, kIndexTypes);
  if (const int64_t columns = args.state_indices.shape[1];
      columns == 0 || (!args.cu_seqlens && columns < tokens.size)) {
    check.invalid("state_indices has " + std::to_string(columns) +
                      " columns, for T=" + std::to_string(tokens.size) + ".",
                  "each token of a sequence needs a column.", "widen the table; -1 stores nothing.");
  }
}

void check_stored_states(const Checker& check, const RecurrenceArgs& args, Axis sequences, Axis heads,
                         Axis keys, Axis values) {
  const int64_t batch = args.q.shape[0], tokens = args.q.shape[1], interval = args.checkpoint_interval;
  check.optional_output("token_states", args.token_states, {{"B*T", batch * tokens}, heads, keys, values},
                        kFloatTypes);
  const Given offsets{"checkpoint_offsets", static_cast<bool>(args.checkpoint_offsets)},
      state{"checkpoint_state", static_cast<bool>(args.checkpoint_state)};
  check_needs(check, offsets, state, "that output gets the states at those offsets.");
  check_needs(check, state, offsets, "they say after how many tokens each state is stored.");
  check.optional_input(offsets.name, args.checkpoint_offsets, {sequences}, kIndexTypes);
  check.optional_output(state.name, args.checkpoint_state, {sequences, heads, keys, values}, kFloatTypes);
  if (!args.checkpoints) return;
  if (interval < 1) {
    check.invalid("checkpoint_interval is " + std::to_string(interval) + ".",
                  "it is the number of tokens from one checkpoint to the next.", "pass one such as 64.");
  }
  const int64_t each = (tokens + (args.checkpoints_before ? interval - 1 : 0)) / interval;
  check.output("checkpoints", args.checkpoints,
               {{"NC", args.cu_seqlens ? kAnySize : batch * each}, heads, keys, values}, kFloatTypes);
}

void check_gradient(const Checker& check, const char* name, const Output& gradient, const Input& input) {
  if (!input) {
    if (!gradient) return;
    check.invalid(name + std::string(" is given, but ") + (name + 1) + " is not.",
                  "an absent input has no gradient.", "leave both absent, or pass both.");
  }
  const Axis a{"", input.shape[0]}, b{"", input.shape[1]}, c{"", input.shape[2]}, d{"", input.shape[3]};
  if (input.rank == 1) check.output(name, gradient, {a}, {input.dtype});
  if (input.rank == 2) check.output(name, gradient, {a, b}, {input.dtype});
  if (input.rank == 3) check.output(name, gradient, {a, b, c}, {input.dtype});
  if (input.rank == 4) check.output(name, gradient, {a, b, c, d}, {input.dtype});
}

}  // namespace

const RecurrenceTraits& traits_of(Recurrence op) {
  for (const RecurrenceTraits& traits : kRecurrences) {
    if (traits.op == op) return traits;
  }
  Checker("recurrence")
      .invalid("op is " + std::to_string(static_cast<int>(op)) + ".", "it names no recurrence.",
               "set it to a value of Recurrence.");
}

bool stores_final_state(const RecurrenceArgs& args) {
  return args.final_state && !args.disable_state_update && !args.num_accepted_tokens &&
         (!args.token_state_indices || args.final_state_indices);
}

bool has_drafts(const RecurrenceArgs& args) {
  return args.num_accepted_tokens || args.token_state_indices || args.parent_tokens || args.token_states;
}

bool is_summarized(const RecurrenceArgs& args) { return args.unfinished_sequences || args.resumed_sequences; }

void check_arguments(const RecurrenceArgs& args) {
  const Checker check(traits_of(args.op).name);
  check.input("q", args.q, {{"B"}, {"T"}, {"H"}, {"K"}}, kFloatTypes);
  const Axis batch{"B", args.q.shape[0]}, tokens{"T", args.q.shape[1]};
  const Axis key_heads{"H", args.q.shape[2]}, keys{"K", args.q.shape[3]};
  check.input("k", args.k, {batch, tokens, key_heads, keys}, kFloatTypes);
  check.input("v", args.v, {batch, tokens, {"HV"}, {"V"}}, kFloatTypes);
  const Axis heads{"HV", args.v.shape[2]}, values{"V", args.v.shape[3]};
  check.head_groups(heads, key_heads);
  check_beta(check, args, batch, tokens, heads, args.op == Recurrence::kGatedOjaRule ? keys : values);
  check.output("o", args.o, {batch, tokens, heads, values}, {args.v.dtype});
  check_gates(check, args, batch, tokens, heads, keys, values);
  const Axis sequences{"N", check.sequences(args.cu_seqlens, batch.size, tokens.size)};
  check_slots(check, args, batch, tokens, sequences);
  check_states(check, args, sequences, heads, keys, values);
  check_stored_states(check, args, sequences, heads, keys, values);
  check.optional_input("unfinished_sequences", args.unfinished_sequences, {{"n"}}, kIndexTypes);
  check.optional_input("resumed_sequences", args.resumed_sequences, {{"n"}}, kIndexTypes);
  if (is_summarized(args) && (sequences.size == 0 || args.checkpoint_state)) {
    check.invalid("sequences are listed for a summary.", "the call has none, or has checkpoint_offsets.",
                  "leave unfinished_sequences and resumed_sequences absent.");
  }
  check.head_size(keys, kMaxHeadSize);
  check.head_size(values, kMaxHeadSize);
}

void check_gradients(const RecurrenceArgs& args, const RecurrenceGradients& d) {
  const Checker check(traits_of(args.op).name);
  if (args.forward_only) {
    check.invalid("the backward is asked for, but forward_only is set.",
                  "the forward has kept nothing for it.", "clear forward_only in both calls.");
  }
  if (args.state_indices || (args.initial_state && args.initial_state.data == args.final_state.data &&
                             args.final_state.data != nullptr)) {
    check.invalid("the backward is asked for, but the forward updated its state in place.",
                  "the initial state, which the gradients need, is gone.",
                  "give final_state its own memory, and leave state_indices absent.");
  }
  if (args.has_initial_state || has_drafts(args) || args.checkpoint_state || args.checkpoints) {
    check.invalid("the backward is asked for, but the call has arguments that are for serving.",
                  "fresh flags, drafts and checkpoints have no gradients.", "leave them out when training.");
  }
  const auto [batch, tokens, heads, values] = args.v.shape;
  const int64_t sequences = check.sequences(args.cu_seqlens, batch, tokens);
  check.optional_input("do", d.d_o, {{"B", batch}, {"T", tokens}, {"HV", heads}, {"V", values}},
                       {args.o.dtype});
  check.optional_input("dfinal_state", d.dfinal_state,
                       {{"N", sequences}, {"HV", heads}, {"K", args.q.shape[3]}, {"V", values}},
                       {args.final_state.dtype});
  check_gradient(check, "dq", d.dq, args.q);
  check_gradient(check, "dk", d.dk, args.k);
  check_gradient(check, "dv", d.dv, args.v);
  check_gradient(check, (std::string("d") + traits_of(args.op).gate_name).c_str(), d.dg, args.g);
  check_gradient(check, "dbeta", d.dbeta, args.beta);
  check_gradient(check, "dinitial_state", d.dinitial_state, args.initial_state);
  check_gradient(check, "dA_log", d.dA_log, args.A_log);
  check_gradient(check, "ddt_bias", d.ddt_bias, args.dt_bias);
}

void check_summaries(const RecurrenceArgs& args, const Output& summaries, bool backward) {
  const Checker check(traits_of(args.op).name);
  const Input& listed = backward ? args.resumed_sequences : args.unfinished_sequences;
  check_needs(check, {"summaries", true},
              {backward ? "resumed_sequences" : "unfinished_sequences", static_cast<bool>(listed)},
              "that lists the sequences to summarize.");
  const bool oja = args.op == Recurrence::kGatedOjaRule;
  const int64_t y = (oja ? args.k : args.v).shape[3], x = (oja ? args.v : args.k).shape[3];
  const Axis rows = backward ? Axis{"Y", y} : Axis{"Y+X", y + x};
  check.output("summaries", summaries, {{"n", listed.shape[0]}, {"HV", args.v.shape[2]}, rows, {"X", x}},
               {DType::kFp32});
}

}  // namespace fla_verify::gpu
