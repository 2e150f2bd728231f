#include "verify/execute/enlarged.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "verify/cases/distinct.h"

namespace fla_verify {
namespace {

// A tensor as [batch, middle, groups, row], before and after it is enlarged. An axis that stays as it is
// counts as part of its neighbour. A piece is the rows of one batch entry and group.
class Rows {
 public:
  struct Row {
    const std::byte* data;
    CopyPlace place;
    int64_t original;  // its row among the originals
    int64_t piece;     // likewise
    bool is_copy;
  };

  Rows(const Call& originals, const Field& field, Enlargement size)
      : dtype_(field.dtype), large_(field.shape) {
    const bool has_batch = size.batch > 0 && field.axes.front() != "T" && !field.is_shared();
    const int heads = size.groups > 0 ? field.head_axis() : -1, first = has_batch ? 1 : 0;
    if (has_batch) {
      batch_ = originals_for(large_.front() = size.batch, field.shape.front());
      own_batch_ = field.shape.front();
    }
    if (heads >= 0) {
      own_groups_ = originals.size("H");
      groups_ = originals_for(size.groups, own_groups_);
      large_[heads] = field.shape[heads] / own_groups_ * size.groups;
    }
    const int inner = heads >= 0 ? heads : std::max(first, field.axis("T") + 1);
    middle_ = element_count({field.shape.begin() + first, field.shape.begin() + inner});
    width_ = element_count({field.shape.begin() + inner, field.shape.end()}) / own_groups_;
  }

  const Shape& large_shape() const { return large_; }
  int64_t width() const { return width_; }
  int64_t pieces() const { return own_batch_ * own_groups_; }
  std::size_t bytes() const { return width_ * size_of(dtype_); }

  void write(const Block& block, const Tensor& originals) const {
    for_each_range(block, [&](Range range, int64_t first) {
      block.space->overwrite(range, [&](std::span<std::byte> memory) {
        for (std::size_t i = 0; i < range.bytes / bytes(); ++i) {
          const std::byte* original = &originals.bytes()[row_at(first + i, nullptr).original * bytes()];
          std::copy_n(original, bytes(), &memory[i * bytes()]);
        }
      });
    });
  }

  void read(const Block& block, const auto& visit) const {
    for_each_range(block, [&](Range range, int64_t first) {
      const std::span<const std::byte> memory = block.space->view(range);
      for (std::size_t i = 0; i < range.bytes / bytes(); ++i) visit(row_at(first + i, &memory[i * bytes()]));
    });
  }

  bool equal(const Row& row, const Tensor& originals) const {
    return std::memcmp(row.data, &originals.bytes()[row.original * bytes()], bytes()) == 0;
  }

  void put(const Row& row, Tensor& originals) const {
    std::copy_n(row.data, bytes(), &originals.bytes()[row.original * bytes()]);
  }

  // The mean squared length of each piece's rows.
  std::vector<double> powers(const Tensor& originals) const {
    std::vector<double> powers(pieces()), values(width_);
    for (int64_t row = 0; row < pieces() * middle_; ++row) {
      originals.read(row * width_, values);
      powers[row / (middle_ * own_groups_) * own_groups_ + row % own_groups_] +=
          std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
          static_cast<double>(middle_);
    }
    return powers;
  }

 private:
  static std::vector<int64_t> originals_for(int64_t count, int64_t distinct) {
    std::vector<int64_t> originals(count);
    for (int64_t i = 0; i < count; ++i) originals[i] = original_of(i, distinct);
    return originals;
  }

  Row row_at(int64_t index, const std::byte* data) const {
    const int64_t groups = std::ssize(groups_), group = index % groups;
    const int64_t entry = index / groups / middle_, middle = index / groups % middle_;
    return {data,
            {entry, group},
            (batch_[entry] * middle_ + middle) * own_groups_ + groups_[group],
            batch_[entry] * own_groups_ + groups_[group],
            entry >= own_batch_ || group >= own_groups_};
  }

  // Visits ranges of whole rows, each with the index of its first.
  void for_each_range(const Block& block, const auto& visit) const {
    if (bytes() == 0) return;
    const std::size_t rows = batch_.size() * middle_ * groups_.size();
    const std::size_t at_once = std::max<std::size_t>(MemorySpace::kPieceBytes / bytes(), 1);
    for (std::size_t first = 0; first < rows; first += at_once)
      visit(Range{block.data + first * bytes(), std::min(at_once, rows - first) * bytes()}, first);
  }

