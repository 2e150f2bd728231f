#include "verify/check/checker/enlargement.h"

#include <fmt/format.h>

#include <algorithm>

#include "verify/cases/distinct.h"
#include "verify/cases/edits.h"
#include "verify/findings/summary.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// Moves a location among the originals to the copy that was judged in its place.
void move_to_copy(Location& at, const Call& originals, const Field& field, const Enlargement& enlargement,
                  const std::vector<CopyPlace>& places) {
  const int64_t groups = enlargement.groups > 0 ? originals.size("H") : 1, heads = field.heads() / groups;
  const int64_t entry = enlargement.batch > 0 ? std::max<int64_t>(at.sequence, 0) : 0;
  const CopyPlace& place = places.at(entry * groups + std::max<int64_t>(at.head, 0) / heads);
  if (place.batch < 0) return;
  if (enlargement.batch > 0) at.sequence = place.batch;
  if (enlargement.groups > 0) at.head = place.group * heads + at.head % heads;
}

}  // namespace

Delivery delivery_of(const Case& c, const ImplementationInfo& info, const Convention& convention) {
  const bool groups_lie_apart = convention.has("heads=tiled") && group_size(c) > 1;
  if (!info.enlarges || c.layout() != Layout::dense || c.size("copies") > 1 || groups_lie_apart) return {c};
  const Case originals = originals_of(c);
  const auto if_larger = [&](const char* axis) {
    return c.size(axis) > originals.size(axis) ? c.size(axis) : 0;
  };
  return {originals, {.batch = if_larger("B"), .groups = if_larger("H")}};
}

void enter_copies(const Call& originals, const Enlargement& enlargement, const Run& run,
                  std::vector<TensorVerdict> of_copies, CaseReport& report) {
  for (TensorVerdict& copy : of_copies) {
    TensorVerdict& own = *find_in(report.tensors, copy.name, &TensorVerdict::name);
    const auto places = run.furthest_places.find(copy.name);
    const bool worse =
        copy.status == Status::fail || (copy.status == own.status && severity(copy) > severity(own));
    if (places == run.furthest_places.end() || own.status == Status::fail || !worse) continue;
    const std::optional<Location> original = copy.first;
    for (std::optional<Location>* at : {&copy.first, &copy.last, &copy.worst}) {
      if (*at) move_to_copy(**at, originals, *originals.find_field(copy.name), enlargement, places->second);
    }
    if (original && report.where.empty()) {
      report.where = fmt::format("{}: {}; it is right for the same inputs at {}", copy.name,
                                 describe_location(*copy.first), describe_location(*original));
    }
    copy.map = {};
    copy.failing_heads = copy.first ? std::vector{copy.first->head} : std::vector<int64_t>();
    own = std::move(copy);
  }
  if (!is_failure(report.status)) report.status = combined_status(report.tensors);
}

}  // namespace fla_verify
