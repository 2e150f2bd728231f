// Based and PaTH, one query at a time.
#include <cmath>
#include <numbers>
#include <numeric>

#include "fuzz/controls/head.h"

namespace fla_verify::controls {
namespace {

// x <- (I - beta w w^T) x
void reflect(float* x, float beta, const float* w, int64_t count) {
  add_scaled(x, -beta * dot(w, x, count), w, count);
}

void add_zero_gradients(const Head& head, const std::vector<std::string>& names, Matrices& results) {
  for (const std::string& name : names) results["d" + name] = Matrix(head[name].rows, head[name].columns);
}

// A PaTH query on its way back through the earlier tokens' transforms.
class PathQuery {
 public:
  explicit PathQuery(const Head& head)
      : k_(head["k"]),
        v_(head["v"]),
        w_(head["w"]),
        beta_(head["beta"]),
        g_(head.get_or("g", k_.rows, 1)),
        scale_(head.options.at("scale")),
        x_(k_.rows, k_.columns),
        p_(k_.rows) {}

  // Returns lse.
  float forward(int64_t i, const float* q, float* o) {
    const int64_t K = k_.columns;
    std::copy_n(q, K, x_[i]);
    float gates = 0;
    for (int64_t j = i; j >= 0; gates += g_[j--][0]) {
      p_[j] = scale_ * (dot(k_[j], x_[j], K) + gates);
      if (j == 0) break;
      std::copy_n(x_[j], K, x_[j - 1]);
      reflect(x_[j - 1], beta_[j][0], w_[j], K);
    }
    const float top = *std::max_element(p_.begin(), p_.begin() + i + 1);
    float total = 0;
    for (int64_t j = 0; j <= i; ++j) total += p_[j] = std::exp(p_[j] - top);
    for (int64_t j = 0; j <= i; ++j) add_scaled(o, p_[j] /= total, v_[j], v_.columns);
    return top + std::log(total);
  }

  // Follows forward(i).
  void backward(int64_t i, const float* o, const float* d_o, float d_lse, Matrices& results) const {
    const int64_t K = k_.columns, V = v_.columns;
    Matrix &dk = results["dk"], &dv = results["dv"], &dw = results["dw"];
    Matrix &dbeta = results["dbeta"], &dg = results["dg"];
    float* dx = results["dq"][i];
    const float offset = d_lse - dot(o, d_o, V);
    float d_gates = 0;
    for (int64_t j = 0; j <= i; ++j) {
      const float along_x = dot(w_[j], x_[j], K), along_dx = dot(w_[j], dx, K), beta = beta_[j][0];
      dbeta[j][0] -= along_x * along_dx;
      add_scaled(dw[j], -beta * along_x, dx, K);
      add_scaled(dw[j], -beta * along_dx, x_[j], K);
      add_scaled(dx, -beta * along_dx, w_[j], K);
      dg[j][0] += d_gates;

      const float ds = scale_ * p_[j] * (dot(v_[j], d_o, V) + offset);
      add_scaled(dv[j], p_[j], d_o, V);
      add_scaled(dk[j], ds, x_[j], K);
      add_scaled(dx, ds, k_[j], K);
      d_gates += ds;
    }
  }

