// In the row-wise kernels half a warp takes one row, of at most 256 channels. All arithmetic is fp32.
#include "gpu/recurrences/preprocess/activations.cuh"

#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"
#include "gpu/device/tile.cuh"

namespace fla_verify::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowLanes = 16;
constexpr int kOwn = kMaxHeadSize / kRowLanes;  // channels for each lane, in runs of 8
constexpr int kSpan = kThreads;                 // tokens whose parameter gradients one block sums
constexpr int kSumThreads = 1024, kInFlight = 16;
static_assert(kThreads >= kMaxHeadSize && kSumThreads >= 2 * kMaxHeadSize);

struct RowParams {
  GlobalTensor x, given, result;
  int64_t rows;
  int tokens;
  bool normalized;
};

// The row of this half warp. It has no tokens past the tensor's end.
struct Place {
  TokenRange token;
  int head;

  explicit FLA_DEVICE Place(const RowParams& p) {
    const int64_t row = int64_t{block_index()} * (kThreads / kRowLanes) + thread_index() / kRowLanes;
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

// With y = r x the normalized row, dx = r (dy - (dy . y) y).
__global__ void __launch_bounds__(kThreads) key_gradient_kernel(const __grid_constant__ RowParams p) {
  const Place place(p);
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

struct GateParams {
  GlobalTensor raw, given, draw;
  GateRule rule;
  Sequences sequences;
  float2* partials;  // [span, head, channel]: for dt_bias and for A_log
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

struct SumParams {
  const float2* partials;
  ChunkSpans spans;
  GlobalTensor dA_log, ddt_bias;
  int heads, channels;
};

struct SumShared {
  float2 shares[kSumThreads];
};

// A block takes one head, and a thread one channel of every so-manyth span.
__global__ void __launch_bounds__(kSumThreads) gate_parameter_kernel(const __grid_constant__ SumParams p) {
  await_earlier_kernels();
  auto& shares = shared_memory<SumShared>().shares;
  const int head = block_index(), thread = thread_index();
  int width = 1;
  while (width < p.channels) width *= 2;
  const int channel = thread % width;
  const Sequences& sequences = p.spans.sequences;
  float2 sums{0.0F, 0.0F};
  const int64_t step = kSumThreads / width, count = channel < p.channels ? p.spans.count() : 0;
#pragma unroll 1
  for (int64_t first = thread / width; first < count; first += kInFlight * step) {
    uint32_t live = 0;
#pragma unroll 1
    for (int n = 0; n < kInFlight && first + n * step < count; ++n) {
      const auto slot = static_cast<int>(first + n * step) / p.spans.parts;
      if (!sequences.packed() || sequences.chunk(slot, p.spans.chunk_size).tokens.length > 0) live |= 1U << n;
    }
    float2 parts[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if ((live >> n & 1U) != 0)
        parts[n] = p.partials[((first + n * step) * p.heads + head) * p.channels + channel];
    }
#pragma unroll
    for (const float2 part : parts) sums = {sums.x + part.x, sums.y + part.y};
  }
  for (int half = kSumThreads / 2; half > 0; half /= 2) {
    if (thread >= half && thread < 2 * half) shares[thread] = sums;
    sync_block();
    if (thread >= half) continue;
    sums = {sums.x + (half >= width ? shares[thread + half].x : 0.0F), sums.y + shares[thread + half].y};
    if (half == width && thread < p.channels && p.ddt_bias.present()) {
      store_float(p.ddt_bias.data, p.ddt_bias.dtype,
                  head * p.ddt_bias.strides[0] + thread * p.ddt_bias.strides[1], sums.x);
    }
  }
  if (thread == 0) store_float(p.dA_log.data, p.dA_log.dtype, head * p.dA_log.strides[0], sums.y);
}

int64_t channels_of(const Input& raw) { return raw.rank == 4 ? raw.shape[3] : 1; }
int64_t count_spans(const Input& raw) { return raw.shape[0] * ceil_div(raw.shape[1], kSpan); }

}  // namespace

void key_gradient(const Input& x, bool normalized, const Input& per_head, const Output& dx, Stream stream) {
  const int64_t rows = x.shape[0] * x.shape[1] * x.shape[2];
  launch(key_gradient_kernel, {ceil_div(rows, kThreads / kRowLanes), kThreads}, stream,
         {x, per_head, dx, rows, static_cast<int>(x.shape[1]), normalized});
}

void sum_gate_partials(const float2* partials, const ChunkSpans& spans, int channels, const Output& dA_log,
                       const Output& ddt_bias, Stream stream) {
  launch(gate_parameter_kernel, early({dA_log.shape[0], kSumThreads, sizeof(SumShared)}), stream,
         {partials, spans, dA_log, ddt_bias, static_cast<int>(dA_log.shape[0]), channels});
}

float2* take_gate_partials(Arena& arena, const Input& raw) {
  return arena.take<float2>(count_spans(raw) * raw.shape[2] * channels_of(raw));
}

void raw_gate_gradients(const Input& raw, const GateRule& rule, const Sequences& sequences,
                        const Input& dlog_decays, const RawGateGradients& gradients, float2* partials,
                        Stream stream) {
  launch(gate_gradient_kernel, {count_spans(raw) * raw.shape[2], kThreads, sizeof(float2[kWarps])}, stream,
         {raw, dlog_decays, gradients.raw, rule, sequences, partials});
  sum_gate_partials(partials, {Sequences({}, raw.shape[0], raw.shape[1]), kSpan, 1},
                    static_cast<int>(channels_of(raw)), gradients.A_log, gradients.dt_bias, stream);
}

}  // namespace fla_verify::gpu
