// In the row-wise kernels half a warp takes one row, of at most 256 channels. All arithmetic is fp32.
#include "gpu/recurrences/preprocess/activations.cuh"

#include "gpu/core/runtime.h"
#include "gpu/device/tile.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowLanes = 16;
constexpr int kOwn = kMaxHeadSize / kRowLanes;  // channels for each lane, in runs of 8
constexpr int kSpan = kThreads;                 // tokens whose parameter gradients one block sums
static_assert(kThreads >= kMaxHeadSize);

struct RowParams {
  GlobalTensor x, given, result;
  GateRule rule;
  int64_t rows;
  int tokens;
  bool normalized;
};

// The row of this half warp, or of this thread. It has no tokens past the tensor's end.
struct Place {
  TokenRange token;
  int head;

  FLA_DEVICE Place(const RowParams& p, int lanes) {
    const int64_t row = int64_t{block_index()} * (kThreads / lanes) + thread_index() / lanes;
    const int64_t position = row / p.x.rows;
    token = {static_cast<int>(position / p.tokens), static_cast<int>(position % p.tokens),
             row < p.rows ? 1 : 0};
    head = static_cast<int>(row - position * p.x.rows);
  }
};

// A lane's share of a row.
struct Row {
  float x[kOwn] = {};

  static FLA_DEVICE int column(int i) { return i * kRowLanes + lane_index() % kRowLanes * 8; }
  static FLA_DEVICE bool is_vector(const GlobalMatrix& row) {
    return row.vectorized && row.dtype != DType::kFp32 && row.columns % 8 == 0;
  }

  FLA_DEVICE void add(const GlobalMatrix& source) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 8) {
      if (!source.contains(0, column(i))) continue;
      float run[8];
      if (is_vector(source)) {
        widen(run, as_vector<uint4>(reinterpret_cast<const uint16_t*>(source.data) + column(i)),
              source.dtype);
      } else {
        const Quad low = load_quad(source, 0, column(i)), high = load_quad(source, 0, column(i) + 4);
#pragma unroll
        for (int e = 0; e < 8; ++e) run[e] = e < 4 ? low.x[e % 4] : high.x[e % 4];
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) x[i + e] += run[e];
    }
  }

  FLA_DEVICE void store(const GlobalMatrix& target) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += 8) {
      if (!target.contains(0, column(i))) continue;
      if (is_vector(target)) {
        as_vector<uint4>(reinterpret_cast<uint16_t*>(target.data) + column(i)) = narrow(x + i, target.dtype);
      } else {
        store_quad(target, 0, column(i), {{x[i], x[i + 1], x[i + 2], x[i + 3]}});
        store_quad(target, 0, column(i) + 4, {{x[i + 4], x[i + 5], x[i + 6], x[i + 7]}});
      }
    }
  }

  FLA_DEVICE float dot(const Row& other) const {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum = fmaf(x[i], other.x[i], sum);
    return warp_sum<kRowLanes>(sum);
  }

  // Returns the factor that it applied.
  FLA_DEVICE float normalize() {
    const float factor = 1.0F / sqrtf(dot(*this) + kNormEpsilon);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] *= factor;
    return factor;
  }
};

__global__ void __launch_bounds__(kThreads) normalize_kernel(const __grid_constant__ RowParams p) {
  const Place place(p, kRowLanes);
  Row x;
  x.add(p.x.tokens(place.token, place.head));
  x.normalize();
  x.store(p.result.tokens(place.token, place.head));
}

// With y = r x the normalized row, dx = r (dy - (dy . y) y).
__global__ void __launch_bounds__(kThreads) key_gradient_kernel(const __grid_constant__ RowParams p) {
  const Place place(p, kRowLanes);
  const int group = p.given.rows / p.x.rows;
  Row sum, y;
#pragma unroll 1
  for (int member = 0; member < group; ++member)
    sum.add(p.given.tokens(place.token, place.head * group + member));
  if (p.normalized) {
    y.add(p.x.tokens(place.token, place.head));
    const float factor = y.normalize(), along = sum.dot(y);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum.x[i] = factor * (sum.x[i] - along * y.x[i]);
  }
  sum.store(p.result.tokens(place.token, place.head));
}

FLA_HOST_DEVICE int gate_lanes(int64_t channels) { return channels == 1 ? 1 : kRowLanes; }

