// Checks a call of path_fwd_stage and picks its kernel.
#include "gpu/path/stage.h"

#include <cmath>
#include <numbers>

#include "gpu/core/check.h"
#include "gpu/path/stage.cuh"

namespace fla_verify::gpu {
namespace {

bool suits_tensor_cores(const PathStageArgs& args) {
  return args.k.dtype != DType::kFp32 && args.v.dtype == args.k.dtype && args.w2.dtype == args.w1.dtype &&
         (args.w1.dtype == args.k.dtype || args.w1.dtype == DType::kFp16);
}

}  // namespace

void check(const PathStageArgs& args) {
  const Checker check("path_fwd_stage");
  check.input("q", args.q, {{"B"}, {"T"}, {"HQ"}, {"K"}}, kFloatTypes);
  const Axis batch{"B", args.q.shape[0]}, tokens{"T", args.q.shape[1]};
  const Axis query_heads{"HQ", args.q.shape[2]}, key_size{"K", args.q.shape[3]};
  check.input("k", args.k, {batch, tokens, {"H"}, key_size}, kFloatTypes);
  const Axis heads{"H", args.k.shape[2]};
  check.head_groups(query_heads, heads);
  check.input("v", args.v, {batch, tokens, heads, {"V"}}, kFloatTypes);
  const Axis value_size{"V", args.v.shape[3]};
  check.input("w1", args.w1, {batch, tokens, heads, key_size}, kFloatTypes);
  check.input("w2", args.w2, {batch, tokens, heads, key_size}, kFloatTypes);
  check.input("o", args.o, {batch, tokens, query_heads, value_size}, {DType::kFp32});
  check.input("L", args.L, {batch, tokens, query_heads}, {DType::kFp32});
  check.input("M", args.M, {batch, tokens, query_heads}, {DType::kFp32});
  check.optional_input("g_cumsum", args.g_cumsum, {batch, tokens, query_heads}, kFloatTypes);
  check.output("o_new", args.o_new, {batch, tokens, query_heads, value_size}, {args.v.dtype});
  check.output("L_new", args.L_new, {batch, tokens, query_heads}, {DType::kFp32});
  check.sequences(args.cu_seqlens, batch.size, tokens.size);
  check.head_size(key_size, path_stage::kMaxHeadSize);
  check.head_size(value_size, path_stage::kMaxHeadSize);
  if (args.block_size != 32 && args.block_size != 64) {
    check.unsupported("block_size is " + std::to_string(args.block_size) + ".",
                      "the kernel is built for two block sizes.",
                      "prepare w1 and w2 in blocks of 32 or 64 tokens.");
  }
  check.fits_device();
}

void path_fwd_stage(const PathStageArgs& args, Stream stream) {
  check(args);
  const double scale = args.scale ? *args.scale : 1 / std::sqrt(static_cast<double>(args.q.shape[3]));
  const path_stage::StageParams params{args.q,
                                       args.k,
                                       args.v,
                                       args.w1,
                                       args.w2,
                                       args.o,
                                       args.L,
                                       args.M,
                                       args.g_cumsum,
                                       args.o_new,
                                       args.L_new,
                                       {args.cu_seqlens, args.q.shape[0], args.q.shape[1]},
                                       static_cast<int>(args.q.shape[2] / args.k.shape[2]),
                                       args.block_size,
                                       static_cast<float>(scale * std::numbers::log2e)};
  if (suits_tensor_cores(args)) {
    path_stage::launch_tensor_stage(params, stream);
  } else {
    path_stage::launch_plain_stage(params, stream);
  }
  zero_unowned_tokens(params.sequences, {args.o_new, args.L_new}, stream);
}

}  // namespace fla_verify::gpu
