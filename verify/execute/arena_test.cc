#include "verify/execute/arena.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "verify/cases/case.h"
#include "verify/execute/device/gpu.h"
#include "verify/formats/conventions/translate.h"
#include "verify/plugin/bytes.h"
#include "verify/plugin/strided.h"

namespace fla_verify {
namespace {

using ::testing::ElementsAre;

Call arena_call(const std::string& keys) {
  return build_call(Case::parse("gated_delta_rule H=2 HV=4 K=8 V=6 dtype=bf16 " + keys));
}

TEST(Layouts, HaveTheirStridesAndAlignment) {
  const Call call = arena_call("B=2 T=5");
  Arena arena(host_space(), false);
  arena.lay_out(call, Layout::dense);
  EXPECT_THAT(arena.buffer("q").strides(), ElementsAre(80, 16, 8, 1));
  EXPECT_EQ(arena.buffer("dq").data() % 256, 0);

  arena.lay_out(call, Layout::head_first);
  EXPECT_THAT(arena.buffer("o").strides(), ElementsAre(120, 6, 30, 1));
  EXPECT_THAT(arena.buffer("beta").strides(), ElementsAre(20, 1, 5));

  arena.lay_out(call, Layout::fused);
  EXPECT_NE(arena.buffer("q").strides()[1], arena.buffer("k").strides()[1]);
  EXPECT_EQ(arena.buffer("v").strides()[1] % 8, 0);
  EXPECT_EQ(arena.buffer("v").data() % 16, 0);

  arena.lay_out(call, Layout::padded);
  EXPECT_EQ(arena.buffer("do").strides()[2] % 2, 1);

  arena.lay_out(call, Layout::offset);
  EXPECT_EQ(arena.buffer("k").data() % 256, 2);
}

TEST(Layouts, BroadcastOnlyWhatIsConstant) {
  std::vector<double> by_head(5 * 4 * 6);
  for (std::size_t i = 0; i < by_head.size(); ++i) by_head[i] = static_cast<double>(i % 24);
  const Call varied = arena_call("B=1 T=5");
  Arena arena(host_space(), false);
  arena.lay_out(varied, Layout::broadcast);
  EXPECT_THAT(arena.buffer("do").strides(), ElementsAre(120, 24, 6, 1));
  arena.lay_out(varied.with({{"do", Tensor(DType::bf16, {1, 5, 4, 6}, by_head)}}), Layout::broadcast);
  EXPECT_THAT(arena.buffer("do").strides(), ElementsAre(24, 0, 6, 1));
}

TEST(Layouts, ReachPastElement2To31WhenFar) {
  Arena arena(host_space(), false);
  for (const char* keys : {"B=2 T=5", "lengths=70,0,3"}) {
    const Call call = arena_call(keys);
    arena.lay_out(call, Layout::far);
    for (const char* name : {"q", "g", "o", "final_state", "dv"}) {
      const Buffer& buffer = arena.buffer(name);
      EXPECT_GT(strided_extent(buffer.field().shape, buffer.strides()), kFarElement) << keys << " " << name;
    }
  }
  EXPECT_THAT(arena.buffer("cu_seqlens").strides(), ElementsAre(1));
}

TEST(Layouts, KeepFarMemoryForACallOfTheSameShape) {
  Arena arena(host_space(), false);
  const auto address_for = [&](const char* keys) {
    arena.lay_out(arena_call(keys), Layout::far);
    return arena.buffer("q").data();
  };
  const Address first = address_for("B=2 T=5");
  const std::shared_ptr<const void> lease = arena.lease();
  EXPECT_EQ(address_for("B=2 T=5 seed=1"), first);
  EXPECT_NE(address_for("B=2 T=6"), first);
}

// Arguments come back as they went in, results are poisoned, and a write past a tensor is seen.
void expect_round_trip(std::unique_ptr<MemorySpace> owned, const Call& call) {
  MemorySpace& space = *owned;
  Arena arena(std::move(owned), false);
  for (const LayoutInfo& layout : layouts()) {
    SCOPED_TRACE(layout.name);
    arena.lay_out(call, layout.layout);
    arena.load(call, Fill::nan);
    arena.read_ahead(call.results(), {});
    std::vector<MemoryFault> faults;
    for (const auto& [name, tensor] : call.tensors())
      EXPECT_TRUE(arena.buffer(name).unload(faults).identical(tensor));
    for (const Field& result : call.results()) {
      EXPECT_THAT(arena.buffer(result.name).unload(faults).values(), ::testing::Each(::testing::IsNan()));
    }
    EXPECT_TRUE(faults.empty());

    const Buffer& o = arena.buffer("o");
    space.fill(o.data() + 2 * strided_extent(o.field().shape, o.strides()), 2, std::byte{0});
    o.unload(faults);
    EXPECT_EQ(faults.size(), 1);

    arena.read_ahead(call.arguments(), {});
    arena.read_ahead(call.results(), {});
    o.unload(faults);
    EXPECT_EQ(faults.size(), 2);
  }
}

// More than a GPU's staging memory holds, in pieces of which the last is short.
void expect_long_range(MemorySpace& space) {
  std::vector<std::byte> written(3 * MemorySpace::kPieceBytes + 5), read(written.size());
  for (std::size_t i = 0; i < written.size(); i += 4093) written[i] = static_cast<std::byte>(i % 251);
  const std::unique_ptr<Region> region = space.allocate(written.size());
  space.write(region->begin(), written);
  space.read(region->begin(), read);
  EXPECT_TRUE(same_bytes(read, written));
  EXPECT_TRUE(space.holds(region->begin(), written));
  for (const std::size_t at : {2 * MemorySpace::kPieceBytes - 1, written.size() - 1}) {
    space.fill(region->begin() + at, 1, std::byte{255});
    EXPECT_FALSE(space.holds(region->begin(), written)) << at;
    space.fill(region->begin() + at, 1, written[at]);
  }
}

TEST(Arena, KeepsValuesOnTheHost) {
  expect_long_range(*host_space());
  for (const char* keys : {"B=3 T=5", "lengths=70,0,3"}) expect_round_trip(host_space(), arena_call(keys));
}

TEST(Arena, KeepsValuesWhoseHeadsComeFirst) {
  const Convention turned = Convention::parse("head_first=true,state=vk");
  for (const char* keys : {"B=1 T=5", "B=2 T=5", "lengths=70,0,3"})
    expect_round_trip(host_space(), spell_call(arena_call(keys), turned));
}

TEST(Arena, KeepsValuesOnTheGpu) {
  if (gpu_count() == 0) GTEST_SKIP() << "no GPU";
  const Gpu gpu(0);
  expect_long_range(*device_space(gpu));
  for (const char* keys : {"B=3 T=5", "lengths=600,0,3"})
    expect_round_trip(device_space(gpu), arena_call(keys));
}

}  // namespace
}  // namespace fla_verify
