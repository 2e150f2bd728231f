#include "reference/recurrences/spec.h"

#include "reference/operators/rwkv7/rwkv7.h"

namespace fla_verify {
namespace {

// b = -a * alpha, as the layer forms it. The transition has the eigenvalue exp(w) - alpha, so the steps,
// which reach 2, are scaled to keep alpha below 1 + exp(w).
Tensors derive(const Call& call, const Draw& draw) {
  const Tensor& a = call.tensor("a");
  const std::vector<double> direction = a.values(), w = call.tensor("w").values();
  std::vector<double> b = draw("alpha", Role::step, a.shape()).values();
  for (size_t i = 0; i < b.size(); ++i) b[i] *= -direction[i] * (w[i] > -1 ? 1 + w[i] / 2 : 0.5);
  return {{"b", Tensor(DType::fp64, a.shape(), b)}};
}

}  // namespace

const Operator& rwkv7() {
  static constexpr HeadFunctions kFunctions = {dplr::oracle<double>, dplr::oracle<Complex>, dplr::chunked};
  static const Operator described = [] {
    const std::vector<std::string> keys = {"B", "T", "H", "K"}, values = {"B", "T", "H", "V"};
    Operator op = {
        .name = "rwkv7",
        .aliases = {"dplr", "dplr_delta_rule", "wkv7"},
        .summary = "RWKV-7: a transition that is diagonal plus rank one",
        .sizes = {{"K", "the width of receptances and keys", 64, 256}, {"V", "the width of values", 64, 256}},
        .type_keys = {{"gate_dtype", {"fp32", "dtype"}}},
        .inputs = {{.name = "r", .axes = keys, .role = Role::query, .aliases = {"q", "receptance"}},
                   {.name = "w",
                    .axes = keys,
                    .role = Role::gate,
                    .type = "gate_dtype",
                    .finite = false,
                    .aliases = {"gk", "g", "log_w"}},
                   {.name = "k", .axes = keys, .role = Role::key, .aliases = {"key"}},
                   {.name = "v", .axes = values, .role = Role::value, .aliases = {"value"}},
                   {.name = "a", .axes = keys, .role = Role::written_key, .aliases = {"alpha"}},
                   {.name = "b", .axes = keys, .role = Role::derived, .aliases = {"beta"}}},
        .options = {{.name = "scale",
                     .kind = OptionKind::real,
                     .summary = "multiplies r",
                     .default_text = "1",
                     .samples = {"0.125", "0.3"}}},
        .derive = derive,
        .derived_from = {Role::step},
        .head = &kFunctions};
    recurrences::add_matrix_state(op, recurrences::Rule::delta);
    return op;
  }();
  return described;
}

}  // namespace fla_verify
