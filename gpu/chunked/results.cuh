// A result's way out of a kernel: rounded into a panel, which the warpgroup then stores.
//
// dq and dk may be unfinished there, with an l2 norm's backward or a group's sum still to come, and then can
// be far larger than they end up. fp16 lacks the range for that, so the host gives such a tensor the type
// fp32, and it goes straight between registers and global memory.
#pragma once

#include "gpu/chunked/transfer.cuh"
#include "gpu/device/rows.cuh"

namespace fla_verify::gpu::chunked {

template <class T>
FLA_DEVICE bool bypasses_panels(const GlobalTensor& result) {
  return std::is_same_v<T, Fp16> && result.dtype == DType::kFp32;
}

// One panel of a result. `place` is a function, so that the PanelPlace takes registers only where it is used.
template <class T, class Place>
class ResultPanel {
 public:
  FLA_DEVICE ResultPanel(TokenPanel<T>& panel, const GlobalTensor& tensor, Place place)
      : panel_(panel), tensor_(tensor), place_(place) {}

  // The block at (row, column), as [token, channel] or transposed.
  template <bool kTransposed = false>
  FLA_DEVICE void put(int row, int column, const Accumulator& block) const {
    if (!bypasses_panels<T>(tensor_)) {
      put_block<kTransposed>(panel_, row, column, to_a<T>(block));
    } else {
      store_rows<float>(from_block<kTransposed>(row, column), 0, 0, block);
    }
  }

  // Of a result of an earlier kernel.
  FLA_DEVICE Accumulator get_transposed(int row, int column) const {
    if (!bypasses_panels<T>(tensor_)) return to_accumulator(get_block<true>(panel_, row, column));
    return load_rows<float>(from_block<true>(row, column), 0, 0);
  }

 private:
  template <bool kTransposed>
  FLA_DEVICE GlobalMatrix from_block(int row, int column) const {
    const GlobalMatrix part = place_().in(tensor_).from(16 * row, 16 * column);
    if constexpr (!kTransposed) return part;
    return {part.data, 1, part.row_stride, part.columns, part.rows, DType::kFp32, false};
  }

  TokenPanel<T>& panel_;
  const GlobalTensor& tensor_;
  Place place_;
};

// As store_panels, for panels that ResultPanel::put has filled.
template <class T>
FLA_DEVICE void store_results(const TokenPanel<T>* panels, const GlobalTensor& tensor, const PanelMap& map,
                              const PanelPlace& place, int count = 1) {
  if (!bypasses_panels<T>(tensor)) store_panels(panels, tensor, map, place, count);
}

}  // namespace fla_verify::gpu::chunked
