#include "verify/judge/tolerance/rows.h"

#include <gtest/gtest.h>

#include "verify/cases/case.h"

namespace fla_verify::tolerance {
namespace {

// A new operator's state need not be a matrix.
TEST(Rows, CoverAStateOfAnyRankOnce) {
  const Call call = build_call(Case::parse("gla B=2 T=1 H=3 K=4 V=5"), false);
  for (const Shape& shape : {Shape{2, 3}, Shape{2, 3, 4}, Shape{2, 3, 4, 5}, Shape{2, 3, 4, 5, 6}}) {
    Field field = *call.find_field("final_state");
    field.shape = shape;
    field.axes.resize(shape.size(), "D");
    const Rows rows(call, field);
    std::vector<int> visits(element_count(shape));
    for (const Segment& segment : rows.segments()) {
      for (int64_t row = segment.begin; row < segment.end; ++row) {
        for (int64_t i = 0; i < rows.width(); ++i) ++visits.at(rows.first_element(row) + i);
      }
    }
    EXPECT_EQ(visits, std::vector<int>(visits.size(), 1)) << to_string(shape);
  }
}

}  // namespace
}  // namespace fla_verify::tolerance
