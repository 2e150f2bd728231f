#include "fuzz/generators/generate.h"

#include <rapidcheck/Gen.h>
#include <rapidcheck/Random.h>
#include <rapidcheck/gen/Exec.h>
#include <rapidcheck/gen/Numeric.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>

#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/regimes.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

using Kind = CaseKey::Kind;

// RapidCheck keeps the state of rc::gen::exec in globals.
std::mutex rapidcheck_mutex;

// Everything here is drawn inside rc::gen::exec, by way of this one generator.
int64_t between(int64_t least, int64_t most) { return *rc::gen::inRange<int64_t>(least, most + 1); }
bool chance(int percent) { return between(1, 100) <= percent; }

template <class T>
T one_of(const std::vector<T>& choices) {
  return choices[between(0, std::ssize(choices) - 1)];
}
int64_t one_of(std::initializer_list<int64_t> choices) { return one_of(std::vector(choices)); }

size_t weighted(const std::vector<int>& weights) {
  int64_t ticket = between(1, std::reduce(weights.begin(), weights.end()));
  size_t index = 0;
  while ((ticket -= weights[index]) > 0) ++index;
  return index;
}

int64_t near_edge(int64_t tile, int64_t least, int64_t most) {
  const int64_t edge = tile * between((least + tile - 2) / tile, (most + 1) / tile);
  return std::clamp(edge + between(-1, 1), least, most);
}

int64_t short_length() {
  if (chance(35)) return one_of({1, 1, 1, 2, 3});
  return chance(50) ? near_edge(16, 15, 64) : between(4, 64);
}

int64_t main_length(Stratum stratum) {
  switch (stratum) {
    case Stratum::one_chunk:
      return short_length();
    case Stratum::long_sequence:
      if (chance(15)) return near_edge(512, 1023, 1025);
      return chance(50) ? near_edge(64, 513, 641) : between(513, 700);
    case Stratum::largest_size:
      return between(65, 130);
    default:
      return chance(50) ? near_edge(chance(70) ? 64 : 16, 65, 260) : between(65, 200);
  }
}

void draw_sequences(Case& c, Stratum stratum) {
  const bool heavy = stratum == Stratum::long_sequence || stratum == Stratum::largest_size;
  const int64_t length = main_length(stratum);
  if (chance(55)) {
    const int64_t batch = length <= 3 ? between(1, 6) : one_of({1, 1, 1, 2, 2, 3});
    c.set("T", length).set("B", heavy && chance(70) ? 1 : batch);
    return;
  }
  const bool crowd = !heavy && chance(6);
  std::vector<int64_t> lengths(crowd ? between(8, 40) : between(0, heavy ? 2 : 4));
  for (int64_t& other : lengths) {
    if (chance(20)) continue;
    const bool longer = stratum != Stratum::one_chunk && chance(20);
    other = crowd ? between(1, 3) : (longer ? between(65, 130) : short_length());
  }
  lengths.insert(lengths.begin() + between(0, std::ssize(lengths)), length);
  if (stratum == Stratum::one_chunk && chance(2)) std::ranges::fill(lengths, 0);
  c.set_lengths(lengths);
  if (chance(15)) c.set("T", c.size("T") + between(1, 70));
}

int64_t any_size() {
  switch (weighted({11, 4, 2, 3})) {
    case 0:
      return one_of({16, 16, 16, 32, 32, 32, 32, 64, 64, 64, 128});
    case 1:
      return one_of({17, 24, 31, 33, 40, 48, 48, 60, 63, 65, 72, 96, 100, 127, 129, 136, 192});
    case 2:
      return between(1, 15);
    default:
      return between(17, 64);
  }
}

// Sizes are listed in the description's order; a shape from the pool is {H, group, first size, second size}.
void draw_shape(Case& c, const Space& space, Stratum stratum) {
  const bool heavy = stratum == Stratum::long_sequence || stratum == Stratum::largest_size;
  std::array<int64_t, 4> shape{};
  if (space.few_shapes) {
    shape = one_of<std::array<int64_t, 4>>({{2, 1, 64, 64}, {2, 1, 64, 32}, {2, 1, 64, 32}, {2, 2, 32, 64}});
    if (stratum == Stratum::largest_size) shape = {1, 1, 128, 128};
  } else {
    shape = {one_of({1, 1, 2, 2, 2, 3}), one_of({1, 1, 1, 1, 2, 2, 3}), any_size(), any_size()};
    if (chance(3)) shape[between(0, 1)] = between(4, 8);
    if (heavy && shape[0] * shape[1] > 2) shape[between(0, 1)] = 1;
    if (heavy) shape = {std::min<int64_t>(shape[0], 2), std::min<int64_t>(shape[1], 2), shape[2], shape[3]};
    if (chance(35)) shape[3] = shape[2];
  }
  set_heads(c, shape[0], shape[1]);

  std::vector<AxisSpec> axes = c.op().sizes;
  std::erase_if(axes, [](const AxisSpec& axis) { return !axis.option.empty(); });
  const bool largest = stratum == Stratum::largest_size && !space.few_shapes;
  const int64_t widest = between(0, std::ssize(axes));  // one axis, or all
  for (int64_t a = 0; a < std::ssize(axes); ++a) {
    const bool at_largest = largest && (widest == a || widest == std::ssize(axes));
    c.set(axes[a].name, nearest_size(axes[a], at_largest ? axes[a].largest : shape[2 + a % 2]));
  }
}

