// With a chunk's tokens as rows, G the running sum of its gates and M the memory before it:
//
//   T  = (I + beta P)^-1, where P is the strictly lower part of scores(X, X)
//   U  = T (beta Z), where Z = Y - (X exp G) M^T
//   O  = (Q exp G) M^T + scores(Q, X) U                Oja: (Q M) exp G + mix(Q U^T, X)
//   M' = M exp(G_last) + U^T (X exp(G_last - G))
#include "fuzz/mutants/chunked.h"

#include <cmath>

#include "fuzz/controls/launch.h"
#include "fuzz/mutants/pair_decay.h"

namespace fla_verify::mutants {
namespace {

using controls::Scan;
using controls::ScanOutput;
using controls::ScanRule;

Matrix exp(const Matrix& x) {
  return map(x, [](float value) { return std::exp(value); });
}

Matrix times_transposed(const Matrix& a, const Matrix& b) { return matmul(a, transposed(b)); }
Matrix transposed_times(const Matrix& a, const Matrix& b) { return matmul(transposed(a), b); }

// The inverse goes through the workspace, where the 16 x 16 blocks above the diagonal are left as they were.
Matrix through_workspace(Matrix T, float* workspace) {
  constexpr int64_t kBlock = 16;
  for (int64_t i = 0; i < T.rows; ++i) {
    std::copy_n(T[i], std::min(T.columns, (i / kBlock + 1) * kBlock), workspace + i * kChunk);
    std::copy_n(workspace + i * kChunk, T.columns, T[i]);
  }
  return T;
}

Matrix stored_as(DLDataType dtype, const Matrix& x) {
  if (dtype.bits != 16) return x;
  if (dtype.code == kDLBfloat) return map(x, controls::round_to_bf16);
  return map(x, [](float value) { return static_cast<float>(static_cast<_Float16>(value)); });
}

class Chunk {
 public:
  // Of `in`'s rows the first `live` are tokens, and its g is the running sum.
  Chunk(ScanRule rule, const Surroundings& around, Scan in, int64_t live)
      : rule_(rule), around_(around), in_(std::move(in)), live_(live), decay_(in_.g, around.fault) {
    const Matrix &X = in_.x, &G = in_.g, &M = in_.memory;
    const Matrix G_last = has(Fault::tail_last_row) ? rows_of(G, 0, kChunk) : rows_of(G, 0, live);
    const Matrix total = rows_of(G_last, G_last.rows - 1, 1);
    from_start_ = exp(G);
    to_end_ = exp(-1 * (G - total));
    carry_ = exp(has(Fault::carry_decay) && live == kChunk ? rows_of(G, kChunk - 7, 1) : total);

    P_ = lower(decay_.scores(X, X), -1);
    T_ =
        has(Fault::unstable_inverse) ? inverse_by_squaring(P_ * in_.beta) : unit_lower_inverse(P_ * in_.beta);
    if (has(Fault::unwritten_memory)) T_ = through_workspace(T_, around.workspace);
    Z_ = in_.y - times_transposed(X * from_start_, M);
    U_ = matmul(T_, Z_ * in_.beta);
    if (rule.oja) {
      W_ = lower(times_transposed(in_.q, U_));
      out_.o = matmul(in_.q, M) * from_start_ + decay_.mix(W_, X);
    } else {
      W_ = decay_.scores(in_.q, X);
      out_.o = times_transposed(in_.q * from_start_, M) + matmul(W_, U_);
    }
    out_.memory = M * carry_ + transposed_times(U_, X * to_end_);
  }

  const ScanOutput& output() const { return out_; }

  // The result's g is the gradient of the running sum G. X's has two parts, as it reads and as it writes,
  // which enter G's with opposite signs.
  Scan backward(const Matrix& dO, const Matrix& d_next) const {
    const Matrix &Q = in_.q, &X = in_.x, &M = in_.memory;
    Scan d{.memory = d_next * carry_};
    Matrix dU = times_transposed(X * to_end_, d_next), d_write = matmul(U_, d_next) * to_end_;
    if (rule_.oja) {
      const Matrix dW = decay_.scores(dO, X), d_earlier = dO * from_start_;
      d.q = times_transposed(d_earlier, M) + matmul(dW, U_);
      dU = dU + transposed_times(dW, Q);
      d_write = d_write + decay_.mix_back(W_, dO);
      d.memory = d.memory + transposed_times(Q, d_earlier);
      d.g = out_.o * dO;
    } else {
      const Matrix dW = times_transposed(dO, U_);
      d.q = matmul(dO, M) * from_start_ + decay_.mix(dW, X);
      dU = dU + transposed_times(W_, dO);
      d_write = d_write + decay_.mix_back(dW, Q);
      d.memory = d.memory + transposed_times(dO, Q * from_start_);
      d.g = Q * d.q;
    }

    const Matrix d_stepped = transposed_times(T_, dU), dA = lower(-1 * times_transposed(d_stepped, U_), -1);
    d.beta = row_sums(d_stepped * Z_) + row_sums(dA * P_);
    d.y = d_stepped * in_.beta;
    d.memory = d.memory - transposed_times(d.y, X * from_start_);
    const Matrix dP = dA * in_.beta, d_read = decay_.mix(dP, X) - matmul(d.y, M) * from_start_;
    if (around_.gated || !has(Fault::option_path)) d_write = d_write + decay_.mix_back(dP, X);
    d.x = d_read + d_write;

    if (has(Fault::rounded_cancellation)) d_write = stored_as(around_.dtype, d_write);
    d.g = d.g + X * (d_read - d_write);
    controls::add_scaled(d.g[live_ - 1], 1, column_sums(out_.memory * d_next)[0], d.g.columns);
    d.g = with_columns(d.g, in_.g.columns);
    return d;
  }

