/* A complete plugin: the gated delta rule on the CPU, forward and backward, for bf16 and fp32.
 *
 *   cc -O2 -shared -fPIC -I FOLDER_OF_FLA_PLUGIN_H gated_delta_rule.c -o libexample.so -lm
 *   fla-verify check --impl ./libexample.so
 *
 * For one head and each token, with S of shape [K, V]:
 *
 *   D = exp(g) S      r = v - D^T k      S = D + beta k r^T      o = scale S^T q
 *
 * The forward saves the state before every token, which is the simplest way to a backward.
 */
#include <fla_plugin.h>
#include <math.h>
#include <stdio.h>

/* Elements, under any strides. An absent tensor reads as zero and ignores writes. */

static int64_t offset(const DLTensor* x, int64_t a, int64_t b, int64_t c, int64_t d) {
  return a * x->strides[0] + b * x->strides[1] + c * x->strides[2] + (x->ndim > 3 ? d * x->strides[3] : 0);
}

static float get(const DLTensor* x, int64_t a, int64_t b, int64_t c, int64_t d) {
  if (!x) return 0;
  if (x->dtype.bits == 32) return ((const float*)x->data)[offset(x, a, b, c, d)];
  const uint32_t bits = (uint32_t)((const uint16_t*)x->data)[offset(x, a, b, c, d)] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void put(const DLTensor* x, int64_t a, int64_t b, int64_t c, int64_t d, float value) {
  if (!x) return;
  if (x->dtype.bits == 32) {
    ((float*)x->data)[offset(x, a, b, c, d)] = value;
    return;
  }
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  ((uint16_t*)x->data)[offset(x, a, b, c, d)] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* The call's sizes and inputs. */

typedef struct {
  const FlaCall* call;
  const DLTensor *q, *k, *v, *g, *beta, *offsets;
  int64_t B, T, H, HV, K, V, N;
  float scale;
} Problem;

static Problem problem_of(const FlaCall* call) {
  const DLTensor *q = fla_tensor(call, "q"), *v = fla_tensor(call, "v"),
                 *offsets = fla_tensor(call, "cu_seqlens");
  return (Problem){.call = call,
                   .q = q,
                   .k = fla_tensor(call, "k"),
                   .v = v,
                   .g = fla_tensor(call, "g"),
                   .beta = fla_tensor(call, "beta"),
                   .offsets = offsets,
                   .B = q->shape[0],
                   .T = q->shape[1],
                   .H = q->shape[2],
                   .HV = v->shape[2],
                   .K = q->shape[3],
                   .V = v->shape[3],
                   .N = offsets ? offsets->shape[0] - 1 : q->shape[0],
                   .scale = (float)fla_option(call, "scale")->number};
}

typedef struct {
  int64_t batch, begin, end;
} Sequence;

static Sequence sequence_of(const Problem* p, int64_t n) {
  if (!p->offsets) return (Sequence){n, 0, p->T};
  const int32_t* narrow = p->offsets->data;
  const int64_t* wide = p->offsets->data;
  return p->offsets->dtype.bits == 32 ? (Sequence){0, narrow[n], narrow[n + 1]}
                                      : (Sequence){0, wide[n], wide[n + 1]};
}

static float* saved_state(const Problem* p, int64_t b, int64_t t, int64_t h) {
  return (float*)p->call->saved + ((b * p->T + t) * p->HV + h) * p->K * p->V;
}

static void load_state(const Problem* p, const char* name, int64_t n, int64_t h, float* S) {
  const DLTensor* x = fla_tensor(p->call, name);
  for (int64_t i = 0; i < p->K * p->V; ++i) S[i] = get(x, n, h, i / p->V, i % p->V);
}

static void store_state(const Problem* p, const char* name, int64_t n, int64_t h, const float* S) {
  const DLTensor* x = fla_tensor(p->call, name);
  for (int64_t i = 0; i < p->K * p->V; ++i) put(x, n, h, i / p->V, i % p->V, S[i]);
}

/* One token of one value head, as floats. */

enum { kLargestSize = 256 };

typedef struct {
  float q[kLargestSize], k[kLargestSize], r[kLargestSize], decay, beta;
} Token;

static Token token_of(const Problem* p, const float* S, int64_t b, int64_t t, int64_t h) {
  Token x = {.decay = expf(get(p->g, b, t, h, 0)), .beta = p->beta ? get(p->beta, b, t, h, 0) : 1};
  for (int64_t j = 0; j < p->V; ++j) x.r[j] = get(p->v, b, t, h, j);
  for (int64_t i = 0; i < p->K; ++i) {
    x.q[i] = p->scale * get(p->q, b, t, h / (p->HV / p->H), i);
    x.k[i] = get(p->k, b, t, h / (p->HV / p->H), i);
    for (int64_t j = 0; j < p->V; ++j) x.r[j] -= x.decay * S[i * p->V + j] * x.k[i];
  }
  return x;
}

/* Step 1: refuse what is not supported, and ask for memory. */

static int refuse(const FlaCall* call, const char* what) {
  snprintf(call->message, FLA_MESSAGE_BYTES, "%s is not supported", what);
  return FLA_UNSUPPORTED;
}

static int plan(const FlaCall* call, FlaPlan* plan) {
  static const char* const flags[] = {"use_q_l2norm", "use_k_l2norm", "beta_is_logit"};
  for (size_t i = 0; i < sizeof flags / sizeof *flags; ++i) {
    if (fla_option(call, flags[i])->number != 0) return refuse(call, flags[i]);
  }
  if (fla_tensor(call, "A_log")) return refuse(call, "a raw gate");
  if (fla_tensor(call, "state_indices")) return refuse(call, "a state pool");
  for (size_t i = 0; i < call->tensor_count; ++i) {
    const DLDataType type = call->tensors[i].tensor.dtype;
    if (type.code == kDLFloat && type.bits != 32) return refuse(call, "fp16 or fp64");
  }
  const Problem p = problem_of(call);
  if (p.K > kLargestSize || p.V > kLargestSize) return refuse(call, "K or V above 256");
  const size_t state = sizeof(float) * p.K * p.V, saved = call->needs_backward ? p.B * p.T * p.HV * state : 0;
  if (saved > (size_t)1 << 30) return refuse(call, "a backward with over 1 GiB of states");

  plan->precision = FLA_PRECISION_FP32;
  plan->forward_workspace_bytes = state;
  plan->backward_workspace_bytes = state + 2 * sizeof(float) * p.B * p.T * p.H * p.K;
  plan->saved_bytes = saved;
  return FLA_OK;
}

/* Step 2: the forward. Tokens past the last offset may be left unwritten. */

static void forward_head(const Problem* p, int64_t n, int64_t h) {
  const Sequence s = sequence_of(p, n);
  const DLTensor* o = fla_tensor(p->call, "o");
  float* S = p->call->workspace;
  load_state(p, "initial_state", n, h, S);
  for (int64_t t = s.begin; t < s.end; ++t) {
    if (p->call->needs_backward) memcpy(saved_state(p, s.batch, t, h), S, sizeof(float) * p->K * p->V);
    const Token x = token_of(p, S, s.batch, t, h);
    float read[kLargestSize] = {0};
    for (int64_t i = 0; i < p->K; ++i) {
      float* row = S + i * p->V;
      for (int64_t j = 0; j < p->V; ++j) {
        row[j] = x.decay * row[j] + x.beta * x.k[i] * x.r[j];
        read[j] += row[j] * x.q[i];
      }
    }
    for (int64_t j = 0; j < p->V; ++j) put(o, s.batch, t, h, j, read[j]);
  }
  store_state(p, "final_state", n, h, S);
}

static int forward(const FlaCall* call) {
  const Problem p = problem_of(call);
  for (int64_t i = 0; i < p.N * p.HV; ++i) forward_head(&p, i / p.HV, i % p.HV);
  return FLA_OK;
}

/* Step 3: the backward. dq and dk are summed over a group of heads in fp32, and rounded once. */

static void backward_token(const Problem* p, int64_t b, int64_t t, int64_t h, float* dS, float* dq,
                           float* dk) {
  const float* S = saved_state(p, b, t, h);
  const Token x = token_of(p, S, b, t, h);
  const DLTensor *cotangent = fla_tensor(p->call, "do"), *dv = fla_tensor(p->call, "dv");
  float d_o[kLargestSize], du[kLargestSize] = {0}, dbeta = 0, dg = 0; /* u = beta r */
  for (int64_t j = 0; j < p->V; ++j) d_o[j] = get(cotangent, b, t, h, j);
  for (int64_t i = 0; i < p->K; ++i) {
    for (int64_t j = 0, ij = i * p->V; j < p->V; ++j, ++ij) {
      dq[i] += p->scale * (x.decay * S[ij] + x.beta * x.k[i] * x.r[j]) * d_o[j];
      dS[ij] += x.q[i] * d_o[j];
      du[j] += dS[ij] * x.k[i];
    }
  }
  for (int64_t i = 0; i < p->K; ++i) {
    for (int64_t j = 0, ij = i * p->V; j < p->V; ++j, ++ij) {
      const float D = x.decay * S[ij], dD = dS[ij] - x.beta * x.k[i] * du[j];
      dk[i] += x.beta * (dS[ij] * x.r[j] - D * du[j]);
      dg += dD * D;
      dS[ij] = x.decay * dD;
    }
  }
  for (int64_t j = 0; j < p->V; ++j) {
    put(dv, b, t, h, j, x.beta * du[j]);
    dbeta += x.r[j] * du[j];
  }
  put(fla_tensor(p->call, "dbeta"), b, t, h, 0, dbeta);
  put(fla_tensor(p->call, "dg"), b, t, h, 0, dg);
}

/* Training adds every token's gradients to the weights, so those past the last offset must be 0. */
static void zero_padding(const Problem* p) {
  const int64_t first = p->N > 0 ? sequence_of(p, p->N - 1).end : 0;
  for (int64_t t = first; p->offsets && t < p->T; ++t) {
    for (int64_t h = 0; h < p->HV; ++h) {
      for (int64_t j = 0; j < p->V; ++j) put(fla_tensor(p->call, "dv"), 0, t, h, j, 0);
      put(fla_tensor(p->call, "dbeta"), 0, t, h, 0, 0);
      put(fla_tensor(p->call, "dg"), 0, t, h, 0, 0);
    }
  }
}

static int backward(const FlaCall* call) {
  const Problem p = problem_of(call);
  const int64_t keys = p.B * p.T * p.H * p.K;
  float *dS = call->workspace, *dq = dS + p.K * p.V, *dk = dq + keys;
  memset(dq, 0, 2 * sizeof(float) * keys); /* the workspace holds junk */
  for (int64_t i = 0; i < p.N * p.HV; ++i) {
    const int64_t n = i / p.HV, h = i % p.HV;
    const Sequence s = sequence_of(&p, n);
    load_state(&p, "dfinal_state", n, h, dS);
    for (int64_t t = s.end - 1; t >= s.begin; --t) {
      const int64_t row = ((s.batch * p.T + t) * p.H + h / (p.HV / p.H)) * p.K;
      backward_token(&p, s.batch, t, h, dS, dq + row, dk + row);
    }
    store_state(&p, "dinitial_state", n, h, dS);
  }
  const DLTensor *dq_out = fla_tensor(call, "dq"), *dk_out = fla_tensor(call, "dk");
  for (int64_t i = 0; i < keys; ++i) {
    const int64_t row = i / p.K, b = row / p.H / p.T, t = row / p.H % p.T;
    put(dq_out, b, t, row % p.H, i % p.K, dq[i]);
    put(dk_out, b, t, row % p.H, i % p.K, dk[i]);
  }
  zero_padding(&p);
  return FLA_OK;
}

const FlaPlugin* fla_plugin_entry(void) {
  static const FlaVariant variants[] = {{"gated_delta_rule", "recurrent"}};
  static const FlaPlugin plugin = {.size = sizeof(FlaPlugin),
                                   .version = FLA_PLUGIN_VERSION,
                                   .name = "example 1.0",
                                   .device_type = kDLCPU,
                                   .variants = variants,
                                   .variant_count = 1,
                                   .plan = plan,
                                   .forward = forward,
                                   .backward = backward};
  return &plugin;
}
