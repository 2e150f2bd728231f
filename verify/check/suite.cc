#include "verify/check/suite.h"

#include <algorithm>

#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/regimes.h"
#include "verify/cases/text.h"
#include "verify/check/shared_arguments.h"

namespace fla_verify {
namespace {

// An operator takes the keys that it has. `group` is the ratio of wide to narrow heads, and sizes are capped
// at the operator's largest.
constexpr std::string_view kProbes[] = {
    // Lengths around the chunk edges, with a decay weak enough for the carried state to show.
    "T=128 H=2",
    "T=1 B=3 H=2",
    "T=2 H=1 dtype=fp16",
    "T=63 H=1 gate=weak",
    "T=65 B=2 H=1 gate=weak dtype=fp16",
    "T=200 H=1 gate=weak dtype=fp32",
    "T=600 H=2 K=64 V=32 gate=weak",
    // Grouped heads, and sizes that are unequal, small, odd or large.
    "T=70 H=2 group=3 K=32 V=64 gate=mixed",
    "T=75 H=2 K=48 V=100 dtype=fp16",
    "T=33 H=2 group=2 K=13 V=7 dtype=fp32",
    "T=70 H=1 K=128 V=128",
    "T=66 H=1 K=256 V=256",
    "T=80 H=1 K=16 V=130 dtype=fp16",
    // Packing.
    "lengths=70,1,59,130 H=2 gate=weak",
    "lengths=0,40,0,0,90,0 H=1 group=2 index_dtype=int64",
    "lengths=20,67 T=100 H=1 dtype=fp16",
    // Gates.
    "T=130 H=1 gate=none dtype=fp16",
    "T=192 H=2 gate=half_zero",
    "T=50 H=1 gate=fast",
    "T=140 H=4 K=32 V=32 gate=edge",
    "T=150 H=1 gate=steep",
    "T=150 H=1 gate=spiky dtype=fp16 gate_dtype=dtype",
    "T=130 H=1 gate=fast cotangent=fading dtype=fp32",
    "T=64 H=1 cotangent=fading dtype=fp32 output_final_state=false",
    "T=130 H=2 gate=huge",
    // Aligned keys, and steps at the ends of their range.
    "T=100 H=1 gate=weak keys=runs beta=near_one dtype=fp16",
    "T=100 H=1 gate=weak keys=repeated beta=near_one dtype=fp32",
    "T=100 H=1 keys=parallel beta=wide dtype=fp16",
    "T=100 H=1 beta=edges cotangent=sparse",
    // Magnitudes and types.
    "T=90 H=1 beta_dtype=fp32 dtype=fp16 values=heavy",
    "T=90 H=1 beta_dtype=fp32 q_dtype=fp32 w_dtype=fp16 unread=noise",
    "T=300 H=1 V=32 dtype=fp16 values=large state=large",
    "T=40 H=1 values=integers keys=basis gate=none beta=edges",
    // Layouts and scale.
    "T=70 B=2 H=2 layout=head_first",
    "T=70 B=2 H=1 group=2 layout=fused",
    "T=70 H=2 K=20 V=36 layout=padded",
    "T=70 H=2 layout=offset dtype=fp16",
    "T=70 H=2 layout=broadcast cotangent=ones",
    "lengths=3,100,30 H=1 K=32 V=32 layout=far",
    "T=1 H=1 K=16 V=16 copies=65600",
};

Case from_probe(const Operator& op, std::string_view probe) {
  Case c(op);
  for (const std::string& word : words_of(probe)) {
    const std::vector<std::string> pair = split(word, '=');
    if (pair[0] == "group") set_heads(c, c.size("H"), std::stoll(pair[1]));
    const CaseKey* key = find_key(op, pair[0]);
    if (key == nullptr) continue;
    c.set(key->name, pair[1]);
    if (key->kind != CaseKey::Kind::size) continue;
    c.set(key->name,
          nearest_size(*std::ranges::find(op.sizes, key->name, &AxisSpec::name), c.size(key->name)));
  }
  return c.size("copies") > 1 ? without_states(c) : c;
}

Case with_option(Case c, const std::string& name, const std::string& choice) {
  c.set(name, choice);
  const bool normalises = std::ranges::count(c.op().inputs, name, &InputSpec::raw_when) > 0;
  if (normalises) c.set("values", "fading");
  return with_needs(c);
}

// Each option and optional tensor changed alone, then all the usual ones left out together.
void add_option_cases(const Case& base, std::vector<Case>& cases) {
  const Operator& op = base.op();
  for (const CaseKey& key : case_keys(op)) {
    if (key.kind != CaseKey::Kind::option && key.name != "per_channel") continue;
    for (const std::string& choice : key.choices) {
      cases.push_back(with_option(base, key.name, choice));
      if (key.kind == CaseKey::Kind::option && op.find_option(key.name)->kind == OptionKind::real) break;
    }
  }
  Case bare = base;
  for (const OptionalTensor& tensor : optional_tensors(op)) {
    Case c = Case(base).set_present(tensor.name, !tensor.usual);
    if (tensor.usual && tensor.input != nullptr) bare.set_present(tensor.name, false);
    if (tensor.input != nullptr && tensor.input->role == Role::slots)
      c.set_lengths({1, 1, 5, 1}).set("pool", "padded");
    cases.push_back(tensor.usual ? c : with_needs(c));
  }
  cases.push_back(bare);
}

// Options that share an alias, changed together: a kernel with one argument for them can do nothing else.
void add_shared_option_cases(const Case& base, std::vector<Case>& cases) {
  for (const SharedArgument& shared : shared_arguments(base.op())) {
    Case c = base;
    for (const OptionSpec* option : shared.options) {
      if (!option->samples.empty()) c = with_option(c, option->name, option->samples.front());
    }
    cases.push_back(c);
  }
}

}  // namespace

std::vector<Case> suite(const Operator& op, bool extreme) {
  std::vector<Case> all;
  for (const std::string_view probe : kProbes) all.push_back(from_probe(op, probe));
  const Case base = from_probe(op, "T=70 H=1 group=2 gate=weak");
  add_option_cases(base, all);
  add_shared_option_cases(base, all);  // new cases go last, since `export` numbers its files in this order

  std::vector<Case> cases;
  for (Case& c : all) {
    if (!extreme) c = without_extremes(c);
    if (c.valid() && std::ranges::count(cases, c) == 0) cases.push_back(c);
  }
  return cases;
}

}  // namespace fla_verify
