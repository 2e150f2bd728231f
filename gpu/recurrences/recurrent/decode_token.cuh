// One token on its way into the decode kernel. The warps share out its inputs, and each thread starts all its
// loads before it waits for any.
#pragma once

#include "gpu/recurrences/recurrent/steps.cuh"

namespace fla_verify::gpu::recurrent {

struct Position {
  int batch, token;
};

// A vector for each token and head. Strides are in bytes.
struct Operand {
  char* data;
  int64_t batch_stride, token_stride, head_stride, channel_stride;
  int channels;  // 0 if it is absent
  DType dtype;

  static Operand of_tokens(const GlobalTensor& tensor) {
    const int bytes = element_bytes(tensor.dtype);
    const auto& [batch, token, head, channel] = tensor.strides;
    return {tensor.data,     batch * bytes,  token * bytes, head * bytes,
            channel * bytes, tensor.columns, tensor.dtype};
  }

  // [HV] or [HV, channels]. The first repeats along the channels.
  static Operand of_weights(const GlobalTensor& tensor, int channels) {
    const int bytes = element_bytes(tensor.dtype);
    return {tensor.data,
            0,
            0,
            tensor.strides[0] * bytes,
            tensor.strides[1] * bytes,
            tensor.present() ? channels : 0,
            tensor.dtype};
  }

  FLA_DEVICE char* at(Position position, uint32_t head, uint32_t channel) const {
    return data + static_cast<uint32_t>(position.batch) * batch_stride +
           static_cast<uint32_t>(position.token) * token_stride + head * head_stride +
           channel * channel_stride;
  }
  FLA_DEVICE StoredNumber fetch(Position position, int head, int channel) const {
    return {in_global_memory(pinned(at(position, head, channel))), dtype, channel < channels};
  }
  FLA_DEVICE void store(Position position, int head, int channel, float x) const {
    if (channel < channels) store_float(at(position, head, channel), dtype, 0, x);
  }
};

// In shared memory. Past M's rows and columns, q, x and y are zero and the others are finite.
struct alignas(16) DecodeToken {
  enum { kQ, kX, kY, kVectors };
  float vectors[kVectors][kMaxHeadSize];
  float decay[kMaxHeadSize], beta[kMaxHeadSize];
};

// One of q, x and y. A warp takes it, and each lane 8 of its channels.
struct VectorSource {
  static constexpr int kRun = kMaxHeadSize / kWarpSize;
  struct alignas(16) Stored {
    uint4 bits[2];
  };

  Operand operand;
  float scale;
  bool grouped, normalized, in_vectors;

  explicit VectorSource(const Vectors& vectors)
      : operand(Operand::of_tokens(vectors.tensor)),
        scale(vectors.scale),
        grouped(vectors.group > 1),
        normalized(vectors.normalized),
        in_vectors(vectors.tensor.vectorized && vectors.tensor.columns % kRun == 0) {}

  FLA_DEVICE Stored fetch(const char* run) const {
    const bool wanted = in_vectors && kRun * lane_index() < operand.channels;
    return {{wanted ? as_vector<uint4>(run) : uint4{},
             wanted && operand.dtype == DType::kFp32 ? as_vector<uint4>(run + 16) : uint4{}}};
  }

  FLA_DEVICE void finish(const char* run, const Stored& stored, float* target) const {
    Quad low, high;
    with_type(operand.dtype, [&]<class T>(T) {
      const T* elements = reinterpret_cast<const T*>(stored.bits);
      low = read_quad(elements, kDTypeOf<T>);
      high = read_quad(elements + 4, kDTypeOf<T>);
    });
    if (!in_vectors) [[unlikely]] {
      const int64_t stride = operand.channel_stride >> (operand.dtype == DType::kFp32 ? 2 : 1);
      const int count = operand.channels - kRun * lane_index();
      low = gather_quad(run, operand.dtype, stride, count);
      high = gather_quad(run + 4 * operand.channel_stride, operand.dtype, stride, count - 4);
    }
    const float factor =
        normalized ? scale * rsqrtf(warp_sum(low.squares() + high.squares()) + kNormEpsilon) : scale;
    write_quad(target + kRun * lane_index(), DType::kFp32, low.times(factor));
    write_quad(target + kRun * lane_index() + 4, DType::kFp32, high.times(factor));
  }
};

struct TokenSource {
  static constexpr int kBetaWarp = DecodeToken::kY, kGateWarp = DecodeToken::kVectors;

