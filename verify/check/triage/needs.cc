#include "verify/check/triage/needs.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "reference/tensor/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/text/lists.h"
#include "verify/text/split.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

using Kind = CaseKey::Kind;
using Passes = std::function<bool(const Case&)>;

constexpr int64_t kSmallestTile = 16, kOrdinaryHeads = 8, kOrdinarySequences = 8;

Need need(std::string aspect, std::string text, const std::function<Case(Case)>& edit,
          bool may_only_reveal = false) {
  return {std::move(aspect), std::move(text), [edit](const Case& c) { return without_unmet(edit(c)); },
          may_only_reveal};
}

// One that a case loses when the key has this value.
Need key_need(const CaseKey& key, std::string text, const std::string& value = "") {
  return need(
      key.name, std::move(text), [&key, value](Case c) { return c.set(key.name, value); },
      key.kind == Kind::regime || key.kind == Kind::type);
}

void add_key_suspects(const Case& s, std::vector<Need>& suspects) {
  for (const CaseKey& key : case_keys(s.op())) {
    if (s.is_default(key.name) || key.kind == Kind::seed || (key.is_shape() && key.name != "copies"))
      continue;
    if (key.name != "with" && key.name != "without") {
      suspects.push_back(key_need(key, key.name + "=" + s.text(key.name)));
      continue;
    }
    const bool usual = key.name == "without";
    for (const std::string& name : split(s.text(key.name), ',')) {
      suspects.push_back(
          need(name, (usual ? "no " : "") + name, [=](Case c) { return c.set_present(name, usual); }));
    }
  }
}

Case capped_sequences(Case c, int64_t cap) {
  std::vector<int64_t> lengths = c.lengths();
  if (std::ssize(lengths) <= cap) return c;
  lengths.resize(cap);
  set_sequences(c, lengths);
  return c;
}

Case capped_heads(const Case& c, int64_t cap) {
  return with_heads(c, std::min(c.size("H"), cap), group_size(c));
}

Case capped_wide_heads(const Case& c, int64_t cap) {
  const int64_t group = std::min(group_size(c), cap);
  return with_heads(c, std::min(c.size("H"), cap / group), group);
}

std::vector<Need> structure_suspects(const Operator& op) {
  return {need("empty", "an empty sequence", without_empty),
          need("tail", "tokens past the last offset", [](Case c) { return c.packed() ? c.set("T", "") : c; }),
          need("lengths", "packed sequences",
               [](const Case& c) { return c.packed() ? without_empty(unpacked(c)) : c; }),
          need("group", op.wide_heads + " > H", [](const Case& c) { return with_heads(c, c.size("H"), 1); })};
}

// The case with so many tokens in each chunk that is not whole.
Case with_last_chunks(const Case& c, int64_t tokens) {
  return with_each_length(c,
                          [=](int64_t n) { return n % kUsualChunk == 0 ? n : n - n % kUsualChunk + tokens; });
}

// "T > 64", for a case of length or size `value` that passes under such a cap. Shrinking stops while a
// failure is still plain, which may be well past where it starts. A kernel that declines 1 may yet take a
// power of two.
void add_threshold(const Case& s, const std::string& axis, int64_t value,
                   const std::function<Case(const Case&, int64_t)>& capped, const Passes& passes,
                   std::vector<Need>& suspects) {
  int64_t cap = value - 1;
  if (cap < 1) return;
  if (!passes(capped(s, cap))) {
    int64_t failing = std::exchange(cap, 1);
    if (!passes(capped(s, cap))) cap = static_cast<int64_t>(std::bit_floor<uint64_t>(failing));
    if (!passes(capped(s, cap))) return;
    while (failing - cap > 1) {
      const int64_t middle = std::midpoint(cap, failing);
      (passes(capped(s, middle)) ? cap : failing) = middle;
    }
  }
  const auto cut = [capped, cap](const Case& c) { return capped(c, cap); };
  const bool is_size = contains(s.op().sizes, axis, &AxisSpec::name);
  suspects.push_back(need(axis, fmt::format("{} > {}", axis, cap), cut, is_size && cap < kSmallestTile));
}

