// Checks a call of path_attn, lays out its workspace and orders its kernels.
#include "gpu/path_attn/path_attn.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "gpu/core/check.h"
#include "gpu/path_attn/problem.cuh"

namespace fla_verify::gpu {
namespace {

using path_attention::kBlock;
using path_attention::Problem;

// A call is cut into passes over some of its heads and sequences, which reuse one workspace of about this
// size. A pass still gets enough blocks of keys to fill the GPU.
constexpr size_t kPassBytes = size_t{1} << 30;
constexpr int64_t kFewestPassBlocks = 1024;
constexpr int kModestGroup = 4;  // with more queries for each key, half as many blocks already take gigabytes

enum class Direction { kForward, kBackward };

size_t lay_out(Problem& p, Direction direction, const Workspace& workspace) {
  Arena arena(workspace);
  const int64_t keys = int64_t{p.heads} * p.slots, queries = keys * p.group,
                nodes = p.levels > 0 ? 2 * keys : 0;
  const int head = p.tiles, transform = p.tiles * p.tiles, fine = sizeof(float),
            plain = element_bytes(p.q.dtype);
  const auto squares = [&](int64_t entries, int width, int element) {
    return path_attention::TileArray{arena.take<char>(entries * width * kBlock * kBlock * element), width};
  };
  const auto sums = [&](int64_t entries, int width) {
    return path_attention::SumsArray{arena.take<path_attention::Sums>(entries * width), width};
  };

  for (auto* array : {&p.keys, &p.values, &p.w_tiles, &p.u_tiles}) *array = squares(keys, head, plain);
  p.c_tiles = squares(keys, 1, plain);
  p.transforms = squares(nodes, transform, fine);
  p.carried_keys = squares(keys * p.key_copies(), head, plain);
  p.gates = arena.take<path_attention::GateTerms>(queries);
  if (direction == Direction::kForward) {
    if (path_attention::has_gate_factor(plain, p.tiles))
      p.factored_gates = arena.take<path_attention::FactoredGates>(queries);
    return arena.bytes();
  }

  p.d_outputs = squares(queries, head, plain);
  p.query_terms = arena.take<path_attention::QueryTerms>(queries);
  p.d_gate_sums = arena.take<float>(queries * kBlock);
  p.d_queries = sums(queries, head);
  for (auto* array : {&p.d_carried_keys, &p.d_values}) *array = sums(keys, head);
  p.d_transforms = squares(nodes, transform, fine);
  if (p.q.dtype == DType::kFp16) p.largest = arena.take<path_attention::LargestRows>(keys);

  // The levels are done with their arrays before the own blocks start on theirs.
  const Arena common = arena;
  p.level_queries = squares(queries * p.levels / 2, head, plain);
  p.d_passed_queries = squares(queries * std::max(p.levels - 1, 0) / 2, head, plain);
  p.d_passed_keys = squares(keys * p.key_copies(), head, plain);
  p.d_transform_shares = sums(keys, transform);
  const size_t with_levels = arena.bytes();
  arena = common;
  for (auto* array : {&p.d_keys, &p.d_w, &p.d_u}) *array = sums(keys, head);
  p.d_c = arena.take<path_attention::LowerSums>(keys);
  return std::max(with_levels, arena.bytes());
}

class Passes {
 public:
  Passes(const PathAttnArgs& args, const PathAttnGradients& d, Direction direction) : direction_(direction) {
    const double scale = args.scale ? *args.scale : 1 / std::sqrt(static_cast<double>(args.q.shape[3]));
    const Sequences sequences(args.cu_seqlens, args.q.shape[0], args.q.shape[1]);
    const int blocks = ceil_div(sequences.tokens, kBlock);
    whole_ = {.q = args.q,
              .k = args.k,
              .v = args.v,
              .w = args.w,
              .beta = args.beta,
              .g = args.g,
              .o = args.o,
              .lse = args.lse,
              .k_cache = direction == Direction::kForward ? args.k_cache : Output{},
              .d_o = d.d_o,
              .dlse = d.dlse,
              .dq = d.dq,
              .dk = d.dk,
              .dv = d.dv,
              .dw = d.dw,
              .dbeta = d.dbeta,
              .dg = d.dg,
              .sequences = sequences,
              .heads = static_cast<int>(args.k.shape[2]),
              .group = static_cast<int>(args.q.shape[2] / std::max<int64_t>(args.k.shape[2], 1)),
              .tiles = static_cast<int>(ceil_div(std::max(args.q.shape[3], args.v.shape[3]), kTileWidth)),
              .levels = static_cast<int>(std::bit_width(static_cast<unsigned>(std::max(blocks, 1) - 1))),
              .scale = static_cast<float>(scale),
              .logit_scale = static_cast<float>(scale * std::numbers::log2e)};
    if (has_device()) {
      const size_t bytes =
          direction == Direction::kForward ? forward_shared_bytes(whole_) : backward_shared_bytes(whole_);
      Checker("path_attn").fits_device(bytes, "use a 16-bit type, or a smaller head size.");
    }
    if (empty()) return;

    Problem one_block = whole_;
    one_block.heads = one_block.slots = 1;
    const int64_t fewest = whole_.group <= kModestGroup ? kFewestPassBlocks : kFewestPassBlocks / 2;
    const int64_t budget = std::max<int64_t>(kPassBytes / lay_out(one_block, direction, {}), fewest);
    sequences_ =
        even_share(sequences.count, sequences.packed() ? std::max<int64_t>(budget, blocks) : budget / blocks);
    heads_ = even_share(whole_.heads, budget / pass(0, 0).slots);
  }

