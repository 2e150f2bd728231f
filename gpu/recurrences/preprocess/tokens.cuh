// One token's inputs to a recurrence, from any type and layout to fp32, with what serving engines fuse in:
// l2 norms, beta from a logit, and gates from raw values. One warp handles one token.
#pragma once

#include "gpu/device/sequences.cuh"

namespace fla_verify::gpu {

inline constexpr int kMaxHeadSize = 256;
inline constexpr float kNormEpsilon = 1e-6F;

FLA_DEVICE float sigmoid(float x) { return 1.0F / (1.0F + expf(-x)); }
FLA_DEVICE float softplus(float x) { return fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x))); }

// exp(g). Near 0 a series rounds it correctly: expf's error would compound over the many tokens that such a
// slow decay lets the state remember.
FLA_DEVICE float decay_of(float g) {
  const float series = 1.0F + g * (1.0F + g * (0.5F + g * (1.0F / 6 + g * (1.0F / 24 + g * (1.0F / 120)))));
  const float plain = expf(g);
  return g > -0.125F && g <= 0.0F ? series : plain;
}

struct BetaRule {
  bool present, is_logit;
  float ceiling;  // of a beta from a logit

  FLA_DEVICE float operator()(float given) const {
    return !present ? 1.0F : is_logit ? ceiling * sigmoid(given) : given;
  }

  // The derivative with respect to a logit.
  FLA_DEVICE float slope(float logit) const { return ceiling * sigmoid(logit) * sigmoid(-logit); }
};

// Turns a given gate into a log decay.
struct GateRule {
  GlobalTensor A_log, dt_bias;  // [HV] and [HV, channels] or [HV]
  int channels;                 // of dt_bias; 0 if it is absent
  bool bounded;
  float lower_bound;

  FLA_HOST_DEVICE bool raw() const { return A_log.present(); }

  FLA_DEVICE float rate(int head) const {
    return expf(load_float(A_log.data, A_log.dtype, head * A_log.strides[0]));
  }

  FLA_DEVICE float bias(int head, int channel) const {
    if (channel >= channels) return 0.0F;
    return load_float(dt_bias.data, dt_bias.dtype, head * dt_bias.strides[0] + channel * dt_bias.strides[1]);
  }

  FLA_DEVICE float log_decay(float biased, float head_rate) const {
    return bounded ? lower_bound * sigmoid(head_rate * biased) : -head_rate * softplus(biased);
  }

  // Its derivative with respect to the gate.
  FLA_DEVICE float slope(float biased, float head_rate) const {
    const float x = head_rate * biased;
    return head_rate * (bounded ? lower_bound * sigmoid(x) * sigmoid(-x) : -sigmoid(biased));
  }
};

// Four consecutive channels.
struct Quad {
  float x[4];

  FLA_DEVICE float squares() const { return (x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]); }
  FLA_DEVICE Quad times(float factor) const {
    return {{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}};
  }
};

// Of memory that is aligned to their total size.
FLA_DEVICE Quad read_quad(const void* elements, DType dtype) {
  if (dtype == DType::kFp32) {
    const float4 all = as_vector<float4>(static_cast<const float*>(elements));
    return {{all.x, all.y, all.z, all.w}};
  }
  const uint2 bits = as_vector<uint2>(static_cast<const uint16_t*>(elements));
  const float2 low = dtype == DType::kBf16 ? unpack<Bf16>(bits.x) : unpack<Fp16>(bits.x);
  const float2 high = dtype == DType::kBf16 ? unpack<Bf16>(bits.y) : unpack<Fp16>(bits.y);
  return {{low.x, low.y, high.x, high.y}};
}

FLA_DEVICE void write_quad(void* elements, DType dtype, const Quad& quad) {
  const float* x = quad.x;
  if (dtype == DType::kFp32) {
    as_vector<float4>(static_cast<float*>(elements)) = {x[0], x[1], x[2], x[3]};
  } else {
    as_vector<uint2>(static_cast<uint16_t*>(elements)) =
        dtype == DType::kBf16 ? uint2{pack<Bf16>(x[0], x[1]), pack<Bf16>(x[2], x[3])}
                              : uint2{pack<Fp16>(x[0], x[1]), pack<Fp16>(x[2], x[3])};
  }
}