__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ RowParams p) {
  const int lanes = gate_lanes(p.x.columns);
  const Place place(p, lanes);
  const GlobalMatrix raw = p.x.tokens(place.token, place.head),
                     result = p.result.tokens(place.token, place.head);
  const float rate = p.rule.rate(place.head);
  for (int c = lane_index() % lanes; c < raw.columns; c += lanes) {
    result.store(0, c, p.rule.log_decay(raw.load(0, c) + p.rule.bias(place.head, c), rate));
  }
}

void launch_rows(void (*kernel)(RowParams), const Input& x, int lanes, RowParams params, Stream stream) {
  params.x = x;
  params.rows = x.shape[0] * x.shape[1] * x.shape[2];
  params.tokens = static_cast<int>(x.shape[1]);
  launch(kernel, {ceil_div(params.rows, kThreads / lanes), kThreads}, stream, params);
}

struct GateParams {
  GlobalTensor raw, given, draw, dA_log, ddt_bias;
  GateRule rule;
  Sequences sequences;
  float2* partials;  // [span, head, channel]: for dt_bias and for A_log
  int64_t spans;
};

// The sum over the block, in every thread. Each kernel may call it once.
FLA_DEVICE float2 block_sum(float2 x) {
  auto& shares = shared_memory<float2[kWarps]>();
  const float2 share{warp_sum(x.x), warp_sum(x.y)};
  if (lane_index() == 0) shares[warp_index()] = share;
  sync_block();
  return {warp_sum<kWarps>(shares[lane_index() % kWarps].x),
          warp_sum<kWarps>(shares[lane_index() % kWarps].y)};
}

// A block takes one head over one span of tokens. A thread takes one channel, or if there is only one, one
// token.
__global__ void __launch_bounds__(kThreads) gate_gradient_kernel(const __grid_constant__ GateParams p) {
  const bool by_token = p.raw.columns == 1;
  const int head = block_index() % p.raw.rows, span = block_index() / p.raw.rows;
  const int channel = by_token ? 0 : thread_index(), per_row = ceil_div(p.sequences.tokens, kSpan);
  if (channel >= p.raw.columns) return;
  const int owned = p.sequences.packed() ? p.sequences.offset(p.sequences.count) : p.sequences.tokens;
  TokenRange tokens = TokenRange{span / per_row, 0, owned}.part(span % per_row * kSpan, kSpan);
  if (by_token) tokens = tokens.part(thread_index(), 1);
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
  if (by_token) sums = block_sum(sums);
  if (channel == thread_index()) p.partials[int64_t{block_index()} * p.raw.columns + channel] = sums;
}

// A block takes one head.
__global__ void __launch_bounds__(kThreads) gate_parameter_kernel(const __grid_constant__ GateParams p) {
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
  const float total = block_sum(sums).y;
  if (channel == 0) store_float(p.dA_log.data, p.dA_log.dtype, head * p.dA_log.strides[0], total);
}

int64_t channels_of(const Input& raw) { return raw.rank == 4 ? raw.shape[3] : 1; }
int64_t count_spans(const Input& raw) { return raw.shape[0] * ceil_div(raw.shape[1], kSpan); }

}  // namespace

void normalize_rows(const Input& x, const Output& unit, Stream stream) {
  launch_rows(normalize_kernel, x, kRowLanes, {.result = unit}, stream);
}

void key_gradient(const Input& x, bool normalized, const Input& per_head, const Output& dx, Stream stream) {
  launch_rows(key_gradient_kernel, x, kRowLanes, {.given = per_head, .result = dx, .normalized = normalized},
              stream);
}

void activate_gates(const Input& raw, const GateRule& rule, const Output& log_decays, Stream stream) {
  launch_rows(activate_kernel, raw, gate_lanes(channels_of(raw)), {.result = log_decays, .rule = rule},
              stream);
}

float2* take_gate_partials(Arena& arena, const Input& raw) {
  return arena.take<float2>(count_spans(raw) * raw.shape[2] * channels_of(raw));
}

void raw_gate_gradients(const Input& raw, const GateRule& rule, const Sequences& sequences,
                        const Input& dlog_decays, const RawGateGradients& gradients, float2* partials,
                        Stream stream) {
  const GateParams params{raw,  dlog_decays, gradients.raw, gradients.A_log, gradients.dt_bias,
                          rule, sequences,   partials,      count_spans(raw)};
  launch(gate_gradient_kernel, {params.spans * params.raw.rows, kThreads, sizeof(float2[kWarps])}, stream,
         params);
  launch(gate_parameter_kernel, {params.raw.rows, kThreads, sizeof(float2[kWarps])}, stream, params);
}

}  // namespace fla_verify::gpu
