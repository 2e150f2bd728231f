#include <cmath>

#include "fuzz/controls/head.h"

namespace fla_verify::controls {
namespace {

// 1 for each row if the input is not to be normalised.
Matrix inverse_norms(const Head& head, const std::string& name) {
  const Matrix& x = head[name];
  if (!head.flag("use_" + name + "_l2norm")) return {x.rows, 1, 1};
  return map(row_sums(x * x), [&](float sum) { return 1 / std::sqrt(sum + head.norm_epsilon); });
}

Matrix normalised_backward(const Head& head, const std::string& name, const Matrix& d) {
  if (!head.flag("use_" + name + "_l2norm")) return d;
  const Matrix factors = inverse_norms(head, name), y = head[name] * factors;
  return (d - y * row_sums(y * d)) * factors;
}

// The log decay, from a gate that may be raw.
class Gate {
 public:
  Gate(const Head& head, std::string name) : head_(head), name_(std::move(name)) {
    biased_ = head.get_or(name_, head["q"].rows, 1);
    if (head.has("dt_bias")) biased_ = biased_ + head["dt_bias"];
    if (head.has("A_log")) rate_ = std::exp(head["A_log"][0][0]);
  }

  Matrix value() const {
    if (!head_.has("A_log")) return biased_;
    return bounded() ? bound() * map(rate_ * biased_, sigmoid) : -rate_ * map(biased_, softplus);
  }

  void backward(const Matrix& dg, Matrices& results) const {
    Matrix& d = results["d" + name_] = dg;
    if (!head_.has("A_log")) return;
    d = dg *
        (bounded() ? bound() * rate_ * map(rate_ * biased_, sigmoid_slope) : -rate_ * map(biased_, sigmoid));
    results["dA_log"] = column_sums(row_sums(bounded() ? d * biased_ : dg * value()));
    results["ddt_bias"] = column_sums(d);
  }

 private:
  bool bounded() const { return head_.options.contains("lower_bound"); }
  float bound() const { return head_.options.at("lower_bound"); }

  const Head& head_;
  std::string name_;
  Matrix biased_;
  float rate_ = 1;
};

// One row of M, which depends on no other row, through all the tokens.
class RowScan {
 public:
  RowScan(ScanRule rule, const Scan& in)
      : rule_(rule),
        in_(in),
        width_(in.x.columns),
        decay_(with_columns(map(in.g, [](float g) { return std::exp(g); }), width_)),
        beta_(with_columns(in.beta, in.y.columns)),
        decayed_(in.x.rows, width_),
        errors_(in.x.rows) {}

  void forward(int64_t r, ScanOutput& out) {
    float* m = out.memory[r];
    for (int64_t t = 0; t < in_.x.rows; ++t) {
      for (int64_t c = 0; c < width_; ++c) decayed_[t][c] = m[c] *= decay_[t][c];
      errors_[t] = in_.y[t][r] - (rule_.corrects ? dot(m, in_.x[t], width_) : 0);
      add_scaled(m, beta_[t][r] * errors_[t], in_.x[t], width_);
      if (rule_.oja) {
        add_scaled(out.o[t], in_.q[t][r], m, width_);
      } else {
        out.o[t][r] = dot(m, in_.q[t], width_);
      }
    }
  }

  // Follows forward(r).
  void backward(int64_t r, const Matrix& d_o, Scan& d) const {
    float* dm = d.memory[r];
    for (int64_t t = in_.x.rows - 1; t >= 0; --t) {
      const float *x = in_.x[t], *before = decayed_[t], *decay = decay_[t];
      const float u = beta_[t][r] * errors_[t];
      if (rule_.oja) {
        add_scaled(dm, in_.q[t][r], d_o[t], width_);
        d.q[t][r] = dot(before, d_o[t], width_) + u * dot(x, d_o[t], width_);
      } else {
        add_scaled(dm, d_o[t][r], in_.q[t], width_);
        add_scaled(d.q[t], d_o[t][r], before, width_);
        add_scaled(d.q[t], d_o[t][r] * u, x, width_);
      }
      const float du = dot(dm, x, width_), de = rule_.corrects ? beta_[t][r] * du : 0;
      d.beta[t][r] = du * errors_[t];
      d.y[t][r] = beta_[t][r] * du;
      float *dx = d.x[t], *dg = d.g[t];
#pragma omp simd
      for (int64_t c = 0; c < width_; ++c) {
        dx[c] += u * dm[c] - de * before[c];
        const float d_before = dm[c] - de * x[c];
        dg[c] += d_before * before[c];
        dm[c] = d_before * decay[c];
      }
    }
  }

 private:
  ScanRule rule_;
  const Scan& in_;
  int64_t width_;
  Matrix decay_, beta_, decayed_;
  std::vector<float> errors_;
};

}  // namespace

ScanOutput scan_by_token(ScanRule rule, const Scan& in, const ScanOutput* cotangents, Scan& d) {
  const int64_t T = in.x.rows, rows = in.y.columns, columns = in.x.columns;
  ScanOutput out{{T, rule.oja ? columns : rows}, in.memory};
  if (cotangents != nullptr) {
    d = {{T, in.q.columns}, {T, columns}, {T, rows}, {T, columns}, {T, rows}, cotangents->memory};
  }
  RowScan scan(rule, in);
  for (int64_t r = 0; r < rows; ++r) {
    scan.forward(r, out);
    if (cotangents != nullptr) scan.backward(r, cotangents->o, d);
  }
  if (cotangents == nullptr) return out;
  d.g = with_columns(d.g, in.g.columns);
  d.beta = with_columns(d.beta, in.beta.columns);
  return out;
}

Matrices recurrence(const Head& head, const Scanner& scanner) {
  const ScanRule rule{.corrects = !head.op.ends_with("gla"), .oja = head.op == "gated_oja_rule"};
  const int64_t T = head["q"].rows, K = head["k"].columns, V = head["v"].columns;
  const auto oriented = [&](const Matrix& state) { return rule.oja ? state : transposed(state); };
  const float scale = head.options.at("scale"), top = head.flag("allow_neg_eigval") ? 2 : 1;
  const Gate gate(head, rule.oja ? "gv" : "g");
  Scan in{
      .q = scale * (head["q"] * inverse_norms(head, "q")),
      .x = head["k"] * inverse_norms(head, "k"),
      .y = head["v"],
      .g = gate.value(),
      .beta = head.flag("beta_is_logit") ? top * map(head["beta"], sigmoid) : head.get_or("beta", T, 1, 1),
      .memory = oriented(head.get_or("initial_state", K, V))};
  if (rule.oja) std::swap(in.x, in.y);

  const ScanOutput cotangents{head.get_or("do", T, V), oriented(head.get_or("dfinal_state", K, V))};
  Scan d;
  const ScanOutput out = scanner(rule, in, head.backward ? &cotangents : nullptr, d);
  Matrices results{{"o", out.o}, {"final_state", oriented(out.memory)}};
  if (!head.backward) return results;

  if (rule.oja) std::swap(d.x, d.y);
  results["dq"] = normalised_backward(head, "q", scale * d.q);
  results["dk"] = normalised_backward(head, "k", d.x);
  results["dv"] = d.y;
  results["dbeta"] = head.flag("beta_is_logit") ? top * d.beta * map(head["beta"], sigmoid_slope) : d.beta;
  results["dinitial_state"] = oriented(d.memory);
  gate.backward(d.g, results);
  return results;
}

}  // namespace fla_verify::controls
