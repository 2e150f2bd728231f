// The tensors of a fused kernel as one list, so that a warp can work out an address in each of them at once.
#pragma once

#include "gpu/based/splits.cuh"
#include "gpu/based/warp_rows.cuh"

namespace fla_verify::gpu::based_attention {

// The other side, the queries' weights, and the own side.
enum Argument { kY, kW, kWeights, kX, kU, kO, kZ, kDz, kDx, kArguments };

// A tensor [B, T, H, D] of which each tile of values has its own part, or all share one.
struct Tiled {
  GlobalTensor tensor;
  int64_t tile_stride = 0;  // in elements
  int tile_columns = 0;     // how many fewer columns each later tile has left
};

struct Arguments {
  Tiled of[kArguments];
};

inline Arguments list_arguments(const Sweep& sweep, const Splits& splits, const Own& own) {
  const auto whole = [](GlobalTensor tensor) {
    tensor.vectorized = moves_in_vectors(tensor);
    return Tiled{tensor};
  };
  const auto by_tile = [&](const GlobalTensor& tensor) {
    return Tiled{whole(tensor).tensor, kTileWidth * tensor.strides[3], kTileWidth};
  };
  const int64_t batch = sweep.batch(), tokens = sweep.sequences.tokens,
                heads = int64_t{sweep.heads} * sweep.group;
  const auto scratch = [&](void* data, int64_t columns, const std::array<int64_t, 4>& strides,
                           int64_t tile_stride) {
    const Output view{data, DType::kFp32, 4, {batch, tokens, heads, columns}, strides};
    return data == nullptr ? Tiled{} : Tiled{whole(view).tensor, tile_stride};
  };
  const int64_t head = int64_t{kChannels} * sweep.tiles;
  Arguments list;
  list.of[kY] = whole(sweep.other);
  list.of[kW] = by_tile(sweep.other_values);
  list.of[kWeights] =
      scratch(sweep.weights, 2, {2 * heads * tokens, 2, 2 * tokens, 1}, 2 * batch * heads * tokens);
  list.of[kX] = whole(own.x);
  list.of[kU] = by_tile(own.values);
  list.of[kO] = by_tile(own.o);
  // Only the first tile writes z and reads dz, but all read z.
  list.of[kZ] = own.dx.present() ? whole(own.z) : by_tile(own.z);
  list.of[kDz] = by_tile(own.dz);
  list.of[kDx] = sweep.tiles == 1 ? whole(own.dx)
                                  : scratch(splits.parts, kChannels,
                                            {tokens * heads * head, heads * head, head, 1}, kChannels);
  return list;
}

template <class T>
FLA_DEVICE GlobalMatrix chunk_of(const Arguments& arguments, Argument argument, char* chunk, int tokens,
                                 int tile) {
  const GlobalTensor& tensor = arguments.of[argument].tensor;
  return {in_global_memory(chunk),
          tensor.strides[1],
          tensor.strides[3],
          tokens,
          tensor.columns - tile * arguments.of[argument].tile_columns,
          kDTypeOf<T>,
          tensor.vectorized};
}

}  // namespace fla_verify::gpu::based_attention
