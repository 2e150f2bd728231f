// PaTH (Yang et al. 2025, "PaTH Attention: Position Encoding via Accumulating Householder Transformations"):
// softmax attention in which a query is transformed by every token on its way back to a key. For j <= i,
//
//   H_t  = I - beta_t w_t w_t^T
//   x_ij = H_{j+1} ... H_i q_i
//   s_ij = scale (k_j.x_ij + g_{j+1} + ... + g_i)
//   p_ij = softmax_j(s_ij)        lse_i = ln sum_j exp(s_ij)
//   o_i  = sum_j p_ij v_j
//   k_cache_j = H_last ... H_{j+1} k_j
#include "reference/operators/path_attn/path_attn.h"

namespace fla_verify::path {
namespace {

// s_ij for all j <= i. If `kept` is given, its row j receives x_ij.
template <class Scalar>
Vector<Scalar> logits(const Inputs<Scalar>& in, Index i, Matrix<Scalar>* kept = nullptr) {
  const auto& [q, k, v, w, beta, g, scale] = in;
  Vector<Scalar> s(i + 1), x = q.row(i);
  Scalar gates = 0;
  for (Index j = i; j >= 0; --j) {
    if (kept != nullptr) kept->row(j) = x;
    s(j) = scale * ((k.row(j) * x).value() + gates);
    x -= beta(j) * (w.row(j) * x).value() * w.row(j).transpose();  // x <- H_j x
    gates += g(j);
  }
  return s;
}

template <class Scalar>
Matrices<Scalar> forward(const Inputs<Scalar>& in) {
  const auto& [q, k, v, w, beta, g, scale] = in;
  const Index T = k.rows(), K = k.cols();
  Matrix<Scalar> o(T, v.cols()), lse(T, 1), k_cache(T, K);
  for (Index i = 0; i < T; ++i) {
    const Softmax<Scalar> softmax = softmax_of(logits(in, i));
    lse(i) = softmax.lse;
    o.row(i) = softmax.p.transpose() * v.topRows(i + 1);
  }
  Matrix<Scalar> P = Matrix<Scalar>::Identity(K, K);  // H_last ... H_{j+1}
  for (Index j = T - 1; j >= 0; --j) {
    k_cache.row(j) = P * k.row(j).transpose();
    P -= beta(j) * (P * w.row(j).transpose()) * w.row(j);  // P <- P H_j
  }
  return {{"o", o}, {"lse", lse}, {"k_cache", k_cache}};
}

struct Gradients {
  Matrix<double> q, k, v, w, beta, g;
};

// Turns dx from the cotangent of H_t x into that of x:
//
//   dbeta_t -= (w_t.dx) (w_t.x)
//   dw_t    -= beta_t ((w_t.x) dx + (w_t.dx) x)
//   dx      <- H_t dx
void householder_backward(const Inputs<double>& in, Index t, const Eigen::Ref<const Eigen::RowVectorXd>& x,
                          Eigen::RowVectorXd& dx, Gradients& d) {
  const double w_x = in.w.row(t).dot(x), w_dx = in.w.row(t).dot(dx);
  d.beta(t) -= w_dx * w_x;
  d.w.row(t) -= in.beta(t) * (w_x * dx + w_dx * x);
  dx -= in.beta(t) * w_dx * in.w.row(t);
}

// For each query i:
//
//   dp_ij = do_i.v_j        dv_j += p_ij do_i
//   ds_ij = p_ij (dp_ij - sum_m p_im dp_im + dlse_i)
//
// Then its way is retraced from token 0 up to i, where dx has become dq_i:
//
//   dx += scale ds_ij k_j        dk_j += scale ds_ij x_ij        dg_j += scale (sum of ds_im over m < j)
void attention_backward(const Inputs<double>& in, const Matrix<double>& d_o, const Matrix<double>& dlse,
                        Gradients& d) {
  const auto& [q, k, v, w, beta, g, scale] = in;
  Matrix<double> x(q.rows(), q.cols());
  for (Index i = 0; i < q.rows(); ++i) {
    const Vector<double> p = softmax_of(logits(in, i, &x)).p;
    const Vector<double> dp = v.topRows(i + 1) * d_o.row(i).transpose();
    const Vector<double> ds = p.array() * (dp.array() - p.dot(dp) + dlse(i));
    Eigen::RowVectorXd dx = Eigen::RowVectorXd::Zero(q.cols());
    double earlier_ds = 0;
    for (Index j = 0; j <= i; ++j) {
      if (j > 0) householder_backward(in, j, x.row(j), dx, d);
      dx += scale * ds(j) * k.row(j);
      d.k.row(j) += scale * ds(j) * x.row(j);
      d.v.row(j) += p(j) * d_o.row(i);
      d.g(j) += scale * earlier_ds;
      earlier_ds += ds(j);
    }
    d.q.row(i) = dx;
  }
}

// Each key is carried to the end as x_t = H_t ... H_{j+1} k_j, and its cotangent is carried back.
void cache_backward(const Inputs<double>& in, const Matrix<double>& dk_cache, Gradients& d) {
  const auto& [q, k, v, w, beta, g, scale] = in;
  const Index T = k.rows();
  Matrix<double> x(T, k.cols());
  for (Index j = 0; j < T; ++j) {
    x.row(j) = k.row(j);
    for (Index t = j + 1; t < T; ++t)
      x.row(t) = x.row(t - 1) - beta(t) * w.row(t).dot(x.row(t - 1)) * w.row(t);
    Eigen::RowVectorXd dx = dk_cache.row(j);
    for (Index t = T - 1; t > j; --t) householder_backward(in, t, x.row(t - 1), dx, d);
    d.k.row(j) += dx;
  }
}

Matrices<double> backward(const Head<double>& head) {
  const Inputs<double> in = inputs_of(head);
  const Index T = head.length, K = in.k.cols(), V = in.v.cols();
  const auto zeros = [T](Index columns) { return Matrix<double>::Zero(T, columns); };
  Gradients d{.q = zeros(K), .k = zeros(K), .v = zeros(V), .w = zeros(K), .beta = zeros(1), .g = zeros(1)};
  attention_backward(in, head.get_or("do", T, V, 0), head.get_or("dlse", T, 1, 0), d);
  if (head.has("dk_cache")) cache_backward(in, head["dk_cache"], d);
  return {{"dq", d.q}, {"dk", d.k}, {"dv", d.v}, {"dw", d.w}, {"dbeta", d.beta}, {"dg", d.g}};
}

}  // namespace

Matrices<double> oracle(const Head<double>& head) {
  Matrices<double> results = forward(inputs_of(head));
  if (head.call.backward()) results.merge(backward(head));
  return results;
}

Matrices<Complex> complex_forward(const Head<Complex>& head) { return forward(inputs_of(head)); }

}  // namespace fla_verify::path
