// Tokens in fp32 and in shared memory, with their options applied, a batch at a time.
#pragma once

#include "gpu/recurrent/steps.cuh"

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

template <int kWidth, int kCount>
struct FeedShared {
  struct Staged {
    StagedRow<kWidth> x, gate, beta, wanted[kCount];
  } staged[kBatch];
  Token<kWidth, kCount> tokens[kBatch];
};

// Each warp brings one token of every batch, and fetches it a batch ahead. FeedShared starts the shared
// memory.
template <int kWidth, int kCount>
class Feed {
 public:
  FLA_DEVICE Feed(const Steps& in, const Wanted<kCount>& wanted, const TokenRange& tokens, int head,
                  int first)
      : in_(in),
        wanted_(wanted),
        shared_(shared_memory<FeedShared<kWidth, kCount>>()),
        staged_(shared_.staged[warp_index()]),
        tokens_(tokens),
        head_(head) {
    staged_.x.clear();
    staged_.gate.clear();
    staged_.beta.clear();
    for (int n = 0; n < kCount; ++n) staged_.wanted[n].clear();
    fetch(first);
  }

  // The batch that was asked for last. Asks for the one that starts at token `next`, if there is one.
  FLA_DEVICE const Token<kWidth, kCount>* take(int next) {
    sync_block();
    convert();
    fetch(next);
    sync_block();
    return shared_.tokens;
  }

 private:
  static constexpr int kQuads = kWidth / (4 * kWarpSize);

  static FLA_DEVICE int column(int quad) { return 4 * (quad * kWarpSize + lane_index()); }

  // Left unconverted, so that nothing waits for the load.
  static FLA_DEVICE uint32_t load_bits(const GlobalMatrix& scalar) {
    if (scalar.columns == 0) return 0;
    return scalar.dtype == DType::kFp32 ? *reinterpret_cast<const uint32_t*>(scalar.data)
                                        : *reinterpret_cast<const uint16_t*>(scalar.data);
  }

  static FLA_DEVICE float from_bits(uint32_t bits, DType dtype) {
    return dtype == DType::kFp32   ? __uint_as_float(bits)
           : dtype == DType::kBf16 ? unpack<Bf16>(bits).x
                                   : unpack<Fp16>(bits).x;
  }

  FLA_DEVICE void fetch(int first) {
    sync_warp();
    live_ = first >= 0 && first + warp_index() < tokens_.length;
    if (!live_) return;
    const TokenRange token{tokens_.batch, tokens_.begin + first + warp_index(), 1};
    staged_.x.fetch(in_.x.of(token, head_), 0);
#pragma unroll
    for (int n = 0; n < kCount; ++n) staged_.wanted[n].fetch(wanted_.vectors[n].of(token, head_), 0);
    const GlobalMatrix gate = in_.gate.tokens(token, head_), beta = in_.beta.tokens(token, head_);
    if (in_.gate_per_channel) staged_.gate.fetch(gate, 0);
    if (in_.beta_per_channel) staged_.beta.fetch(beta, 0);
    commit_copies();
    if (!in_.gate_per_channel) gate_bits_ = load_bits(gate);
    if (!in_.beta_per_channel) beta_bits_ = load_bits(beta);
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

  FLA_DEVICE void convert() {
    wait_copies();
    sync_warp();
    Token<kWidth, kCount>& token = shared_.tokens[warp_index()];
    convert_vector(token.x, staged_.x, in_.x);
#pragma unroll
    for (int n = 0; n < kCount; ++n) convert_vector(token.wanted[n], staged_.wanted[n], wanted_.vectors[n]);
    const float common_beta = in_.beta_rule(from_bits(beta_bits_, in_.beta.dtype));
#pragma unroll 1
    for (int n = 0; n < kQuads; ++n) {
      Quad beta{{common_beta, common_beta, common_beta, common_beta}};
      if (in_.beta_per_channel) {
        beta = staged_.beta.quad(column(n), in_.beta.dtype);
#pragma unroll
        for (int i = 0; i < 4; ++i) beta.x[i] = in_.beta_rule(beta.x[i]);
      }
      const Quad gates = in_.gate_per_channel ? staged_.gate.quad(column(n), in_.gate.dtype)
                                              : Quad{{from_bits(gate_bits_, in_.gate.dtype)}};
      write_quad(token.beta + column(n), DType::kFp32, beta);
      write_quad(token.decay + column(n), DType::kFp32,
                 live_ ? decays_of(in_, gates, head_, column(n)) : Quad{{1.0F, 1.0F, 1.0F, 1.0F}});
    }
  }

  const Steps& in_;
  const Wanted<kCount>& wanted_;
  FeedShared<kWidth, kCount>& shared_;
  typename FeedShared<kWidth, kCount>::Staged& staged_;
  const TokenRange tokens_;
  const int head_;
  uint32_t gate_bits_ = 0, beta_bits_ = 0;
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
