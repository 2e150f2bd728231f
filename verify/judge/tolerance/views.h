// The three views of a result's error that the rule judges. A row's RMS alone would let one large channel
// hide the others, and many right channels hide a wrong one.
//
//   rows       as they are
//   balanced   the same rows, with channels that dwarf the others scaled down
//   channels   each channel of each head, over all its rows; numbered head * width + channel
#pragma once

#include <vector>

#include "verify/judge/tolerance/rows.h"

namespace fla_verify::tolerance {

// A view that a result does not need is empty.
struct Errors {
  Moments rows, balanced, channels;
};

// What the rule keeps of a result's true values.
class Views {
 public:
  Views(const Call& call, const Field& field, const Tensor& truth);

  // Of `values - truth`. With `forgive_storage`, each error is first shortened by the half step that storing
  // the value in its type may have cost.
  Errors errors(const Tensor& values, const Tensor& truth, bool forgive_storage = false) const;

  const Rows& rows() const { return rows_; }
  bool is_gradient() const { return is_gradient_; }
  const Signal& signal() const { return signal_; }

  // The means of x^2.
  const std::vector<double>& balanced_power() const { return balanced_power_; }
  const std::vector<double>& channel_power() const { return channel_power_; }

 private:
  void choose_weights();
  int64_t first_channel(int64_t row) const { return row / rows_.positions() * rows_.width(); }

  Rows rows_;
  bool is_gradient_;
  Signal signal_;
  std::vector<double> weights_;  // of each channel's square in a balanced row
  std::vector<double> balanced_power_, channel_power_;
};

}  // namespace fla_verify::tolerance
