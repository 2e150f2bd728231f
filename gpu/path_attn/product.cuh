// device/product.cuh for every type, in the notation of matrices:  add_product(c, a, transpose(b))  does  c
// += a b^T.
//
// The left factor is an operand or a tile, and the right one a tile. 16-bit types use the tensor cores,
// Split three times over. fp32 uses plain fp32 arithmetic, so one kernel serves every type.
#pragma once

#include <concepts>

#include "gpu/path_attn/square_tile.cuh"

namespace fla_verify::gpu::path_attention {

template <class T, bool kTransposed>
struct Factor {
  const SquareTile<T>& square;
};

template <class T>
FLA_DEVICE Factor<T, true> transpose(const SquareTile<T>& square) {
  return {square};
}

template <class T>
FLA_DEVICE Factor<T, false> as_factor(const SquareTile<T>& square) {
  return {square};
}

template <class T, bool kTransposed>
FLA_DEVICE Factor<T, kTransposed> as_factor(Factor<T, kTransposed> factor) {
  return factor;
}

template <class T>
FLA_DEVICE const Operand<T>& as_factor(const Operand<T>& operand) {
  return operand;  // NOLINT(bugprone-return-const-ref-from-parameter): temporaries are refused below
}

template <class T>
void as_factor(Operand<T>&& temporary) = delete;

template <class T>
FLA_DEVICE void pin(Operand<T>& operand) {
  if constexpr (std::is_same_v<T, Split>) {
    pin(operand.high);
    pin(operand.low);
  } else {
    pin(operand.blocks);
  }
}

// Only registers need pinning.
template <class T>
FLA_DEVICE void pin(const SquareTile<T>& /*square*/) {}

template <class T, bool kTransposed>
FLA_DEVICE void pin(Factor<T, kTransposed> /*factor*/) {}

// As device/product.cuh's.
template <Over kOver, class T>
FLA_DEVICE OperandA<T> slice(const SquareTile<InPlace<T>>& square, int k, int n) {
  const int row = 16 * (kOver == Over::kRows ? k : n), column = 16 * (kOver == Over::kRows ? n : k);
  OperandA<T> block;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    block.r[i] =
        as_vector<uint32_t>(square.at(row + Accumulator::row(2 * i), column + Accumulator::column(2 * i)));
  return kOver == Over::kRows ? transposed(block) : block;
}

// The type of a tile that is known by its descriptor for wgmma.
template <class T>
struct Described : T {};

template <class T>
struct SquareTile<Described<T>> {
  int low_word;  // the other is the same for all tiles

