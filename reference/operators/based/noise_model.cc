// Based as kernels compute it: scores within a chunk, and a state of features for all before it.
//
//   a_ij = 1 + phi(q_i).psi(k_j)      phi(x) = (x, x_a x_b for a <= b)
//                                     psi(x) = the same, with the squares halved
//   S    = sum_j psi(k_j) (v_j, 1)    over earlier chunks
//
// The features cancel where q.k is small beside |q| |k|, so their rounding costs more than that of scores.
#include <cmath>
#include <optional>

#include "reference/core/tape.h"
#include "reference/operators/based/based.h"

namespace fla_verify::taylor {
namespace {

// Past this key size no kernel forms features, and every earlier token is reached by its score.
constexpr Index kLargestFeatureKey = 32;

// phi and psi as (x A) * (x B), where the constant A and B pick each feature's two factors.
class FeatureMap {
 public:
  FeatureMap(Tape& tape, Index size) {
    const Index pairs = size * (size + 1) / 2;
    Matrix<double> first = Matrix<double>::Zero(size, pairs), second = first, halved = first;
    for (Index a = 0, pair = 0; a < size; ++a) {
      for (Index b = a; b < size; ++b, ++pair) {
        first(a, pair) = second(b, pair) = 1;
        halved(b, pair) = a == b ? 0.5 : 1;
      }
    }
    first_ = tape.constant(first);
    second_ = tape.constant(second);
    halved_ = tape.constant(halved);
  }

  Var phi(Var x) const { return join_columns({x, matmul(x, first_) * matmul(x, second_)}); }
  Var psi(Var x) const { return join_columns({x, matmul(x, first_) * matmul(x, halved_)}); }

 private:
  Var first_, second_, halved_;
};

// A power of two for each channel that, multiplied into q and divided into k, brings them to one size. Scores
// stay as they are, and the features of small channels do not underflow fp16.
Matrix<double> balance(const Matrix<double>& q, const Matrix<double>& k) {
  Matrix<double> factors(1, q.cols());
  for (Index c = 0; c < q.cols(); ++c) {
    const double ratio = k.col(c).norm() / q.col(c).norm();
    factors(0, c) = std::isnormal(ratio) ? std::exp2(std::trunc(std::log2(ratio) / 2)) : 1;
  }
  return factors;
}

// The sums over earlier chunks. They and their cotangents stay in fp32; only their uses are rounded.
struct State {
  Var features;  // S
  Var constant;  // sum_j (v_j, 1)
};

Vars forward(const Head<double>& head, Tape& tape, const Vars& in) {
  const Index width = head["v"].cols();
  const Var factors = tape.constant(balance(head["q"], head["k"]));
  // The gradients leave their fp32 sums at their own size. At the balanced one they could underflow fp16.
  const Var q = round_value(head.call.number("scale") * (round_cotangent(in.at("q")) * factors));
  const Var k = round_value(round_cotangent(in.at("k")) / factors);
  const Var ones = tape.constant(Matrix<double>::Ones(head.length, 1));
  const Var v = join_columns({round(in.at("v")), ones});  // the last column sums to z

  const std::vector<Chunk> chunks = chunks_of(head.length, tape.rounding());
  std::optional<FeatureMap> map;
  if (chunks.size() > 1 && q.columns <= kLargestFeatureKey) map.emplace(tape, q.columns);
  std::optional<State> state;
  std::vector<Var> sums;
  for (const Chunk& chunk : chunks) {
    tape.begin_chunk(chunk);
    const Index end = chunk.begin + chunk.size;
    const Chunk keys = map ? chunk : Chunk{0, end};
    const Var q_chunk = rows_of(q, chunk), k_chunk = rows_of(k, keys), v_chunk = rows_of(v, keys);
    const Var s = round(matmul(q_chunk, transpose(k_chunk)));
    const Var a = lower(s + 0.5 * (s * s) + 1.0, chunk.begin - keys.begin);
    const Var within = matmul(round(a), v_chunk);
    sums.push_back(within);
    if (!map) continue;

    // Every chunk passes the same hooks in the same order, so that equal values get equal errors.
    if (!state) {
      const Index features = q.columns * (q.columns + 3) / 2;
      state = {tape.constant(Matrix<double>::Zero(features, width + 1)),
               tape.constant(Matrix<double>::Zero(1, width + 1))};
    }
    sums.back() = within + matmul(round(map->phi(q_chunk)), round(state->features)) + round(state->constant);
    if (end == head.length) break;
    state = {state->features + round_cotangent(matmul(transpose(round(map->psi(k_chunk))), v_chunk)),
             state->constant + round_cotangent(matmul(transpose(rows_of(ones, chunk)), v_chunk))};
  }

  tape.begin_chunk({head.length, 0});
  const Var total = round(join_rows(sums));
  const Var numerator = columns_of(total, 0, width), z = columns_of(total, width, 1);
  return {{"o", head.call.holds("use_norm") ? numerator / (z + kEpsilon) : numerator}, {"z", z}};
}

}  // namespace

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  return differentiate(head, tape, [&](const Vars& in) { return forward(head, tape, in); });
}

}  // namespace fla_verify::taylor
