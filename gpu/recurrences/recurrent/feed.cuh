// Tokens in fp32 and in shared memory, with their options applied, a batch at a time.
#pragma once

#include "gpu/recurrences/recurrent/steps.cuh"

namespace fla_verify::gpu::recurrent {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kBatch = kWarps;  // tokens

// A kernel names the vectors that it wants, besides x, the decays and beta. Each runs along M's rows or
// columns.
template <int kCount>
struct Wanted {
  Vectors vectors[kCount];
};

// Past the sequence's end a token is zero with a decay of 1, and so changes nothing.
template <int kWidth, int kCount>
struct alignas(16) Token {
  float x[kWidth], decay[kWidth], beta[kWidth];
  float wanted[kCount][kWidth];
};

// A token as it is stored.
template <int kWidth, int kCount>
struct Staged {
  StagedRow<kWidth> x, gate, beta, wanted[kCount];
};

template <int kWidth, int kCount>
struct FeedShared {
  Staged<kWidth, kCount> staged[kBatch];
  Token<kWidth, kCount> tokens[kBatch];
};

// Each warp brings one token of every batch, and fetches it a batch ahead. The shared memory starts with a
// FeedShared or, without take(), with its first member.
template <int kWidth, int kCount>
class Feed {
 public:
  FLA_DEVICE Feed(const Steps& in, const Wanted<kCount>& wanted, const TokenRange& tokens, int head,
                  int first)
      : in_(in),
        wanted_(wanted),
        shared_(shared_memory<FeedShared<kWidth, kCount>>()),
        staged_(shared_.staged[warp_index()]),
        length_(tokens.length),
        head_(head) {
    staged_.x.open(in.x.of(tokens, head));
    staged_.gate.open(in.gate.tokens(tokens, head));
    staged_.beta.open(in.beta.tokens(tokens, head));
#pragma unroll
    for (int n = 0; n < kCount; ++n) staged_.wanted[n].open(wanted.vectors[n].of(tokens, head));
    fetch(first);
  }

  // The batch that was asked for last. Asks for the one that starts at token `next`, if there is one.
  FLA_DEVICE const Token<kWidth, kCount>* take(int next) {
    sync_block();
    bring(shared_.tokens, next);
    sync_block();
    return shared_.tokens;
  }

  // The warp's part of that, with no barriers.
  FLA_DEVICE void bring(Token<kWidth, kCount> (&batch)[kBatch], int next) {
    convert(batch[warp_index()]);
    fetch(next);
  }

 private:
  static constexpr int kQuads = kWidth / (4 * kWarpSize);

  static FLA_DEVICE int column(int quad) { return 4 * (quad * kWarpSize + lane_index()); }

  FLA_DEVICE void fetch(int first) {
    sync_warp();
    const int token = first + warp_index();
    live_ = first >= 0 && token < length_;
    gate_ = {staged_.gate.source(token), in_.gate.dtype,
             live_ && in_.gate.present() && !in_.gate_per_channel};
    beta_ = {staged_.beta.source(token), in_.beta.dtype,
             live_ && in_.beta.present() && !in_.beta_per_channel};
    if (!live_) return;
    staged_.x.fetch(in_.x.tensor, token);
#pragma unroll
    for (int n = 0; n < kCount; ++n) staged_.wanted[n].fetch(wanted_.vectors[n].tensor, token);
    if (in_.gate_per_channel) staged_.gate.fetch(in_.gate, token);
    if (in_.beta_per_channel) staged_.beta.fetch(in_.beta, token);
    commit_copies();
  }

  FLA_DEVICE void convert_vector(float* target, const StagedRow<kWidth>& row, const Vectors& vectors) const {
    Quad quads[kQuads];
    float squares = 0.0F;
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      quads[n] = live_ ? row.quad(column(n), vectors.tensor.dtype) : Quad{};
      squares += quads[n].squares();
    }
    const float factor = vectors.factor(squares);
#pragma unroll
    for (int n = 0; n < kQuads; ++n) write_quad(target + column(n), DType::kFp32, quads[n].times(factor));
  }

  FLA_DEVICE void convert(Token<kWidth, kCount>& token) {
    wait_copies();
    sync_warp();
    convert_vector(token.x, staged_.x, in_.x);
#pragma unroll
    for (int n = 0; n < kCount; ++n) convert_vector(token.wanted[n], staged_.wanted[n], wanted_.vectors[n]);
    const float common_beta = in_.beta_rule(beta_.get(in_.beta.dtype));
#pragma unroll 1
    for (int n = 0; n < kQuads; ++n) {
      Quad beta{{common_beta, common_beta, common_beta, common_beta}};
      if (in_.beta_per_channel) {
        beta = staged_.beta.quad(column(n), in_.beta.dtype);
#pragma unroll
        for (int i = 0; i < 4; ++i) beta.x[i] = in_.beta_rule(beta.x[i]);
      }
      const Quad gates = in_.gate_per_channel ? staged_.gate.quad(column(n), in_.gate.dtype)
                                              : Quad{{gate_.get(in_.gate.dtype)}};
      write_quad(token.beta + column(n), DType::kFp32, beta);
      write_quad(token.decay + column(n), DType::kFp32,
                 live_ ? decays_of(in_, gates, head_, column(n)) : Quad{{1.0F, 1.0F, 1.0F, 1.0F}});
    }
  }

  const Steps& in_;
  const Wanted<kCount>& wanted_;
  FeedShared<kWidth, kCount>& shared_;
  Staged<kWidth, kCount>& staged_;
  const int length_, head_;
  StoredNumber gate_, beta_;
  bool live_ = false;
};

// Where a block works, when each (sequence, head) has `splits` blocks.
struct Place {
  int split, head, sequence;

  FLA_DEVICE Place(const Steps& in, int splits)
      : split(block_index() % splits),
        head(block_index() / splits % in.heads),
        sequence(block_index() / splits / in.heads) {}
};

// The output of a sequence that is only padding.
FLA_DEVICE void write_zeros(const GlobalMatrix& o) {
  for (int t = 0; t < o.rows; ++t) store_quad(o, t, 4 * thread_index(), {});
}

}  // namespace fla_verify::gpu::recurrent