  bool gate_per_channel, beta_per_channel;
  BetaRule beta_rule;
  VectorSource vectors[DecodeToken::kVectors];
  Operand gate, A_log, dt_bias, beta;
  GateRule gate_rule;

  explicit TokenSource(const Steps& in)
      : gate_per_channel(in.gate_per_channel),
        beta_per_channel(in.beta_per_channel),
        beta_rule(in.beta_rule),
        vectors{VectorSource(in.q), VectorSource(in.x), VectorSource(in.y)},
        gate(Operand::of_tokens(in.gate)),
        A_log(Operand::of_weights(in.gate_rule.A_log, 1)),
        dt_bias(Operand::of_weights(in.gate_rule.dt_bias, in.gate.columns)),
        beta(Operand::of_tokens(in.beta)),
        gate_rule(in.gate_rule) {}

  // What a thread has started to load.
  struct Fetched {
    int warp;
    const char* run;
    VectorSource::Stored vector;
    StoredNumber gate, log_rate, bias, beta;
  };

  // One warp takes a gate or a beta that the head shares. Else each thread takes a channel, so the block
  // needs a thread for each, and at least four warps.
  FLA_DEVICE Fetched fetch(Position position, int head, int key_head) const {
    Fetched own{.warp = shuffle(warp_index(), 0)};
    if (own.warp < DecodeToken::kVectors) {
      const VectorSource& source = vectors[own.warp];
      own.run =
          source.operand.at(position, source.grouped ? key_head : head, VectorSource::kRun * lane_index());
      own.vector = source.fetch(own.run);
    }
    if (gate_per_channel || own.warp == kGateWarp) {
      const int channel = gate_per_channel ? thread_index() : 0;
      own.gate = gate.fetch(position, head, channel);
      own.log_rate = A_log.fetch({}, head, 0);
      own.bias = dt_bias.fetch({}, head, channel);
    }
    if (beta_per_channel || own.warp == kBetaWarp)
      own.beta = beta.fetch(position, head, beta_per_channel ? thread_index() : 0);
    return own;
  }

  // Applies the options, and ends with a barrier.
  FLA_DEVICE void finish(const Fetched& own, DecodeToken& token) const {
    if (own.warp < DecodeToken::kVectors)
      vectors[own.warp].finish(own.run, own.vector, token.vectors[own.warp]);
    if (gate_per_channel || own.warp == kGateWarp) {
      float g = own.gate.get(gate.dtype);
      if (A_log.channels > 0)
        g = gate_rule.log_decay(g + own.bias.get(dt_bias.dtype), expf(own.log_rate.get(A_log.dtype)));
      spread(token.decay, gate_per_channel, decay_of(g));
    }
    if (beta_per_channel || own.warp == kBetaWarp)
      spread(token.beta, beta_per_channel, beta_rule(own.beta.get(beta.dtype)));
    sync_block();
  }

 private:
  static FLA_DEVICE void spread(float* target, bool per_channel, float x) {
    if (per_channel) {
      target[thread_index()] = x;
      return;
    }
#pragma unroll
    for (int c = 0; c < kMaxHeadSize; c += 4 * kWarpSize)
      as_vector<float4>(target + c + 4 * lane_index()) = {x, x, x, x};
  }
};

}  // namespace fla_verify::gpu::recurrent
