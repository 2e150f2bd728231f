// Decode and drafts in the form that most models have: bf16 inputs, K = 128, and states [V, K] in fp32 or
// bf16. It is the arithmetic of band.cuh with no shared memory and no barrier, which shortens the path from
// the loads to the stores.
//
// Ownership
//   Block: one warp, with 4 KB of one state: 8 rows of M in fp32, or 16 in bf16. It prepares the token
//   itself. Lane:  4 columns of those rows. Every element is touched by one lane, so an update may be in
//   place.
//
// Rounding: all arithmetic is fp32. A bf16 state is rounded once, to nearest, when it is stored.
#include "gpu/recurrences/recurrent/drafts.cuh"

namespace fla_verify::gpu::recurrent {
namespace {

constexpr int kColumns = 4 * kWarpSize;
constexpr int rows_in_warp(int bytes) { return 4096 / (kColumns * bytes); }

// An Operand with contiguous channels and short strides, whose addresses take fewer instructions.
struct Short {
  char* data;  // null if it is absent
  int batch_stride, token_stride, head_stride;
  DType dtype;

  Short(const Operand& operand)
      : data(operand.channels > 0 ? operand.data : nullptr),
        batch_stride(static_cast<int>(operand.batch_stride)),
        token_stride(static_cast<int>(operand.token_stride)),
        head_stride(static_cast<int>(operand.head_stride)),
        dtype(operand.dtype) {}

  // Whether it can stand for the operand, and be read `width` channels at a time.
  static bool describes(const Operand& operand, int width) {
    const int64_t bytes = element_bytes(operand.dtype), alignment = width * bytes;
    const auto suits = [&](int64_t stride) {
      return stride == static_cast<int>(stride) && stride % alignment == 0;
    };
    return operand.channels == 0 ||
           ((operand.channels == 1 || operand.channel_stride == bytes) && suits(operand.batch_stride) &&
            suits(operand.token_stride) && suits(operand.head_stride) &&
            reinterpret_cast<uintptr_t>(operand.data) % alignment == 0);
  }

  FLA_DEVICE char* at(Position position, int head) const {
    return in_global_memory(data) + int64_t{position.batch} * batch_stride +
           int64_t{position.token} * token_stride + int64_t{head} * head_stride;
  }
  FLA_DEVICE StoredNumber number(Position position, int head) const {
    return {at(position, head), dtype, data != nullptr};
  }
};

// A lane's four channels, as StoredNumber.
class StoredQuad {
 public:
  StoredQuad() = default;
  FLA_DEVICE StoredQuad(const Short& operand, Position position, int head) {
    const char* first = operand.at(position, head);
    const bool present = operand.data != nullptr, wide = operand.dtype == DType::kFp32;
    wide_ = present && wide ? as_vector<float4>(first + 16 * lane_index()) : float4{};
    narrow_ = present && !wide ? as_vector<uint2>(first + 8 * lane_index()) : uint2{};
  }

  FLA_DEVICE Quad get(DType dtype) const {
    if (dtype == DType::kFp32) return {{wide_.x, wide_.y, wide_.z, wide_.w}};
    return read_quad(&narrow_, dtype);
  }

 private:
  alignas(16) float4 wide_;
  alignas(8) uint2 narrow_;
};

struct RowParams {
  Divisor splits, heads, group;
  Lines initial, final;
  Short q, k, v, gate, beta, A_log, dt_bias, o;
  float scale, lower_bound;
  BetaRule beta_rule;
  bool normalizes_q, normalizes_k, erases, bounded;
};

FLA_DEVICE float dot(const float* a, const Quad& b) {
  return fmaf(a[3], b.x[3], fmaf(a[2], b.x[2], fmaf(a[1], b.x[1], a[0] * b.x[0])));
}

template <class State, bool kChannelGates>
class Rows {
 public:
  static constexpr int kRows = rows_in_warp(sizeof(State));
  static constexpr int kCopies = kWarpSize / kRows;  // lanes that get each row's sums
  using Gates = std::conditional_t<kChannelGates, StoredQuad, StoredNumber>;

  // Loads that have been started.
  struct Token {
    alignas(8) uint2 q, k;
    Bf16 v;
    Gates gates, bias;
    StoredNumber beta, log_rate;
  };

  FLA_DEVICE Rows(const RowParams& p, int head, int first_row)
      : p_(p), head_(head), first_row_(first_row), own_row_(first_row + lane_index() / kCopies) {}