void draw_key(Case& c, const CaseKey& key, const Space& space) {
  std::vector<int> weights(key.choices.size(), 1);
  if (key.kind == Kind::regime) {
    std::ranges::transform(regime_key(key.name).regimes, weights.begin(), [&](const Regime& regime) {
      return regime.extreme && !space.extreme ? 0 : regime.weight;
    });
  } else if (key.name == "dtype") {
    weights = {5, 3, 2, 0};  // fp64 is for kernels that ask for it
  } else {
    weights[0] = key.name == "layout" ? 6 : 2;
  }
  c.set(key.name, key.choices[weighted(weights)]);
  for (const auto& [name, value] : space.usual) {
    if (name == key.name && chance(40)) c.set(name, value);
  }
}

void draw_options(Case& c) {
  for (const OptionalTensor& tensor : optional_tensors(c.op())) {
    const bool needs_another = tensor.input != nullptr && !tensor.input->needs.empty();
    const int percent = tensor.usual ? 20 : (needs_another ? 5 : 25);
    if (chance(percent)) c.set_present(tensor.name, !tensor.usual);
  }
  for (const CaseKey& key : case_keys(c.op())) {
    if ((key.kind != Kind::option && key.name != "per_channel") || key.choices.empty()) continue;
    const bool plain = key.kind == Kind::option && c.op().find_option(key.name)->needs.empty();
    if (chance(plain ? 25 : 8)) c.set(key.name, one_of(key.choices));
  }
}

// Keys that have no effect stay at their defaults, so that the line is short and coverage counts truly.
Case tidied(Case c) {
  const InputSpec* slots = c.op().find_input(Role::slots);
  const bool pooled = slots != nullptr && c.present(slots->name);
  if (slots != nullptr && !pooled) c.set("pool", "");
  if (!pooled && !c.packed()) c.set("index_dtype", "");
  if (c.layout() == Layout::broadcast) c.op().has_backward ? c.set("cotangent", "ones") : c.set("layout", "");
  for (const RegimeKey& key : regime_keys()) {
    const auto used = [&](const InputSpec& input) {
      return c.present(input.name) && (input.role == Role::derived || contains(key.roles, input.role));
    };
    if (find_key(c.op(), key.name) != nullptr && !key.roles.empty() &&
        std::ranges::none_of(c.op().inputs, used)) {
      c.set(key.name, "");
    }
  }
  return c;
}

// A far call is spread along its batch or else its tokens, and a GPU must map a page for every slice.
void keep_far_affordable(Case& c) {
  constexpr int64_t kMostFarTokens = 80;
  if (c.layout() != Layout::far || c.size("B") > 1 || c.size("T") <= kMostFarTokens) return;
  c.packed() ? c.set("layout", "") : c.set("B", 2);
}

Case many_copies(const Operator& op, const Space& space) {
  Case c(op);
  c.set("T", 1);
  for (const AxisSpec& axis : op.sizes) {
    if (axis.option.empty()) c.set(axis.name, nearest_size(axis, space.few_shapes ? 64 : one_of({4, 16})));
  }
  set_heads(c, space.few_shapes ? 2 : between(1, 2), 1);
  if (chance(40)) c.set_lengths({1});
  c.set("copies", one_of({65536, 65600}) / c.size("H"));
  return without_states(c);
}

// Digits lost to cancellation show only under fp32's limit, and where large gradients come before small ones.
// A large initial state makes the first ones larger still, and a final state's cotangent would lift the last.
void make_gradients_fade(Case& c) {
  c.set("cotangent", "fading");
  for (const OutputSpec& output : c.op().outputs) {
    if (output.resumes.empty() || !chance(70)) continue;
    c.set_present("d" + output.name, false).set_present("d" + c.op().outputs.front().name, true);
    c.set_present(output.resumes, true).set("state", "large");
  }
}

Case any_case(const Operator& op, const Space& space, Stratum stratum) {
  Case c(op);
  draw_sequences(c, stratum);
  draw_shape(c, space, stratum);
  draw_options(c);
  for (const CaseKey& key : case_keys(op)) {
    if (key.kind == Kind::type || key.kind == Kind::regime || key.kind == Kind::choice)
      draw_key(c, key, space);
  }
  if (op.has_backward && c.text("dtype") == "fp32" && chance(45)) make_gradients_fade(c);
  keep_far_affordable(c);
  return tidied(without_unmet(with_needs(c)));
}

template <class Draw>
Case sample(uint64_t seed, const Draw& draw) {
  const std::lock_guard lock(rapidcheck_mutex);
  const rc::Gen<Case> generator = rc::gen::exec([&] { return draw().set("seed", between(0, 9999)); });
  return generator(rc::Random(seed), rc::kNominalSize).value();
}

}  // namespace

Case draw_case(const Operator& op, const Space& space, Stratum stratum, uint64_t seed) {
  return sample(seed, [&] {
    return stratum == Stratum::many_copies ? many_copies(op, space) : any_case(op, space, stratum);
  });
}

Case draw_neighbour(const Case& c, const Space& space, uint64_t seed) {
  std::vector<CaseKey> regimes = case_keys(c.op());
  std::erase_if(regimes, [](const CaseKey& key) { return key.kind != Kind::regime; });
  return sample(seed, [&] {
    Case next = c;
    if (!regimes.empty()) draw_key(next, one_of(regimes), space);
    return tidied(next);
  });
}

}  // namespace fla_verify
