#include "gpu/path/stage.h"
#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

PathStageArgs stage_args(const Call& call) {
  return {.q = call.tensor("q"),
          .k = call.tensor("k"),
          .v = call.tensor("v"),
          .w1 = call.tensor("w1"),
          .w2 = call.tensor("w2"),
          .o = call.tensor("o"),
          .L = call.tensor("L"),
          .M = call.tensor("M"),
          .g_cumsum = call.tensor("g_cumsum"),
          .cu_seqlens = call.tensor("cu_seqlens"),
          .o_new = call.tensor("o_new"),
          .L_new = call.tensor("L_new"),
          .scale = call.number("scale"),
          .block_size = static_cast<int>(call.number("block_size").value_or(PathStageArgs{}.block_size))};
}

void plan(const Call& call, FlaPlan& /*plan*/) { check(stage_args(call)); }

void forward(const Call& call) { path_fwd_stage(stage_args(call), call.stream()); }

}  // namespace

Binding path_stage_binding() { return {{"path_fwd_stage", "chunk"}, plan, forward, nullptr}; }

}  // namespace fla_verify::gpu::plugin
