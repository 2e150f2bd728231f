#include "verify/check/triage/needs.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "reference/tensor/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/text/split.h"
#include "verify/text/wording.h"

namespace fla_verify {
namespace {

using Kind = CaseKey::Kind;
using Passes = std::function<bool(const Case&)>;

constexpr int64_t kSmallestTile = 16;

template <class Edit>
Need need(std::string aspect, std::string text, const Edit& edit, bool may_only_reveal = false) {
  const auto remove = [edit](Case c) {
    edit(c);
    return without_unmet(c);
  };
  return {std::move(aspect), std::move(text), remove, may_only_reveal};
}

bool may_only_reveal(const CaseKey& key) { return key.kind == Kind::regime || key.kind == Kind::type; }

void add_key_suspects(const Case& s, std::vector<Need>& suspects) {
  for (const CaseKey& key : case_keys(s.op())) {
    const bool shape = key.kind == Kind::size || key.kind == Kind::lengths || key.kind == Kind::count;
    if (s.is_default(key.name) || key.kind == Kind::seed || (shape && key.name != "copies")) continue;
    if (key.name != "with" && key.name != "without") {
      const auto reset = [&key](Case& c) { c.set(key.name, ""); };
      suspects.push_back(need(key.name, key.name + "=" + s.text(key.name), reset, may_only_reveal(key)));
      continue;
    }
    const bool usual = key.name == "without";
    for (const std::string& name : split(s.text(key.name), ',')) {
      suspects.push_back(
          need(name, (usual ? "no " : "") + name, [name, usual](Case& c) { c.set_present(name, usual); }));
    }
  }
}

void add_structure_suspects(const Case& s, std::vector<Need>& suspects) {
  suspects.push_back(need("empty", "an empty sequence", [](Case& c) {
    std::vector<int64_t> lengths = c.lengths();
    std::ranges::replace(lengths, 0, 1);
    set_sequences(c, lengths);
  }));
  suspects.push_back(need("tail", "tokens past the last offset", [](Case& c) {
    if (c.packed()) c.set("T", "");
  }));
  suspects.push_back(need("lengths", "packed sequences", [](Case& c) {
    const int64_t longest = longest_length(c);
    if (c.packed()) c.set("lengths", "").set("T", std::max<int64_t>(longest, 1));
  }));
  suspects.push_back(need("B", "B > 1", [](Case& c) { c.set("B", ""); }));
  suspects.push_back(
      need("group", s.op().wide_heads + " > H", [](Case& c) { set_heads(c, c.size("H"), 1); }));
}

// The case with so many tokens in each chunk that is not whole.
Case with_last_chunks(Case c, int64_t tokens) {
  std::vector<int64_t> lengths = c.lengths();
  for (int64_t& length : lengths) {
    if (length % kUsualChunk != 0) length += tokens - length % kUsualChunk;
  }
  set_sequences(c, lengths);
  return c;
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
  const auto cut = [capped, cap](Case& c) { c = capped(c, cap); };
  suspects.push_back(need(axis, fmt::format("{} > {}", axis, cap), cut, axis != "T" && cap < kSmallestTile));
}

void add_shape_suspects(const Case& s, const std::vector<std::string>& sizes, bool few_shapes,
                        const Passes& passes, std::vector<Need>& suspects) {
  // An error at a chunk's start may fade before its end, and then a ragged length that long passes too.
  const bool fades = longest_length(s) > kUsualChunk && passes(with_last_chunks(s, kUsualChunk - 1));
  if (!fades) {
    suspects.push_back(need("ragged", fmt::format("a length that is no multiple of {}", kUsualChunk),
                            [](Case& c) { c = with_last_chunks(c, kUsualChunk); }));
  }
  add_threshold(s, "T", longest_length(s), capped_lengths, passes, suspects);
  suspects.push_back(need("H", "H > 1", [](Case& c) { set_heads(c, 1, group_size(c)); }));
  for (const std::string& axis : sizes) {
    if (few_shapes) {
      suspects.push_back(
          need(axis, fmt::format("{}={}", axis, s.size(axis)), [axis](Case& c) { c.set(axis, ""); }));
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
    const std::string text = fmt::format("{}={} (not {})", key.name, key.default_text, other);
    const auto change = [&key, other](Case& c) { c.set(key.name, other); };
    found.needs.push_back(need(key.name, text, change, may_only_reveal(key)));
    return;
  }
  if (always) found.irrelevant.push_back(key.name);
}

}  // namespace

std::string Needs::text() const {
  std::vector<std::string> texts(needs.size());
  std::ranges::transform(needs, texts.begin(), &Need::text);
  std::string all = texts.empty() ? "nothing special" : join_words(texts);
  if (irrelevant.empty()) return all;
  return fmt::format("{}; {} {} not matter", all, join_words(irrelevant),
                     irrelevant.size() == 1 ? "does" : "do");
}

Needs find_needs(const Case& shrunk, const std::function<Probed(const Case&)>& probe, bool few_shapes) {
  const auto passes = [&](const Case& c) { return c != shrunk && c.valid() && probe(c) == Probed::passes; };
  std::vector<std::string> sizes;
  for (const CaseKey& key : case_keys(shrunk.op())) {
    if (key.kind == Kind::size) sizes.push_back(key.name);
  }

  std::vector<Need> suspects;
  add_key_suspects(shrunk, suspects);
  add_structure_suspects(shrunk, suspects);
  if (sizes.size() == 2 && passes(Case(shrunk).set(sizes[0], shrunk.size(sizes[1])))) {
    const Need unequal = need("unequal", fmt::format("{} ≠ {}", sizes[0], sizes[1]),
                              [sizes](Case& c) { c.set(sizes[1], c.size(sizes[0])); });
    if (passes(unequal.remove(shrunk))) {
      suspects.push_back(unequal);
      std::erase_if(sizes, [&](const std::string& axis) { return few_shapes || shrunk.size(axis) <= 2; });
    }
  }
  add_shape_suspects(shrunk, sizes, few_shapes, passes, suspects);

  Needs found;
  std::ranges::copy_if(suspects, std::back_inserter(found.needs),
                       [&](const Need& n) { return passes(n.remove(shrunk)); });
  for (const std::string_view name : {"dtype", "gate", "beta", "keys", "layout"}) {
    const CaseKey* key = find_key(shrunk.op(), name);
    const bool compiles = few_shapes && name == "dtype";
    if (key != nullptr && shrunk.is_default(name) && !compiles) try_other_values(shrunk, *key, probe, found);
  }
  return found;
}

}  // namespace fla_verify
