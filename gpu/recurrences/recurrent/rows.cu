// Drafts, and a layer's decode step, in the form that most models have: bf16 inputs, K = 128, and states [V,
// K] in fp32 or bf16. It is the arithmetic of band.cuh with no shared memory and no barrier, which shortens
// the path from the loads to the stores.
//
// Ownership
//   Block: one warp, with 4 KB of one state: 8 rows of M in fp32, or 16 in bf16. It prepares the token
//   itself. Lane:  4 columns of those rows. Every element is touched by one lane, so an update may be in
//   place.
//
// Rounding: all arithmetic is fp32. A bf16 state is rounded once, to nearest, when it is stored.
#include <tuple>

#include "gpu/recurrences/recurrent/drafts.cuh"

namespace fla_verify::gpu::recurrent {
namespace {

constexpr int kColumns = 4 * kWarpSize;
constexpr int rows_in_warp(int bytes) { return 4096 / (kColumns * bytes); }

// An Operand with contiguous channels that spans less than 4 GB. A single warp waits for each instruction of
// an address, so 64-bit products would hold up its loads.
struct Short {
  static constexpr DType kAbsent = DType::kInt32;

  char* data;
  uint32_t batch_stride, token_stride, head_stride;
  DType dtype;

  Short(const Operand& operand)
      : data(operand.data),
        batch_stride(static_cast<uint32_t>(operand.batch_stride)),
        token_stride(static_cast<uint32_t>(operand.token_stride)),
        head_stride(static_cast<uint32_t>(operand.head_stride)),
        dtype(operand.channels > 0 ? operand.dtype : kAbsent) {}

  // Whether it can stand for the operand, and be read `width` channels at a time.
  static bool describes(const Operand& operand, const Steps& in, int width) {
    const int64_t bytes = element_bytes(operand.dtype), alignment = width * bytes;
    const auto suits = [&](int64_t stride, int count) {
      return stride >= 0 && stride <= (1 << 30) / std::max(count - 1, 1) && stride % alignment == 0;
    };
    return operand.channels == 0 ||
           ((operand.channels == 1 || operand.channel_stride == bytes) &&
            suits(operand.batch_stride, in.sequences.count) &&
            suits(operand.token_stride, in.sequences.tokens) && suits(operand.head_stride, in.heads) &&
            reinterpret_cast<uintptr_t>(operand.data) % alignment == 0);
  }

  FLA_DEVICE bool present() const { return dtype != kAbsent; }
  FLA_DEVICE char* at(Position position, uint32_t head, uint32_t byte = 0) const {
    return in_global_memory(data) +
           (position.batch * batch_stride + position.token * token_stride + head * head_stride + byte);
  }
  FLA_DEVICE StoredNumber number(Position position, int head) const {
    return {at(position, head), dtype, present()};
  }
};

// A lane's four channels, as StoredNumber.
class StoredQuad {
 public:
  StoredQuad() = default;
  FLA_DEVICE StoredQuad(const Short& operand, Position position, int head) {
    const bool wide = operand.dtype == DType::kFp32;
    const char* first = operand.at(position, head, lane_index() * (wide ? 16 : 8));
    wide_ = wide ? as_vector<float4>(first) : float4{};
    narrow_ = operand.present() && !wide ? as_vector<uint2>(first) : uint2{};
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

  using Vector = std::conditional_t<sizeof(State) == 4, uint4, uint2>;
  static constexpr int kPitch = kColumns * sizeof(State);

  // Loads that have been started.
  struct alignas(16) Loaded {
    Vector rows[kRows];
  };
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
    return {as_vector<uint2>(p_.q.at(position, key_head, 8 * lane_index())),
            as_vector<uint2>(p_.k.at(position, key_head, 8 * lane_index())),
            *reinterpret_cast<const Bf16*>(p_.v.at(position, head_, 2 * own_row_)),
            fetch_gates(p_.gate, position),
            fetch_gates(p_.dt_bias, {}),
            p_.beta.number(position, head_),
            p_.A_log.number({}, head_)};
  }

