// The forward scan: scan.cuh, with the step of forward_step.cuh.
#include "gpu/recurrences/chunked/forward_step.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct ForwardStep {
  static constexpr bool kReverse = false;

  template <class Use>
  static FLA_DEVICE void choose(const Problem& p, Use use) {
    const bool reads = p.x_weights != nullptr;
    if (!p.corrects) {
      reads ? use(ForwardCase<false, true>{}) : use(ForwardCase<false, false>{});
    } else {
      reads ? use(ForwardCase<true, true>{}) : use(ForwardCase<true, false>{});
    }
  }
};

}  // namespace

void summarize_forward(const Problem& problem, const OpenEnds& ends, Stream stream) {
  summarize<ForwardStep>(problem, ends, stream);
}

void scan_forward(const Problem& problem, Stream stream) { scan<ForwardStep>(problem, nullptr, stream); }

}  // namespace fla_verify::gpu::chunked
