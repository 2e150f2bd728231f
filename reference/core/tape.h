// Reverse-mode differentiation of matrix expressions, with rounding hooks on values and cotangents. A
// chunked form states its forward here, and gets a backward that rounds where a kernel's would.
//
//   const Var s = round(matmul(round(q), transpose(round(k))));
//   const Var o = matmul(round(lower(s)), round(v));
//
// The arithmetic is float under any rounding but fp64's, and double otherwise.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "reference/core/evaluate.h"
#include "reference/core/head.h"

namespace fla_verify {

// A matrix on a tape. It is valid until the tape is cleared.
struct Var {
  Tape* tape = nullptr;
  int id = -1;
  Index rows = 0, columns = 0;
};

// The weights exp(G_i - G_j) for j <= i: see decay_of().
struct Decay {
  int id = -1;
  Var G;
};

struct Transposed {
  Var matrix;
};

// Tokens [begin, begin + size) of a sequence.
struct Chunk {
  Index begin = 0, size = 0;
};

class Tape {
 public:
  using Values = Eigen::Ref<const Matrix<double>>;

  // Without `gradients`, variables are constants.
  static std::unique_ptr<Tape> make(const Rounding& rounding, bool gradients, bool track_peak);
  virtual ~Tape() = default;

  virtual const Rounding& rounding() const = 0;
  virtual double peak() const = 0;  // the largest magnitude rounded so far, if tracked

  // Clears the tape, and gives what follows independent noise of its own.
  virtual void begin_head(uint64_t stream) = 0;

  // Numbers the hooks from the start again, so that each keeps its keyed grid from chunk to chunk, and a
  // chunk that is recorded twice is rounded alike.
  virtual void begin_chunk(const Chunk& chunk) = 0;

  virtual Var variable(const Values& values) = 0;
  virtual Var constant(const Values& values) = 0;
  virtual Matrix<double> value(Var x) const = 0;
  virtual bool varies(Var x) const = 0;  // with some variable, so that it gets a cotangent

  // Add cotangents, run the backward once, then read the gradients of variables.
  virtual void add_cotangent(Var x, const Values& cotangent) = 0;
  virtual void backward() = 0;
  virtual Matrix<double> gradient(Var x) const = 0;

  virtual void clear() = 0;