  const Sequences& sequences() const { return whole_.sequences; }

  size_t workspace_bytes() const {
    if (empty()) return 0;
    Problem largest = pass(0, 0);
    return lay_out(largest, direction_, {});
  }

  template <class Run>
  void for_each(const Workspace& workspace, Run run) const {
    Checker("path_attn").workspace("workspace", workspace, workspace_bytes());
    for (int sequence = 0; !empty() && sequence < whole_.sequences.count; sequence += sequences_) {
      for (int head = 0; head < whole_.heads; head += heads_) {
        Problem p = pass(sequence, head);
        lay_out(p, direction_, workspace);
        run(p);
      }
    }
  }

 private:
  bool empty() const {
    return whole_.sequences.count == 0 || whole_.sequences.tokens == 0 || whole_.group == 0;
  }

  // The size of the fewest equal parts of at most `limit`, or 1.
  static int even_share(int64_t count, int64_t limit) {
    return static_cast<int>(ceil_div(count, ceil_div(count, std::max<int64_t>(limit, 1))));
  }

  Problem pass(int sequence, int head) const {
    Problem p = whole_;
    Sequences& own = p.sequences;
    own.count = std::min(sequences_, own.count - sequence);
    if (own.packed()) {
      own.offsets = static_cast<const char*>(own.offsets) +
                    sequence * own.offset_stride * element_bytes(own.offset_type);
    }
    p.heads = std::min(heads_, p.heads - head);
    p.slots = static_cast<int>(own.chunk_slots(kBlock));
    const auto advance = [&](GlobalTensor* tensor, int64_t heads) {
      const int64_t batch = own.packed() ? 0 : sequence;
      tensor->data +=
          (batch * tensor->strides[0] + heads * tensor->strides[2]) * element_bytes(tensor->dtype);
    };
    for (auto* tensor : {&p.k, &p.v, &p.w, &p.beta, &p.k_cache, &p.dk, &p.dv, &p.dw, &p.dbeta})
      advance(tensor, head);
    for (auto* tensor : {&p.q, &p.g, &p.o, &p.lse, &p.d_o, &p.dlse, &p.dq, &p.dg})
      advance(tensor, int64_t{head} * p.group);
    return p;
  }

