#include "verify/judge/tolerance/noise.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "reference/core/evaluate.h"
#include "reference/core/parallel.h"

namespace fla_verify::tolerance {
namespace {

struct Family {
  Rounding::Kind kind;
  int first_chunk, chunk;          // in its first run, and after it
  std::array<int, 2> late_chunks;  // in place of its last shifts, by turns; 0 keeps the shift
};

// Errors grow with the chunk, and so does the cost. Only a result that is in doubt meets the longest.
constexpr std::array<Family, kFamilies> kPlan = {{{Rounding::Kind::keyed, 128, 256, {0, 128}},
                                                  {Rounding::Kind::keyed, 64, 64, {0, 48}},
                                                  {Rounding::Kind::keyed, 16, 16, {1, 32}},
                                                  {Rounding::Kind::independent, 128, 256, {0, 128}}}};

constexpr int kFirstLateRound = 6, kEdgeRuns = 8 * kFamilies;
constexpr uint64_t kFirstEdgeSeed = 1000;

// Every second run of a family shifts the chunk grid. Golden-ratio steps spread the shifts evenly. The last
// runs also try other sizes: when a key repeats, the error at an edge depends on how many chunks came before,
// and in chunks of 1 every token is at an edge. Those cost too much where a token meets all earlier ones, and
// fp32's noise allows for them already.
Rounding rounding_of(const Call& call, int run, Precision precision) {
  const Family& family = kPlan[run % kFamilies];
  const int round = run / kFamilies;
  const int turn = family.chunk == family.first_chunk ? round : round - 1;  // among the runs with `chunk`
  const int late = round >= kFirstLateRound && turn % 2 == 1 ? family.late_chunks[turn / 2 % 2] : 0;
  const bool by_token = !call.op().quadratic && precision >= Precision::tf32;
  const bool other = late > (by_token ? 0 : 1);
  const int chunk = other ? late : (round == 0 ? family.first_chunk : family.chunk);
  const double shift = turn % 2 == 1 && !other ? std::fmod(run * 0.381966, 1.0) : 0;
  return {.kind = family.kind,
          .precision = std::max(precision, Precision::fp32),
          .chunk = chunk,
          .phase = static_cast<int>(shift * chunk),
          .seed = static_cast<uint64_t>(run) + 1,
          .fp16_inputs = call.default_precision() == Precision::fp16};
}

// The chunked form rounds the operands of products. That is nearly all the error of a kernel whose operands
// are narrower than its sums, but not of an fp32 or fp64 kernel. Its fp32 noise is already two bits coarse,
// and its fp32 arithmetic is not. Noise of fp64's size would be no larger than the oracle's own, so fp32's is
// scaled down to 32 times that.
double magnification(Precision precision, int64_t longest) {
  if (precision >= Precision::tf32) return 1;
  return accumulation(longest) / 2 * (precision == Precision::fp32 ? 1 : 0x1p-24);
}

void magnify(Errors& errors, double factor) {
  for (Moments* view : {&errors.rows, &errors.balanced, &errors.channels}) {
    for (double& square : view->square) square *= factor * factor;
    for (double& product : view->product) product *= factor;
  }
}

}  // namespace

NoisyRuns::NoisyRuns(const Call& call, const std::vector<Views>& views, const Tensors& clean,
                     Precision precision, int threads)
    : call_(call),
      views_(views),
      clean_(clean),
      precision_(precision),
      threads_(threads),
      errors_(views.size()) {}

std::span<const Errors> NoisyRuns::errors(std::size_t result, int first, int last) {
  extend_to(last);
  return std::span(errors_[result]).subspan(first, last - first);
}

EdgeRuns NoisyRuns::with_edge_at(std::size_t result, int64_t token) const {
  EdgeRuns edge{token, std::vector<Errors>(kEdgeRuns)};
  const std::string& name = call_.results()[result].name;
  parallel_for(kEdgeRuns, threads_, [&](int64_t run) {
    const int64_t begin = token + run / kFamilies % 2;  // of a chunk: at the token, or just after it
    Rounding rounding = rounding_of(call_, static_cast<int>(run % kFamilies), precision_);
    rounding.chunk = kPlan[run % kFamilies].chunk;
    rounding.phase = static_cast<int>((rounding.chunk - begin % rounding.chunk) % rounding.chunk);
    rounding.seed = kFirstEdgeSeed + run;
    edge.runs[run] = views_[result].errors(evaluate_chunked(call_, rounding).at(name), clean_.at(name));
  });
  return edge;
}

bool NoisyRuns::has_fp16_range() const { return rounding_of(call_, 0, precision_).has_fp16_range(); }

double NoisyRuns::peak() {
  if (!peak_) {
    std::array<double, kFamilies> peaks{};
    parallel_for(kFamilies, threads_, [&](int64_t run) {
      evaluate_chunked(call_, rounding_of(call_, static_cast<int>(run), precision_), &peaks[run]);
    });
    peak_ = std::ranges::max(peaks);
  }
  return *peak_;
}

void NoisyRuns::extend_to(int count) {
  const int done = static_cast<int>(errors_.front().size());
  if (count <= done) return;
  for (std::vector<Errors>& runs : errors_) runs.resize(count);

  const double factor = magnification(precision_, longest_sequence(call_));
  parallel_for(count - done, threads_, [&](int64_t i) {
    const int run = done + static_cast<int>(i);
    const Tensors noisy = evaluate_chunked(call_, rounding_of(call_, run, precision_));
    for (std::size_t result = 0; result < views_.size(); ++result) {
      const std::string& name = call_.results()[result].name;
      errors_[result][run] = views_[result].errors(noisy.at(name), clean_.at(name));
      if (factor != 1) magnify(errors_[result][run], factor);
    }
  });
}

}  // namespace fla_verify::tolerance
