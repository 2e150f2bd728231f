#include "gpu/based/segments.cuh"

namespace fla_verify::gpu::taylor {

void launch_segments(DType dtype, Pass pass, const Sweep& sweep, const Own& own, Stream stream) {
  with_type(dtype, [&]<class T>(T) {
    if (pass == Pass::kOutput) launch_pass<T, Pass::kOutput>(sweep, own, stream);
    if (pass == Pass::kQueryGradient) launch_pass<T, Pass::kQueryGradient>(sweep, own, stream);
    if (pass == Pass::kKeyGradients) launch_pass<T, Pass::kKeyGradients>(sweep, own, stream);
  });
}

}  // namespace fla_verify::gpu::taylor
