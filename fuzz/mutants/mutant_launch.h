// The faults that lie in how a kernel finds, loads and stores its data, and in what surrounds its maths.
#pragma once

#include "fuzz/controls/launch.h"
#include "fuzz/mutants/faults.h"

namespace fla_verify::mutants {

using controls::Head;
using controls::Matrices;
using controls::Matrix;
using controls::Sequence;
using controls::Window;

class MutantLaunch : public controls::Launch {
 public:
  MutantLaunch(const FlaCall& call, bool backward, Fault fault) : Launch(call, backward), fault_(fault) {}

 protected:
  std::vector<Sequence> sequences() const override;
  int64_t narrow_head(int64_t wide, int64_t narrow_heads) const override;
  Window locate(const FlaTensor& tensor, const Sequence& sequence, int64_t head) const override;
  int64_t row_offset(const Window& window, int64_t row) const override;
  Matrix load(const FlaTensor& tensor, const Window& window) const override;
  void store(const FlaTensor& tensor, const Window& window, const Matrix& values) const override;
  Matrices compute(const Head& head) override;

 private:
  Matrices run_maths(const Head& head);
  bool is(Fault fault, const FlaTensor& tensor, std::string_view name) const {
    return fault_ == fault && tensor.name == name;
  }

  Fault fault_;
  std::map<int64_t, Matrix> gate_sums_;  // by head
};

}  // namespace fla_verify::mutants
