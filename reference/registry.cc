#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "reference/core/operator.h"
#include "reference/core/stand_in.h"
#include "reference/tensor/error.h"

namespace fla_verify {

// Each is defined in the spec.cc of its folder under operators/, or of recurrences/.
const Operator& based();
const Operator& causal_conv1d();
const Operator& gated_rms_norm();
const Operator& gdn2();
const Operator& mamba2();
const Operator& path_attn();
const Operator& path_fwd_stage();
const Operator& rwkv7();
const Operator& scaled_dot_kkt();
const Operator& solve_tril();
const std::vector<Operator>& recurrence_operators();

namespace {

std::vector<const Operator*> built_in() {
  std::vector<const Operator*> all = {&based(), &path_attn(), &path_fwd_stage(), &scaled_dot_kkt(),
                                      &solve_tril()};
  for (const Operator& op : recurrence_operators()) all.push_back(&op);
  all.insert(all.end(), {&gdn2(), &rwkv7(), &mamba2(), &causal_conv1d(), &gated_rms_norm()});
  return all;
}

std::vector<const Operator*>& registry() {
  static std::vector<const Operator*> all = built_in();
  return all;
}

bool answers_to(const Operator& op, std::string_view name) {
  return op.name == name || std::ranges::count(op.aliases, name) > 0;
}

}  // namespace

const std::vector<const Operator*>& operators() { return registry(); }

bool is_built_in(const Operator& op) { return std::ranges::count(built_in(), op.name, &Operator::name) > 0; }

const Operator& register_operator(Operator op) {
  static std::list<Operator> registered;
  check_spec(op);
  for (const Operator* other : operators()) {
    const auto taken = [&](const std::string& name) { return answers_to(*other, name); };
    if (!taken(op.name) && std::ranges::none_of(op.aliases, taken)) continue;
    throw InputError(fmt::format("{} shares a name or an alias with the operator {}", op.name, other->name),
                     "case lines and files find an operator by those", "choose another");
  }
  return *registry().emplace_back(&registered.emplace_back(std::move(op)));
}

const Operator& stand_in(Operator op) {
  check_spec(op);
  std::erase_if(registry(), [&](const Operator* other) { return answers_to(*other, op.name); });
  return register_operator(std::move(op));
}

void restore_operators(std::vector<const Operator*> earlier) { registry() = std::move(earlier); }

const Operator& find_operator(std::string_view name) {
  std::vector<std::string> names;
  for (const Operator* op : operators()) {
    if (answers_to(*op, name)) return *op;
    names.push_back(op->name);
  }
  throw InputError(
      fmt::format("there is no operator '{}'.", name),
      "operators go by the names that `fla-verify list` prints. One of your own needs --define FILE.py:NAME.",
      suggest(name, names));
}

}  // namespace fla_verify
