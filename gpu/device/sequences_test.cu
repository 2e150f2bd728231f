#include "gpu/device/sequences.cuh"

#include <gmock/gmock.h>

#include "gpu/core/runtime.h"
#include "gpu/testing/device.h"

namespace fla_verify::gpu::testing {
namespace {

using ::testing::ElementsAre;
using SequencesTest = DeviceTest;
constexpr int kChunk = 16, kTokens = 70;

struct ListParams {
  Sequences sequences;
  int* rows;
  bool by_warp;
};

__global__ void list_kernel(const ListParams p) {
  const Chunk chunk =
      p.by_warp ? p.sequences.chunk_of_warp(block_index(), kChunk) : p.sequences.chunk(block_index(), kChunk);
  if (lane_index() != 0) return;
  int* row = p.rows + 3 * block_index();
  row[0] = chunk.sequence;
  row[1] = chunk.tokens.begin;
  row[2] = chunk.tokens.length;
}

// The sequence, first token and length of each chunk that has tokens.
using Row = std::array<int, 3>;
std::vector<Row> chunks_of(DType dtype, const std::vector<double>& offsets, bool by_warp = false) {
  const DeviceTensor cu_seqlens(dtype, {std::ssize(offsets)}, offsets);
  const Sequences sequences(cu_seqlens.view(), 1, kTokens);
  const DeviceTensor rows(DType::kInt32, {sequences.chunk_slots(kChunk), 3});
  launch(list_kernel, {sequences.chunk_slots(kChunk), kWarpSize}, nullptr,
         {sequences, static_cast<int*>(rows.view().data), by_warp});
  const std::vector<double> all = rows.read();
  std::vector<Row> live;
  for (size_t i = 0; i < all.size(); i += 3) {
    if (all[i + 2] != 0) live.push_back({int(all[i]), int(all[i + 1]), int(all[i + 2])});
  }
  return live;
}

TEST_F(SequencesTest, ChunksRestartAtEachSequence) {
  for (const DType dtype : {DType::kInt32, DType::kInt64}) {
    EXPECT_THAT(chunks_of(dtype, {0, 0, 15, 32, 32, 32, 33, 69, 69}),
                ElementsAre(Row{1, 0, 15}, Row{2, 15, 16}, Row{2, 31, 1}, Row{5, 32, 1}, Row{6, 33, 16},
                            Row{6, 49, 16}, Row{6, 65, 4}));
  }
}

TEST_F(SequencesTest, BrokenOffsetsStayInsideTheTokens) {
  for (const std::vector<double>& offsets :
       {std::vector<double>{-5, 0x1p40}, {0, 60, 3, 70}, {0x1p33, -0x1p33, 20, 71, 2, 1000}}) {
    for (const bool by_warp : {false, true}) {
      const std::vector<Row> chunks = chunks_of(DType::kInt64, offsets, by_warp);
      EXPECT_FALSE(chunks.empty());
      for (const auto& [sequence, begin, length] : chunks) {
        EXPECT_TRUE(begin >= 0 && length > 0 && begin + length <= kTokens) << "sequence " << sequence;
      }
    }
  }
}

TEST_F(SequencesTest, AWarpFindsTheSameChunks) {
  for (const int count : {1, 2, 32, 33, 70, 1100}) {
    std::vector<double> offsets(count + 1);
    for (int n = 0; n <= count; ++n) offsets[n] = std::floor(kTokens * std::pow(double(n) / count, 2));
    EXPECT_EQ(chunks_of(DType::kInt32, offsets, true), chunks_of(DType::kInt32, offsets)) << count;
  }
}

TEST_F(SequencesTest, ZerosOnlyTheTokensPastTheLastOffset) {
  const DeviceTensor cu_seqlens(DType::kInt32, {2}, {0, 2}),
      x(DType::kBf16, {1, 4, 1, 2}, {1, 2, 3, 4, 5, 6, 7, 8});
  zero_unowned_tokens({cu_seqlens.view(), 1, 4}, {Output{}, x.view()}, nullptr);
  EXPECT_THAT(x.read(), ElementsAre(1, 2, 3, 4, 0, 0, 0, 0));
  EXPECT_TRUE(x.guards_intact());
}

}  // namespace
}  // namespace fla_verify::gpu::testing
