// PaTH's decode step, in two kernels. The first updates 128 cached tokens of one key head, and attends to
// them for each query head of its group. The second joins those pieces, latest first, adding up the gates
// between.
//
// Ownership in the first kernel: a team of 8 or 16 lanes shares a token, 8 channels each, and has 4 or 8
// tokens in registers. Query heads are taken 8 at a time, with a warp for each one's softmax. The caches are
// read once.
//
// All arithmetic is fp32, but for the sum of gates over pieces, which is fp64.
#include "gpu/path_attn/decode.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <utility>

#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/path_attn/channels.cuh"

namespace fla_verify::gpu {
namespace {

using path_attention::Channels;
using path_attention::kChannels;
using path_attention::load_several;
using path_attention::stage_row;

constexpr int kMaxWidth = 128;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPieceTokens = 128;
constexpr int kLaneTokens = kPieceTokens / kWarpSize;

// A softmax in base 2, whose logits count the gates up to the piece's end.
struct Piece {
  float sum[kMaxWidth];
  float maximum, total, gates;
};

struct DecodeParams {
  GlobalTensor q, k, v, w, beta, g, k_cache, v_cache, g_cache, o, lse, lengths;
  int length, capacity, group, pieces_per_head;
  float logit_scale;
  Piece* pieces;

  // The cached tokens and the new one; none for padding.
  FLA_DEVICE int tokens(int batch) const {
    if (!lengths.present()) return length + 1;
    const int64_t cached = load_index(lengths.data, lengths.dtype, batch * lengths.strides[0]);
    return cached < 0 || cached >= capacity ? 0 : static_cast<int>(cached) + 1;
  }

  FLA_DEVICE Piece* pieces_of(int batch, int query_head) const {
    return pieces + (int64_t{batch} * q.rows + query_head) * pieces_per_head;
  }
};

template <int kWidth>
struct alignas(16) DecodeShared {
  float w[kWidth], k[kWidth], v[kWidth];
  float q[kWarps][kWidth];
  float logits[kWarps][kPieceTokens];
  float sums[kWarps][kWarps][kWidth];  // by head, then by the warp that added them up
};

template <int kWidth>
class PieceStep {
 public:
  FLA_DEVICE PieceStep(const DecodeParams& p, int batch, int piece)
      : p_(p),
        piece_(piece),
        step_{batch, 0, 1},
        tokens_(TokenRange{batch, 0, p.tokens(batch)}.part(piece * kPieceTokens, kPieceTokens)),
        newest_(p.tokens(batch) - 1 - tokens_.begin) {}

  FLA_DEVICE bool idle() const { return tokens_.length == 0; }

  FLA_DEVICE void update_caches(int head) {
    const GlobalMatrix k_cache = p_.k_cache.tokens(tokens_, head), v_cache = p_.v_cache.tokens(tokens_, head);
    prefetch_piece(k_cache);
    prefetch_piece(v_cache);
    const float beta = p_.beta.tokens(step_, head).load(0);
    if (warp_index() < 3) {
      const int which = warp_index();
      stage_row(which == 0   ? shared().w
                : which == 1 ? shared().k
                             : shared().v,
                (which == 0   ? p_.w
                 : which == 1 ? p_.k
                              : p_.v)
                    .tokens(step_, head));
    }
    load_cached(keys_, k_cache);
    load_cached(values_, v_cache);
    sync_block();
    const Row w = Row::from(shared().w);
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) {
      keys_[i].add(-beta * keys_[i].dot(w), w);
      if (token(i) != newest_) continue;
      keys_[i] = Row::from(shared().k);
      values_[i] = Row::from(shared().v);
    }
    if (thread_index() < kWidth) v_cache.store(newest_, thread_index(), shared().v[thread_index()]);
    store_keys(k_cache);
  }

  // For up to kWarps query heads.
  FLA_DEVICE void attend(int first_head, int heads) {
    const int own = warp_index();
    float gates[kLaneTokens] = {};
    if (own < heads) {
      stage_row(shared().q[own], p_.q.tokens(step_, first_head + own));
      append_and_load_gates(gates, first_head + own);
    }
    sync_block();
    for (int head = 0; head < heads; ++head) find_dots(head);
    sync_block();
    if (own < heads) weigh(shared().logits[own], gates, piece(first_head + own));
    sync_block();
    for (int head = 0; head < heads; ++head) mix(head);
    sync_block();
    for (int channel = lane_index(); channel < kWidth && own < heads; channel += kWarpSize) {
      float sum = 0.0F;
      for (const auto& share : shared().sums[own]) sum += share[channel];
      piece(first_head + own).sum[channel] = sum;
    }
  }

 private:
  static constexpr int kTokenLanes = kWidth / kChannels;
  static constexpr int kTeams = kThreads / kTokenLanes;
  static constexpr int kTeamTokens = kPieceTokens / kTeams;
  using Row = Channels<kTokenLanes>;

