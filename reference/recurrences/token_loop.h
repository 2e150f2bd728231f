// Repeats what one token does to a state along a sequence. The backward needs every token's state, so the
// forward keeps a checkpoint every sqrt(T) tokens, and the backward recomputes the states between two at a
// time.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "reference/core/head.h"

namespace fla_verify::recurrences {

// One token's N inputs, or their gradients.
template <class Scalar, size_t N>
using Vectors = std::array<Vector<Scalar>, N>;

// forward(token, S) advances S over the token, and returns its output.
template <class Scalar, size_t N, class Forward>
class TokenLoop {
 public:
  using Inputs = std::array<Matrix<Scalar>, N>;  // with a row for each token

  TokenLoop(const Head<Scalar>& head, const Inputs& inputs, Forward forward)
      : length_(head.length),
        interval_(static_cast<Index>(std::ceil(std::sqrt(length_)))),
        keeps_checkpoints_(head.call.backward()),
        inputs_(inputs),
        forward_(forward) {}

  // S arrives as the initial state, and leaves as the final one.
  Matrix<Scalar> outputs(Matrix<Scalar>& S) {
    Matrix<Scalar> o;
    for (Index t = 0; t < length_; ++t) {
      if (keeps_checkpoints_ && t % interval_ == 0) checkpoints_.push_back(S);
      const Vector<Scalar> row = forward_(token_at(t), S);
      if (t == 0) o.resize(length_, row.size());
      o.row(t) = row;
    }
    return o;
  }

  // Follows outputs(). backward(token, S_before, S_after, d_o, dS) returns the token's gradients, of which an
  // empty one is not stored. For it and here, dS arrives as the later state's cotangent and leaves as the
  // earlier one's.
  template <class Backward>
  Inputs gradients(Backward backward, const Matrix<Scalar>& d_o, Matrix<Scalar>& dS) {
    Inputs d = inputs_;                            // for their shapes
    std::vector<Matrix<Scalar>> S(interval_ + 1);  // S[n] is the state before token first + n
    for (Index c = std::ssize(checkpoints_) - 1; c >= 0; --c) {
      const Index first = c * interval_, count = std::min(interval_, length_ - first);
      S[0] = std::move(checkpoints_[c]);
      for (Index n = 0; n < count; ++n) forward_(token_at(first + n), S[n + 1] = S[n]);
      for (Index n = count - 1, t = first + n; n >= 0; --n, --t) {
        const Vectors<Scalar, N> of_token = backward(token_at(t), S[n], S[n + 1], d_o.row(t), dS);
        for (size_t i = 0; i < N; ++i) {
          if (of_token[i].size() > 0) d[i].row(t) = of_token[i];
        }
      }
    }
    return d;
  }

 private:
  Vectors<Scalar, N> token_at(Index t) const {
    Vectors<Scalar, N> token;
    for (size_t i = 0; i < N; ++i) token[i] = inputs_[i].row(t);
    return token;
  }

  Index length_, interval_;
  bool keeps_checkpoints_;
  const Inputs& inputs_;
  Forward forward_;
  std::vector<Matrix<Scalar>> checkpoints_;
};

template <class Scalar, size_t N, class Forward>
TokenLoop(const Head<Scalar>&, const std::array<Matrix<Scalar>, N>&, Forward)
    -> TokenLoop<Scalar, N, Forward>;

}  // namespace fla_verify::recurrences
