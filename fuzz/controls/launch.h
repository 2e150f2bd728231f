// One forward or backward step of a plugin: finds each head's rows in the caller's strided memory, computes,
// and stores the results. Each virtual function is a place where a mutant can go wrong.
#pragma once

#include <fla_plugin.h>

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fuzz/controls/head.h"

namespace fla_verify::controls {

struct Sequence {
  int64_t batch = 0, begin = 0, end = 0;
  int64_t state = 0;  // negative for a pool's padding
};

// One head's matrix within a tensor: element (i, j) is at first + i row_stride + j column_stride.
struct Window {
  int64_t first = 0, rows = 1, columns = 1, row_stride = 0, column_stride = 0;
};

float round_to_bf16(float x);

class Launch {
 public:
  Launch(const FlaCall& call, bool backward) : call_(call), backward_(backward) {}
  virtual ~Launch() = default;

  void run();

 protected:
  virtual std::vector<Sequence> sequences() const;
  virtual int64_t narrow_head(int64_t wide, int64_t narrow_heads) const;
  virtual Window locate(const FlaTensor& tensor, const Sequence& sequence, int64_t head) const;
  virtual int64_t row_offset(const Window& window, int64_t row) const;
  virtual Matrix load(const FlaTensor& tensor, const Window& window) const;
  virtual void store(const FlaTensor& tensor, const Window& window, const Matrix& values) const;
  virtual Matrices compute(const Head& head) { return evaluate(head); }

  const FlaCall& call() const { return call_; }
  std::span<const FlaTensor> tensors() const { return {call_.tensors, call_.tensor_count}; }
  bool backward() const { return backward_; }
  int64_t wide_heads() const;

 private:
  // Results that wait for the other heads or sequences that add to them, by tensor and head.
  using Sums = std::map<std::pair<const FlaTensor*, int64_t>, Matrix>;

  void run_head(const Sequence& sequence, Head& head, Sums& of_sequence, Sums& of_call);
  void zero_unowned_tokens() const;

  const FlaCall& call_;
  bool backward_;
};

// Why these kernels cannot serve the call, or an empty text.
std::string_view refusal(const FlaCall& call);

// Returns FLA_UNSUPPORTED with that reason, or FLA_OK if there is none.
int answer(const FlaCall& call, std::string_view refusal);

}  // namespace fla_verify::controls
