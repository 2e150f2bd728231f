// Each aspect of a case has a generator of edits. A case is the operator's default one after an edit of each.
#include "fuzz/generators/generate.h"

#include <rapidcheck.h>

#include <algorithm>
#include <array>

#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/regimes.h"
#include "verify/check/triage/shrink.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

namespace gen = rc::gen;
using Numbers = std::vector<int64_t>;
using Number = rc::Gen<int64_t>;
using Edit = std::function<void(Case&)>;
using Edits = rc::Gen<Edit>;

Number between(int64_t least, int64_t most) { return gen::inRange(least, most + 1); }
Number one_of(const Numbers& choices) { return gen::elementOf(choices); }

template <class T>
rc::Gen<T> either(size_t percent, const rc::Gen<T>& first, const rc::Gen<T>& second) {
  return gen::weightedOneOf<T>({{percent, first}, {100 - percent, second}});
}

// Calls change(c, values...).
template <class... Values>
Edits edits(const auto& change, const rc::Gen<Values>&... values) {
  return gen::apply([change](const Values&... drawn) { return Edit([=](Case& c) { change(c, drawn...); }); },
                    values...);
}

Edits always(const Edit& edit) { return gen::just(edit); }
Edits sometimes(size_t percent, const Edits& these) {
  return either(percent, these, always([](Case&) {}));
}

Edits in_turn(const std::vector<Edits>& parts) {
  Edits all = always([](Case&) {});
  for (const Edits& part : parts)
    all = edits([](Case& c, const Edit& a, const Edit& b) { a(c), b(c); }, all, part);
  return all;
}

Edits setting(const std::string& key, const auto& values) {
  return edits([key](Case& c, const auto& value) { c.set(key, value); }, values);
}

Number near_edge(int64_t tile, int64_t least, int64_t most) {
  return gen::apply([=](int64_t tiles, int64_t off) { return std::clamp(tiles * tile + off, least, most); },
                    between((least + tile - 2) / tile, (most + 1) / tile), between(-1, 1));
}

Number short_length() {
  return either(35, one_of({1, 1, 1, 2, 3}), either(50, near_edge(16, 15, 64), between(4, 64)));
}

Number main_length(Stratum stratum) {
  if (stratum == Stratum::one_chunk) return short_length();
  if (stratum == Stratum::largest_size) return between(65, 130);
  if (stratum == Stratum::long_sequence)
    return either(15, near_edge(512, 1023, 1025), either(50, near_edge(64, 513, 641), between(513, 700)));
  return either(50, either(70, near_edge(64, 65, 260), near_edge(16, 65, 260)), between(65, 200));
}

bool is_heavy(Stratum stratum) {
  return stratum == Stratum::long_sequence || stratum == Stratum::largest_size;
}

Edits batches(Stratum stratum) {
  return gen::mapcat(main_length(stratum), [stratum](int64_t length) {
    const Number entries = length <= 3 ? between(1, 6) : one_of({1, 1, 1, 2, 2, 3});
    return in_turn({setting("T", one_of({length})),
                    setting("B", either(is_heavy(stratum) ? 70 : 0, one_of({1}), entries))});
  });
}

// The main sequence anywhere among a few others, or among a crowd of tiny ones. One in five of those is
// empty.
Edits packings(Stratum stratum) {
  const auto several = [](const Number& count, const Number& length) {
    return gen::mapcat(
        count, [length](int64_t n) { return gen::container<Numbers>(n, either(20, one_of({0}), length)); });
  };
  const bool heavy = is_heavy(stratum), short_only = stratum == Stratum::one_chunk;
  const rc::Gen<Numbers> others = either(
      heavy ? 0 : 6, several(between(8, 40), between(1, 3)),
      several(between(0, heavy ? 2 : 4), either(short_only ? 0 : 20, between(65, 130), short_length())));
  const auto pack = [](Case& c, Numbers lengths, int64_t length, int64_t place) {
    lengths.insert(lengths.begin() + place % (std::ssize(lengths) + 1), length);
    c.set_lengths(lengths);
  };
  const auto add_tail = [](Case& c, int64_t tokens) { c.set("T", c.size("T") + tokens); };
  return in_turn({edits(pack, others, main_length(stratum), between(0, 1 << 30)),
                  sometimes(short_only ? 2 : 0, always([](Case& c) { c = capped_lengths(c, 0); })),
                  sometimes(15, edits(add_tail, between(1, 70)))});
}

// H narrow heads, each shared by a group of wide ones.
Edits heads(const Number& count, const Number& group) { return edits(set_heads, count, group); }

Edits any_heads(Stratum stratum) {
  const Number one = one_of({1}), count = one_of({1, 1, 2, 2, 2, 3}), group = one_of({1, 1, 1, 1, 2, 2, 3});
  if (is_heavy(stratum)) return either(50, heads(one_of({2}), one), heads(one, between(1, 2)));
  return either(3, gen::oneOf(heads(between(4, 8), group), heads(count, between(4, 8))), heads(count, group));
}