  // The lane's first element in a state, and its element of a token's output.
  FLA_DEVICE char* corner(const Lines& lines, uint64_t slot) const {
    const auto within = static_cast<uint32_t>((first_row_ * kColumns + 4 * lane_index()) * sizeof(State));
    return lines.data + slot * lines.slot_stride +
           (uint64_t{lines.head_stride} * static_cast<uint32_t>(head_) + within);
  }
  FLA_DEVICE char* output(Position position) const { return p_.o.at(position, head_, 2 * own_row_); }

  FLA_DEVICE Loaded start_load(char* first, bool present) const {
    Loaded loaded;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      loaded.rows[r] = present ? as_vector<Vector>(in_global_memory(first) + r * kPitch) : Vector{};
    return loaded;
  }

  FLA_DEVICE void widen(const Loaded& loaded) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) m_[r] = read_quad(loaded.rows + r, kDTypeOf<State>);
  }

  FLA_DEVICE void store(char* first) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) write_quad(in_global_memory(first) + r * kPitch, kDTypeOf<State>, m_[r]);
  }

  // The norms scale the sums and not q and k, so that no shuffle waits for another's result.
  FLA_DEVICE void step(const Token& token, char* o) {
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
    const Bf16 result = from_float<Bf16>(q_factor * fmaf(u, overlap, read[0]));
    if (lane_index() % kCopies == 0) *reinterpret_cast<Bf16*>(in_global_memory(o)) = result;
  }

 private:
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
    if (p_.A_log.present()) {
      const Quad bias{token.bias.get(p_.dt_bias.dtype)};
      const float rate = expf(token.log_rate.get(p_.A_log.dtype));
      const auto activate = [&](bool bounded) {  // one branch for all channels, so that their chains overlap
        const GateRule rule{.bounded = bounded, .lower_bound = p_.lower_bound};
#pragma unroll
        for (int c = 0; c < kCount; ++c) g.x[c] = rule.log_decay(g.x[c] + bias.x[c], rate);
      };
      if (p_.bounded) [[unlikely]] {
        activate(true);
      } else {
        activate(false);
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) g.x[c] = c < kCount ? decay_of(g.x[c]) : g.x[0];
    return g;
  }

  const RowParams& p_;
  const int head_, first_row_, own_row_;
  Quad m_[kRows];
};

// The types and options of a layer's step: raw gates and logits in bf16, weights in fp32, and both norms.
FLA_HOST_DEVICE RowParams as_a_layer_has_them(RowParams p) {
  p.gate.dtype = p.beta.dtype = DType::kBf16;
  p.A_log.dtype = p.dt_bias.dtype = DType::kFp32;
  p.beta_rule.present = p.beta_rule.is_logit = p.normalizes_q = p.normalizes_k = p.erases = true;
  return p;
}