  static FLA_DEVICE auto& shared() { return shared_memory<DecodeShared<kWidth>>(); }
  static FLA_DEVICE int token(int i) { return i * kTeams + thread_index() / kTokenLanes; }
  static FLA_DEVICE int latest_of_lane() { return kPieceTokens - 1 - kLaneTokens * lane_index(); }
  FLA_DEVICE Piece& piece(int query_head) const { return p_.pieces_of(step_.batch, query_head)[piece_]; }

  static FLA_DEVICE void prefetch_piece(const GlobalMatrix& cache) {
    const int row = thread_index() / 2, column = thread_index() % 2 * (kMaxWidth / 2);
    if (cache.contains(row, column))
      prefetch(cache.data + cache.offset(row, column) * element_bytes(cache.dtype));
  }

  FLA_DEVICE void load_cached(Row (&rows)[kTeamTokens], GlobalMatrix cache) const {
    cache.rows = min(cache.rows, newest_);
    if (!Row::in_vectors(cache)) {
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) rows[i] = Row::gather(cache, token(i));
      return;
    }
    with_type(cache.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) rows[i].template load<T>(cache, token(i));
    });
  }

  FLA_DEVICE void store_keys(const GlobalMatrix& cache) const {
    if (!Row::in_vectors(cache)) {
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) Row::scatter(cache, token(i), keys_[i]);
      return;
    }
    with_type(cache.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) keys_[i].template store<T>(cache, token(i));
    });
  }

  // Lanes run backwards in time, so that gates are only ever added.
  FLA_DEVICE void append_and_load_gates(float (&gates)[kLaneTokens], int query_head) const {
    const GlobalMatrix g_cache = p_.g_cache.tokens(tokens_, query_head);
    if (newest_ / kLaneTokens == latest_of_lane() / kLaneTokens)
      g_cache.store(newest_, 0, p_.g.tokens(step_, query_head).load(0));
    load_several(gates, g_cache, [](int i) { return std::pair{latest_of_lane() - i, 0}; });
  }

  FLA_DEVICE void find_dots(int head) const {
    const Row q = Row::from(shared().q[head]);
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) {
      const float dot = keys_[i].dot(q);
      if (Row::first() == 0) shared().logits[head][token(i)] = dot;
    }
  }

  FLA_DEVICE void mix(int head) const {
    Row sum = {};
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) sum.add(shared().logits[head][token(i)], values_[i]);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
#pragma unroll
      for (int mask = kTokenLanes; mask < kWarpSize; mask *= 2) sum.x[i] += shuffle_xor(sum.x[i], mask);
    }
    if (lane_index() < kTokenLanes)
      sum.template store<float>(dense_matrix(shared().sums[head][warp_index()], 1, kWidth, kWidth), 0);
  }

  // One warp turns dots into weights.
  FLA_DEVICE void weigh(float* dots, const float (&own_gates)[kLaneTokens], Piece& piece) const {
    const int latest = latest_of_lane();
    float logits[kLaneTokens], gates = 0.0F;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      logits[i] = dots[latest - i] + gates;
      gates += own_gates[i];
    }
    const float through = warp_prefix_sum(gates), previous = shuffle_up(through, 1);
    float maximum = -INFINITY, total = 0.0F;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      logits[i] = latest - i < tokens_.length
                      ? (logits[i] + (lane_index() > 0 ? previous : 0.0F)) * p_.logit_scale
                      : -INFINITY;
      maximum = fmaxf(maximum, logits[i]);
    }
    maximum = warp_max(maximum);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      dots[latest - i] = exp2f(logits[i] - maximum);
      total += dots[latest - i];
    }
    total = warp_sum(total);
    if (lane_index() + 1 < kWarpSize) return;
    piece.maximum = maximum;
    piece.total = total;
    piece.gates = through * p_.logit_scale;
  }

  const DecodeParams& p_;
  const int piece_;
  const TokenRange step_, tokens_;
  const int newest_;  // the new token, counted from the piece's start
  Row keys_[kTeamTokens], values_[kTeamTokens];
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMaxWidth / kWidth)
    piece_kernel(const __grid_constant__ DecodeParams p) {
  const int head = block_index() % p.k.rows, rest = block_index() / p.k.rows;
  PieceStep<kWidth> step(p, rest / p.pieces_per_head, rest % p.pieces_per_head);
  if (step.idle()) return;
  step.update_caches(head);
#pragma unroll 1
  for (int member = 0; member < p.group; member += kWarps)
    step.attend(head * p.group + member, min(int{kWarps}, p.group - member));
}

