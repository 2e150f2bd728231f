#include "gpu/triangular/kkt.h"

// Arguments are checked before anything is launched, so this needs no GPU.
int main() {
  try {
    fla_verify::gpu::scaled_dot_kkt({}, nullptr);
  } catch (const fla_verify::gpu::Error& error) {
    return error.kind() == fla_verify::gpu::Error::Kind::kInvalid ? 0 : 1;
  }
  return 1;
}
