// PaTH's pass over earlier blocks. It resumes an online softmax that has so far seen each query's own block.
// Query i starts with x = q_i, acc = o_i and l = L_i. For each block before its own, latest first:
//
//   p_j  = 2^(scale log2(e) (x.k_j + g_cumsum_i - g_cumsum_j) - M_i)      for j in the block
//   acc += sum_j p_j v_j        l += sum_j p_j        x -= sum_j (x.w1_j) w2_j
//
// Then o_new = acc / l and L_new = log2(l) + M_i. The largest exponent stands in for M_i, so nothing
// overflows.
#include <numbers>

#include "reference/operators/path_fwd_stage/path_fwd_stage.h"

namespace fla_verify::path_stage {
namespace {

template <class Scalar>
Matrices<Scalar> forward(const Head<Scalar>& head) {
  using std::numbers::ln2;
  const Matrix<Scalar>&q = head["q"], &k = head["k"], &v = head["v"], &w1 = head["w1"], &w2 = head["w2"];
  const Matrix<Scalar>&o = head["o"], &L = head["L"], &M = head["M"];
  const Vector<Scalar> G = head.get_or("g_cumsum", head.length, 1, 0);
  const double scale = head.call.number("scale");
  const auto block = static_cast<Index>(head.call.number("block_size"));
  Matrix<Scalar> o_new(head.length, v.cols()), L_new(head.length, 1);

  for (Index i = 0; i < head.length; ++i) {
    // Natural exponents: one for each earlier token, then the partial result's.
    const Index earlier = i / block * block;
    Vector<Scalar> s(earlier + 1), x = q.row(i);
    for (Index j = earlier - block; j >= 0; j -= block) {
      const Vector<Scalar> x_k = k.middleRows(j, block) * x, x_w1 = w1.middleRows(j, block) * x;
      s.segment(j, block) = scale * (x_k.array() + (G(i) - G.segment(j, block).array()));
      x -= w2.middleRows(j, block).transpose() * x_w1;
    }
    s(earlier) = ln2 * M(i);

    const double top = s.real().maxCoeff();
    const Vector<Scalar> p = (s.array() - top).exp();
    const Scalar l = p(earlier) * L(i) + p.head(earlier).sum();
    o_new.row(i) = (p(earlier) * o.row(i) + p.head(earlier).transpose() * v.topRows(earlier)) / l;
    L_new(i) = (std::log(l) + top) / ln2;
  }
  return {{"o_new", o_new}, {"L_new", L_new}};
}

}  // namespace

Matrices<double> oracle(const Head<double>& head) { return forward(head); }

Matrices<Complex> complex_forward(const Head<Complex>& head) { return forward(head); }

}  // namespace fla_verify::path_stage