  FLA_DEVICE Token fetch(Position position) const {
    const int key_head = p_.group.quotient(head_);
    return {as_vector<uint2>(p_.q.at(position, key_head) + 8 * lane_index()),
            as_vector<uint2>(p_.k.at(position, key_head) + 8 * lane_index()),
            reinterpret_cast<const Bf16*>(p_.v.at(position, head_))[own_row_],
            fetch_gates(p_.gate, position),
            fetch_gates(p_.dt_bias, {}),
            p_.beta.number(position, head_),
            p_.A_log.number({}, head_)};
  }

  // A negative slot reads as zero.
  FLA_DEVICE void load(int64_t slot) {
    using Vector = std::conditional_t<sizeof(State) == 4, uint4, uint2>;
    const State* first = corner(p_.initial, slot);
    alignas(16) Vector loaded[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      loaded[r] = slot >= 0 && p_.initial.count > 0 ? as_vector<Vector>(first + r * kColumns) : Vector{};
#pragma unroll
    for (int r = 0; r < kRows; ++r) m_[r] = read_quad(loaded + r, kDTypeOf<State>);
  }

  FLA_DEVICE void store(const Lines& lines, int64_t slot) const {
    State* first = corner(lines, slot);
#pragma unroll
    for (int r = 0; r < kRows; ++r) write_quad(first + r * kColumns, kDTypeOf<State>, m_[r]);
  }

  // The norms scale the sums and not q and k, so that no shuffle waits for another's result.
  FLA_DEVICE void step(const Token& token, Position position) {
    const Quad q = read_quad(&token.q, DType::kBf16), k = read_quad(&token.k, DType::kBf16);
    const float q_norm = rsqrtf(warp_sum(q.squares()) + kNormEpsilon),
                k_norm = rsqrtf(warp_sum(k.squares()) + kNormEpsilon), overlap = warp_sum(dot(k.x, q));
    const float q_factor = p_.normalizes_q ? p_.scale * q_norm : p_.scale,
                k_factor = p_.normalizes_k ? k_norm : 1.0F;
    const float beta = p_.beta_rule(token.beta.get(p_.beta.dtype));
    const Quad decay = decays(token);
    float predicted[kRows], read[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < 4; ++c) m_[r].x[c] *= decay.x[c];
      predicted[r] = dot(m_[r].x, k);
      read[r] = dot(m_[r].x, q);
    }
    fold_lanes<kRows, kWarpSize / 2>(predicted);
    fold_lanes<kRows, kWarpSize / 2>(read);
    const float u = k_factor * (beta * (to_float(token.v) - (p_.erases ? k_factor * predicted[0] : 0.0F)));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float of_row = shuffle(u, r * kCopies);
#pragma unroll
      for (int c = 0; c < 4; ++c) m_[r].x[c] = fmaf(of_row, k.x[c], m_[r].x[c]);
    }
    if (lane_index() % kCopies == 0)
      reinterpret_cast<Bf16*>(p_.o.at(position, head_))[own_row_] =
          from_float<Bf16>(q_factor * fmaf(u, overlap, read[0]));
  }

 private:
  FLA_DEVICE State* corner(const Lines& lines, int64_t slot) const {
    char* state = in_global_memory(lines.data) + slot * lines.slot_stride +
                  uint64_t{lines.head_stride} * static_cast<uint32_t>(head_);
    return reinterpret_cast<State*>(state) + (first_row_ * kColumns + 4 * lane_index());
  }

  FLA_DEVICE Gates fetch_gates(const Short& operand, Position position) const {
    if constexpr (kChannelGates) {
      return {operand, position, head_};
    } else {
      return operand.number(position, head_);
    }
  }

  FLA_DEVICE Quad decays(const Token& token) const {
    constexpr int kCount = kChannelGates ? 4 : 1;
    Quad g{token.gates.get(p_.gate.dtype)};
    if (p_.A_log.data != nullptr) {
      const Quad bias{token.bias.get(p_.dt_bias.dtype)};
      const float rate = expf(token.log_rate.get(p_.A_log.dtype));
      const auto activate = [&](bool bounded) {  // one branch for all channels, so that their chains overlap
        const GateRule rule{.bounded = bounded, .lower_bound = p_.lower_bound};
#pragma unroll
        for (int c = 0; c < kCount; ++c) g.x[c] = rule.log_decay(g.x[c] + bias.x[c], rate);
      };
      p_.bounded ? activate(true) : activate(false);
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) g.x[c] = c < kCount ? decay_of(g.x[c]) : g.x[0];
    return g;
  }