  FLA_DEVICE SquareTile operator+(int tiles) const { return {low_word + tiles * kBlock * kTileWidth / 8}; }
  FLA_DEVICE SquareTile operator[](int tile) const { return *this + tile; }
};

#ifdef FLA_WGMMA
template <Over kOver, class T>
FLA_DEVICE uint64_t slice(const SquareTile<Described<T>>& square, int k, int n) {
  const uint64_t high_word = descriptor_of(tile_memory<SquareTile<T>>(), 0, 0) >> 32;
  const int blocks = kOver == Over::kRows ? k * kTileWidth + n : n * kTileWidth + k;
  return static_cast<uint32_t>(square.low_word + 2 * blocks) | high_word << 32;
}
#endif

// Stands for a pointer to neighbouring tiles in shared memory. All their descriptors then follow from one by
// an addition, where from a pointer each takes three more steps, which hold up the products.
template <class T>
FLA_DEVICE auto describe(const SquareTile<T>* tiles) {
#ifdef FLA_WGMMA
  if constexpr (sizeof(T) == 2) {
    return SquareTile<Described<T>>{pinned(static_cast<int>(descriptor_of(*tiles, 0, 0)))};
  } else
#endif
    return tiles;
}

namespace detail {

FLA_DEVICE float left_element(const Operand<float>& a, int half, int k) {
  return shuffle(a.blocks[k / 16].x[k % 2 + 2 * half + (k & 8) / 2], (lane_index() & ~3) + k % 8 / 2);
}

template <bool kTransposed>
FLA_DEVICE float left_element(Factor<float, kTransposed> a, int half, int k) {
  return *(kTransposed ? a.square.at(k, fragment_row(half)) : a.square.at(fragment_row(half), k));
}

template <class Left, bool kTransposed>
FLA_OUTLINED void multiply(Fragment& c, const Left& a, Factor<float, kTransposed> b, bool add) {
  Fragment sum = {};
#pragma unroll 1
  for (int k = 0; k < kBlock; ++k) {
    const float left[2] = {left_element(a, 0, k), left_element(a, 1, k)};
    for_each_element([&](int n, int i, int, int column) {
      sum[n].x[i] += left[row_half(i)] * *(kTransposed ? b.square.at(column, k) : b.square.at(k, column));
    });
  }
  for_each_element([&](int n, int i, int, int) { c[n].x[i] = add ? c[n].x[i] + sum[n].x[i] : sum[n].x[i]; });
}

// Which index a right factor sums over.
constexpr Over over(bool transposed) { return transposed ? Over::kColumns : Over::kRows; }

template <class T, std::derived_from<T> Right, bool kTransposed>
  requires(sizeof(T) == 2)
FLA_DEVICE void multiply(Fragment& c, const Operand<T>& a, Factor<Right, kTransposed> b, bool add) {
  gpu::start_product<over(kTransposed)>(c, a.blocks, b.square, add);
}

template <class T, std::derived_from<T> Right, bool kLeftTransposed, bool kTransposed>
  requires(sizeof(T) == 2)
FLA_DEVICE void multiply(Fragment& c, Factor<T, kLeftTransposed> a, Factor<Right, kTransposed> b, bool add) {
  gpu::start_product<T, over(!kLeftTransposed), over(kTransposed)>(c, a.square, b.square, add);
}

FLA_DEVICE const Operand<Bf16>& part(const Operand<Split>& a, bool high) { return high ? a.high : a.low; }

template <bool kTransposed>
FLA_DEVICE Factor<Bf16, kTransposed> part(Factor<Split, kTransposed> a, bool high) {
  return {high ? a.square.high : a.square.low};
}

// A plain bf16 factor has no remainder.
template <class Left, bool kTransposed>
FLA_DEVICE void multiply(Fragment& c, const Left& a, Factor<Split, kTransposed> b, bool add) {
  if constexpr (requires { part(a, true); }) {
    multiply(c, part(a, false), part(b, true), add);
    multiply(c, part(a, true), part(b, false), true);
    multiply(c, part(a, true), part(b, true), true);
  } else {
    multiply(c, a, part(b, false), add);
    multiply(c, a, part(b, true), true);
  }
}

template <bool kLeftTransposed, bool kTransposed>
FLA_DEVICE void multiply(Fragment& c, Factor<Split, kLeftTransposed> a, Factor<Bf16, kTransposed> b,
                         bool add) {
  multiply(c, part(a, false), b, add);
  multiply(c, part(a, true), b, true);
}

}  // namespace detail

// Starts c = a b or c += a b, between Products::begin and Products::commit.
template <class Left, class Right>
FLA_DEVICE void start_product(Fragment& c, const Left& a, const Right& b, bool add = true) {
  detail::multiply(c, as_factor(a), as_factor(b), add);
}

// Starts c = a b^T over a head's tiles. Each is an array, or indexed as one.
template <int kTiles, class Left, class Right>
FLA_DEVICE void start_head_dots(Fragment& c, const Left& a, const Right& b) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) start_product(c, a[tile], transpose(b[tile]), tile > 0);
}

// Starts c += a b for each of a head's tiles.
template <int kTiles, class T, class Right>
FLA_DEVICE void start_head_mix(Fragment (&c)[kTiles], const Operand<T>& a, const Right& b) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) start_product(c[tile], a, b[tile]);
}

// The ordering that warpgroup.cuh describes. fp32 products are done when they return, and need none.
template <class T>
struct Products {
  static constexpr bool kAsynchronous = !std::is_same_v<T, float>;

  template <class... Registers>
  static FLA_DEVICE void begin(Registers&... registers) {
    if constexpr (kAsynchronous) begin_products(registers...);
  }

  static FLA_DEVICE void commit() {
    if constexpr (kAsynchronous) commit_products();
  }

  template <int kPending = 0, class... Registers>
  static FLA_DEVICE void wait(Registers&... registers) {
    if constexpr (kAsynchronous) wait_products<kPending>(registers...);
  }

  template <class... Registers>
  static FLA_DEVICE void finish(Registers&... registers) {
    commit();
    wait(registers...);
  }
};

template <class Left, class T, bool kTransposed>
FLA_DEVICE void add_product(Fragment& c, Left&& a, Factor<T, kTransposed> b) {
  Products<T>::begin(c, a);
  start_product(c, a, b);
  Products<T>::finish(c, a);
}

template <class Left, class T>
FLA_DEVICE void add_product(Fragment& c, Left&& a, const SquareTile<T>& b) {
  add_product(c, a, as_factor(b));
}

}  // namespace fla_verify::gpu::path_attention
