// Three faults that need a real GPU, planted in a plain forward kernel for gated_oja_rule and
// gated_delta_rule. In the terms of fuzz/controls/head.h:
//
// Ownership
//   Block: one sequence and wide head; it visits the tokens in order, with M in the workspace.
//   Thread: one row of M while it is updated, and one channel of o while it is read.
//   A token's q, x and decay pass through shared memory, between barriers.
//
// Faults
//   cuda-overwrite  o is stored for whole chunks, past the end of the sequence.
//   cuda-race       No barrier keeps the next token's loads from overtaking this token's readout.
//   cuda-hang       An empty sequence waits for a tile that nobody loads. It gives up after 20 seconds of
//                   the device's clock, so that it cannot wedge a GPU that others use.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <fla_plugin.h>

#include <algorithm>
#include <cstdio>
#include <cuda/std/chrono>
#include <iterator>
#include <string_view>

#include "reference/tensor/chunk.h"

namespace {

using Clock = cuda::std::chrono::system_clock;

constexpr int kThreads = 256, kChunk = fla_verify::kUsualChunk, kHangSeconds = 20;
constexpr size_t kDeadlineBytes = 256;

enum class Fault { overwrite, race, hang };

struct View {
  void* data = nullptr;
  DLDataType type{};
  int64_t strides[4] = {};

