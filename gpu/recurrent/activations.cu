// In the row-wise kernels a warp takes one row, of at most 256 channels. All arithmetic is fp32.
#include "gpu/recurrent/activations.cuh"

#include "gpu/core/runtime.h"

namespace fla_verify::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kHalf = kMaxHeadSize / 2;
constexpr int kSpan = 128;  // tokens whose parameter gradients one block sums
static_assert(kThreads >= kMaxHeadSize);

struct RowParams {
  GlobalTensor x, given, result;
  GateRule rule;
  int64_t rows;
  int tokens;
  bool normalized;
};

// The row of this warp. It has no tokens past the tensor's end.
struct Place {
  TokenRange token;
  int head;

  explicit FLA_DEVICE Place(const RowParams& p) {
    const int64_t row = int64_t{block_index()} * kWarps + warp_index(), position = row / p.x.rows;
    token = {static_cast<int>(position / p.tokens), static_cast<int>(position % p.tokens),
             row < p.rows ? 1 : 0};
    head = static_cast<int>(row - position * p.x.rows);
  }
};

// A lane's share of a row.
struct Row {
  Quad halves[2] = {};

  FLA_DEVICE float& operator[](int i) { return halves[i / 4].x[i % 4]; }

  FLA_DEVICE void add(const GlobalMatrix& source) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Quad quad = load_quad(source, 0, half * kHalf + 4 * lane_index());
      for (int i = 0; i < 4; ++i) halves[half].x[i] += quad.x[i];
    }
  }

  FLA_DEVICE void store(const GlobalMatrix& target) const {
    store_quad(target, 0, 4 * lane_index(), halves[0]);
    store_quad(target, 0, kHalf + 4 * lane_index(), halves[1]);
  }

  // Returns the factor that it applied.
  FLA_DEVICE float normalize() {
    const float factor = 1.0F / sqrtf(warp_sum(halves[0].squares() + halves[1].squares()) + kNormEpsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) (*this)[i] *= factor;
    return factor;
  }
};

__global__ void __launch_bounds__(kThreads) normalize_kernel(const __grid_constant__ RowParams p) {
  const Place place(p);
  Row x;
  x.add(p.x.tokens(place.token, place.head));
  x.normalize();
  x.store(p.result.tokens(place.token, place.head));
}

// With y = r x the normalized row, dx = r (dy - (dy . y) y).
__global__ void __launch_bounds__(kThreads) key_gradient_kernel(const __grid_constant__ RowParams p) {
  const Place place(p);
  const int group = p.given.rows / p.x.rows;
  Row sum, y;
  for (int member = 0; member < group; ++member)
    sum.add(p.given.tokens(place.token, place.head * group + member));
  if (p.normalized) {
    y.add(p.x.tokens(place.token, place.head));
    const float factor = y.normalize();
    float along = 0.0F;
#pragma unroll
    for (int i = 0; i < 8; ++i) along += sum[i] * y[i];
    along = warp_sum(along);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] = factor * (sum[i] - along * y[i]);
  }
  sum.store(p.result.tokens(place.token, place.head));
}

__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ RowParams p) {
  const Place place(p);
  const GlobalMatrix raw = p.x.tokens(place.token, place.head),
                     result = p.result.tokens(place.token, place.head);
  const float rate = p.rule.rate(place.head);
  for (int c = lane_index(); c < raw.columns; c += kWarpSize) {
    result.store(0, c, p.rule.log_decay(raw.load(0, c) + p.rule.bias(place.head, c), rate));
  }
}

void launch_rows(void (*kernel)(RowParams), const Input& x, RowParams params, Stream stream) {
  params.x = x;
  params.rows = x.shape[0] * x.shape[1] * x.shape[2];
  params.tokens = static_cast<int>(x.shape[1]);
  launch(kernel, {ceil_div(params.rows, kWarps), kThreads}, stream, params);
}

struct GateParams {
  GlobalTensor raw, given, draw, dA_log, ddt_bias;
  GateRule rule;
  Sequences sequences;
  float2* partials;  // [span, head, channel]: for dt_bias and for A_log
  int64_t spans;
};

