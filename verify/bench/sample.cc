#include "verify/bench/sample.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "verify/plugin/strided.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

std::vector<int64_t> count_to(int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

std::vector<int64_t> first_and_last(int64_t count) {
  return count <= 2 ? count_to(count) : std::vector<int64_t>{0, count - 1};
}

void insert_sorted(std::vector<int64_t>& indices, int64_t index) {
  const auto place = std::ranges::lower_bound(indices, index);
  if (place == indices.end() || *place != index) indices.insert(place, index);
}

// Whether sequences are the batch entries, and states follow them in order.
bool rectangular(const Call& call) { return !call.packed() && !call.pooled(); }

int batch_axis(const Field& field) { return std::max(field.axis("B"), field.axis("N")); }

int64_t heads_per_group(const Call& call, const Field& field) { return field.heads() / call.groups(); }

// Along the axis T, the first `tokens` of each sequence.
std::vector<int64_t> first_tokens(const Call& call, int64_t tokens) {
  if (!call.packed()) return count_to(tokens);
  std::vector<int64_t> indices;
  for (const Sequence& sequence : call.sequences()) {
    for (int64_t t = 0; t < std::min(sequence.length(), tokens); ++t) indices.push_back(sequence.begin + t);
  }
  return indices;
}

// The size of the tensor if there is none.
int64_t first_non_finite(const Tensor& tensor) {
  constexpr int64_t kBlock = 4096;
  const int64_t size = tensor.size();
  int64_t found = size;
#pragma omp parallel for reduction(min : found)
  for (int64_t first = 0; first < size; first += kBlock) {
    std::array<double, kBlock> storage;
    const std::span values(storage.data(), std::min(kBlock, size - first));
    tensor.read(first, values);
    const auto bad = std::ranges::find_if(values, [](double value) { return !std::isfinite(value); });
    if (bad != values.end()) found = std::min(found, first + (bad - values.begin()));
  }
  return found;
}

Tensor cut(const Call& call, const Sample& sample, const Field& field, Tensor tensor) {
  if (field.head_axis() >= 0 && std::ssize(sample.groups) < call.groups()) {
    const int64_t width = heads_per_group(call, field);
    std::vector<int64_t> heads;
    for (const int64_t group : sample.groups) {
      for (int64_t h = 0; h < width; ++h) heads.push_back(group * width + h);
    }
    tensor = tensor.take(field.head_axis(), heads);
  }
  if (batch_axis(field) >= 0 && std::ssize(sample.batches) < call.size("B")) {
    tensor = tensor.take(batch_axis(field), sample.batches);
  }
  return field.axis("T") >= 0 && sample.tokens < call.size("T")
             ? tensor.take(field.axis("T"), first_tokens(call, sample.tokens))
             : tensor;
}

// A result that sums over the batch, or looks ahead in time, is not the same in a part of the call.
bool survives(const Call& call, const Sample& sample, const Field& result) {
  if (batch_axis(result) < 0 && std::ssize(sample.batches) < call.size("B")) return false;
  return result.kind != Field::Kind::output || result.output->causal || sample.tokens == call.size("T");
}

Call cut(const Call& call, const Sample& sample) {
  Tensors arguments;
  for (const Field& field : call.arguments()) {
    arguments.emplace(field.name, cut(call, sample, field, call.tensor(field.name)));
  }
  if (call.packed() && sample.tokens < call.size("T")) {
    std::vector<double> ends = {0};
    for (const Sequence& sequence : call.sequences()) {
      ends.push_back(ends.back() + static_cast<double>(std::min(sequence.length(), sample.tokens)));
    }
    Tensor& offsets = arguments.at(call.op().find_input(Role::offsets)->name);
    offsets = Tensor(offsets.dtype(), offsets.shape(), ends);
  }
  return {call.op(), arguments, call.options()};
}

}  // namespace

Sample Sample::whole(const Call& call) {
  return {count_to(call.groups()), count_to(call.size("B")), call.size("T")};
}

Sample Sample::affordable(const Call& call) {
  constexpr int64_t kSmallRows = 8192;           // tokens times heads
  constexpr int64_t kAffordablePairs = 1 << 24;  // of tokens, in the heads of one group
  Sample sample = whole(call);
  if (call.size("B") * call.size("T") * call.wide_heads() <= kSmallRows) return sample;
  sample.groups = first_and_last(call.groups());
  if (rectangular(call)) sample.batches = first_and_last(call.size("B"));
  if (call.op().quadratic && !call.pooled()) {
    const auto tokens = static_cast<int64_t>(std::sqrt(kAffordablePairs / call.group_size()));
    const auto too_long = [&](const Sequence& sequence) { return sequence.length() > tokens; };
    if (std::ranges::any_of(call.sequences(), too_long)) sample.tokens = tokens;
  }
  return sample;
}