  __device__ int64_t offset(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
  __device__ float get(int64_t a, int64_t b, int64_t c, int64_t d, float absent = 0) const {
    if (data == nullptr) return absent;
    const int64_t i = offset(a, b, c, d);
    if (type.bits == 32) return static_cast<const float*>(data)[i];
    if (type.code == kDLBfloat) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[i]);
    return __half2float(static_cast<const __half*>(data)[i]);
  }
  __device__ void set(int64_t a, int64_t b, int64_t c, int64_t d, float value) const {
    if (data == nullptr) return;
    const int64_t i = offset(a, b, c, d);
    if (type.bits == 32) {
      static_cast<float*>(data)[i] = value;
    } else if (type.code == kDLBfloat) {
      static_cast<__nv_bfloat16*>(data)[i] = __float2bfloat16(value);
    } else {
      static_cast<__half*>(data)[i] = __float2half(value);
    }
  }
  __device__ int64_t index(int64_t i) const {
    return type.bits == 64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

struct Problem {
  View q, k, v, g, beta, initial_state, offsets, o, final_state;
  int64_t T, sequences, heads, group, K, V;
  float scale;
  bool oja;
  Fault fault;
  Clock::time_point* deadline;
  float* memories;
};

__global__ void set_deadline(Clock::time_point* deadline) {
  *deadline = Clock::now() + cuda::std::chrono::seconds(kHangSeconds);
}

__global__ void scan(const Problem p) {
  __shared__ float q[kThreads], x[kThreads], decay[kThreads];
  __shared__ volatile int tiles_loaded;
  const int64_t n = blockIdx.x / p.heads, h = blockIdx.x % p.heads, shared_head = h / p.group;
  const bool packed = p.offsets.data != nullptr;
  const int64_t b = packed ? 0 : n, begin = packed ? p.offsets.index(n) : 0;
  const int64_t end = packed ? p.offsets.index(n + 1) : p.T;
  const int i = threadIdx.x, rows = p.oja ? p.K : p.V, columns = p.oja ? p.V : p.K;
  float* M = p.memories + blockIdx.x * p.K * p.V;  // column-major

  if (i == 0) tiles_loaded = (end - begin + kChunk - 1) / kChunk;
  for (int c = 0; c < columns && i < rows; ++c) {
    M[c * rows + i] = p.initial_state.get(n, h, p.oja ? i : c, p.oja ? c : i);
  }
  __syncthreads();
  while (p.fault == Fault::hang && tiles_loaded == 0 && Clock::now() < *p.deadline) __nanosleep(1000);

  for (int64_t t = begin; t < end; ++t) {
    if (i < p.K) q[i] = p.scale * p.q.get(b, t, shared_head, i);
    if (i < columns) {
      x[i] = p.oja ? p.v.get(b, t, h, i) : p.k.get(b, t, shared_head, i);
      decay[i] = expf(p.g.get(b, t, h, i));
    }
    __syncthreads();
    if (i < rows) {
      float error = p.oja ? p.k.get(b, t, shared_head, i) : p.v.get(b, t, h, i);
      for (int c = 0; c < columns; ++c) error -= (M[c * rows + i] *= decay[c]) * x[c];
      error *= p.beta.get(b, t, h, i, 1);
      for (int c = 0; c < columns; ++c) M[c * rows + i] += error * x[c];
    }
    __syncthreads();
    if (i < p.V) {
      float sum = 0;
      for (int j = 0; j < p.K; ++j) sum += q[j] * M[p.oja ? i * rows + j : j * rows + i];
      p.o.set(b, t, h, i, sum);
    }
    if (p.fault != Fault::race) __syncthreads();
  }

  for (int64_t t = end; p.fault == Fault::overwrite && i < p.V && (t - begin) % kChunk != 0; ++t) {
    p.o.set(b, t, h, i, 0);
  }
  for (int c = 0; c < columns && i < rows; ++c) {
    p.final_state.set(n, h, p.oja ? i : c, p.oja ? c : i, M[c * rows + i]);
  }
}

// An axis that the tensor lacks gets stride 0, which repeats it.
View view_of(const FlaCall* call, const char* name) {
  const DLTensor* tensor = fla_tensor(call, name);
  if (tensor == nullptr) return {};
  View view{tensor->data, tensor->dtype};
  std::copy_n(tensor->strides, tensor->ndim, view.strides);
  return view;
}

Problem problem_of(const FlaCall* call) {
  const int64_t *k = fla_tensor(call, "k")->shape, *v = fla_tensor(call, "v")->shape;
  const DLTensor* offsets = fla_tensor(call, "cu_seqlens");
  const std::string_view kind = call->variant;
  const bool oja = std::string_view(call->op) == "gated_oja_rule";
  return {view_of(call, "q"),
          view_of(call, "k"),
          view_of(call, "v"),
          view_of(call, oja ? "gv" : "g"),
          view_of(call, "beta"),
          view_of(call, "initial_state"),
          view_of(call, "cu_seqlens"),
          view_of(call, "o"),
          view_of(call, "final_state"),
          v[1],
          offsets != nullptr ? offsets->shape[0] - 1 : v[0],
          v[2],
          v[2] / k[2],
          k[3],
          v[3],
          static_cast<float>(fla_option(call, "scale")->number),
          oja,
          kind == "cuda-race" ? Fault::race : (kind == "cuda-hang" ? Fault::hang : Fault::overwrite)};
}

int plan(const FlaCall* call, FlaPlan* plan) {
  const Problem p = problem_of(call);
  bool plain = fla_tensor(call, "A_log") == nullptr && fla_tensor(call, "state_indices") == nullptr;
  for (const char* flag : {"use_q_l2norm", "use_k_l2norm", "beta_is_logit"}) {
    plain = plain && fla_option(call, flag)->number == 0;
  }
  if (!plain || p.q.type.bits == 64 || p.K > kThreads || p.V > kThreads) {
    std::snprintf(call->message, FLA_MESSAGE_BYTES,
                  "it takes no fused activation, pool, fp64, or size above 256");
    return FLA_UNSUPPORTED;
  }
  plan->forward_workspace_bytes = kDeadlineBytes + sizeof(float) * p.sequences * p.heads * p.K * p.V;
  return FLA_OK;
}

int forward(const FlaCall* call) {
  Problem p = problem_of(call);
  p.deadline = static_cast<Clock::time_point*>(call->workspace);
  p.memories = static_cast<float*>(call->workspace) + kDeadlineBytes / sizeof(float);
  const auto stream = static_cast<cudaStream_t>(call->stream);
  set_deadline<<<1, 1, 0, stream>>>(p.deadline);
  scan<<<p.sequences * p.heads, kThreads, 0, stream>>>(p);
  const cudaError_t status = cudaGetLastError();
  if (status == cudaSuccess) return FLA_OK;
  std::snprintf(call->message, FLA_MESSAGE_BYTES, "%s", cudaGetErrorString(status));
  return FLA_ERROR;
}

constexpr FlaVariant kVariants[] = {
    {"gated_oja_rule", "cuda-overwrite"}, {"gated_delta_rule", "cuda-overwrite"},
    {"gated_oja_rule", "cuda-race"},      {"gated_delta_rule", "cuda-race"},
    {"gated_oja_rule", "cuda-hang"},      {"gated_delta_rule", "cuda-hang"}};

}  // namespace

const FlaPlugin* fla_plugin_entry() {
  static const FlaPlugin plugin{sizeof(FlaPlugin),
                                FLA_PLUGIN_VERSION,
                                "fla-verify's CUDA mutants",
                                kDLCUDA,
                                kVariants,
                                std::size(kVariants),
                                plan,
                                forward,
                                nullptr};
  return &plugin;
}
