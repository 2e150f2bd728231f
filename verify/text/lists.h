// Searching and making lists, which C++20's ranges do only by way of iterators.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace fla_verify {

// These two return a pointer to the first match, or null.
template <class Test, class Key = std::identity>
auto* first_where(auto&& range, const Test& test, Key key = {}) {
  const auto found = std::ranges::find_if(range, test, key);
  return found == std::ranges::end(range) ? nullptr : &*found;
}

template <class Key = std::identity>
auto* find_in(auto&& range, const auto& value, Key key = {}) {
  return first_where(range, [&](const auto& item) { return item == value; }, key);
}

template <class Key = std::identity>
bool contains(const auto& range, const auto& value, Key key = {}) {
  return find_in(range, value, key) != nullptr;
}

auto mapped(auto&& range, const auto& function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *std::ranges::begin(range)))>> results;
  results.reserve(std::size(range));
  for (auto&& item : range) results.push_back(std::invoke(function, item));
  return results;
}

template <class Item>
std::vector<Item> filtered(std::vector<Item> items, const auto& keep) {
  std::erase_if(items, std::not_fn(keep));
  return items;
}

template <class Item, class Range = std::initializer_list<Item>>
void append(std::vector<Item>& items, const Range& more) {
  items.insert(items.end(), more.begin(), more.end());
}

template <class Item>
void add_new(std::vector<Item>& items, const std::type_identity_t<Item>& item) {
  if (!contains(items, item)) items.push_back(item);
}

// Or all, if there are fewer.
auto first_n(const auto& items, std::size_t n) { return std::span(items).first(std::min(items.size(), n)); }

std::string joined(const auto& range, std::string_view separator) {
  return fmt::format("{}", fmt::join(range, separator));
}

}  // namespace fla_verify