void Sample::include_non_finite(const Call& call, const Tensors& results) {
  for (const auto& [name, tensor] : results) {
    const int64_t index = first_non_finite(tensor);
    if (index == tensor.size()) continue;
    const Field& field = *call.find_field(name);
    const auto along = [&](int axis) { return index / dense_strides(field.shape)[axis] % field.shape[axis]; };
    if (field.head_axis() >= 0)
      insert_sorted(groups, along(field.head_axis()) / heads_per_group(call, field));
    if (batch_axis(field) >= 0 && rectangular(call)) insert_sorted(batches, along(batch_axis(field)));
    if (field.axis("T") < 0 ||
        !std::ranges::binary_search(first_tokens(call, tokens), along(field.axis("T")))) {
      tokens = call.size("T");
    }
  }
}

std::string Sample::describe(const Call& call) const {
  std::vector<std::string> parts;
  const auto add = [&](int64_t part, int64_t whole, const char* what) {
    if (part < whole) parts.push_back(fmt::format("{} of {} {}", part, whole, what));
  };
  add(std::ssize(groups), call.groups(), "head groups");
  add(std::ssize(batches), call.size("B"), "batch entries");
  if (tokens < call.size("T")) add(std::ssize(first_tokens(call, tokens)), call.size("T"), "tokens");
  return parts.empty() ? "all" : joined(parts, ", ");
}

Call silenced_after(const Call& call, int64_t tokens) {
  const std::vector<int64_t> kept = first_tokens(call, tokens);
  Tensors cotangents;
  for (const Field& field : call.arguments()) {
    if (field.kind != Field::Kind::cotangent) continue;
    Tensor silenced(field.dtype, field.shape);
    if (const int axis = field.axis("T"); axis >= 0 && field.output->causal) {
      const std::size_t token_bytes = dense_strides(field.shape)[axis] * size_of(field.dtype);
      const std::span<const std::byte> given = call.tensor(field.name).bytes();
      for (std::size_t first = 0; first < given.size(); first += token_bytes * field.shape[axis]) {
        for (const int64_t token : kept) {
          const std::size_t at = first + token * token_bytes;
          std::copy_n(&given[at], token_bytes, &silenced.bytes()[at]);
        }
      }
    }
    cotangents.emplace(field.name, silenced);
  }
  return call.with(cotangents);
}

Excerpt::Excerpt(const Call& whole, Sample sample, std::span<const Candidate> candidates)
    : sample_(std::move(sample)), call_(cut(whole, sample_)) {
  for (const Candidate& candidate : candidates) {
    Candidate& part = parts_.emplace_back(Tensors{}, candidate.precision);
    std::set<std::string>& names = given_.emplace_back();
    for (const auto& [name, tensor] : candidate.results) {
      const Field& field = *whole.find_field(name);
      names.insert(name);
      if (survives(whole, sample_, field)) part.results.emplace(name, cut(whole, sample_, field, tensor));
    }
  }
}

std::vector<std::vector<TensorVerdict>> Excerpt::judge() const {
  std::vector<std::vector<TensorVerdict>> verdicts = fla_verify::judge(call_, parts_);
  for (std::size_t i = 0; i < verdicts.size(); ++i) {
    std::erase_if(verdicts[i], [&](const TensorVerdict& v) { return !given_[i].contains(v.name); });
    for (TensorVerdict& verdict : verdicts[i]) {
      locate_in_whole(verdict);
      if (!parts_[i].results.contains(verdict.name)) verdict.note = "a sample cannot show it";
    }
  }
  return verdicts;
}

void Excerpt::locate_in_whole(TensorVerdict& verdict) const {
  const Field& field = *call_.find_field(verdict.name);
  const int64_t width = heads_per_group(call_, field);
  const auto head_in_whole = [&](int64_t h) {
    return h < 0 ? h : sample_.groups[h / width] * width + h % width;
  };
  for (std::optional<Location>* place : {&verdict.first, &verdict.last, &verdict.worst}) {
    if (!place->has_value()) continue;
    Location& location = **place;
    location.head = head_in_whole(location.head);
    if (rectangular(call_) && location.sequence >= 0) location.sequence = sample_.batches[location.sequence];
  }
  for (int64_t& head : verdict.failing_heads) head = head_in_whole(head);
  verdict.map = {};
}

}  // namespace fla_verify
