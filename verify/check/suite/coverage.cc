#include "verify/check/suite/coverage.h"

#include <algorithm>
#include <bit>
#include <map>

#include "reference/tensor/chunk.h"
#include "verify/cases/edits.h"
#include "verify/cases/keys.h"
#include "verify/cases/regimes.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kLong = 512;

std::string length_class(const Case& c) {
  const int64_t length = longest_length(c);
  if (length <= 1) return "one token";
  if (length <= kUsualChunk) return "one chunk";
  if (length > kLong) return "above 512";
  return length % kUsualChunk == 0 ? "whole chunks" : "ragged chunks";
}

std::string packing_class(const Case& c) {
  if (!c.packed()) return c.size("B") == 1 ? "single" : "batch";
  if (contains(c.lengths(), 0)) return "packed with empty";
  return tail_length(c) > 0 ? "packed with tail" : "packed";
}

std::string size_class(const AxisSpec& axis, int64_t size) {
  if (size == axis.largest) return "largest";
  return std::has_single_bit(static_cast<uint64_t>(size)) ? "power of two" : "other";
}

// The values of a key that the generator draws.
std::vector<std::string> drawn_values(const CaseKey& key, bool extreme) {
  std::vector<std::string> values = key.choices;
  if (key.kind == CaseKey::Kind::option) values.push_back(key.default_text);
  if (key.kind == CaseKey::Kind::type) std::erase(values, "fp64");
  for (const LayoutInfo& layout : layouts()) {
    if (key.name == "layout" && layout.serving) std::erase(values, layout.name);
  }
  if (key.kind == CaseKey::Kind::regime && !extreme) {
    std::erase_if(values, [&](const std::string& value) { return regime_key(key.name).find(value).extreme; });
  }
  return values;
}

}  // namespace

std::vector<CoverageMap::Dimension> CoverageMap::dimensions_of(const Operator& op, bool extreme) {
  std::vector<Dimension> all{
      {"T", {"one token", "one chunk", "whole chunks", "ragged chunks", "above 512"}, length_class},
      {"sequences", {"single", "batch", "packed", "packed with empty", "packed with tail"}, packing_class},
      {"H", {"one", "several"}, [](const Case& c) { return c.size("H") == 1 ? "one" : "several"; }}};
  if (op.find_input(Role::offsets) == nullptr) all[1].values.resize(2);
  if (!op.has_axis("B")) std::erase(all[1].values, "batch");
  std::erase_if(all, [&](const Dimension& d) { return is_shape_key(d.name) && !op.has_axis(d.name); });
  if (op.wide_heads != "H") {
    all.push_back({"group", {"1", "2", "3+"}, [](const Case& c) {
                     return group_size(c) < 3 ? std::to_string(group_size(c)) : "3+";
                   }});
  }
  for (const AxisSpec& axis : size_axes(op)) {
    Dimension size{axis.name, {"largest", "power of two"}, [axis](const Case& c) {
                     return size_class(axis, c.size(axis.name));
                   }};
    if (axis.choices.empty()) size.values.emplace_back("other");
    all.push_back(size);
  }
  for (const OptionalTensor& tensor : optional_tensors(op)) {
    if (tensor.serving()) continue;
    all.push_back({tensor.name, {"present", "absent"}, [name = tensor.name](const Case& c) {
                     return c.present(name) ? "present" : "absent";
                   }});
  }
  for (const CaseKey& key : case_keys(op)) {
    if (key.serving || key.choices.empty() || key.kind == CaseKey::Kind::tensors) continue;
    all.push_back({key.name, drawn_values(key, extreme), [&key](const Case& c) { return c.text(key.name); }});
  }
  return all;
}

CoverageMap::CoverageMap(const Operator& op, bool extreme) : dimensions_(dimensions_of(op, extreme)) {
  for (const Dimension& dimension : dimensions_) counts_.resize(counts_.size() + dimension.values.size());
  pairs_.resize(counts_.size() * counts_.size());
}

std::vector<size_t> CoverageMap::features_of(const Case& c) const {
  std::vector<size_t> features;
  size_t first = 0;
  for (const Dimension& dimension : dimensions_) {
    const auto found = std::ranges::find(dimension.values, dimension.value_of(c));
    if (found != dimension.values.end()) features.push_back(first + (found - dimension.values.begin()));
    first += dimension.values.size();
  }
  return features;
}

int64_t CoverageMap::new_pairs(const Case& c) const {
  const std::vector<size_t> features = features_of(c);
  int64_t count = 0;
  for (const size_t a : features) {
    count +=
        std::ranges::count_if(features, [&](size_t b) { return a < b && !pairs_[a * counts_.size() + b]; });
  }
  return count;
}

void CoverageMap::add(const Case& c) {
  const std::vector<size_t> features = features_of(c);
  for (const size_t a : features) {
    ++counts_[a];
    for (const size_t b : features) pairs_[a * counts_.size() + b] = a < b;
  }
}

Coverage CoverageMap::summary() const {
  Coverage coverage{.pairs_seen = std::count(pairs_.begin(), pairs_.end(), true)};
  int64_t feature = 0;
  for (const Dimension& dimension : dimensions_) {
    coverage.pairs_possible += feature * std::ssize(dimension.values);
    for (const std::string& value : dimension.values) {
      coverage.features[dimension.name + "=" + (value.empty() ? "default" : value)] = counts_[feature++];
    }
  }
  return coverage;
}

void measure_coverage(Report& report, bool extreme) {
  std::map<std::string, CoverageMap> maps;
  const std::string* previous = nullptr;  // variants of one case follow each other, and count once
  for (const CaseReport& c : report.cases) {
    if (!is_conclusive(c.status) || (previous != nullptr && *previous == c.name)) continue;
    previous = &c.name;
    maps.try_emplace(c.op, find_operator(c.op), extreme).first->second.add(Case::parse(c.name));
  }
  for (const auto& [op, map] : maps) report.coverage[op] = map.summary();
}

}  // namespace fla_verify
