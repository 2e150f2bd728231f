#include "gpu/path_attn/path_attn.h"

#include "gpu/core/check.h"
#include "gpu/path_attn/decode.h"
#include "gpu/plugin/variants.h"

namespace fla_verify::gpu::plugin {
namespace {

PathAttnArgs path_args(const Call& call) {
  return {.q = call.tensor("q"),
          .k = call.tensor("k"),
          .v = call.tensor("v"),
          .w = call.tensor("w"),
          .beta = call.tensor("beta"),
          .g = call.tensor("g"),
          .cu_seqlens = call.tensor("cu_seqlens"),
          .o = call.tensor("o"),
          .lse = call.tensor("lse"),
          .k_cache = call.tensor("k_cache"),
          .scale = call.number("scale")};
}

PathAttnGradients path_gradients(const Call& call) {
  return {.d_o = call.tensor("do"),
          .dlse = call.tensor("dlse"),
          .dq = call.tensor("dq"),
          .dk = call.tensor("dk"),
          .dv = call.tensor("dv"),
          .dw = call.tensor("dw"),
          .dbeta = call.tensor("dbeta"),
          .dg = call.tensor("dg")};
}

void plan(const Call& call, FlaPlan& plan) {
  const PathAttnArgs args = path_args(call);
  plan.forward_workspace_bytes = workspace_bytes(args);
  if (!call.needs_backward()) return;
  if (call.tensor("dk_cache")) {
    call.refuse("dk_cache is given.", "the key cache has no backward on the GPU.", "detach k_cache.");
  }
  check(args, path_gradients(call));
  plan.backward_workspace_bytes = backward_workspace_bytes(args);
}

void forward(const Call& call) { path_attn(path_args(call), call.workspace(), call.stream()); }

void backward(const Call& call) {
  path_attn_backward(path_args(call), path_gradients(call), call.workspace(), call.stream());
}

// A whole call as one decode step for each token, which lets the verifier judge that step. The key cache is
// fp32, so that its rounding does not pile up: the call's own if that is fp32, and else one in the workspace.
class TokenByToken {
 public:
  static constexpr int64_t kMaxTokens = 300;

  explicit TokenByToken(const Call& call) : args_(path_args(call)), arena_(call.workspace()) {
    check(args_);
    if (args_.cu_seqlens || tokens() == 0 || tokens() > kMaxTokens) {
      call.refuse("The call is packed, empty or over 300 tokens long.",
                  "this variant starts a step for each token.", "use the chunk variant.");
    }
    k_cache_ = writes_k_cache() ? args_.k_cache : cache_for(args_.k, DType::kFp32);
    v_cache_ = cache_for(args_.v, args_.v.dtype);
    if (args_.g) g_cache_ = cache_for(args_.g, args_.g.dtype);
    rest_.bytes = gpu::workspace_bytes(step(0));
    rest_.data = arena_.take<char>(static_cast<int64_t>(rest_.bytes));
  }

  bool writes_k_cache() const { return args_.k_cache && args_.k_cache.dtype == DType::kFp32; }
  size_t workspace_bytes() const { return arena_.bytes(); }

  void run(Stream stream) const {
    for (int64_t t = 0; t < tokens(); ++t) path_attn_decode(step(t), rest_, stream);
  }

 private:
  int64_t tokens() const { return args_.q.shape[1]; }

  // While planning there is no workspace, and the address of lse stands in for the checks.
  Output cache_for(const Input& input, DType dtype) {
    Output cache{nullptr, dtype, input.rank, input.shape};
    int64_t elements = 1;
    for (int axis = input.rank - 1; axis >= 0; --axis) {
      cache.strides[axis] = elements;
      elements *= input.shape[axis];
    }
    char* data = arena_.take<char>(elements * element_bytes(dtype));
    cache.data = data != nullptr ? data : args_.lse.data;
    return cache;
  }

  template <class Pointer>
  static TensorView<Pointer> token(TensorView<Pointer> view, int64_t t) {
    if (!view) return view;
    using Bytes = std::conditional_t<std::is_same_v<Pointer, void*>, char*, const char*>;
    view.data = static_cast<Bytes>(view.data) + t * view.strides[1] * element_bytes(view.dtype);
    view.shape[1] = 1;
    return view;
  }

  PathDecodeArgs step(int64_t t) const {
    return {.q = token(args_.q, t),
            .k = token(args_.k, t),
            .v = token(args_.v, t),
            .w = token(args_.w, t),
            .beta = token(args_.beta, t),
            .g = token(args_.g, t),
            .k_cache = k_cache_,
            .v_cache = v_cache_,
            .g_cache = g_cache_,
            .o = token(args_.o, t),
            .lse = token(args_.lse, t),
            .length = t,
            .scale = args_.scale};
  }

  PathAttnArgs args_;
  Arena arena_;
  Output k_cache_, v_cache_, g_cache_;
  Workspace rest_;
};

void plan_decode(const Call& call, FlaPlan& plan) {
  const TokenByToken steps(call);
  plan.precision = FLA_PRECISION_FP32;
  plan.forward_workspace_bytes = steps.workspace_bytes();
  if (!steps.writes_k_cache()) plan.omitted = "k_cache";
}

void decode(const Call& call) { TokenByToken(call).run(call.stream()); }

}  // namespace

Binding path_attn_binding() { return {{"path_attn", "chunk"}, plan, forward, backward}; }

Binding path_decode_binding() { return {{"path_attn", "decode"}, plan_decode, decode, nullptr}; }

}  // namespace fla_verify::gpu::plugin
