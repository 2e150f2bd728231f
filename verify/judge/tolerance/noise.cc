#include "verify/judge/tolerance/noise.h"

#include "reference/core/parallel.h"
#include "reference/core/serving_evaluator.h"

namespace fla_verify::tolerance {
namespace {

struct Grid {
  int chunk;
  bool shifted = false;
};

// The chunks of each round of runs, for each family; the last family's noise is independent, and the others'
// keyed. Errors grow with the chunk, and so does the cost, so only a result that is in doubt meets the
// longest. The last four rounds repeat. They also try other sizes: when a key repeats, the error at an edge
// depends on how many chunks came before, and in chunks of 1 every token is at an edge.
constexpr bool kShifted = true;
constexpr int kRounds = 10, kRepeatedRounds = 4;
// clang-format off
constexpr Grid kGrids[kRounds][kFamilies] = {
    {{128},           {64},           {16},           {128}},
    {{256},           {64, kShifted}, {16, kShifted}, {256}},
    {{256, kShifted}, {64},           {16},           {256, kShifted}},
    {{256},           {64, kShifted}, {16, kShifted}, {256}},
    {{256, kShifted}, {64},           {16},           {256, kShifted}},
    {{256},           {64, kShifted}, {16, kShifted}, {256}},
    {{256, kShifted}, {64},           {16},           {256, kShifted}},
    {{256},           {48},           {32},           {256}},
    {{128},           {64},           {16},           {128}},
    {{256},           {64, kShifted}, {1},            {256}}};
// clang-format on

constexpr int kEdgeRuns = 8 * kFamilies;
constexpr uint64_t kFirstEdgeSeed = 1000;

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

Rounding NoisyRuns::rounding_of(int run) const {
  const int family = run % kFamilies;
  int round = run / kFamilies;
  while (round >= kRounds) round -= kRepeatedRounds;
  Grid grid = kGrids[round][family];

  // Chunks of 1 cost too much where a token meets all earlier ones, and fp32's noise allows for them already.
  if (grid.chunk == 1 && (call_.op().quadratic || precision_ < Precision::tf32)) grid = kGrids[1][family];
  const double shift = grid.shifted ? std::fmod(run * 0.381966, 1.0) : 0;  // golden-ratio steps spread evenly
  return {.kind = family == kFamilies - 1 ? Rounding::Kind::independent : Rounding::Kind::keyed,
          .precision = std::max(precision_, Precision::fp32),
          .chunk = grid.chunk,
          .phase = static_cast<int>(shift * grid.chunk),
          .seed = static_cast<uint64_t>(run) + 1,
          .fp16_inputs = call_.default_precision() == Precision::fp16};
}

// Appends the runs' errors to the table.
void NoisyRuns::measure(const std::vector<Rounding>& runs, Table& table) const {
  const std::size_t done = table.front().size(), batch = call_.op().evaluator->runs_at_once();
  for (std::vector<Errors>& errors : table) errors.resize(done + runs.size());
  const double factor = magnification(precision_, call_.longest());
  parallel_for((runs.size() + batch - 1) / batch, threads_, [&](std::size_t index) {
    std::size_t run = index * batch;
    for (const Tensors& noisy :
         evaluate_runs(call_, std::span(runs).subspan(run, std::min(batch, runs.size() - run)))) {
      for (std::size_t result = 0; result < views_.size(); ++result) {
        const std::string& name = call_.results()[result].name;
        table[result][done + run] = views_[result].errors(noisy.at(name), clean_.at(name));
        if (factor != 1 && !rounds_each_token(call_, runs[run])) magnify(table[result][done + run], factor);
      }
      ++run;
    }
  });
}

Evidence NoisyRuns::evidence(std::size_t result, int first, int last) {
  std::vector<Rounding> missing;
  for (auto run = static_cast<int>(errors_.front().size()); run < last; ++run)
    missing.push_back(rounding_of(run));
  measure(missing, errors_);
  return {views_[result], std::span(errors_[result]).subspan(first, last - first), call_.longest(),
          rounding_of(0).has_fp16_range()};
}

const Edge& NoisyRuns::edge_at(std::size_t result, int64_t token) {
  std::vector<Edge>& edges = edges_[token];
  if (!edges.empty()) return edges[result];
  std::vector<Rounding> runs;
  for (int run = 0; run < kEdgeRuns; ++run) {
    const int64_t begin = token + run / kFamilies % 2;  // of a chunk: at the token, or just after it
    Rounding& rounding = runs.emplace_back(rounding_of(kFamilies + run % kFamilies));
    rounding.phase = static_cast<int>((rounding.chunk - begin % rounding.chunk) % rounding.chunk);
    rounding.seed = kFirstEdgeSeed + run;
  }
  Table table(views_.size());
  measure(runs, table);
  for (const std::vector<Errors>& errors : table) {
    Errors& variance = edges.emplace_back(Edge{token}).variance;
    for (const auto view : {&Errors::rows, &Errors::balanced})
      (variance.*view).square = measured_variance(errors, view);
  }
  return edges[result];
}

double NoisyRuns::peak() {
  if (!peak_) {
    double peaks[kFamilies];
    parallel_for(kFamilies, threads_,
                 [&](int run) { evaluate_chunked(call_, rounding_of(run), &peaks[run]); });
    peak_ = std::ranges::max(peaks);
  }
  return *peak_;
}

std::vector<double> measured_variance(std::span<const Errors> runs, Moments Errors::* view) {
  return worst_family(runs, (runs.front().*view).square.size(),
                      [view](const Errors& run, std::size_t i) { return (run.*view).square[i]; });
}

}  // namespace fla_verify::tolerance
