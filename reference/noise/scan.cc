#include "reference/noise/scan.h"

#include <algorithm>
#include <vector>

namespace fla_verify {
namespace {

// The most that is on the tape at once. Earlier segments are recorded again during the backward.
constexpr size_t kSegmentTokens = 256, kSegmentChunks = 16;

// In bands, since a column of a state falls on few sets of the cache.
Matrix<double> transposed(const Matrix<double>& x) {
  constexpr Index kBand = 8;
  Matrix<double> result(x.cols(), x.rows());
  for (Index first = 0; first < x.rows(); first += kBand) {
    const Index count = std::min(kBand, x.rows() - first);
    result.middleCols(first, count) = x.middleRows(first, count).transpose();
  }
  return result;
}

class Scan {
 public:
  Scan(const Head<double>& head, Tape& tape, const ScanPlan& plan, const ChunkForward& forward)
      : head_(head), tape_(tape), plan_(plan), forward_(forward), output_(head.call.op().outputs.front()) {
    results_[output_.name].setZero(head.length, head.call.size(output_.axes.back()));
    for (const InputSpec& input : head.call.op().inputs) {
      if (!head.call.backward() || !head.has(input.name) || input.role == Role::state) continue;
      results_["d" + input.name].setZero(head[input.name].rows(), head[input.name].cols());
    }
  }

  Matrices<double> run() && {
    const std::vector<std::vector<Chunk>> segments = plan_segments();
    std::vector<Matrix<double>> checkpoints;
    Matrix<double> memory = memory_from("initial_state");
    for (const std::vector<Chunk>& segment : segments) {
      if (head_.call.backward()) checkpoints.push_back(memory);
      record(segment, memory);
      for (const Recorded& part : recorded_) rows(results_[output_.name], part.chunk) = tape_.value(part.o);
      memory = tape_.value(last_.memory);
    }
    results_["final_state"] = oriented(memory);
    if (!head_.call.backward()) return std::move(results_);

    Cotangents d = backward({memory_from("dfinal_state"), no_gates()});
    for (Index s = std::ssize(segments) - 2; s >= 0; --s) {
      record(segments[s], checkpoints[s]);
      d = backward(d);
    }
    results_["dinitial_state"] = oriented(d.memory);
    return std::move(results_);
  }

 private:
  using Cotangents = Carried<Matrix<double>>;

  struct Recorded {
    Chunk chunk;
    Vars inputs;
    Var o;
  };

  template <class Rows>
  static auto rows(Rows& matrix, const Chunk& chunk) -> decltype(matrix.middleRows(0, 0)) {
    return matrix.middleRows(chunk.begin, chunk.size);
  }

  static Chunk part_of(const InputSpec& input, const Matrix<double>& whole, const Chunk& chunk) {
    return std::ranges::count(input.axes, "T") > 0 ? chunk : Chunk{0, whole.rows()};
  }

  // Turns a state into the memory, or back.
  Matrix<double> oriented(const Matrix<double>& state) const {
    return plan_.transposes_state ? transposed(state) : state;
  }
  Matrix<double> memory_from(const std::string& state) const {
    const InputSpec* spec = head_.call.op().find_input(Role::state);
    if (spec == nullptr) return Matrix<double>::Zero(1, 1);
    return oriented(
        head_.get_or(state, head_.call.size(spec->axes.end()[-2]), head_.call.size(spec->axes.back()), 0));
  }

  bool gated() const { return plan_.gate_width > 0; }
  Matrix<double> no_gates() const { return Matrix<double>::Zero(1, gated() ? plan_.gate_width : 1); }

  // The last segment is the full one, since it alone is recorded once.
  std::vector<std::vector<Chunk>> plan_segments() const {
    const Rounding grid = plan_.by_token ? Rounding{.chunk = 1} : tape_.rounding();
    const size_t most = head_.call.backward() ? std::min(kSegmentTokens / grid.chunk + 1, kSegmentChunks) : 1;
    const std::vector<Chunk> chunks = chunks_of(head_.length, grid);
    std::vector<std::vector<Chunk>> segments;
    for (size_t c = 0; c < chunks.size(); ++c) {
      if (c == 0 || (chunks.size() - c) % most == 0) segments.emplace_back();
      segments.back().push_back(chunks[c]);
    }
    return segments;
  }

  void record(const std::vector<Chunk>& segment, const Matrix<double>& memory) {
    tape_.clear();
    recorded_.clear();
    first_ =
        last_ = {tape_.variable(memory), gated() ? tape_.variable(no_gates()) : tape_.constant(no_gates())};
    for (const Chunk& chunk : segment) {
      tape_.begin_chunk(chunk);
      Vars inputs;
      for (const InputSpec& input : head_.call.op().inputs) {
        if (!head_.has(input.name) || input.role == Role::state) continue;
        const Matrix<double>& whole = head_[input.name];
        inputs[input.name] = tape_.variable(rows(whole, part_of(input, whole, chunk)));
      }
      const ChunkResult result = forward_(inputs, last_);
      recorded_.push_back({chunk, std::move(inputs), result.o});
      last_ = result.carried;
    }
  }

  // Over the segment that is on the tape.
  Cotangents backward(const Cotangents& d) {
    const std::string cotangent = "d" + output_.name;
    tape_.add_cotangent(last_.memory, d.memory);
    tape_.add_cotangent(last_.gate_total, d.gate_total);
    for (const Recorded& part : recorded_) {
      if (head_.has(cotangent)) tape_.add_cotangent(part.o, rows(head_[cotangent], part.chunk));
    }
    tape_.backward();
    for (const Recorded& part : recorded_) {
      for (const auto& [name, input] : part.inputs) {
        Matrix<double>& sum = results_["d" + name];
        rows(sum, part_of(*head_.call.op().find_input(name), sum, part.chunk)) += tape_.gradient(input);
      }
    }
    return {tape_.gradient(first_.memory), tape_.gradient(first_.gate_total)};
  }

  const Head<double>& head_;
  Tape& tape_;
  ScanPlan plan_;
  const ChunkForward& forward_;
  const OutputSpec& output_;
  Matrices<double> results_;
  std::vector<Recorded> recorded_;
  Carried<Var> first_, last_;
};

}  // namespace

Matrices<double> scan(const Head<double>& head, Tape& tape, const ScanPlan& plan,
                      const ChunkForward& forward) {
  return Scan(head, tape, plan, forward).run();
}

}  // namespace fla_verify
