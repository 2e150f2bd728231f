#include "tools/cli/bench_rows.h"

#include "reference/core/operator.h"
#include "verify/cases/keys.h"
#include "verify/check/suite/obligations.h"
#include "verify/text/lists.h"

namespace fla_verify::cli {
namespace {

// A batch's entries give tokens to their neighbours. One entry loses two short sequences.
std::vector<int64_t> ragged_lengths(int64_t batch, int64_t tokens) {
  if (batch == 1) return {tokens / 128 + 1, tokens - tokens / 128 - 2, 1};
  std::vector<int64_t> lengths(batch, tokens);
  for (int64_t n = 0; n + 1 < batch; n += 2) {
    const int64_t moved = tokens * (n + 1) / (2 * batch) + 1;
    lengths[n] += moved;
    lengths[n + 1] -= moved;
  }
  return lengths;
}

bool has_key(const Case& c, std::string_view key) { return find_key(c.op(), key) != nullptr; }

bool has_gates(const Case& c) {
  const InputSpec* gate = c.op().find_input(Role::gate);
  return has_key(c, "gate") && (gate == nullptr || c.present(gate->name));
}

}  // namespace

// Training passes a gradient through the output alone.
std::vector<BenchRow> bench_rows(bool gpu) {
  if (gpu) {
    return {
        {"based", "based B=8 T=2048 H=16 K=16 V=64", true},
        {"based-long", "based T=16384 H=16 K=16 V=64", true},
        {"kkt", "scaled_dot_kkt B=8 T=8192 H=16 K=128 without=g"},
        {"oja-recurrent", "gated_oja_rule B=8 T=2048 H=16 K=128 V=128", false, "recurrent"},
        {"oja-decode", "gated_oja_rule B=256 T=1 H=16 K=128 V=128", false, "recurrent"},
        {"path-stage", "path_fwd_stage B=4 T=4096 HQ=32 H=8 K=64 V=64 q_dtype=fp32 w_dtype=fp16"},
        {"solve-tril", "solve_tril B=8 T=8192 H=16 C=64 dtype=fp32"},
        {"kkt-solve", "scaled_dot_kkt B=8 T=8192 H=16 K=128 without=g invert=true"},
        {"oja-chunk", "gated_oja_rule B=8 T=2048 H=16 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"oja-chunk-long", "gated_oja_rule T=16384 H=16 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"path-stage-long", "path_fwd_stage T=16384 HQ=16 H=4 K=128 V=128 q_dtype=fp32 w_dtype=fp16"},
        {"path", "path_attn B=4 T=4096 HQ=32 H=8 K=64 V=64", true},
        {"path-long", "path_attn T=16384 HQ=16 H=4 K=128 V=128", true},
        {"gdn", "gated_delta_rule B=8 T=2048 H=16 HV=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"gdn-long", "gated_delta_rule T=16384 H=16 HV=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"gdn-decode", "gated_delta_rule B=256 T=1 H=16 HV=32 K=128 V=128", false, "recurrent"},
        {"kda", "kda B=8 T=2048 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"kda-long", "kda T=16384 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"kda-decode", "kda B=256 T=1 H=32 K=128 V=128", false, "recurrent"},
        {"gla", "gla B=8 T=2048 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"gla-long", "gla T=16384 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"simple-gla", "simple_gla B=8 T=2048 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"simple-gla-long", "simple_gla T=16384 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
        {"delta", "delta_rule B=8 T=2048 H=32 K=128 V=128 without=dfinal_state", true, "chunk"},
    };
  }
  return mapped(operators(), [](const Operator* op) {
    return BenchRow{op->name, case_from(*op, "T=256 H=2").line(), op->has_backward};
  });
}

std::vector<HardCase> hard_cases(const Case& plain) {
  std::vector<HardCase> cases(2, {"", plain});
  const auto note = [](HardCase& hard, const std::string& what) -> Case& {
    hard.inputs += (hard.inputs.empty() ? "" : ", ") + what;
    return hard.c;
  };
  if (has_gates(plain)) {
    note(cases[0], "steep gates").set("gate", "steep");
    note(cases[1], "no decay").set("gate", "none");
  }
  if (has_key(plain, "lengths") && !plain.packed() && plain.size("T") > 2) {
    note(cases[0], "ragged").set_lengths(ragged_lengths(plain.size("B"), plain.size("T")));
  }
  if (has_key(plain, "keys")) note(cases[1], "near-parallel keys").set("keys", "parallel");
  std::erase_if(cases, [&](const HardCase& hard) { return hard.c == plain; });
  return cases;
}

}  // namespace fla_verify::cli