// The axes take the sizes in turn, as nearly as they can. One whose choices are all small, as a convolution's
// width is, would then nearly always have its largest, so it takes them in rotation.
void set_sizes(Case& c, const Numbers& sizes) {
  constexpr int64_t kSmall = 8;
  for (size_t a = 0; const AxisSpec& axis : size_axes(c.op())) {
    const int64_t size = sizes[a++ % sizes.size()];
    const bool rotates = !axis.choices.empty() && axis.largest <= kSmall;
    c.set(axis.name, rotates ? axis.choices[size % axis.choices.size()] : nearest_size(axis, size));
  }
}

Edits any_sizes(const Operator& op, Stratum stratum) {
  const Number size = gen::weightedOneOf<int64_t>(
      {{11, one_of({16, 16, 16, 32, 32, 32, 32, 64, 64, 64, 128})},
       {4, one_of({17, 24, 31, 33, 40, 48, 48, 60, 63, 65, 72, 96, 100, 127, 129, 136, 192})},
       {2, between(1, 15)},
       {3, between(17, 64)}});
  const std::vector<AxisSpec> axes = size_axes(op);
  const auto widen = [axes](Case& c, int64_t widest) {  // one axis, or all
    for (int64_t a = 0; a < std::ssize(axes); ++a) {
      if (widest == a || widest == std::ssize(axes))
        c.set(axes[a].name, nearest_size(axes[a], axes[a].largest));
    }
  };
  return in_turn(
      {edits(set_sizes,
             either(35, gen::container<Numbers>(1, size), gen::container<Numbers>(axes.size(), size))),
       sometimes(stratum == Stratum::largest_size ? 100 : 0, edits(widen, between(0, std::ssize(axes))))});
}

// For a kernel that compiles for each shape.
Edits pooled_shapes(Stratum stratum) {
  const auto shape = [](int64_t count, int64_t group, const Numbers& sizes) {
    return always([=](Case& c) { set_heads(c, count, group), set_sizes(c, sizes); });
  };
  if (stratum == Stratum::largest_size) return shape(1, 1, {128});
  return gen::weightedOneOf<Edit>(
      {{1, shape(2, 1, {64})}, {2, shape(2, 1, {64, 32})}, {1, shape(2, 2, {32, 64})}});
}

// One count is large, and the heads are narrow, so that the case costs as much as a few others.
Edits large_shapes(const Operator& op, Stratum stratum, bool few_shapes) {
  const Number one = one_of({1}), length = between(2, 130);
  const auto set_lengths = [](Case& c, const Numbers& lengths) { c.set_lengths(lengths); };
  const auto sequences = [&](const Number& count, const Number& each) {
    const auto lengths = gen::mapcat(count, [each](int64_t n) { return gen::container<Numbers>(n, each); });
    return either(60, in_turn({setting("B", count), setting("T", each)}), edits(set_lengths, lengths));
  };
  std::vector<Edits> parts{heads(few_shapes ? one_of({2}) : one, one)};
  if (!few_shapes) parts.push_back(edits(set_sizes, gen::container<Numbers>(1, one_of({16, 16, 32}))));
  if (stratum == Stratum::very_long) {
    const int64_t most = op.quadratic ? 2049 : 4097;
    parts.push_back(sequences(one, either(50, near_edge(1024, 2047, most), between(1026, most))));
  } else if (stratum == Stratum::many_sequences) {
    parts.push_back(sequences(either(50, one_of({8, 16, 32, 64, 128}), between(9, 160)), between(2, 70)));
  } else {
    const Edits of_models = gen::oneOf(heads(one_of({32, 64}), one), heads(one_of({16}), between(2, 4)));
    append(parts, {sequences(one, length), few_shapes ? heads(one_of({16}), one_of({3}))
                                                      : either(50, of_models, heads(between(25, 160), one))});
  }
  return in_turn(parts);
}

Edits options(const Operator& op) {
  std::vector<Edits> parts;
  for (const OptionalTensor& tensor : optional_tensors(op)) {
    if (tensor.serving()) continue;
    const bool needs_another = tensor.input != nullptr && !tensor.input->needs.empty();
    parts.push_back(sometimes(tensor.usual ? 20 : (needs_another ? 5 : 25),
                              always([tensor](Case& c) { c.set_present(tensor.name, !tensor.usual); })));
  }
  for (const CaseKey& key : case_keys(op)) {
    if (key.serving || (key.kind != CaseKey::Kind::option && key.name != "per_channel") ||
        key.choices.empty())
      continue;
    const bool plain = key.kind == CaseKey::Kind::option && op.find_option(key.name)->needs.empty();
    parts.push_back(sometimes(plain ? 25 : 8, setting(key.name, gen::elementOf(key.choices))));
  }
  return in_turn(parts);
}

int weight_of(const CaseKey& key, size_t choice, bool extreme) {
  if (key.name == "dtype") return std::array{5, 3, 2, 0}[choice];  // fp64 is for kernels that ask for it
  if (key.name == "layout" && find_in(layouts(), key.choices[choice], &LayoutInfo::name)->serving) return 0;
  if (key.kind != CaseKey::Kind::regime) return choice > 0 ? 1 : (key.name == "layout" ? 6 : 2);
  const Regime& regime = regime_key(key.name).regimes[choice];
  return regime.extreme && !extreme ? 0 : regime.weight;
}