void add_shape_suspects(const Case& s, const std::vector<std::string>& sizes, bool few_shapes,
                        const Passes& passes, std::vector<Need>& suspects) {
  // An error at a chunk's start may fade before its end, and then a ragged length that long passes too.
  const bool fades = longest_length(s) > kUsualChunk && passes(with_last_chunks(s, kUsualChunk - 1));
  if (!fades) {
    suspects.push_back(need("ragged", fmt::format("a length that is no multiple of {}", kUsualChunk),
                            [](const Case& c) { return with_last_chunks(c, kUsualChunk); }));
  }
  add_threshold(s, "T", longest_length(s), capped_lengths, passes, suspects);

  // Many heads may count whether or not they share their queries and keys.
  const std::string& wide = s.op().wide_heads;
  const bool wide_counts =
      s.size("H") > kOrdinaryHeads && wide != "H" && !passes(with_heads(s, 1, s.size(wide)));
  add_threshold(s, wide_counts ? wide : "H", s.size(wide_counts ? wide : "H"),
                wide_counts ? capped_wide_heads : capped_heads, passes, suspects);
  for (const std::string& axis : sizes) {
    if (few_shapes) {
      suspects.push_back(key_need(*find_key(s.op(), axis), axis + "=" + s.text(axis)));
      continue;
    }
    const auto capped = [axis](Case c, int64_t cap) { return c.set(axis, std::min(c.size(axis), cap)); };
    add_threshold(s, axis, s.size(axis), capped, passes, suspects);
  }
}

// Tries two other values of a key that the shrunk case has at its default.
void try_other_values(const Case& s, const CaseKey& key, const std::function<Probed(const Case&)>& probe,
                      Needs& found) {
  bool always = true;
  for (size_t i = 1; i < std::min<size_t>(key.choices.size(), 3); ++i) {
    const std::string& other = key.choices[i];
    const Probed result = probe(Case(s).set(key.name, other));
    always &= result == Probed::fails;
    if (result != Probed::passes) continue;
    found.needs.push_back(
        key_need(key, fmt::format("{}={} (not {})", key.name, key.default_text, other), other));
    return;
  }
  if (always) found.irrelevant.push_back(key.name);
}

}  // namespace

std::string Needs::text() const {
  std::vector<std::string> texts = mapped(needs, &Need::text);
  append(texts, states);
  std::string all = texts.empty() ? "nothing special" : join_words(texts);
  if (irrelevant.empty()) return all;
  return fmt::format("{}; {} {} not matter", all, join_words(irrelevant),
                     irrelevant.size() == 1 ? "does" : "do");
}

Needs find_needs(const Case& shrunk, const std::function<Probed(const Case&)>& probe, bool few_shapes) {
  const auto passes = [&](const Case& c) { return c != shrunk && c.valid() && probe(c) == Probed::passes; };
  std::vector<std::string> sizes = mapped(size_axes(shrunk.op()), &AxisSpec::name);

  std::vector<Need> suspects;
  add_key_suspects(shrunk, suspects);
  append(suspects, structure_suspects(shrunk.op()));
  if (const int64_t count = std::ssize(shrunk.lengths()); !shrunk.packed() || count >= kOrdinarySequences)
    add_threshold(shrunk, shrunk.packed() ? "N" : "B", count, capped_sequences, passes, suspects);
  if (sizes.size() == 2 && passes(Case(shrunk).set(sizes[0], shrunk.size(sizes[1])))) {
    const Need unequal = need("unequal", fmt::format("{} ≠ {}", sizes[0], sizes[1]),
                              [sizes](Case c) { return c.set(sizes[1], c.size(sizes[0])); });
    if (passes(unequal.remove(shrunk))) {
      suspects.push_back(unequal);
      std::erase_if(sizes, [&](const std::string& axis) { return few_shapes || shrunk.size(axis) <= 2; });
    }
  }
  add_shape_suspects(shrunk, sizes, few_shapes, passes, suspects);

  Needs found{filtered(suspects, [&](const Need& n) { return passes(n.remove(shrunk)); })};
  for (const InputSpec& input : shrunk.op().inputs) {
    const bool is_usual_state = input.role == Role::state && input.presence == Presence::usual;
    if (is_usual_state && passes(Case(shrunk).set_present(input.name, false)))
      found.states.push_back(input.name);
  }
  for (const std::string_view name : {"dtype", "gate", "beta", "keys", "layout"}) {
    const CaseKey* key = find_key(shrunk.op(), name);
    const bool compiles = few_shapes && name == "dtype";
    if (key != nullptr && shrunk.is_default(name) && !compiles) try_other_values(shrunk, *key, probe, found);
  }
  return found;
}

}  // namespace fla_verify