  const RowParams& p_;
  const int head_, first_row_, own_row_;
  Quad m_[kRows];
};

// Each sequence has one token, and its own index as its slot.
template <class State, bool kChannelGates>
__global__ void __launch_bounds__(kWarpSize, sizeof(State) == 4 ? 28 : 16)
    one_token_kernel(const __grid_constant__ RowParams p) {
  using Own = Rows<State, kChannelGates>;
  const int state = p.splits.quotient(block_index()), sequence = p.heads.quotient(state);
  Own rows(p, state - sequence * p.heads.value, (block_index() - state * p.splits.value) * Own::kRows);
  const auto token = rows.fetch({sequence, 0});
  rows.load(static_cast<uint32_t>(sequence));
  rows.step(token, {sequence, 0});
  if (p.final.count > 0) rows.store(p.final, sequence);
}

struct AnyTokensParams {
  RowParams rows;
  DraftParams drafts;
};

// As take_tokens.
template <class State, bool kChannelGates>
__global__ void __launch_bounds__(kWarpSize, 16)
    any_tokens_kernel(const __grid_constant__ AnyTokensParams both) {
  using Own = Rows<State, kChannelGates>;
  const DraftParams& p = both.drafts;
  const Share share(p);
  Own rows(both.rows, share.head, share.first_row);
  const Route route(p, share);
  typename Own::Token token{};
#pragma unroll 1
  for (Route::Stop stop{-1, -1}; share.slot >= 0 && route.has(stop);) {
    if (stop.token >= 0) rows.step(token, share.position(stop.token));
    const Route::Stop next = route.after(stop);
    token = next.token >= 0 ? rows.fetch(share.position(next.token)) : typename Own::Token{};
    if (stop.token < 0) rows.load(share.source);
#pragma unroll 1
    for (int n = 0; n < p.store_count && route.is_due(stop); ++n) {
      if (const int64_t place = place_in(p, p.stores[n].kind, share, stop.token, 0); place >= 0)
        rows.store(p.stores[n].lines, place);
    }
    stop = next;
  }
  share.write_zeros(p);
}

bool serves(const Steps& in, const DraftParams& p) {
  const DType type = p.initial_lines.dtype;
  const auto dense = [&](const Lines& lines) {
    return lines.count == 0 ||
           (lines.dtype == type && lines.pitch == uint32_t{kColumns} * element_bytes(type));
  };
  const auto in_bf16 = [](const VectorSource& source, int width) {
    return source.operand.dtype == DType::kBf16 && Short::describes(source.operand, width);
  };
  const TokenSource& source = p.source;
  const auto& [q, k, v] = source.vectors;
  const int gates = in.gate_per_channel ? 4 : 1;
  return in.reads_rows && in.columns == kColumns && in.rows % rows_in_warp(2) == 0 && !in.beta_per_channel &&
         !p.initial.transposed && p.vector_bytes() != 0 && type != DType::kFp16 && !p.checkpoints.wanted() &&
         dense(p.initial_lines) &&
         std::all_of(p.stores, p.stores + p.store_count,
                     [&](const Store& store) { return dense(store.lines); }) &&
         in_bf16(q, 4) && in_bf16(k, 4) && in_bf16(v, 1) && Short::describes(p.o, 1) &&
         Short::describes(source.gate, gates) && Short::describes(source.dt_bias, gates) &&
         Short::describes(source.A_log, 1) && Short::describes(source.beta, 1);
}

template <class State, bool kChannelGates>
void launch_rows(const Steps& in, DraftParams p, bool plain, Stream stream) {
  constexpr int kRows = rows_in_warp(sizeof(State));
  p.splits = Divisor(in.rows / kRows);
  p.row_bits = std::countr_zero(unsigned{kRows});
  const TokenSource& source = p.source;
  const auto& [q, k, v] = source.vectors;
  const RowParams rows{p.splits,     p.heads,        p.group,      p.initial_lines, p.final_lines,
                       q.operand,    k.operand,      v.operand,    source.gate,     source.beta,
                       source.A_log, source.dt_bias, p.o,          q.scale,         in.gate_rule.lower_bound,
                       in.beta_rule, q.normalized,   k.normalized, in.erases,       in.gate_rule.bounded};
  const Grid grid{int64_t{in.sequences.count} * in.heads * p.splits.value, kWarpSize};
  if (plain) {
    launch(one_token_kernel<State, kChannelGates>, grid, stream, rows);
  } else {
    launch(any_tokens_kernel<State, kChannelGates>, grid, stream, {rows, p});
  }
}

}  // namespace

bool launch_by_rows(const Steps& in, const DraftParams& p, bool plain, Stream stream) {
  if (!serves(in, p)) return false;
  const bool wide = p.initial_lines.dtype == DType::kFp32;
  const auto launcher = in.gate_per_channel ? (wide ? launch_rows<float, true> : launch_rows<Bf16, true>)
                                            : (wide ? launch_rows<float, false> : launch_rows<Bf16, false>);
  launcher(in, p, plain, stream);
  return true;
}

}  // namespace fla_verify::gpu::recurrent
