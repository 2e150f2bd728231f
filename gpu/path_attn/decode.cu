// PaTH's decode step, in two kernels. The first updates 128 cached tokens of one key head, and attends to
// them for each query head of its group. The second joins those pieces, latest first, adding up the gates
// between.
//
// Ownership in the first kernel: 16 lanes share a token, 8 channels each, and a thread has 8 tokens in
// registers. The caches are read once. All arithmetic is fp32, but for the sum of gates over pieces, which is
// fp64.
#include "gpu/path_attn/decode.h"

#include <cmath>
#include <numbers>
#include <string>

#include "gpu/core/check.h"
#include "gpu/core/runtime.h"
#include "gpu/device/global.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kWidth = 128;
constexpr int kChannels = 8;
constexpr int kTokenLanes = kWidth / kChannels;
constexpr int kThreads = 256;
constexpr int kTeams = kThreads / kTokenLanes;
constexpr int kPieceTokens = 128;
constexpr int kTeamTokens = kPieceTokens / kTeams;
constexpr int kLaneTokens = kPieceTokens / kWarpSize;

// A softmax in base 2, whose logits count the gates up to the piece's end.
struct Piece {
  float sum[kWidth];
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

struct DecodeShared {
  float sums[kThreads / kWarpSize][kWidth];
  float logits[kPieceTokens];
};

// A lane's part of one token.
struct Channels {
  float x[kChannels];

  static FLA_DEVICE int first() { return thread_index() % kTokenLanes * kChannels; }

  template <class T>
  static FLA_DEVICE bool is_one_vector(const GlobalMatrix& matrix) {
    return matrix.dtype == kDTypeOf<T> && matrix.vectorized && matrix.columns % kChannels == 0;
  }

  template <class T>
  FLA_DEVICE void load(const GlobalMatrix& source, int row) {
    if (!is_one_vector<T>(source)) {
      *this = gather(source, row);
      return;
    }
    uint4 vectors[sizeof(T) / 2] = {};
    const T* data = reinterpret_cast<const T*>(source.data) + source.offset(row, first());
#pragma unroll
    for (int i = 0; i < int{sizeof(T)} / 2; ++i) {
      if (source.contains(row, first())) vectors[i] = as_vector<uint4>(data + 4 * i);
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x[i] = to_float(reinterpret_cast<const T*>(vectors)[i]);
  }

  template <class T>
  FLA_DEVICE void store(const GlobalMatrix& target, int row) const {
    if (!is_one_vector<T>(target)) return scatter(target, row, *this);
    if (!target.contains(row, first())) return;
    uint4 vectors[sizeof(T) / 2];
    T* data = reinterpret_cast<T*>(target.data) + target.offset(row, first());
#pragma unroll
    for (int i = 0; i < kChannels; ++i) reinterpret_cast<T*>(vectors)[i] = from_float<T>(x[i]);
#pragma unroll
    for (int i = 0; i < int{sizeof(T)} / 2; ++i) as_vector<uint4>(data + 4 * i) = vectors[i];
  }

  static FLA_OUTLINED Channels gather(GlobalMatrix source, int row) {
    Channels channels;
    for (int i = 0; i < kChannels; ++i) channels.x[i] = source.load(row, first() + i);
    return channels;
  }

  static FLA_OUTLINED void scatter(GlobalMatrix target, int row, Channels channels) {
    for (int i = 0; i < kChannels; ++i) target.store(row, first() + i, channels.x[i]);
  }

  FLA_DEVICE float dot(const Channels& other) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum += x[i] * other.x[i];
    return warp_sum<kTokenLanes>(sum);
  }

