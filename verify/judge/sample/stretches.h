#pragma once

#include <vector>

#include "reference/core/call.h"
#include "reference/tensor/rounding.h"

namespace fla_verify {

// A call's sequences cut into stretches of tokens, which become calls of their own.
class Stretches {
 public:
  // Runs the forward, for the state at each cut. The call must outlive this, and have no empty sequence.
  explicit Stretches(const Call& call);

  int64_t count() const { return std::ssize(stretches_); }
  int64_t sequence_of(int64_t index) const { return stretches_[index].tokens.state; }

  // The chunked form's results for one, named as in call_of(). Ask for each once, from the last to the first.
  Tensors evaluate(int64_t index);

  // The stretches `first` to `last` of one sequence, once those after them are evaluated.
  Sequence tokens_of(int64_t first, int64_t last) const;
  Call call_of(int64_t first, int64_t last) const;

  // What they have of these results of the whole call: their tokens, and the states at the sequence's ends.
  Tensors share_of(int64_t first, int64_t last, const Tensors& results) const;

 private:
  struct Stretch {
    Sequence tokens;
    Tensors states = {};      // before it, unless it begins its sequence
    Tensors cotangents = {};  // of the states after it, unless it ends its sequence
  };

  bool begins(int64_t index) const { return index == 0 || sequence_of(index - 1) != sequence_of(index); }
  bool ends(int64_t index) const { return index + 1 == count() || begins(index + 1); }

  const Call& call_;
  Call resumable_;
  Rounding rounding_;  // far finer than the inputs' type
  std::vector<Stretch> stretches_;
};

}  // namespace fla_verify
