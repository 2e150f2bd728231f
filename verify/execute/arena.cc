#include "verify/execute/arena.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "verify/text/lists.h"

namespace fla_verify {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kSmallGuard = 4 << 10, kScratchGuard = 64 << 10, kLargeGuard = 1 << 20;
constexpr int64_t kRegionGrain = 2 << 20;

// The guard after a tensor holds a whole tile of tokens, so that a load which ignores the tail meets poison.
int64_t trailing_guard(const Buffer& buffer) {
  constexpr int64_t kTileTokens = 128;
  const int tokens = buffer.field().axis("T");
  const int64_t tile = tokens < 0 ? buffer.slice_bytes()
                                  : kTileTokens * buffer.strides()[tokens] * size_of(buffer.field().dtype);
  return std::clamp(round_up(tile, kAlignment), kSmallGuard, kLargeGuard);
}

}  // namespace

std::string updated_in_place(const Call& call, const Field& result) {
  return call.pooled() && result.kind == Field::Kind::output ? result.output->resumes : "";
}

void Arena::lay_out(const Call& call, Layout layout) {
  buffers_.clear();
  buffer_of_.clear();
  std::vector<FarRegion> earlier = std::exchange(far_regions_, {});
  if (exact_) regions_.clear();
  if (exact_ || layout != Layout::far) earlier.clear();

  const auto add = [&](const Field& field, const Tensor* values) {
    buffer_of_[field.name] = buffers_.size();
    buffers_.emplace_back(*space_, field, place(field, values, layout, static_cast<int>(buffers_.size())));
  };
  for (const Field& field : call.arguments()) add(field, &call.tensor(field.name));
  for (const Field& field : call.results()) {
    const std::string pool = updated_in_place(call, field);
    if (pool.empty()) {
      add(field, nullptr);
    } else {
      buffer_of_[field.name] = buffer_of_.at(pool);
    }
  }

  std::map<std::pair<int64_t, std::size_t>, std::vector<Buffer*>> far_groups;
  for (Buffer& buffer : buffers_) {
    if (buffer.slices() == 1) {
      locate_near(buffer);
    } else {
      far_groups[{buffer.slices(), size_of(buffer.field().dtype)}].push_back(&buffer);
    }
  }
  for (const auto& [key, group] : far_groups) locate_far(group, earlier);
}

std::shared_ptr<const void> Arena::lease() const {
  auto held = std::make_shared<std::vector<std::shared_ptr<Region>>>();
  for (const auto& [name, region] : regions_) held->push_back(region);
  for (const FarRegion& far : far_regions_) held->push_back(far.region);
  return held;
}

void Arena::load(const Call& call, Fill fill) {
  for (const FarRegion& far : far_regions_) {
    for (int64_t i = 0; i < far.slices; ++i)
      far.region->commit(far.region->begin() + i * far.pitch, far.width);
  }
  for (Buffer& buffer : buffers_) buffer.poison(fill_byte(fill));
  for (const Field& field : call.arguments()) buffer(field.name).load(call.tensor(field.name));
}

void Arena::read_ahead(const std::vector<Field>& fields, const std::vector<Block>& blocks) {
  std::vector<Range> ranges;
  for (const Block& block : blocks) append(ranges, {block.before(), block.after()});
  for (const Field& field : fields) append(ranges, buffer(field.name).ranges());
  space_->read_ahead(ranges);
}

void Arena::discard() {
  for (const auto& [name, region] : regions_) {
    if (region != nullptr) region->discard();
  }
  for (const FarRegion& far : far_regions_) far.region->discard();
}

Block Arena::scratch(const std::string& name, std::size_t bytes, Fill fill) {
  constexpr std::size_t kAbsurd = std::size_t{1} << 46;
  if (bytes > kAbsurd) throw OutOfMemory("the plan asks for " + std::to_string(bytes) + " bytes of " + name);
  const std::size_t before = exact_ ? 0 : kSmallGuard, after = exact_ ? 0 : kScratchGuard;
  const Address data = acquire(name, before + bytes + after) + before;
  space_->fill(data - before, before + bytes + after, fill_byte(fill));
  return {space_.get(), data, bytes, before, after};
}

Address Arena::acquire(const std::string& name, std::size_t bytes) {
  std::shared_ptr<Region>& region = regions_[name];
  if (exact_ || region == nullptr || region->size() < bytes) {
    region.reset();
    region = space_->allocate(exact_ ? std::max<std::size_t>(bytes, 1) : round_up(bytes, kRegionGrain));
  }
  return region->begin();
}

void Arena::locate_near(Buffer& buffer) {
  const int64_t before = (exact_ ? 0 : kSmallGuard) + buffer.lead(),
                after = exact_ ? 0 : trailing_guard(buffer);
  buffer.locate(acquire(buffer.field().name, before + buffer.slice_bytes() + after) + before, 0, before,
                after);
}

// Tensors with as many slices and the same element size lie side by side in one sparse region, because a
// GPU maps 2 MiB at the least. An offset that wrapped to a negative one lands in forbidden addresses.
// Mapping is slow, so a region of the last call that has just the same shape serves again.
void Arena::locate_far(const std::vector<Buffer*>& group, const std::vector<FarRegion>& earlier) {
  const int64_t slices = group.front()->slices();
  const auto element_bytes = static_cast<int64_t>(size_of(group.front()->field().dtype));
  int64_t width = 0;
  for (const Buffer* buffer : group) width += buffer->slice_bytes() + 2 * kAlignment;
  const int64_t pitch = std::max(width, far_stride(slices) * element_bytes);

  const auto same = std::ranges::find_if(earlier, [&](const FarRegion& far) {
    return std::tie(far.slices, far.width, far.element_bytes) == std::tie(slices, width, element_bytes);
  });
  far_regions_.push_back(same != earlier.end()
                             ? *same
                             : FarRegion{space_->reserve(slices * pitch, kFarElement * element_bytes), slices,
                                         pitch, width, element_bytes});
  Address column = far_regions_.back().region->begin();
  for (Buffer* buffer : group) {
    buffer->locate(column + kAlignment, pitch, kAlignment, kAlignment);
    column += buffer->slice_bytes() + 2 * kAlignment;
  }
}

}  // namespace fla_verify
