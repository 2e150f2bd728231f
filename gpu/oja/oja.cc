#include "gpu/oja/oja.h"

#include "gpu/core/check.h"
#include "gpu/oja/kernels.h"

namespace fla_verify::gpu {
namespace {

constexpr const char* kOperator = "gated_oja_rule";
constexpr int kMaxHeadSize = 256;

void check_gate_options(const Checker& check, const OjaArgs& args, Axis heads, Axis values) {
  check.optional_input("A_log", args.A_log, {heads}, kFloatTypes);
  check.optional_input("dt_bias", args.dt_bias, {heads, values}, kFloatTypes);
  if (args.A_log && !args.gv) {
    check.invalid("A_log is given without gv.", "it turns the raw gates in gv into log decays.",
                  "pass gv too, or leave A_log absent.");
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

void check_states(const Checker& check, const OjaArgs& args, Axis sequences, Axis heads, Axis keys,
                  Axis values) {
  if (!args.state_indices) {
    check.optional_input("initial_state", args.initial_state, {sequences, heads, keys, values},
                         {DType::kFp32});
    check.optional_output("final_state", args.final_state, {sequences, heads, keys, values}, {DType::kFp32});
    return;
  }
  check.input("state_indices", args.state_indices, {sequences}, kIndexTypes);
  check.input("initial_state", args.initial_state, {{"slots"}, heads, keys, values}, {DType::kFp32});
  check.output("final_state", args.final_state, {{"slots", args.initial_state.shape[0]}, heads, keys, values},
               {DType::kFp32});
  if (args.final_state.data != args.initial_state.data ||
      args.final_state.strides != args.initial_state.strides) {
    check.invalid("state_indices is given, but final_state is not initial_state.",
                  "the indices name slots of one pool, which is updated in place.", "pass the pool as both.");
  }
}

void check_arguments(const OjaArgs& args) {
  const Checker check(kOperator);
  check.input("q", args.q, {{"B"}, {"T"}, {"H"}, {"K"}}, kFloatTypes);
  const Axis batch{"B", args.q.shape[0]}, tokens{"T", args.q.shape[1]};
  const Axis key_heads{"H", args.q.shape[2]}, keys{"K", args.q.shape[3]};
  check.input("k", args.k, {batch, tokens, key_heads, keys}, kFloatTypes);
  check.input("v", args.v, {batch, tokens, {"HV"}, {"V"}}, kFloatTypes);
  const Axis heads{"HV", args.v.shape[2]}, values{"V", args.v.shape[3]};
  check.head_groups(heads, key_heads);
  check.optional_input("gv", args.gv, {batch, tokens, heads, values}, kFloatTypes);
  if (args.beta.rank == 4) {
    check.input("beta", args.beta, {batch, tokens, heads, keys}, kFloatTypes);
  } else {
    check.optional_input("beta", args.beta, {batch, tokens, heads}, kFloatTypes);
  }
  check.output("o", args.o, {batch, tokens, heads, values}, kFloatTypes);
  check_gate_options(check, args, heads, values);
  check_states(check, args, {"N", check.sequences(args.cu_seqlens, batch.size, tokens.size)}, heads, keys,
               values);
  check.head_size(keys, kMaxHeadSize);
  check.head_size(values, kMaxHeadSize);
}

}  // namespace

OjaPlan plan(const OjaArgs& args) {
  check_arguments(args);
  return {.kernel = OjaKernel::kRecurrent, .forward_workspace_bytes = recurrent_oja_workspace_bytes(args)};
}

void gated_oja_rule(const OjaArgs& args, const Workspace& workspace, Stream stream) {
  Checker(kOperator).workspace("workspace", workspace, plan(args).forward_workspace_bytes);
  recurrent_oja(args, workspace, stream);
}

}  // namespace fla_verify::gpu
