#include "fuzz/mutants/layer_faults.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "fuzz/controls/layers.h"

namespace fla_verify::mutants {
namespace {

using namespace controls;

// The launch has programs for each batch entry, although the offsets already cover them all. Their outputs
// agree, but their parts of the weight's gradient add up.
Matrices repeated_for_each_entry(const FlaCall& call, const Head& head) {
  Matrices results = causal_conv1d(head);
  if (head.backward && fla_tensor(&call, "cu_seqlens") != nullptr)
    results["dweight"] = static_cast<float>(call.tensors[0].tensor.shape[0]) * results["dweight"];
  return results;
}

// Token t should take column t + W - T of the final state's cotangent. It counts from the first token that is
// in the state instead, and that is clamped at 0.
Matrices with_clamped_window(const FlaCall& /*call*/, const Head& head) {
  Matrices results = causal_conv1d(head);
  if (!head.has("dfinal_state")) return results;
  const Matrix columns = transposed(head["dfinal_state"]);
  const int64_t T = head["x"].rows, W = columns.rows, first = std::max<int64_t>(T - (W - 1), 0);
  const Matrix taken = rows_of(columns, 1, T - first), owed = rows_of(columns, first + W - T, T - first);
  put_rows(results["dx"], first, rows_of(results["dx"], first, T - first) + (taken - owed));
  return results;
}

Matrices without_removal(const FlaCall& /*call*/, const Head& head) {
  Head diagonal = head;
  diagonal.tensors["b"] = 0 * head["b"];
  return rwkv7(diagonal);
}

// The backward recomputes the output for the weight's gradient, and stops before the gate.
Matrices with_ungated_output(const FlaCall& /*call*/, const Head& head) {
  Matrices results = gated_rms_norm(head);
  if (!head.backward) return results;
  Head ungated = head;
  ungated.options["sigmoid"] = 1;
  ungated.tensors["g"] = Matrix(head["g"].rows, head["g"].columns, INFINITY);
  results["dweight"] = gated_rms_norm(ungated)["dweight"];
  return results;
}

struct Kind {
  FlaVariant variant;
  Matrices (*compute)(const FlaCall& call, const Head& head);
};

constexpr Kind kKinds[] = {{{"causal_conv1d", "offsets-in-a-batch"}, repeated_for_each_entry},
                           {{"causal_conv1d", "short-window"}, with_clamped_window},
                           {{"rwkv7", "no-removal"}, without_removal},
                           {{"gated_rms_norm", "ungated-gradient"}, with_ungated_output}};

template <class Base>
class Planted : public Base {
 public:
  Planted(const FlaCall& call, bool backward, const Kind& kind) : Base(call, backward), kind_(kind) {}

 protected:
  Matrices compute(const Head& head) override { return kind_.compute(this->call(), head); }

 private:
  const Kind& kind_;
};

}  // namespace

std::vector<FlaVariant> layer_variants() {
  std::vector<FlaVariant> variants;
  for (const Kind& kind : kKinds) variants.push_back(kind.variant);
  return variants;
}

bool run_layer_mutant(const FlaCall& call, bool backward) {
  for (const Kind& kind : kKinds) {
    if (std::string_view(kind.variant.name) != call.variant) continue;
    if (is_headless(call)) {
      Planted<HeadlessLaunch>(call, backward, kind).run_sequences();
    } else {
      Planted<Launch>(call, backward, kind).run();
    }
    return true;
  }
  return false;
}

}  // namespace fla_verify::mutants
