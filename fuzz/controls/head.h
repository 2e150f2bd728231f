// Every operator in float, token by token, for one head of one sequence.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "fuzz/controls/matrix.h"

namespace fla_verify::controls {

using Matrices = std::map<std::string, Matrix>;

struct Head {
  std::string_view op;
  bool backward = false;
  std::map<std::string, float> options;
  Matrices tensors;    // inputs and cotangents, a row for each token
  int64_t index = 0;   // among the wide heads
  int64_t origin = 0;  // of the sequence, in its batch entry
  float norm_epsilon = 1e-6F;

  bool has(const std::string& name) const { return tensors.contains(name); }
  bool flag(const std::string& name) const { return options.contains(name) && options.at(name) != 0; }
  const Matrix& operator[](const std::string& name) const { return tensors.at(name); }
  Matrix get_or(const std::string& name, int64_t rows, int64_t columns, float absent = 0) const {
    return has(name) ? tensors.at(name) : Matrix(rows, columns, absent);
  }
};

// Each returns the outputs and, if head.backward, the gradients.
Matrices based(const Head& head);
Matrices path_attn(const Head& head);
Matrices path_fwd_stage(const Head& head);
Matrices scaled_dot_kkt(const Head& head);
Matrices solve_tril(const Head& head);

// A recurrence after its activations, or the gradients of one. For each token,
//
//   M <- M diag(exp g),   u = beta (y - M x) or y alone,   M <- M + u x^T,   o = M q or M^T q.
struct Scan {
  Matrix q, x, y;
  Matrix g, beta;  // one column, or one for each of M's columns and rows respectively
  Matrix memory;   // before the first token
};

struct ScanRule {
  bool corrects = true;  // whether u has the term M x
  bool oja = false;      // whether o = M^T q
};

// What a scan gives, or the cotangents of that.
struct ScanOutput {
  Matrix o, memory;
};

// Runs a scan and, given cotangents, puts its gradients in `d`.
using Scanner =
    std::function<ScanOutput(ScanRule rule, const Scan& in, const ScanOutput* cotangents, Scan& d)>;

ScanOutput scan_by_token(ScanRule rule, const Scan& in, const ScanOutput* cotangents, Scan& d);

// Any of the six recurrences.
Matrices recurrence(const Head& head, const Scanner& scanner);

// Whichever head.op names.
Matrices evaluate(const Head& head, const Scanner& scanner = scan_by_token);

}  // namespace fla_verify::controls
