#include <vector>

#include "reference/core/evaluate.h"

// One token from an empty state gives o = scale (q . k) v.
int main() {
  using namespace fla_verify;
  const auto row = [](const std::vector<double>& values) {
    return Tensor(DType::fp32, {1, 1, 1, 2}, values);
  };
  const Call call(find_operator("delta_rule"), {{"q", row({2, 5})}, {"k", row({1, 0})}, {"v", row({3, 4})}},
                  {{"scale", "1"}});
  return evaluate_oracle(call).at("o").values() == std::vector<double>{6, 8} ? 0 : 1;
}