// The first `count` of four strided elements; the others are zero.
FLA_OUTLINED Quad gather_quad(const void* first, DType dtype, int64_t stride, int count) {
  Quad quad{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) quad.x[i] = load_float(first, dtype, i * stride);
  }
  return quad;
}

FLA_OUTLINED void scatter_quad(void* first, DType dtype, int64_t stride, int count, Quad quad) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < count) store_float(first, dtype, i * stride, quad.x[i]);
  }
}

// `column` is a multiple of 4.
FLA_DEVICE Quad load_quad(const GlobalMatrix& matrix, int row, int column) {
  if (!matrix.contains(row, column)) return {};
  const char* first = matrix.data + matrix.offset(row, column) * element_bytes(matrix.dtype);
  if (matrix.vectorized && column + 4 <= matrix.columns) return read_quad(first, matrix.dtype);
  return gather_quad(first, matrix.dtype, matrix.column_stride, matrix.columns - column);
}

FLA_DEVICE void store_quad(const GlobalMatrix& matrix, int row, int column, const Quad& quad) {
  if (!matrix.contains(row, column)) return;
  char* first = matrix.data + matrix.offset(row, column) * element_bytes(matrix.dtype);
  if (matrix.vectorized && column + 4 <= matrix.columns) {
    write_quad(first, matrix.dtype, quad);
  } else {
    scatter_quad(first, matrix.dtype, matrix.column_stride, matrix.columns - column, quad);
  }
}

FLA_OUTLINED void copy_elements(char* dense, const char* first, int64_t stride, int count, int bytes) {
  for (int i = lane_index(); i < count; i += kWarpSize) {
    if (bytes == 4) {
      reinterpret_cast<uint32_t*>(dense)[i] = reinterpret_cast<const uint32_t*>(first)[i * stride];
    } else {
      reinterpret_cast<uint16_t*>(dense)[i] = reinterpret_cast<const uint16_t*>(first)[i * stride];
    }
  }
}

// Room in shared memory for one row of up to kChannels, in its stored type, so that it can be fetched early.
// The same warp opens a matrix once, and after sync_warp fetches; after wait_copies and sync_warp it reads.
template <int kChannels>
struct alignas(16) StagedRow {
  static constexpr int kBytes = 4 * kChannels;
  char bytes[kBytes];
  char* first_row;
  int64_t row_bytes;
  int vector_bytes;  // of a row that moves in vectors, or else 0

  FLA_DEVICE void open(const GlobalMatrix& matrix) {
    for (int at = 16 * lane_index(); at < kBytes; at += 16 * kWarpSize)
      as_vector<uint4>(bytes + at) = {0, 0, 0, 0};
    if (lane_index() > 0) return;
    first_row = matrix.data;
    row_bytes = matrix.row_stride * element_bytes(matrix.dtype);
    vector_bytes = matrix.vectorized ? matrix.columns * element_bytes(matrix.dtype) : 0;
  }

  FLA_DEVICE const char* source(int row) const {
    return in_global_memory(first_row) + static_cast<uint32_t>(row) * row_bytes;
  }

  // `tensor` is the one that the matrix is part of.
  FLA_DEVICE void fetch(const GlobalTensor& tensor, int row) {
    const char* first = source(row);
#pragma unroll
    for (int step = 0; step < kBytes; step += 16 * kWarpSize) {
      const int at = step + 16 * lane_index();
      if (at < vector_bytes) copy_async(bytes + at, first + at, min(16, vector_bytes - at));
    }
    if (!tensor.vectorized && tensor.present())
      copy_elements(bytes, first, tensor.strides[3], tensor.columns, element_bytes(tensor.dtype));
  }

  FLA_DEVICE Quad quad(int column, DType dtype) const {
    return read_quad(bytes + column * element_bytes(dtype), dtype);
  }
};

}  // namespace fla_verify::gpu