 private:
  const Matrix &k_, &v_, &w_, &beta_;
  Matrix g_;
  float scale_;
  Matrix x_;  // row j: the query as key j sees it
  std::vector<float> p_;
};

}  // namespace

Matrices based(const Head& head) {
  const Matrix &q = head["q"], &k = head["k"], &v = head["v"];
  const int64_t T = q.rows, K = q.columns, V = v.columns;
  const float scale = head.options.at("scale");
  const Matrix d_o = head.get_or("do", T, V), dz = head.get_or("dz", T, 1);
  Matrices results{{"o", {T, V}}, {"z", {T, 1}}};
  add_zero_gradients(head, {"q", "k", "v"}, results);
  Matrix &o = results["o"], &dq = results["dq"], &dk = results["dk"], &dv = results["dv"];
  std::vector<float> s(T), a(T);
  for (int64_t i = 0; i < T; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      s[j] = scale * dot(q[i], k[j], K);
      a[j] = 1 + s[j] + s[j] * s[j] / 2;
      add_scaled(o[i], a[j], v[j], V);
    }
    const float z = results["z"][i][0] = std::accumulate(a.begin(), a.begin() + i + 1, 0.0F);
    const float share = head.flag("use_norm") ? 1 / (z + 1e-6F) : 1;
    std::for_each(o[i], o[i + 1], [share](float& x) { x *= share; });
    if (!head.backward) continue;

    const float d_sum = dz[i][0] - (head.flag("use_norm") ? share * dot(d_o[i], o[i], V) : 0);
    for (int64_t j = 0; j <= i; ++j) {
      const float ds = scale * (1 + s[j]) * (share * dot(d_o[i], v[j], V) + d_sum);
      add_scaled(dv[j], share * a[j], d_o[i], V);
      add_scaled(dq[i], ds, k[j], K);
      add_scaled(dk[j], ds, q[i], K);
    }
  }
  return results;
}

Matrices path_attn(const Head& head) {
  const Matrix &q = head["q"], &w = head["w"], &beta = head["beta"];
  const int64_t T = q.rows, V = head["v"].columns;
  const Matrix d_o = head.get_or("do", T, V), d_lse = head.get_or("dlse", T, 1);
  Matrices results{{"o", {T, V}}, {"lse", {T, 1}}, {"k_cache", head["k"]}, {"dg", {T, 1}}};
  add_zero_gradients(head, {"q", "k", "v", "w", "beta"}, results);
  Matrix &o = results["o"], &cache = results["k_cache"];
  PathQuery query(head);
  for (int64_t i = 0; i < T; ++i) {
    results["lse"][i][0] = query.forward(i, q[i], o[i]);
    if (head.backward) query.backward(i, o[i], d_o[i], d_lse[i][0], results);
    for (int64_t j = 0; j < i && !head.backward; ++j) reflect(cache[j], beta[i][0], w[i], w.columns);
  }
  return results;
}

Matrices path_fwd_stage(const Head& head) {
  const Matrix &k = head["k"], &v = head["v"], &w1 = head["w1"], &w2 = head["w2"];
  const int64_t T = k.rows, K = k.columns, V = v.columns, size = std::lround(head.options.at("block_size"));
  const float scale = head.options.at("scale") * std::numbers::log2e_v<float>;
  const Matrix G = head.get_or("g_cumsum", T, 1);
  Matrix x = head["q"], o = head["o"], L = head["L"];
  std::vector<float> s(T), along(size);
  for (int64_t i = 0; i < T; ++i) {
    const int64_t earlier = i / size * size;
    float top = head["M"][i][0];
    for (int64_t first = earlier - size; first >= 0; first -= size) {
      for (int64_t j = first; j < first + size; ++j) {
        s[j] = scale * (dot(x[i], k[j], K) + (G[i][0] - G[j][0]));
        top = std::max(top, s[j]);
        along[j - first] = dot(x[i], w1[j], K);
      }
      for (int64_t j = first; j < first + size; ++j) add_scaled(x[i], -along[j - first], w2[j], K);
    }
    const float kept = std::exp2(head["M"][i][0] - top);
    float total = kept * L[i][0];
    for (int64_t j = 0; j < earlier; ++j) total += s[j] = std::exp2(s[j] - top);
    std::for_each(o[i], o[i + 1], [&](float& value) { value *= kept / total; });
    for (int64_t j = 0; j < earlier; ++j) add_scaled(o[i], s[j] / total, v[j], V);
    L[i][0] = std::log2(total) + top;
  }
  return {{"o_new", o}, {"L_new", L}};
}

}  // namespace fla_verify::controls