  // The primitives behind the free functions below.
  enum class Unary {
    exp,
    log,
    sqrt,
    sigmoid,
    softplus,
    row_sums,
    row_maxima,
    running_sum,
    later_sum,
    detach
  };
  enum class Binary { add, subtract, multiply, divide };
  enum class Hook { value, cotangent, both, fp32_error };
  virtual Var unary(Unary operation, Var x) = 0;
  virtual Var binary(Binary operation, Var a, Var b) = 0;
  virtual Var affine(Var x, double factor, double offset) = 0;
  virtual Var at_least(Var x, double bound) = 0;
  virtual Var hook(Hook hook, Var x) = 0;
  virtual Var underflow(Var x, Var factor) = 0;
  virtual Var product(Var a, bool transpose_a, Var b, bool transpose_b) = 0;
  virtual Var transposed(Var x) = 0;
  virtual Var lower(Var x, Index diagonal, double fill) = 0;
  virtual Var block(Var x, Index row, Index column, Index rows, Index columns) = 0;
  virtual Var join(std::span<const Var> parts, bool vertically) = 0;
  virtual Var inverse(Var a) = 0;
  virtual Var gradient_term(Var x, Var weights, Var target, bool error_only) = 0;
  virtual Decay decay(Var G) = 0;
  virtual Var decayed_scores(Decay decay, Var a, Var b) = 0;
  virtual Var decayed_mix(Decay decay, Var p, Var b) = 0;
};

// Element by element. An operand that is one row, one column or one number is repeated.
inline Var operator+(Var a, Var b) { return a.tape->binary(Tape::Binary::add, a, b); }
inline Var operator-(Var a, Var b) { return a.tape->binary(Tape::Binary::subtract, a, b); }
inline Var operator*(Var a, Var b) { return a.tape->binary(Tape::Binary::multiply, a, b); }
inline Var operator/(Var a, Var b) { return a.tape->binary(Tape::Binary::divide, a, b); }
inline Var operator*(double factor, Var x) { return x.tape->affine(x, factor, 0); }
inline Var operator+(Var x, double offset) { return x.tape->affine(x, 1, offset); }
inline Var operator-(Var x) { return -1.0 * x; }
inline Var exp(Var x) { return x.tape->unary(Tape::Unary::exp, x); }
inline Var log(Var x) { return x.tape->unary(Tape::Unary::log, x); }
inline Var sqrt(Var x) { return x.tape->unary(Tape::Unary::sqrt, x); }
inline Var sigmoid(Var x) { return x.tape->unary(Tape::Unary::sigmoid, x); }
inline Var softplus(Var x) { return x.tape->unary(Tape::Unary::softplus, x); }

// A column each. The maxima are constants.
inline Var row_sums(Var x) { return x.tape->unary(Tape::Unary::row_sums, x); }
inline Var row_maxima(Var x) { return x.tape->unary(Tape::Unary::row_maxima, x); }

// Row i is the sum of rows 0 to i.
inline Var running_sum(Var x) { return x.tape->unary(Tape::Unary::running_sum, x); }

// Row i is the sum of the rows after i.
inline Var later_sum(Var x) { return x.tape->unary(Tape::Unary::later_sum, x); }

// The same values as a constant.
inline Var detach(Var x) { return x.tape->unary(Tape::Unary::detach, x); }

// The hooks: round the value, the cotangent that later flows into it, or both.
inline Var round(Var x) { return x.tape->hook(Tape::Hook::both, x); }
inline Var round_value(Var x) { return x.tape->hook(Tape::Hook::value, x); }
inline Var round_cotangent(Var x) { return x.tape->hook(Tape::Hook::cotangent, x); }

// Adds the error of a few fp32 operations, whatever the precision: for values that an exponential magnifies.
inline Var with_fp32_error(Var x) { return x.tape->hook(Tape::Hook::fp32_error, x); }

// x, less what fp16 would lose to underflow if x were rounded after it is multiplied by the constant factor.
// Only noise in fp16 has this effect: the other precisions have float's range.
inline Var with_underflow(Var x, Var factor) { return x.tape->underflow(x, factor); }

// transpose() costs nothing, and serves only as a factor; transposed() makes a copy.
inline Transposed transpose(Var x) { return {x}; }
inline Var transposed(Var x) { return x.tape->transposed(x); }
inline Var matmul(Var a, Var b) { return a.tape->product(a, false, b, false); }
inline Var matmul(Var a, Transposed b) { return a.tape->product(a, false, b.matrix, true); }
inline Var matmul(Transposed a, Var b) { return b.tape->product(a.matrix, true, b, false); }

// Keeps x_ij where j <= i + diagonal, and puts `fill` elsewhere.
inline Var lower(Var x, Index diagonal = 0, double fill = 0) { return x.tape->lower(x, diagonal, fill); }

inline Var rows_of(Var x, Index first, Index count) { return x.tape->block(x, first, 0, count, x.columns); }
inline Var rows_of(Var x, const Chunk& chunk) { return rows_of(x, chunk.begin, chunk.size); }
inline Var columns_of(Var x, Index first, Index count) { return x.tape->block(x, 0, first, x.rows, count); }
inline Var join_rows(const std::vector<Var>& parts) { return parts.at(0).tape->join(parts, true); }
inline Var join_columns(const std::vector<Var>& parts) { return parts.at(0).tape->join(parts, false); }

// (I + the strictly lower part of a)^-1, with its hooks: on a, on the result but not its unit diagonal, and
// around the backward's two products with the rounded result.
inline Var unit_lower_inverse(Var a) { return a.tape->inverse(a); }

// x itself. The backward also adds weights * dx to the cotangent of `target`, summed to its shape.
inline Var with_gradient_term(Var x, Var weights, Var target) {
  return x.tape->gradient_term(x, weights, target, false);
}

// The same for a term that cancels against another: only the error of forming it in fp32 is added, and
// only under noise.
inline Var with_cancelled_term(Var x, Var weights, Var target) {
  return x.tape->gradient_term(x, weights, target, true);
}

// Causal products under a decay. G is [C, 1] or [C, channels] and does not increase down its columns.
//
//   scores(a, b)_ij = sum_c a_ic b_jc exp(G_ic - G_jc)   for j <= i, else 0
//   mix(p, b)_ic    = sum_{j <= i} p_ij b_jc exp(G_ic - G_jc)
//
// A pair (i, j) adds one number to the gradient of G_i and takes the same from that of G_j. The pairs
// i = j, which would cancel, are left out.
inline Decay decay_of(Var G) { return G.tape->decay(G); }
inline Var scores(Decay decay, Var a, Var b) { return a.tape->decayed_scores(decay, a, b); }
inline Var mix(Decay decay, Var p, Var b) { return p.tape->decayed_mix(decay, p, b); }

// The grid of chunks that the rounding asks for.
std::vector<Chunk> chunks_of(Index length, const Rounding& rounding);

using Vars = std::map<std::string, Var, std::less<>>;

// A whole chunked form: puts the head's inputs on the tape, records `forward`, which returns the outputs,
// and runs the backward from the head's cotangents.
Matrices<double> differentiate(const Head<double>& head, Tape& tape,
                               const std::function<Vars(const Vars& inputs)>& forward);

}  // namespace fla_verify