// A block takes one head over one span of tokens, and a thread one channel.
__global__ void __launch_bounds__(kThreads) gate_gradient_kernel(const __grid_constant__ GateParams p) {
  const int head = block_index() % p.raw.rows, span = block_index() / p.raw.rows, channel = thread_index();
  if (channel >= p.raw.columns) return;
  const int per_row = ceil_div(p.sequences.tokens, kSpan);
  const int owned = p.sequences.packed() ? p.sequences.offset(p.sequences.count) : p.sequences.tokens;
  const TokenRange tokens = TokenRange{span / per_row, 0, owned}.part(span % per_row * kSpan, kSpan);
  const GlobalMatrix raw = p.raw.tokens(tokens, head), given = p.given.tokens(tokens, head);
  const float rate = p.rule.rate(head), bias = p.rule.bias(head, channel);
  float2 sums{0.0F, 0.0F};
  for (int t = 0; t < tokens.length; ++t) {
    const float x = raw.load(t, channel) + bias, dg = given.load(t, channel);
    const float dx = dg * p.rule.slope(x, rate);
    p.draw.tokens(tokens, head).store(t, channel, dx);
    sums.x += dx;
    if (dx != 0.0F) sums.y += p.rule.bounded ? dx * x : dg * p.rule.log_decay(x, rate);  // x may be infinite
  }
  p.partials[int64_t{block_index()} * p.raw.columns + channel] = sums;
}

// A block takes one head.
__global__ void __launch_bounds__(kThreads) gate_parameter_kernel(const __grid_constant__ GateParams p) {
  auto& shares = shared_memory<float[kWarps]>();
  const int head = block_index(), channel = thread_index();
  float2 sums{0.0F, 0.0F};
  if (channel < p.raw.columns) {
    for (int64_t span = 0; span < p.spans; ++span) {
      const float2 part = p.partials[(span * p.raw.rows + head) * p.raw.columns + channel];
      sums = {sums.x + part.x, sums.y + part.y};
    }
    if (p.ddt_bias.present()) {
      store_float(p.ddt_bias.data, p.ddt_bias.dtype,
                  head * p.ddt_bias.strides[0] + channel * p.ddt_bias.strides[1], sums.x);
    }
  }
  const float share = warp_sum(sums.y);
  if (lane_index() == 0) shares[warp_index()] = share;
  sync_block();
  const float total = warp_sum<kWarps>(shares[lane_index() % kWarps]);
  if (channel == 0) store_float(p.dA_log.data, p.dA_log.dtype, head * p.dA_log.strides[0], total);
}

int64_t count_spans(const Input& raw) { return raw.shape[0] * ceil_div(raw.shape[1], kSpan); }

}  // namespace

void normalize_rows(const Input& x, const Output& unit, Stream stream) {
  launch_rows(normalize_kernel, x, {.result = unit}, stream);
}

void key_gradient(const Input& x, bool normalized, const Input& per_head, const Output& dx, Stream stream) {
  launch_rows(key_gradient_kernel, x, {.given = per_head, .result = dx, .normalized = normalized}, stream);
}

void activate_gates(const Input& raw, const GateRule& rule, const Output& log_decays, Stream stream) {
  launch_rows(activate_kernel, raw, {.result = log_decays, .rule = rule}, stream);
}

float2* take_gate_partials(Arena& arena, const Input& raw) {
  return arena.take<float2>(count_spans(raw) * raw.shape[2] * raw.shape[3]);
}

void raw_gate_gradients(const Input& raw, const GateRule& rule, const Sequences& sequences,
                        const Input& dlog_decays, const RawGateGradients& gradients, float2* partials,
                        Stream stream) {
  const GateParams params{raw,  dlog_decays, gradients.raw, gradients.A_log, gradients.dt_bias,
                          rule, sequences,   partials,      count_spans(raw)};
  launch(gate_gradient_kernel, {params.spans * params.raw.rows, kThreads}, stream, params);
  launch(gate_parameter_kernel, {params.raw.rows, kThreads, sizeof(float[kWarps])}, stream, params);
}

}  // namespace fla_verify::gpu