// Of a type, a regime or the layout.
Edits choices(const CaseKey& key, const Space& space) {
  std::vector<std::string> weighted;
  for (size_t i = 0; i < key.choices.size(); ++i)
    weighted.insert(weighted.end(), weight_of(key, i, space.extreme), key.choices[i]);
  const auto* usual = find_in(space.usual, key.name, &Space::Keys::value_type::first);
  const rc::Gen<std::string> any = gen::elementOf(weighted);
  return setting(key.name, usual == nullptr ? any : either(40, gen::just(usual->second), any));
}

// Digits lost to cancellation show only under fp32's limit, and where large gradients come before small ones.
// A large initial state makes the first ones larger still, and a final state's cotangent would lift the last.
Edits fading_gradients(const Operator& op) {
  std::vector<Edits> parts{always([](Case& c) { c.set("cotangent", "fading"); })};
  for (const OutputSpec& output : op.outputs) {
    const auto start_large = [&output](Case& c) {
      c.set_present("d" + output.name, false).set_present("d" + c.op().outputs.front().name, true);
      c.set_present(output.resumes, true).set("state", "large");
    };
    if (!output.resumes.empty()) parts.push_back(sometimes(70, always(start_large)));
  }
  const auto in_fp32 = [](Case& c, const Edit& fade) {
    if (c.text("dtype") == "fp32") fade(c);
  };
  return sometimes(op.has_backward ? 45 : 0, edits(in_fp32, in_turn(parts)));
}

// Keys that have no effect stay at their defaults, so that the line is short and coverage counts truly.
void tidy(Case& c) {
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
        std::ranges::none_of(c.op().inputs, used))
      c.set(key.name, "");
  }
}

// A far call is spread along its batch or else its tokens, and a GPU must map a page for every slice.
void keep_far_affordable(Case& c) {
  constexpr int64_t kMostFarTokens = 80;
  if (c.layout() != Layout::far || c.size("B") > 1 || c.size("T") <= kMostFarTokens) return;
  c.packed() ? c.set("layout", "") : c.set("B", 2);
}

Edits many_copies(const Operator& op, bool few_shapes) {
  const auto copy = [](Case& c, int64_t total) { c = without_states(c.set("copies", total / c.size("H"))); };
  return in_turn(
      {setting("T", one_of({1})),
       edits(set_sizes,
             gen::container<Numbers>(op.sizes.size(), few_shapes ? one_of({64}) : one_of({4, 16}))),
       heads(between(few_shapes ? 2 : 1, 2), one_of({1})),
       sometimes(40, always([](Case& c) { c.set_lengths({1}); })), edits(copy, one_of({65536, 65600}))});
}

rc::Gen<Case> edited(const Case& start, const std::vector<Edits>& parts, bool few_shapes) {
  const Edits all = in_turn({in_turn(parts), setting("seed", between(0, 9999))});
  return [=](const rc::Random& random, int /*size*/) {
    Case c = start;
    all(random, rc::kNominalSize).value()(c);
    return shrink_tree(c, few_shapes);
  };
}

}  // namespace

rc::Gen<Case> cases_of(const Operator& op, const Space& space, Stratum stratum) {
  if (stratum == Stratum::many_copies)
    return edited(Case(op), {many_copies(op, space.few_shapes)}, space.few_shapes);
  const bool large = stratum > Stratum::many_copies;
  std::vector<Edits> parts;
  if (large) {
    parts = {large_shapes(op, stratum, space.few_shapes)};
  } else {
    parts = {
        either(55, batches(stratum), packings(stratum)),
        space.few_shapes ? pooled_shapes(stratum) : in_turn({any_heads(stratum), any_sizes(op, stratum)})};
  }
  parts.push_back(options(op));
  for (const CaseKey& key : case_keys(op)) {
    if (!key.serving && (key.kind == CaseKey::Kind::type || key.kind == CaseKey::Kind::regime ||
                         key.kind == CaseKey::Kind::choice))
      parts.push_back(choices(key, space));
  }
  if (large)
    parts.push_back(
        always([](Case& c) { c.set("layout", c.layout() == Layout::far ? "" : c.text("layout")); }));
  append(parts, {fading_gradients(op), always(keep_far_affordable),
                 always([](Case& c) { c = without_unmet(with_needs(c)); }), always(tidy)});
  return edited(Case(op), parts, space.few_shapes);
}

rc::Gen<Case> neighbours_of(const Case& c, const Space& space) {
  std::vector<Edits> regimes;
  for (const CaseKey& key : case_keys(c.op())) {
    if (key.kind == CaseKey::Kind::regime) regimes.push_back(choices(key, space));
  }
  return edited(c, {regimes.empty() ? in_turn({}) : gen::join(gen::elementOf(regimes)), always(tidy)},
                space.few_shapes);
}

}  // namespace fla_verify