  DType dtype_;
  Shape large_;
  std::vector<int64_t> batch_{0}, groups_{0};  // the original of each
  int64_t own_batch_ = 1, own_groups_ = 1, middle_ = 1, width_ = 1;
};

// For each piece, the copy that has the row furthest from its original. A row's size counts as at least a
// quarter of its piece's, since small rows come from cancellation.
std::vector<CopyPlace> furthest_places(const Rows& rows, const Block& block, const Tensor& originals) {
  const std::vector<double> powers = rows.powers(originals);
  std::vector<CopyPlace> places(rows.pieces(), {-1, -1});
  std::vector<double> worst(rows.pieces(), -1), own(rows.width()), copied(rows.width());
  Tensor copy(originals.dtype(), {rows.width()});
  rows.read(block, [&](const Rows::Row& row) {
    if (rows.equal(row, originals)) return;
    std::copy_n(row.data, rows.bytes(), copy.bytes().data());
    copy.read(0, copied);
    originals.read(row.original * rows.width(), own);
    double error = 0, power = powers[row.piece] / 16;
    for (std::size_t i = 0; i < own.size(); ++i) {
      error += (copied[i] - own[i]) * (copied[i] - own[i]);
      power += own[i] * own[i];
    }
    const double distance = error == 0 ? 0 : error / power;
    if (distance <= worst[row.piece]) return;
    worst[row.piece] = std::isnan(distance) ? std::numeric_limits<double>::infinity() : distance;
    places[row.piece] = row.place;
  });
  return places;
}

// Pages that are never written take no memory. The first value keeps a tensor from being taken for a neutral
// one.
Call with_large_shapes(const Call& originals, Enlargement size) {
  Tensors tensors;
  for (const Field& field : originals.arguments()) {
    if (field.input != nullptr && field.input->is_index()) continue;
    Tensor& large = tensors[field.name] = Tensor(field.dtype, Rows(originals, field, size).large_shape());
    if (large.size() > 0) large.set(0, originals.tensor(field.name).get(0));
  }
  return originals.with(tensors);
}

const Block& checked_block(Arena& arena, const Field& field, Fill fill, std::vector<MemoryFault>& faults) {
  const Block& block = arena.buffer(field.name).block();
  block.check_guards(field.name, fill_byte(fill), size_of(field.dtype), faults);
  return block;
}

}  // namespace

Enlarged::Enlarged(Call originals, Enlargement size)
    : originals_(std::move(originals)), size_(size), call_(with_large_shapes(originals_, size)) {}

void Enlarged::load(Arena& arena, Fill fill) const {
  for (const Field& field : originals_.results()) arena.buffer(field.name).poison(fill_byte(fill));
  for (const Field& field : originals_.arguments()) {
    Buffer& buffer = arena.buffer(field.name);
    buffer.poison(fill_byte(fill));
    Rows(originals_, field, size_).write(buffer.block(), originals_.tensor(field.name));
  }
}

Tensor Enlarged::unload(Arena& arena, const Field& result, Fill fill, std::vector<MemoryFault>& faults) {
  const Field& field = *originals_.find_field(result.name);
  const Block& block = checked_block(arena, field, fill, faults);
  const Rows rows(originals_, field, size_);
  Tensor originals(field.dtype, field.shape);
  bool differs = false;
  rows.read(block, [&](const Rows::Row& row) {  // an original comes before its copies
    if (!row.is_copy) return rows.put(row, originals);
    differs = differs || !rows.equal(row, originals);
  });
  if (!differs) return originals;

  const std::vector<CopyPlace>& places = places_[field.name] = furthest_places(rows, block, originals);
  Tensor& furthest = furthest_[field.name] = originals.clone();
  rows.read(block, [&](const Rows::Row& row) {
    if (row.place == places[row.piece]) rows.put(row, furthest);
  });
  return originals;
}

void Enlarged::check_unchanged(Arena& arena, const Field& argument, Fill fill,
                               std::vector<MemoryFault>& faults) const {
  const Rows rows(originals_, *originals_.find_field(argument.name), size_);
  const Tensor& originals = originals_.tensor(argument.name);
  bool changed = false;
  rows.read(checked_block(arena, argument, fill, faults),
            [&](const Rows::Row& row) { changed = changed || !rows.equal(row, originals); });
  if (changed) faults.push_back({argument.name, "some of its elements changed, although it is an input"});
}

void Enlarged::enter_furthest(Run& run) const {
  for (const auto& [name, places] : places_) {
    if (run.results.contains(name)) run.furthest_places[name] = places;
  }
  if (run.furthest_places.empty()) return;
  for (const auto& [name, originals] : run.results)
    run.furthest[name] = furthest_.contains(name) ? furthest_.at(name) : originals;
}

}  // namespace fla_verify