  Direction direction_;
  Problem whole_;
  int sequences_ = 1, heads_ = 1;  // in one pass
};

}  // namespace

void check(const PathAttnArgs& args) {
  const Checker check("path_attn");
  check.input("q", args.q, {{"B"}, {"T"}, {"HQ"}, {"K"}}, kFloatTypes);
  const Axis b{"B", args.q.shape[0]}, t{"T", args.q.shape[1]}, hq{"HQ", args.q.shape[2]},
      k{"K", args.q.shape[3]};
  check.input("k", args.k, {b, t, {"H"}, k}, {args.q.dtype});
  const Axis h{"H", args.k.shape[2]};
  check.head_groups(hq, h);
  check.input("v", args.v, {b, t, h, {"V"}}, {args.q.dtype});
  const Axis v{"V", args.v.shape[3]};
  check.input("w", args.w, {b, t, h, k}, {DType::kFp32});
  check.input("beta", args.beta, {b, t, h}, kFloatTypes);
  check.optional_input("g", args.g, {b, t, hq}, kFloatTypes);
  check.output("o", args.o, {b, t, hq, v}, {args.q.dtype});
  check.optional_output("lse", args.lse, {b, t, hq}, {DType::kFp32});
  check.optional_output("k_cache", args.k_cache, {b, t, h, k}, {args.q.dtype});
  check.sequences(args.cu_seqlens, b.size, t.size);
  check.head_size(k, 2 * kTileWidth);
  check.head_size(v, 2 * kTileWidth);
}

void check(const PathAttnArgs& args, const PathAttnGradients& gradients) {
  check(args);
  const Checker check("path_attn");
  const Axis b{"B", args.q.shape[0]}, t{"T", args.q.shape[1]}, hq{"HQ", args.q.shape[2]},
      k{"K", args.q.shape[3]};
  const Axis h{"H", args.k.shape[2]}, v{"V", args.v.shape[3]};
  check.input("lse", args.lse, {b, t, hq}, {DType::kFp32});
  check.optional_input("do", gradients.d_o, {b, t, hq, v}, {args.q.dtype});
  check.optional_input("dlse", gradients.dlse, {b, t, hq}, {DType::kFp32});
  check.optional_output("dq", gradients.dq, {b, t, hq, k}, {args.q.dtype});
  check.optional_output("dk", gradients.dk, {b, t, h, k}, {args.q.dtype});
  check.optional_output("dv", gradients.dv, {b, t, h, v}, {args.q.dtype});
  check.optional_output("dw", gradients.dw, {b, t, h, k}, {DType::kFp32});
  check.optional_output("dbeta", gradients.dbeta, {b, t, h}, {args.beta.dtype});
  if (gradients.dg && !args.g)
    check.invalid("dg is given.", "the call has no g.", "pass g too, or leave dg out.");
  check.optional_output("dg", gradients.dg, {b, t, hq}, {args.g.dtype});
}

size_t workspace_bytes(const PathAttnArgs& args) {
  check(args);
  return Passes(args, {}, Direction::kForward).workspace_bytes();
}

size_t backward_workspace_bytes(const PathAttnArgs& args) {
  check(args);
  return Passes(args, {}, Direction::kBackward).workspace_bytes();
}

void path_attn(const PathAttnArgs& args, const Workspace& workspace, Stream stream) {
  check(args);
  const Passes passes(args, {}, Direction::kForward);
  passes.for_each(workspace, [&](const Problem& p) {
    sum_gates(p, stream);
    prepare_keys(p, stream);
    attend(p, stream);
  });
  zero_unowned_tokens(passes.sequences(), {args.o, args.lse, args.k_cache}, stream);
}

void path_attn_backward(const PathAttnArgs& args, const PathAttnGradients& gradients,
                        const Workspace& workspace, Stream stream) {
  check(args, gradients);
  const Passes passes(args, gradients, Direction::kBackward);
  passes.for_each(workspace, [&](const Problem& p) {
    sum_gates(p, stream);
    prepare_keys(p, stream);
    find_largest_rows(p, stream);
    prepare_queries(p, stream);
    query_gradients(p, stream);
    key_gradients(p, stream);
    transform_gradients(p, stream);
    own_block_gradients(p, stream);
    factor_gradients(p, stream);
    gate_gradients(p, stream);
  });
  const auto& d = gradients;
  zero_unowned_tokens(passes.sequences(), {d.dq, d.dk, d.dv, d.dw, d.dbeta, d.dg}, stream);
}

}  // namespace fla_verify::gpu
