// The recurrences a chunk at a time, as GPUs run them: see recurrence.h for the notation. With X, Y and U
// holding a chunk's tokens as rows, G the running sum of its gates, and M the memory before it:
//
//   T  = (I + the strictly lower part of beta scores(X, X))^-1
//   U  = T (beta Y) - T (beta X exp G) M^T                 the linear rule has U = Y
//   O  = (Q exp G) M^T + scores(Q, X) U                    Oja: (Q M) exp G + mix(Q U^T, X)
//   M <- M exp(G_last) + U^T (X exp(G_last - G))
//
// The carried memory and its cotangent are never rounded; their uses in a product are. gates.h says how
// the gates' gradient is formed. A beta per channel has no chunked form, so its chunks are single tokens.
#include <algorithm>
#include <cmath>
#include <vector>

#include "reference/core/tape.h"
#include "reference/noise/gates.h"
#include "reference/recurrences/norm.h"
#include "reference/recurrences/recurrence.h"
#include "reference/tensor/rounding.h"

namespace fla_verify::recurrences {
namespace {

// The most that is on the tape at once. Earlier segments are recorded again during the backward.
constexpr size_t kSegmentTokens = 256, kSegmentChunks = 16;

struct Activated {
  Var q, x, y, g, beta;
  double late_scale;  // what q lacks of the scale
};

// What one chunk hands to the next. The gates' total serves only the backward: a kernel's running sum may
// span the sequence, and so carry a chunk's fp32 error to all those before it.
template <class Value>
struct Carried {
  Value memory, gate_total;
};

struct ChunkResult {
  Var o;
  Carried<Var> carried;
};

Var divisor(NormFormula formula, double epsilon, Var x) {
  constexpr double kRootOfZero = 1e-30;  // keeps the root's slope finite
  const Var s = row_sums(x * x);
  if (formula == NormFormula::outside) return sqrt(s + kRootOfZero) + epsilon;
  if (formula == NormFormula::floor) {
    const double least = epsilon * epsilon;
    const Matrix<double> above = (x.tape->value(s).array() > least).cast<double>();
    return sqrt((s + -least) * x.tape->constant(above) + least);
  }
  return sqrt(s + epsilon * static_cast<double>(formula == NormFormula::mean ? x.columns : 1));
}

// The gradient is a difference of two terms, which kernels form from the rounded result.
Var normalised(const Call& call, Var x) {
  return round(round_cotangent(x) / divisor(norm_formula(call), norm_epsilon(call), x));
}

Var raw_gate(const Call& call, const Vars& in, Var a) {
  if (in.contains("dt_bias")) a = a + in.at("dt_bias");
  a = with_fp32_error(a);
  const Var A = with_fp32_error(exp(in.at("A_log")));
  return call.holds("lower_bound") ? call.number("lower_bound") * sigmoid(a * A) : softplus(a) * -A;
}

// The part of the scale that goes on the output, and not on q. A kernel may apply it at either end. That
// matters only in fp16, where a scale above 1 that comes last magnifies what has underflowed.
double late_scale(const Call& call, const Rounding& rounding) {
  const bool late = rounding.has_fp16_range() && rounding.kind == Rounding::Kind::independent;
  return late ? std::max(std::abs(call.number("scale")), 1.0) : 1.0;
}

Activated activate(Rule rule, const Call& call, const Vars& in) {
  Var q = in.at("q"), k = in.at("k");
  const auto input_or = [&](const std::string& name, double absent) {
    return in.contains(name) ? in.at(name) : q.tape->constant(Matrix<double>::Constant(q.rows, 1, absent));
  };
  Var g = input_or(gate_name(rule), 0), beta = input_or("beta", 1);
  if (call.holds("use_q_l2norm")) q = normalised(call, q);
  if (call.holds("use_k_l2norm")) k = normalised(call, k);
  if (in.contains("A_log")) g = raw_gate(call, in, g);
  if (call.holds("beta_is_logit")) beta = (call.holds("allow_neg_eigval") ? 2.0 : 1.0) * sigmoid(beta);
  const double late = late_scale(call, q.tape->rounding());
  q = call.number("scale") / late * q;
  return rule == Rule::oja ? Activated{q, in.at("v"), k, g, beta, late}
                           : Activated{q, k, in.at("v"), g, beta, late};
}

// The addresses as they read the memory and as they write it, and the decay between tokens.
struct Addresses {
  Var read, write, from_start;
  Decay decay;
};

// A kernel may form beta (Y - X exp(G) M^T) first, and round that. Each channel of Y then errs by itself,
// where an error in W moves them all along one row of M, which a cotangent may happen not to see.
Var with_residual_error(Var U, Var T, Var weighted_x, Var weighted_y, Var start) {
  if (U.tape->rounding().kind != Rounding::Kind::independent) return U;
  const Var residual = weighted_y - matmul(weighted_x, transpose(start));
  return U + matmul(detach(T), round(residual) - residual);
}

// Such a kernel also rounds the cotangent of X exp(G) M^T, which a small beta can take below fp16's range.
Var with_recall_underflow(Var U, Var T, Var beta, Var decayed_x, Var start) {
  const Rounding& rounding = U.tape->rounding();
  if (rounding.kind != Rounding::Kind::independent || !rounding.has_fp16_range()) return U;
  const Var recalled = matmul(decayed_x, transpose(start));
  return U - matmul(detach(T), detach(beta) * (round_cotangent(recalled) - recalled));
}

// U: what each token adds to the memory, given those before it.
Var corrections(Rule rule, const Activated& in, const Addresses& x, Var start) {
  if (rule == Rule::linear) return round(in.y);
  if (in.beta.columns > 1) {
    const Var recalled = matmul(round(x.read * x.from_start), transpose(start));
    return round(round(in.beta) * (round(in.y) - round(recalled)));
  }
  const Var T = unit_lower_inverse(in.beta * scores(x.decay, round(x.read), round(x.write)));
  const Var beta = round(in.beta);  // some kernels fold it into T before rounding
  const Var weighted_x = round(beta * x.read * x.from_start);
  const Var W = round(matmul(T, weighted_x));
  const Var weighted_y = round(beta * in.y);
  const Var fresh = round(matmul(T, weighted_y));
  const Var U =
      with_residual_error(round(fresh - matmul(W, transpose(start))), T, weighted_x, weighted_y, start);
  return with_recall_underflow(U, T, beta, x.read * x.from_start, start);
}

Var outputs(Rule rule, Var q, const Addresses& x, Var cancelled, Var start, Var U) {
  if (rule == Rule::oja) {
    // The backward contracts over the gated axis, so it must decay `do` before it rounds it.
    const Var earlier = round_value(round_cotangent(matmul(round(q), start)) * x.from_start);
    const Var weights = round(lower(matmul(round(q), transpose(U))));
    const Var o = earlier + round(mix(x.decay, weights, round(x.write)));
    return with_cancelled_term(o, o, cancelled);
  }
  q = with_cancelled_term(q, q, cancelled);
  const Var earlier = round(matmul(round(q * x.from_start), transpose(start)));
  const Var weights = round(scores(x.decay, round(q), round(x.write)));
  return earlier + round(matmul(weights, U));
}

// A kernel may put a head's decay on U in place of X. That errs as much, except where the product underflows.
// The gradient of the old memory's decay comes from the rounded copies of that memory and of the cotangent.
Var next_memory(const Addresses& x, Var memory, Var start, Var U, Var to_end) {
  if (to_end.columns == 1) U = with_underflow(U, to_end);
  const Var carry = last_row(x.from_start), added = matmul(transpose(U), round(x.write * to_end));
  return memory * detach(carry) + round_cotangent(with_gradient_term(added, start, carry));
}

// A kernel may go token by token, and read a token's own write back from the fp32 memory. Each channel of
// the reading then errs by the size of its terms, however well those cancel. That shows in an fp32 output,
// and at any precision in the gates' gradient, from which the reading cancels.
Var with_own_write_error(Rule rule, Var o, const Activated& in, Var U, Var cancelled) {
  constexpr double kRootOfZero = 1e-37;
  const Rounding& rounding = o.tape->rounding();
  const bool fp32 = rounding.precision == Precision::fp32;
  if (!is_random(rounding) || !(fp32 || o.tape->varies(cancelled))) return o;
  const Var terms = in.q * (rule == Rule::oja ? U : in.x);
  const Var reading = sqrt(row_sums(terms * terms) + kRootOfZero) * (rule == Rule::oja ? in.x : U);
  if (rule == Rule::oja || cancelled.columns == 1) {
    o = with_cancelled_term(o, reading, cancelled);
  } else {
    o = with_cancelled_term(o, U, row_sums(detach(terms) * cancelled));
  }
  return fp32 ? o + (round(reading) - reading) : o;
}

ChunkResult chunk_forward(Rule rule, const Activated& in, const Carried<Var>& before) {
  const Var sum = clamped_gate_sum(in.g), G = with_fp32_error(sum);
  const Var cancelled = cancellation_target(sum) + before.gate_total, gate_total = last_row(cancelled);
  const Addresses x{with_cancelled_term(in.x, in.x, cancelled), with_cancelled_term(in.x, in.x, cancelled),
                    exp(G), decay_of(G)};
  const Var start = round(before.memory);
  const Var U = corrections(rule, in, x, start);
  const Var memory = next_memory(x, before.memory, start, U, decay_to_end(in.g, G));
  const Var o = with_own_write_error(rule, outputs(rule, in.q, x, cancelled, start, U), in, U, cancelled);
  return {in.late_scale == 1 ? o : in.late_scale * o,
          {with_cancelled_term(memory, memory, gate_total), gate_total}};
}

bool is_parameter(const InputSpec& input) {
  return input.role == Role::gate_rate || input.role == Role::gate_bias;
}

class Scan {
 public:
  Scan(Rule rule, const Head<double>& head, Tape& tape) : rule_(rule), head_(head), tape_(tape) {
    results_["o"].setZero(head.length, head.call.size("V"));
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
      for (const Recorded& part : recorded_) rows(results_["o"], part.chunk) = tape_.value(part.o);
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

  // Turns a state S into M, or back.
  Matrix<double> oriented(const Matrix<double>& state) const {
    return rule_ == Rule::oja ? state : Matrix<double>(state.transpose());
  }
  Matrix<double> memory_from(const std::string& state) const {
    return oriented(head_.get_or(state, head_.call.size("K"), head_.call.size("V"), 0));
  }

  bool gated() const { return head_.has(gate_name(rule_)); }
  Matrix<double> no_gates() const {
    return Matrix<double>::Zero(1, gated() ? head_[gate_name(rule_)].cols() : 1);
  }

  // The last segment is the full one, since it alone is recorded once.
  std::vector<std::vector<Chunk>> plan_segments() const {
    const bool by_token = head_.has("beta") && head_["beta"].cols() > 1;
    const Rounding grid = by_token ? Rounding{.chunk = 1} : tape_.rounding();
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
        inputs[input.name] =
            tape_.variable(rows(head_[input.name], is_parameter(input) ? Chunk{0, 1} : chunk));
      }
      const ChunkResult result = chunk_forward(rule_, activate(rule_, head_.call, inputs), last_);
      recorded_.push_back({chunk, std::move(inputs), result.o});
      last_ = result.carried;
    }
  }

  // Over the segment that is on the tape.
  Cotangents backward(const Cotangents& d) {
    tape_.add_cotangent(last_.memory, d.memory);
    tape_.add_cotangent(last_.gate_total, d.gate_total);
    for (const Recorded& part : recorded_) {
      if (head_.has("do")) tape_.add_cotangent(part.o, rows(head_["do"], part.chunk));
    }
    tape_.backward();
    for (const Recorded& part : recorded_) {
      for (const auto& [name, input] : part.inputs) {
        const bool parameter = is_parameter(*head_.call.op().find_input(name));
        rows(results_["d" + name], parameter ? Chunk{0, 1} : part.chunk) += tape_.gradient(input);
      }
    }
    return {tape_.gradient(first_.memory), tape_.gradient(first_.gate_total)};
  }

  Rule rule_;
  const Head<double>& head_;
  Tape& tape_;
  Matrices<double> results_;
  std::vector<Recorded> recorded_;
  Carried<Var> first_, last_;
};

}  // namespace

Matrices<double> chunked(Rule rule, const Head<double>& head, Tape& tape) {
  return Scan(rule, head, tape).run();
}

}  // namespace fla_verify::recurrences
