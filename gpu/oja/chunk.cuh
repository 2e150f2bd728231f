// The chunk-parallel kernels that are Oja's own. The rest is in chunked/, with x = v, y = k and M = S.
#pragma once

#include "gpu/chunked/scan.cuh"

namespace fla_verify::gpu::chunked {

struct OjaOutputParams {
  Geometry size;
  Trace trace;
  GlobalTensor q, v, gates, o;
  StateSlots slots;
  int group;
  float scale;
};

// Also leaves P = scale lower(Q U^T) in the trace's weights.
void compute_oja_output(const OjaOutputParams& params, Stream stream);

struct OjaGradientParams {
  Geometry size;
  Factors factors;
  Trace forward, reverse;
  const Square* decayed;  // Z
  GlobalTensor k, v, gates, beta, o, d_o;
  GlobalTensor dq, dk, dv, dgates, dbeta;  // dq and dk for each value head
  BetaRule beta_rule;
  int group;
  float scale;
};

void compute_oja_query_gradient(const OjaGradientParams& params, Stream stream);
void compute_oja_other_gradients(const OjaGradientParams& params, Stream stream);

}  // namespace fla_verify::gpu::chunked