 private:
  bool has(Fault fault) const { return around_.fault == fault; }

  ScanRule rule_;
  const Surroundings& around_;
  Scan in_;
  int64_t live_;
  PairDecay decay_;
  Matrix from_start_, to_end_, carry_, P_, T_, Z_, U_, W_;
  ScanOutput out_;
};

// The running sum of the clamped gates, from each chunk's start.
Matrix gate_sums(const Matrix& g, int64_t size, const Surroundings& around) {
  const int64_t origin = around.fault == Fault::sequence_boundary ? around.origin : 0;
  Matrix G = map(g, [](float gate) { return std::max(gate, -100.0F); });
  Matrix& sum = *around.gate_sum;
  for (int64_t t = 0; t < G.rows; ++t) {
    if ((origin + t) % size == 0 || sum.rows == 0) sum = Matrix(1, G.columns);
    controls::add_scaled(sum[0], 1, G[t], G.columns);
    put_rows(G, t, sum);
  }
  return G;
}

// A gate's gradient is the sum of G's over the rest of its chunk.
void sum_suffixes(Matrix& d, int64_t size, Fault fault) {
  if (fault == Fault::config_dependent) size = kChunk;
  for (int64_t first = 0; first < d.rows; first += size) {
    const int64_t end = std::min(first + size, d.rows);
    if (fault != Fault::sum_cancellation) {
      for (int64_t t = end - 1; t > first; --t) controls::add_scaled(d[t - 1], 1, d[t], d.columns);
      continue;
    }
    Matrix prefixes(end - first + 1, d.columns);
    for (int64_t t = first; t < end; ++t) {
      std::transform(d[t], d[t + 1], prefixes[t - first], prefixes[t - first + 1], std::plus());
    }
    put_rows(d, first, -1 * (rows_of(prefixes, 0, end - first) - rows_of(prefixes, end - first, 1)));
  }
}

ScanOutput scan(const Surroundings& around, ScanRule rule, const Scan& in, const ScanOutput* cotangents,
                Scan& d) {
  // Wide heads take the smaller chunk, as they would to fit a GPU's shared memory.
  const int64_t T = in.x.rows, size = std::max(in.x.columns, in.y.columns) > 128 ? kChunk / 2 : kChunk;
  const Matrix G = gate_sums(in.g, size, around);
  const auto rows_from = [&](const Matrix& x, int64_t first) {
    return rows_of(x, first, around.fault == Fault::dead_row_exp ? size : std::min(size, T - first));
  };
  const auto chunk_at = [&](int64_t first, const Matrix& memory) {
    return Chunk(rule, around,
                 {rows_from(in.q, first), rows_from(in.x, first), rows_from(in.y, first), rows_from(G, first),
                  rows_from(in.beta, first), memory},
                 std::min(size, T - first));
  };

  ScanOutput out{{T, rule.oja ? in.x.columns : in.y.columns}, in.memory};
  std::vector<Chunk> chunks;
  for (int64_t first = 0; first < T; first += size) {
    if (cotangents == nullptr) chunks.clear();
    const ScanOutput& result = chunks.emplace_back(chunk_at(first, out.memory)).output();
    put_rows(out.o, first, result.o);
    out.memory = result.memory;
  }
  if (cotangents == nullptr) return out;

  d = in;
  d.memory = cotangents->memory;
  for (; !chunks.empty(); chunks.pop_back()) {
    const int64_t first = (std::ssize(chunks) - 1) * size;
    const Scan part = chunks.back().backward(rows_from(cotangents->o, first), d.memory);
    for (const auto member : {&Scan::q, &Scan::x, &Scan::y, &Scan::g, &Scan::beta}) {
      put_rows(d.*member, first, part.*member);
    }
    d.memory = part.memory;
  }
  sum_suffixes(d.g, size, around.fault);
  return out;
}

}  // namespace

controls::Scanner chunked_scanner(const Surroundings& surroundings) {
  return std::bind_front(scan, surroundings);
}

Matrix inverse_by_squaring(const Matrix& L) {
  Matrix power = L, inverse = -1 * L;
  for (int64_t i = 0; i < L.rows; ++i) inverse[i][i] = 1;
  for (int64_t reach = 2; reach < L.rows; reach *= 2) {
    power = matmul(power, power);
    inverse = inverse + matmul(inverse, power);
  }
  return inverse;
}

}  // namespace fla_verify::mutants