  FLA_DEVICE void add(float factor, const Channels& other) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x[i] += factor * other.x[i];
  }
};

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
    load_cached(keys_, k_cache);
    load_cached(values_, v_cache);
    const Channels w = Channels::gather(p_.w.tokens(step_, head), 0);
    const float beta = p_.beta.tokens(step_, head).load(0);
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) {
      keys_[i].add(-beta * keys_[i].dot(w), w);
      if (token(i) != newest_) continue;
      keys_[i] = Channels::gather(p_.k.tokens(step_, head), 0);
      values_[i] = Channels::gather(p_.v.tokens(step_, head), 0);
      Channels::scatter(v_cache, newest_, values_[i]);
    }
    with_type(k_cache.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) keys_[i].store<decltype(type)>(k_cache, token(i));
    });
  }

  FLA_DEVICE void attend(int query_head) {
    auto& shared = shared_memory<DecodeShared>();
    Piece& piece = p_.pieces_of(step_.batch, query_head)[piece_];
    const Channels q = Channels::gather(p_.q.tokens(step_, query_head), 0);
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) {
      const float dot = keys_[i].dot(q);
      if (Channels::first() == 0) shared.logits[token(i)] = dot;
    }
    sync_block();
    if (warp_index() == 0) weigh(shared.logits, query_head, piece);
    sync_block();
    Channels sum = {};
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) sum.add(shared.logits[token(i)], values_[i]);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float both = sum.x[i] + shuffle_xor(sum.x[i], kTokenLanes);
      if (lane_index() < kTokenLanes) shared.sums[warp_index()][Channels::first() + i] = both;
    }
    sync_block();
    if (thread_index() >= kWidth) return;
    float whole = 0.0F;
    for (const auto& share : shared.sums) whole += share[thread_index()];
    piece.sum[thread_index()] = whole;
  }

 private:
  static FLA_DEVICE int token(int i) { return i * kTeams + thread_index() / kTokenLanes; }

  FLA_DEVICE void load_cached(Channels (&rows)[kTeamTokens], GlobalMatrix cache) const {
    cache.rows = min(cache.rows, newest_);
    with_type(cache.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kTeamTokens; ++i) rows[i].load<decltype(type)>(cache, token(i));
    });
  }

  // One warp turns dots into weights. Lanes run backwards in time, so that gates are only ever added.
  FLA_DEVICE void weigh(float* dots, int query_head, Piece& piece) const {
    const GlobalMatrix g_cache = p_.g_cache.tokens(tokens_, query_head);
    const int latest = kPieceTokens - 1 - kLaneTokens * lane_index();
    float logits[kLaneTokens], gates = 0.0F;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      logits[i] = dots[latest - i] + gates;
      if (latest - i == newest_) g_cache.store(newest_, 0, p_.g.tokens(step_, query_head).load(0));
      gates += g_cache.load(latest - i);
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
  Channels keys_[kTeamTokens], values_[kTeamTokens];
};

__global__ void __launch_bounds__(kThreads) piece_kernel(const __grid_constant__ DecodeParams p) {
  const int head = block_index() % p.k.rows, rest = block_index() / p.k.rows;
  PieceStep step(p, rest / p.pieces_per_head, rest % p.pieces_per_head);
  if (step.idle()) return;
  step.update_caches(head);
#pragma unroll 1
  for (int member = 0; member < p.group; ++member) step.attend(head * p.group + member);
}

__global__ void __launch_bounds__(kWidth) join_pieces_kernel(const __grid_constant__ DecodeParams p) {
  const int batch = block_index() / p.q.rows, head = block_index() % p.q.rows;
  const int count = ceil_div(p.tokens(batch), kPieceTokens);
  const Piece* pieces = p.pieces_of(batch, head);
  float sum = 0.0F, total = 0.0F, maximum = -INFINITY;
  double later_gates = 0;
#pragma unroll 4
  for (int i = count - 1; i >= 0; --i) {
    const auto top = static_cast<float>(pieces[i].maximum + later_gates);
    const float raised = fmaxf(maximum, top), keep = exp2f(maximum - raised), weight = exp2f(top - raised);
    sum = sum * keep + pieces[i].sum[thread_index()] * weight;
    total = total * keep + pieces[i].total * weight;
    maximum = raised;
    later_gates += pieces[i].gates;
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
  check.head_size(k, kWidth);
  check.head_size(v, kWidth);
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
  launch(piece_kernel, {batch * params.pieces_per_head * heads, kThreads, sizeof(DecodeShared)}, stream,
         params);
  launch(join_pieces_kernel, {batch * query_heads, kWidth}, stream, params);
}

}  // namespace fla_verify::gpu
