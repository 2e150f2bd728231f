#include "fuzz/controls/layers.h"

#include <cmath>
#include <functional>
#include <numeric>

namespace fla_verify::controls {
namespace {

float exponential(float x) { return std::exp(x); }
float silu(float x) { return x * sigmoid(x); }
float silu_slope(float x) { return sigmoid(x) + x * sigmoid_slope(x); }

// For each token and each row m of the memory: m <- m exp(g) + (m . a) b + v k, and then o = m . q.
struct Dplr {
  Matrix q, g, k, v, a, b, memory;
};

// Given cotangents, it puts the gradients in `d`.
ScanOutput scan_dplr(const Dplr& in, const ScanOutput* cotangents, Dplr& d) {
  const int64_t T = in.k.rows, K = in.k.columns, V = in.v.columns;
  const Matrix decay = map(in.g, exponential);
  ScanOutput out{{T, V}, in.memory};
  if (cotangents != nullptr) d = {{T, K}, {T, K}, {T, K}, {T, V}, {T, K}, {T, K}, cotangents->memory};
  Matrix m(T + 1, K);  // before each token, and after the last
  std::vector<float> u(T);
  for (int64_t r = 0; r < V; ++r) {
    std::copy_n(in.memory[r], K, m[0]);
    for (int64_t t = 0; t < T; ++t) {
      u[t] = dot(m[t], in.a[t], K);
      std::transform(m[t], m[t + 1], decay[t], m[t + 1], std::multiplies());
      add_scaled(m[t + 1], u[t], in.b[t], K);
      add_scaled(m[t + 1], in.v[t][r], in.k[t], K);
      out.o[t][r] = dot(m[t + 1], in.q[t], K);
    }
    std::copy_n(m[T], K, out.memory[r]);
    for (int64_t t = T - 1; t >= 0 && cotangents != nullptr; --t) {
      float *dm = d.memory[r], *dg = d.g[t];
      add_scaled(d.q[t], cotangents->o[t][r], m[t + 1], K);
      add_scaled(dm, cotangents->o[t][r], in.q[t], K);
      const float du = dot(dm, in.b[t], K), *before = m[t], *kept = decay[t];
      d.v[t][r] = dot(dm, in.k[t], K);
      add_scaled(d.k[t], in.v[t][r], dm, K);
      add_scaled(d.b[t], u[t], dm, K);
      add_scaled(d.a[t], du, before, K);
#pragma omp simd
      for (int64_t c = 0; c < K; ++c) dg[c] += (dm[c] *= kept[c]) * before[c];
      add_scaled(dm, du, in.a[t], K);
    }
  }
  return out;
}

// The sum of each group of channels, in all of its columns.
Matrix group_sums(Matrix x, int64_t width) {
  for (auto group = x.data.begin(); group != x.data.end(); group += width)
    std::fill_n(group, width, std::reduce(group, group + width));
  return x;
}

bool is_set(const DLTensor& flags, int64_t n) {
  if (flags.dtype.bits == 64) return static_cast<const int64_t*>(flags.data)[n] != 0;
  return static_cast<const int32_t*>(flags.data)[n] != 0;
}

bool has_tokens(const FlaTensor& t) {
  return t.tensor.ndim == 3 && !std::string_view(t.name).ends_with("_state");
}

}  // namespace

// The erase is a rank-one term that reads the decayed memory: a = -exp(g) b k.
Matrices gdn2(const Head& head) {
  Matrices gates;
  Matrices results = recurrence(head, [&](ScanRule, const Scan& in, const ScanOutput* cotangents, Scan& d) {
    const Matrix g = with_columns(in.g, in.x.columns), erased = -1 * map(g, exponential);
    const Dplr general{in.q, g, in.x, head["w"] * in.y, erased * head["b"] * in.x, in.x, in.memory};
    Dplr e;
    ScanOutput out = scan_dplr(general, cotangents, e);
    if (cotangents == nullptr) return out;
    gates = {{"db", e.a * erased * in.x}, {"dw", e.v * in.y}};
    d = {e.q, e.k + e.b + e.a * erased * head["b"], e.v * head["w"], e.g + e.a * general.a, {}, e.memory};
    return out;
  });
  results.merge(gates);
  return results;
}

Matrices rwkv7(const Head& head) {
  const int64_t T = head["k"].rows, K = head["k"].columns, V = head["v"].columns;
  const float scale = head.options.at("scale");
  const Dplr in{scale * head["r"],
                head["w"],
                head["k"],
                head["v"],
                head["a"],
                head["b"],
                transposed(head.get_or("initial_state", K, V))};
  const ScanOutput cotangents{head.get_or("do", T, V), transposed(head.get_or("dfinal_state", K, V))};
  Dplr d;
  const ScanOutput out = scan_dplr(in, head.backward ? &cotangents : nullptr, d);
  return {{"o", out.o},
          {"final_state", transposed(out.memory)},
          {"dr", scale * d.q},
          {"dw", d.g},
          {"dk", d.k},
          {"dv", d.v},
          {"da", d.a},
          {"db", d.b},
          {"dinitial_state", transposed(d.memory)}};
}

Matrices mamba2(const Head& head) {
  const Matrix &x = head["x"], D = head.get_or("D", 1, 1);
  const int64_t T = x.rows, V = x.columns, K = head["B"].columns;
  const float least = head.options.at("dt_min"),
              most = head.options.contains("dt_max") ? head.options.at("dt_max") : INFINITY;
  const Matrix raw = head["dt"] + head.get_or("dt_bias", 1, 1);
  const Matrix free = head.flag("dt_softplus") ? map(raw, softplus) : raw;
  const Matrix dt = map(free, [=](float step) { return std::min(std::max(step, least), most); });
  const Matrix gate = head.has("z") ? map(head["z"], silu) : Matrix(1, 1, 1),
               d_out = head.get_or("dout", T, V);

  const Scan in{head["C"], head["B"], x, dt * head["A"], dt, head.get_or("initial_state", V, K)};
  const ScanOutput cotangents{d_out * gate, head.get_or("dfinal_state", V, K)};
  Scan d;
  const ScanOutput out = scan_by_token({.corrects = false}, in, head.backward ? &cotangents : nullptr, d);
  const Matrix y = out.o + x * D;
  Matrices results{{"out", y * gate}, {"final_state", out.memory}};
  if (!head.backward) return results;

  Matrix ddt = (d.beta + d.g * head["A"]) *
               map(free, [=](float step) { return step >= least && step <= most ? 1.0F : 0.0F; });
  if (head.flag("dt_softplus")) ddt = ddt * map(raw, sigmoid);
  if (head.has("z")) results["dz"] = d_out * y * map(head["z"], silu_slope);
  results.insert({{"dx", d.y + cotangents.o * D},
                  {"ddt", ddt},
                  {"dA", column_sums(d.g * dt)},
                  {"dB", d.x},
                  {"dC", d.q},
                  {"dD", with_columns(column_sums(cotangents.o * x), D.columns)},
                  {"ddt_bias", column_sums(ddt)},
                  {"dinitial_state", d.memory}});
  return results;
}

Matrices causal_conv1d(const Head& head) {
  const Matrix weight = transposed(head["weight"]);
  const int64_t T = head["x"].rows, W = weight.rows, D = weight.columns;
  const bool activated = head.options.contains("activation");
  Matrix inputs(W + T, D), sums = Matrix(T, D) + head.get_or("bias", 1, D);
  put_rows(inputs, 0, transposed(head.get_or("initial_state", D, W)));
  put_rows(inputs, W, head["x"]);
  for (int64_t w = 0; w < W; ++w) sums = sums + rows_of(inputs, w + 1, T) * rows_of(weight, w, 1);
  Matrices results{{"y", (activated ? map(sums, silu) : sums) + head.get_or("residual", 1, 1)},
                   {"final_state", transposed(rows_of(inputs, T, W))}};
  if (!head.backward) return results;

  const Matrix dy = head.get_or("dy", T, D), d_sums = activated ? dy * map(sums, silu_slope) : dy;
  Matrix d_inputs(W + T, D), d_weight(W, D);
  put_rows(d_inputs, T, transposed(head.get_or("dfinal_state", D, W)));
  for (int64_t w = 0; w < W; ++w) {
    put_rows(d_weight, w, column_sums(d_sums * rows_of(inputs, w + 1, T)));
    put_rows(d_inputs, w + 1, rows_of(d_inputs, w + 1, T) + d_sums * rows_of(weight, w, 1));
  }
  results.insert({{"dx", rows_of(d_inputs, W, T)},
                  {"dweight", transposed(d_weight)},
                  {"dbias", column_sums(d_sums)},
                  {"dresidual", dy},
                  {"dinitial_state", transposed(rows_of(d_inputs, 0, W))}});
  return results;
}

Matrices gated_rms_norm(const Head& head) {
  const Matrix x = head["x"] + head.get_or("residual", 1, 1), weight = head.get_or("weight", 1, 1, 1),
               one(1, 1, 1);
  const int64_t width =
      head.flag("group_size") ? static_cast<int64_t>(head.options.at("group_size")) : x.columns;
  const float share = 1 / static_cast<float>(width), eps = head.options.at("eps");
  const bool plain = head.flag("sigmoid"), gate_last = head.flag("norm_before_gate");
  const Matrix gate = map(head["g"], plain ? sigmoid : silu);
  const Matrix &before = gate_last ? one : gate, &after = gate_last ? gate : one, u = x * before;
  const Matrix factor =
      map(group_sums(u * u, width), [=](float sum) { return 1 / std::sqrt(share * sum + eps); });
  const Matrix n = u * factor, affine = n * weight + head.get_or("bias", 1, 1);
  if (!head.backward) return {{"y", affine * after}};

  const Matrix d_affine = head["dy"] * after, dn = d_affine * weight;
  const Matrix du = (dn - n * (share * group_sums(dn * n, width))) * factor;
  return {
      {"dx", du * before},
      {"dresidual", du * before},
      {"dg", (gate_last ? head["dy"] * affine : du * x) * map(head["g"], plain ? sigmoid_slope : silu_slope)},
      {"dweight", column_sums(d_affine * n)},
      {"dbias", column_sums(d_affine)}};
}

void HeadlessLaunch::run_sequences() {
  Head head{.op = call().op, .backward = backward()};
  for (const FlaOption& option : std::span(call().options, call().option_count)) {
    head.options[option.name] = static_cast<float>(option.number);
    head.options[option.text] = 1;  // a word
  }
  const auto floating = [](const FlaTensor& t, uint32_t access) {
    return (t.access & access) != 0 && t.tensor.dtype.code != kDLInt;
  };
  const std::vector<Sequence> all = sequences();
  const DLTensor* resumed = fla_tensor(&call(), "has_initial_state");
  std::map<const FlaTensor*, Matrix> sums;  // the weights' gradients
  for (const Sequence& sequence : all) {
    if (sequence.state < 0) continue;
    for (const FlaTensor& tensor : tensors()) {
      if (floating(tensor, FLA_READ)) head.tensors[tensor.name] = load(tensor, locate(tensor, sequence, 0));
    }
    if (resumed != nullptr && !is_set(*resumed, &sequence - all.data())) head.tensors.erase("initial_state");
    const Matrices results = compute(head);
    for (const FlaTensor& tensor : tensors()) {
      if (!floating(tensor, FLA_WRITE) || !results.contains(tensor.name)) continue;
      const Matrix& result = results.at(tensor.name);
      if (tensor.tensor.ndim == 3) {
        store(tensor, locate(tensor, sequence, 0), result);
      } else if (const auto [sum, first] = sums.try_emplace(&tensor, result); !first) {
        sum->second = sum->second + result;
      }
    }
  }
  for (const auto& [tensor, sum] : sums) store(*tensor, locate(*tensor, {}, 0), sum);
  for (const FlaTensor& tensor : tensors()) {
    if (!floating(tensor, FLA_WRITE) || !has_tokens(tensor) || all.back().end >= tensor.tensor.shape[1])
      continue;
    const Window tail = locate(tensor, {.begin = all.back().end, .end = tensor.tensor.shape[1]}, 0);
    store(tensor, tail, Matrix(tail.rows, tail.columns));
  }
}

Window HeadlessLaunch::locate(const FlaTensor& tensor, const Sequence& sequence, int64_t /*head*/) const {
  const int64_t *shape = tensor.tensor.shape, *strides = tensor.tensor.strides;
  if (tensor.tensor.ndim == 1) return {0, 1, shape[0], 0, strides[0]};
  if (tensor.tensor.ndim == 2) return {0, shape[0], shape[1], strides[0], strides[1]};
  if (!has_tokens(tensor)) return {sequence.state * strides[0], shape[1], shape[2], strides[1], strides[2]};
  return {sequence.batch * strides[0] + sequence.begin * strides[1], sequence.end - sequence.begin, shape[2],
          strides[1], strides[2]};
}

Matrices HeadlessLaunch::compute(const Head& head) {
  return head.op == "causal_conv1d" ? causal_conv1d(head) : gated_rms_norm(head);
}

}  // namespace fla_verify::controls
