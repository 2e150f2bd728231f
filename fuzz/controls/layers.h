// GDN-2, RWKV-7 and Mamba-2, and the convolution and the norm around them, in float and token by token.
#pragma once

#include "fuzz/controls/launch.h"

namespace fla_verify::controls {

// Each returns the outputs and, if head.backward, the gradients.
Matrices gdn2(const Head& head);
Matrices rwkv7(const Head& head);
Matrices mamba2(const Head& head);
Matrices causal_conv1d(const Head& head);
Matrices gated_rms_norm(const Head& head);

// Whether the call's tensors are [B, T, D], with no heads.
inline bool is_headless(const FlaCall& call) { return call.tensors[0].tensor.ndim == 3; }

// The launch for those, in which a Head has all channels of one sequence.
class HeadlessLaunch : public Launch {
 public:
  using Launch::Launch;

  void run_sequences();

 protected:
  Window locate(const FlaTensor& tensor, const Sequence& sequence, int64_t head) const override;
  Matrices compute(const Head& head) override;
};

}  // namespace fla_verify::controls
