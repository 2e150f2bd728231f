#include "tools/cli/bench_rows.h"

#include "reference/core/operator.h"

namespace fla_verify::cli {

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
    };
  }
  std::vector<BenchRow> rows;
  for (const Operator* op : operators())
    rows.push_back({op->name, op->name + " T=256 H=2", op->has_backward});
  return rows;
}

}  // namespace fla_verify::cli