// A thread has one channel. Every warp weighs 32 pieces at a time, a lane each.
__global__ void __launch_bounds__(kMaxWidth) join_pieces_kernel(const __grid_constant__ DecodeParams p) {
  const int batch = block_index() / p.q.rows, head = block_index() % p.q.rows;
  const int count = ceil_div(p.tokens(batch), kPieceTokens), channel = min(thread_index(), p.o.columns - 1);
  const Piece* pieces = p.pieces_of(batch, head);
  float sum = 0.0F, total = 0.0F, maximum = -INFINITY;
  double later_gates = 0;
  for (int latest = count - 1; latest >= 0; latest -= kWarpSize) {
    const Piece& own = pieces[max(latest - lane_index(), 0)];
    const float through = warp_prefix_sum(own.gates), previous = shuffle_up(through, 1);
    const auto gated = static_cast<float>(own.maximum + (later_gates + (lane_index() > 0 ? previous : 0.0F)));
    const float top = lane_index() <= latest ? gated : -INFINITY;
    const float raised = fmaxf(maximum, warp_max(top)), keep = exp2f(maximum - raised),
                weight = exp2f(top - raised);
    total = total * keep + warp_sum(own.total * weight);
    sum *= keep;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) sum += pieces[max(latest - i, 0)].sum[channel] * shuffle(weight, i);
    maximum = raised;
    later_gates += shuffle(through, kWarpSize - 1);
  }
  const TokenRange step{batch, 0, 1};
  p.o.tokens(step, head).store(0, thread_index(), count > 0 ? sum / total : 0.0F);
  p.lse.tokens(step, head).store(0, thread_index(), count > 0 ? (maximum + log2f(total)) * kLn2 : 0.0F);
}

}  // namespace

void check(const PathDecodeArgs& args) {
  const Checker check("path_attn_decode");
  check.input("q", args.q, {{"B"}, {"T", 1}, {"HQ"}, {"K"}}, kFloatTypes);
  const Axis b{"B", args.q.shape[0]}, one{"T", 1}, hq{"HQ", args.q.shape[2]}, k{"K", args.q.shape[3]};
  check.input("k", args.k, {b, one, {"H"}, k}, kFloatTypes);
  const Axis h{"H", args.k.shape[2]};
  check.head_groups(hq, h);
  check.input("v", args.v, {b, one, h, {"V"}}, kFloatTypes);
  const Axis v{"V", args.v.shape[3]};
  check.input("w", args.w, {b, one, h, k}, kFloatTypes);
  check.input("beta", args.beta, {b, one, h}, kFloatTypes);
  check.optional_input("g", args.g, {b, one, hq}, kFloatTypes);
  check.output("k_cache", args.k_cache, {b, {"S"}, h, k}, kFloatTypes);
  const Axis s{"S", args.k_cache.shape[1]};
  check.output("v_cache", args.v_cache, {b, s, h, v}, kFloatTypes);
  check.optional_output("g_cache", args.g_cache, {b, s, hq}, kFloatTypes);
  if (static_cast<bool>(args.g) != static_cast<bool>(args.g_cache)) {
    check.invalid("Only one of g and g_cache is given.", "a token's gate acts on every later step too.",
                  "pass both, or neither.");
  }
  check.output("o", args.o, {b, one, hq, v}, kFloatTypes);
  check.optional_output("lse", args.lse, {b, one, hq}, {DType::kFp32});
  check.optional_input("lengths", args.lengths, {b}, kIndexTypes);
  if (!args.lengths && (args.length < 0 || args.length >= s.size)) {
    check.invalid("length is " + std::to_string(args.length) + ", and the caches hold " +
                      std::to_string(s.size) + " tokens.",
                  "the new token goes after the `length` cached ones.",
                  "pass caches with room for length + 1 tokens.");
  }
  check.head_size(k, kMaxWidth);
  check.head_size(v, kMaxWidth);
  check.fits_device();
}

size_t workspace_bytes(const PathDecodeArgs& args) {
  check(args);
  return sizeof(Piece) * args.q.shape[0] * args.q.shape[2] * ceil_div(args.k_cache.shape[1], kPieceTokens);
}

void path_attn_decode(const PathDecodeArgs& args, const Workspace& workspace, Stream stream) {
  Checker("path_attn_decode").workspace("workspace", workspace, workspace_bytes(args));
  const int64_t batch = args.q.shape[0], query_heads = args.q.shape[2], heads = args.k.shape[2],
                capacity = args.k_cache.shape[1];
  if (batch * query_heads == 0) return;
  const double scale = args.scale ? *args.scale : 1 / std::sqrt(static_cast<double>(args.q.shape[3]));
  const DecodeParams params{
      args.q,
      args.k,
      args.v,
      args.w,
      args.beta,
      args.g,
      args.k_cache,
      args.v_cache,
      args.g_cache,
      args.o,
      args.lse,
      args.lengths,
      static_cast<int>(args.length),
      static_cast<int>(capacity),
      static_cast<int>(query_heads / heads),
      static_cast<int>(ceil_div(args.lengths ? capacity : args.length + 1, kPieceTokens)),
      static_cast<float>(scale * std::numbers::log2e),
      static_cast<Piece*>(workspace.data)};
  const int64_t blocks = batch * params.pieces_per_head * heads;
  if (std::max(args.q.shape[3], args.v.shape[3]) <= kMaxWidth / 2) {
    launch(piece_kernel<kMaxWidth / 2>, {blocks, kThreads, sizeof(DecodeShared<kMaxWidth / 2>)}, stream,
           params);
  } else {
    launch(piece_kernel<kMaxWidth>, {blocks, kThreads, sizeof(DecodeShared<kMaxWidth>)}, stream, params);
  }
  launch(join_pieces_kernel, {batch * query_heads, kMaxWidth}, stream, params);
}

}  // namespace fla_verify::gpu
