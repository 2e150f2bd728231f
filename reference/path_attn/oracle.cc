#include "reference/path_attn/path_attn.h"

namespace fla_verify::path {
namespace {

template <class Scalar>
using Row = Eigen::Matrix<Scalar, 1, Eigen::Dynamic>;

template <class Scalar>
class Path {
 public:
  explicit Path(const Head<Scalar>& head)
      : q(head["q"]),
        k(head["k"]),
        v(head["v"]),
        w(head["w"]),
        beta(head["beta"]),
        g(head.get_or("g", head.length, 1, 0)),
        scale(head.call.number("scale")),
        x(head.length, q.cols()) {}

  // Carries q_i back through the tokens, leaving x_j = H_{j+1} ... H_i q_i, and returns s_i0 ... s_ii.
  Vector<Scalar> logits(Index i) {
    Vector<Scalar> s(i + 1);
    Scalar gate = 0;
    x.row(i) = q.row(i);
    for (Index j = i; j >= 0; --j) {
      s(j) = scale * (k.row(j).cwiseProduct(x.row(j)).sum() + gate);
      if (j > 0) reflect(j, j, j - 1);
      gate += g(j);
    }
    return s;
  }

  // Carries k_j forward through the tokens, leaving x_t = H_t ... H_{j+1} k_j, and returns the last.
  Row<Scalar> cached_key(Index j) {
    x.row(j) = k.row(j);
    for (Index t = j + 1; t < x.rows(); ++t) reflect(t, t - 1, t);
    return x.bottomRows(1);
  }

  const Matrix<Scalar>&q, &k, &v, &w, &beta;
  const Matrix<Scalar> g;
  const double scale;
  Matrix<Scalar> x;  // one vector's path through the tokens: all the memory that the backward needs

 private:
  // x_to = H_t x_from
  void reflect(Index t, Index from, Index to) {
    const Scalar along = w.row(t).cwiseProduct(x.row(from)).sum();
    x.row(to) = x.row(from) - beta(t) * along * w.row(t);
  }
};

template <class Scalar>
struct Softmax {
  explicit Softmax(const Vector<Scalar>& s) {
    const double top = s.real().maxCoeff();
    p = (s.array() - top).exp();
    const Scalar total = p.sum();
    p /= total;
    lse = top + std::log(total);
  }

  Vector<Scalar> p;
  Scalar lse;
};

template <class Scalar>
Matrices<Scalar> forward(const Head<Scalar>& head) {
  Path<Scalar> path(head);
  Matrix<Scalar> o(head.length, path.v.cols()), lse(head.length, 1), k_cache(head.length, path.k.cols());
  for (Index i = 0; i < head.length; ++i) {
    const Softmax<Scalar> softmax(path.logits(i));
    o.row(i) = softmax.p.transpose() * path.v.topRows(i + 1);
    lse(i) = softmax.lse;
    k_cache.row(i) = path.cached_key(i);
  }
  return {{"o", o}, {"lse", lse}, {"k_cache", k_cache}};
}

class Backward {
 public:
  Backward(const Head<double>& head, Matrices<double>& results)
      : path_(head),
        dq_(results["dq"].setZero(head.length, path_.q.cols())),
        dk_(results["dk"].setZero(head.length, path_.k.cols())),
        dv_(results["dv"].setZero(head.length, path_.v.cols())),
        dw_(results["dw"].setZero(head.length, path_.w.cols())),
        dbeta_(results["dbeta"].setZero(head.length, 1)),
        dg_(results["dg"].setZero(head.length, 1)) {}

  // With dp_j = do.v_j, the logits get ds_j = p_j (dp_j - sum_m p_m dp_m + dlse). The query's path is then
  // retraced from token 0 up to i, and g_t collects the ds_j of all j < t.
  void through_query(Index i, const Row<double>& d_o, double dlse) {
    const Vector<double> p = Softmax<double>(path_.logits(i)).p;
    const Vector<double> dp = path_.v.topRows(i + 1) * d_o.transpose();
    const Vector<double> ds = path_.scale * p.array() * (dp.array() - p.dot(dp) + dlse);
    dv_.topRows(i + 1).noalias() += p * d_o;

    Row<double> dx = Row<double>::Zero(path_.q.cols());
    double earlier = 0;
    for (Index j = 0; j <= i; ++j) {
      through_reflection(j, j, dx);
      dx += ds(j) * path_.k.row(j);
      dk_.row(j) += ds(j) * path_.x.row(j);
      dg_(j) += earlier;
      earlier += ds(j);
    }
    dq_.row(i) = dx;
  }

  void through_cached_key(Index j, Row<double> dx) {
    path_.cached_key(j);
    for (Index t = path_.x.rows() - 1; t > j; --t) through_reflection(t, t - 1, dx);
    dk_.row(j) += dx;
  }

 private:
  // Turns the cotangent d of y = H_t x_from into that of x_from:
  //
  //   dbeta -= (w.d) (w.x)        dw -= beta ((w.x) d + (w.d) x)        d <- H_t d
  void through_reflection(Index t, Index from, Row<double>& d) {
    const double beta = path_.beta(t), w_x = path_.w.row(t).dot(path_.x.row(from)),
                 w_d = path_.w.row(t).dot(d);
    dbeta_(t) -= w_d * w_x;
    dw_.row(t) -= beta * (w_x * d + w_d * path_.x.row(from));
    d -= beta * w_d * path_.w.row(t);
  }

  Path<double> path_;
  Matrix<double>&dq_, &dk_, &dv_, &dw_, &dbeta_, &dg_;
};

}  // namespace

Matrices<double> oracle(const Head<double>& head) {
  Matrices<double> results = forward(head);
  if (!head.call.backward()) return results;

  const Matrix<double> d_o = head.get_or("do", head.length, head["v"].cols(), 0);
  const Matrix<double> dlse = head.get_or("dlse", head.length, 1, 0);
  Backward backward(head, results);
  for (Index i = 0; i < head.length; ++i) {
    backward.through_query(i, d_o.row(i), dlse(i));
    if (head.has("dk_cache")) backward.through_cached_key(i, head["dk_cache"].row(i));
  }
  return results;
}

Matrices<Complex> complex_forward(const Head<Complex>& head) { return forward(head); }

}  // namespace fla_verify::path