bool is_a_layers_step(const RowParams& p) {
  const auto form = [](const RowParams& x) {
    return std::tuple(x.gate.dtype, x.beta.dtype, x.A_log.dtype, x.dt_bias.dtype, x.beta_rule.is_logit,
                      x.normalizes_q, x.normalizes_k);
  };
  return form(p) == form(as_a_layer_has_them(p)) && p.initial.dtype == DType::kFp32 && p.initial.count > 0 &&
         p.final.count > 0;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kResidentSteps = 16;  // the most blocks that some GPUs hold on a multiprocessor
#else
constexpr int kResidentSteps = 28;
#endif

// Each sequence has one token, and its own index as its slot. With its form known to the compiler, the last
// load starts in half the instructions.
template <bool kChannelGates>
__global__ void __launch_bounds__(kWarpSize, kResidentSteps)
    layer_step_kernel(const __grid_constant__ RowParams given) {
  using Own = Rows<float, kChannelGates>;
  const RowParams p = as_a_layer_has_them(given);
  const int state = p.splits.quotient(block_index()), sequence = p.heads.quotient(state);
  Own rows(p, state - sequence * p.heads.value, (block_index() - state * p.splits.value) * Own::kRows);
  const auto slot = static_cast<uint32_t>(sequence);
  const auto loaded = rows.start_load(rows.corner(p.initial, slot), true);
  const auto token = rows.fetch({sequence, 0});
  char *final = pinned(rows.corner(p.final, slot)),
       *o = pinned(rows.output({sequence, 0}));  // while those land
  rows.widen(loaded);
  rows.step(token, o);
  rows.store(final);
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
    if (stop.token >= 0) rows.step(token, rows.output(share.position(stop.token)));
    const Route::Stop next = route.after(stop);
    token = next.token >= 0 ? rows.fetch(share.position(next.token)) : typename Own::Token{};
    if (stop.token < 0)
      rows.widen(rows.start_load(rows.corner(p.initial_lines, share.source),
                                 share.source >= 0 && p.initial_lines.count > 0));
#pragma unroll 1
    for (int n = 0; n < p.store_count && route.is_due(stop); ++n) {
      if (const int64_t place = place_in(p, p.stores[n].kind, share, stop.token, 0); place >= 0)
        rows.store(rows.corner(p.stores[n].lines, place));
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
  const auto in_bf16 = [&](const VectorSource& source, int width) {
    return source.operand.dtype == DType::kBf16 && Short::describes(source.operand, in, width);
  };
  const TokenSource& source = p.source;
  const auto& [q, k, v] = source.vectors;
  const int gates = in.gate_per_channel ? 4 : 1;
  return in.reads_rows && in.columns == kColumns && in.rows % rows_in_warp(2) == 0 && !in.beta_per_channel &&
         !p.initial.transposed && p.vector_bytes() != 0 && type != DType::kFp16 && !p.checkpoints.wanted() &&
         dense(p.initial_lines) &&
         std::all_of(p.stores, p.stores + p.store_count,
                     [&](const Store& store) { return dense(store.lines); }) &&
         in_bf16(q, 4) && in_bf16(k, 4) && in_bf16(v, 1) && Short::describes(p.o, in, 1) &&
         Short::describes(source.gate, in, gates) && Short::describes(source.dt_bias, in, gates) &&
         Short::describes(source.A_log, in, 1) && Short::describes(source.beta, in, 1);
}

RowParams params_of(const Steps& in, const DraftParams& p) {
  const TokenSource& source = p.source;
  const auto& [q, k, v] = source.vectors;
  return {.splits = Divisor(in.rows / rows_in_warp(element_bytes(p.initial_lines.dtype))),
          .heads = p.heads,
          .group = p.group,
          .initial = p.initial_lines,
          .final = p.final_lines,
          .q = q.operand,
          .k = k.operand,
          .v = v.operand,
          .gate = source.gate,
          .beta = source.beta,
          .A_log = source.A_log,
          .dt_bias = source.dt_bias,
          .o = p.o,
          .scale = q.scale,
          .lower_bound = in.gate_rule.lower_bound,
          .beta_rule = in.beta_rule,
          .normalizes_q = q.normalized,
          .normalizes_k = k.normalized,
          .erases = in.erases,
          .bounded = in.gate_rule.bounded};
}

Grid grid_of(const Steps& in, const RowParams& p) {
  return {int64_t{in.sequences.count} * in.heads * p.splits.value, kWarpSize};
}

}  // namespace

bool launch_layer_step(const Steps& in, const DraftParams& p, Stream stream) {
  if (!serves(in, p)) return false;
  const RowParams rows = params_of(in, p);
  if (!is_a_layers_step(rows)) return false;
  launch(in.gate_per_channel ? layer_step_kernel<true> : layer_step_kernel<false>, grid_of(in, rows), stream,
         rows);
  return true;
}

bool launch_drafts_by_rows(const Steps& in, const DraftParams& p, Stream stream) {
  if (!serves(in, p)) return false;
  AnyTokensParams both{params_of(in, p), p};
  both.drafts.splits = both.rows.splits;
  both.drafts.row_bits = std::countr_zero(static_cast<unsigned>(in.rows / both.rows.splits.value));
  const bool wide = p.initial_lines.dtype == DType::kFp32;
  const auto kernel = in.gate_per_channel
                          ? (wide ? any_tokens_kernel<float, true> : any_tokens_kernel<Bf16, true>)
                          : (wide ? any_tokens_kernel<float, false> : any_tokens_kernel<Bf16, false>);
  launch(kernel, grid_of(in, both.rows), stream, both);
  return true;
}

}  // namespace fla_verify::gpu::recurrent
