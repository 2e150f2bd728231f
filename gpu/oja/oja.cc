#include "gpu/oja/oja.h"

#include "gpu/core/check.h"
#include "gpu/oja/kernels.h"

namespace fla_verify::gpu {
namespace {

constexpr const char* kOperator = "gated_oja_rule";
constexpr int kMaxHeadSize = 256;
// A chunk costs the same however few tokens it holds, so below this mean length the recurrent kernel is used.
constexpr int64_t kShortestChunked = 32;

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
  check.output("o", args.o, {batch, tokens, heads, values}, {args.v.dtype});
  check_gate_options(check, args, heads, values);
  check_states(check, args, {"N", check.sequences(args.cu_seqlens, batch.size, tokens.size)}, heads, keys,
               values);
  check.head_size(keys, kMaxHeadSize);
  check.head_size(values, kMaxHeadSize);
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

void check_gradients(const OjaArgs& args, const OjaGradients& d) {
  const Checker check(kOperator);
  if (args.state_indices || (args.initial_state && args.initial_state.data == args.final_state.data &&
                             args.final_state.data != nullptr)) {
    check.invalid("the backward is asked for, but the forward updated its state in place.",
                  "the initial state, which the gradients need, is gone.",
                  "give final_state its own memory, and leave state_indices absent.");
  }
  const auto [batch, tokens, heads, values] = args.v.shape;
  const int64_t sequences = check.sequences(args.cu_seqlens, batch, tokens);
  check.optional_input("do", d.d_o, {{"B", batch}, {"T", tokens}, {"HV", heads}, {"V", values}},
                       {args.o.dtype});
  check.optional_input("dfinal_state", d.dfinal_state,
                       {{"N", sequences}, {"HV", heads}, {"K", args.q.shape[3]}, {"V", values}},
                       {DType::kFp32});
  check_gradient(check, "dq", d.dq, args.q);
  check_gradient(check, "dk", d.dk, args.k);
  check_gradient(check, "dv", d.dv, args.v);
  check_gradient(check, "dgv", d.dgv, args.gv);
  check_gradient(check, "dbeta", d.dbeta, args.beta);
  check_gradient(check, "dinitial_state", d.dinitial_state, args.initial_state);
  check_gradient(check, "dA_log", d.dA_log, args.A_log);
  check_gradient(check, "ddt_bias", d.ddt_bias, args.dt_bias);
}

// Why the chunked kernel cannot serve the call; empty if it can.
std::string obstacle_to_chunks(const OjaArgs& args) {
  if (args.beta.rank == 4) return "beta is per channel.";
  if (args.v.dtype != DType::kFp32 && args.q.dtype == args.v.dtype && args.k.dtype == args.v.dtype) return "";
  return "q, k and v are " + dtype_name(args.q.dtype) + ", " + dtype_name(args.k.dtype) + " and " +
         dtype_name(args.v.dtype) + ".";
}

bool fills_chunks(const OjaArgs& args) {
  const int64_t sequences = args.cu_seqlens ? args.cu_seqlens.shape[0] - 1 : 1;
  return args.q.shape[1] >= kShortestChunked * sequences;
}

}  // namespace

OjaPlan plan(const OjaArgs& args) {
  check_arguments(args);
  const std::string obstacle = obstacle_to_chunks(args);
  if (args.kernel == OjaKernel::kChunk && !obstacle.empty()) {
    Checker(kOperator).unsupported(obstacle,
                                   "the chunked kernel needs one 16-bit type, and one beta for each head.",
                                   "use the recurrent kernel, or let the library choose.");
  }
  const bool chunked = args.kernel == OjaKernel::kAuto ? obstacle.empty() && fills_chunks(args)
                                                       : args.kernel == OjaKernel::kChunk;
  if (chunked) return plan_chunked_oja(args);
  return {.kernel = OjaKernel::kRecurrent, .forward_workspace_bytes = recurrent_oja_workspace_bytes(args)};
}

void gated_oja_rule(const OjaArgs& args, const Workspace& workspace, Stream stream) {
  const OjaPlan chosen = plan(args);
  Checker(kOperator).workspace("workspace", workspace, chosen.forward_workspace_bytes);
  (chosen.kernel == OjaKernel::kChunk ? chunked_oja : recurrent_oja)(args, workspace, stream);
}

void gated_oja_rule_backward(const OjaArgs& args, const OjaGradients& gradients, const Workspace& saved,
                             const Workspace& workspace, Stream stream) {
  const OjaPlan chosen = plan(args);
  check_gradients(args, gradients);
  const Checker check(kOperator);
  check.workspace("saved", saved, chosen.saved_bytes);
  check.workspace("workspace", workspace, chosen.backward_workspace_bytes);
  if (chosen.kernel == OjaKernel::kChunk) {
    chunked_oja_backward(args, gradients, saved, workspace, stream);
  } else {
    check.unsupported("the call is served by the recurrent kernel.", "it has no backward.",
                      "use the chunked kernel.");
  }
}

}  // namespace fla_verify::gpu
