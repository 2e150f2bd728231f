// Everything that depends on the keys alone: each block's factors, the nodes' transforms, and the keys at the
// edge of every left node that holds them. Carried through all later nodes, they are k_cache.
//
// A thread block is one warpgroup, for one block of one head, or for 64 x 64 elements of a transform.
//
// Rounding to the inputs' type: the copies of W, U and C that the queries use; the keys at their block's
// edge; and each level's copy of them. Between levels the keys stay in fp32, and transforms are Fine.
#include "gpu/path_attn/keys.cuh"
#include "gpu/path_attn/walk.cuh"

namespace fla_verify::gpu::path {
namespace {

FLA_DEVICE uint32_t to_fp16(uint32_t high_pair, uint32_t low_pair) {
  const float2 high = unpack<Bf16>(high_pair), low = unpack<Bf16>(low_pair);
  return pack<Fp16>(high.x + low.x, high.y + low.y);
}

// Writes a Fine sheet in shared memory to the workspace, rounded to T.
template <class T>
FLA_DEVICE void narrow(Sheet<T>& target, const Sheet<Fine<T>>& source) {
  constexpr int kVectors = sizeof(Sheet<T>) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kVectors; first += kWarpgroupSize) {
    const int index = first + group_thread();
    uint4 vector = reinterpret_cast<const uint4*>(&source)[index];  // of a Split sheet's high part
    if constexpr (std::is_same_v<T, Fp16>) {
      const uint4 low = reinterpret_cast<const uint4*>(&source.low)[index];
      vector = {to_fp16(vector.x, low.x), to_fp16(vector.y, low.y), to_fp16(vector.z, low.z),
                to_fp16(vector.w, low.w)};
    }
    reinterpret_cast<uint4*>(&target)[index] = vector;
  }
}

template <class T, int kPanels>
__global__ void __launch_bounds__(kWarpgroupSize, 3) factor_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  const int64_t entry = p.key_entry(at, at.block);
  auto& factors = panel_memory<Factors<T, kPanels>>();
  factors.build(p, at, reinterpret_cast<Square&>(factors.panels[kPanels - 1].u),
                [&] { prefetch_tokens<T>(p.v.tokens(at.tokens(at.block), at.head)); });
  narrow(*p.c_sheets.at<T>(entry), factors.c);
#pragma unroll 1
  for (int i = 0; i < kPanels; ++i) {
    const auto& panel = factors.panels[i];
    Operand<T> values;
    read_panel(values, p.v.tokens(at.tokens(at.block), at.head), i);
    narrow(p.w_sheets.at<T>(entry)[i], panel.w);
    narrow(p.u_sheets.at<T>(entry)[i], panel.u);
    narrow(p.keys.at<T>(entry)[i], panel.k);
    Strip strip;
    assign(strip, panel.k);
    add_product(strip, transpose(factors.c), panel.w);
    write_sheet(p.edge_keys.at<T>(entry)[i], strip);
    write_sheet(p.values.at<T>(entry)[i], values);
    if (at.block == 0) continue;  // nothing passes through the first block
#pragma unroll 1
    for (int j = 0; j < kPanels; ++j) {
      for_each_element(
          [&](int n, int e, int row, int column) { strip[n].x[e] = i == j && row == column ? 1.0F : 0.0F; });
      add_product(strip, transpose(panel.w), factors.panels[j].u);
      write_sheet(p.transforms.at<Fine<T>>(entry)[i * kPanels + j], strip);
    }
  }
}

// P = P_right P_left
template <class F>
__global__ void __launch_bounds__(kWarpgroupSize) join_kernel(const __grid_constant__ Level work) {
  await_earlier_kernels();
  const Problem& p = work.p;
  const TransformPart part(p, 1 << work.level);
  const Place& at = part.at;
  const int middle = at.block + (1 << work.level) / 2;
  if (at.block == 0 || middle >= at.blocks) return;
  const Sheet<F>* left = p.transforms.at<F>(p.node_entry(at, work.level - 1, at.block));
  const Sheet<F>* right = p.transforms.at<F>(p.node_entry(at, work.level - 1, middle));
  Strip product = {};
#pragma unroll 1
  for (int i = 0; i < p.panels; ++i) {
    add_stored_product<false, false>(product, right[part.row * p.panels + i],
                                     left[i * p.panels + part.column]);
  }
  write_sheet(p.transforms.at<F>(p.node_entry(at, work.level, at.block))[part.index], product);
}

template <class T, int kPanels>
__global__ void __launch_bounds__(kWarpgroupSize) carry_keys_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  Strip keys[kPanels];
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel)
    read_sheet(keys[panel], p.edge_keys.at<T>(p.key_entry(at, at.block))[panel]);
#pragma unroll 1
  for (int level = 0; level < p.levels; ++level) {
    const int first = sibling(level, at.block);
    if (first < at.block || first >= at.blocks) continue;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      write_sheet(p.carried_keys.at<T>(p.carried_entry(at, level, at.block))[panel], keys[panel]);
    }
    if (!at.crossed(level, first) && !p.k_cache.present()) return;
    TransformRows<Fine<T>, kPanels> rows{p.transforms.at<Fine<T>>(p.node_entry(at, level, first))};
    pass_through<true, T>(keys, rows);
  }
  if (!p.k_cache.present()) return;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    write_panel<T>(p.k_cache.tokens(at.tokens(at.block), at.head), panel, keys[panel]);
  }
}

}  // namespace

void prepare_keys(const Problem& p, Stream stream) {
  with_tiling(p, [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    constexpr size_t kSheetBytes = sizeof(Sheet<Fine<T>>);
    const size_t factor_bytes = sizeof(Factors<T, kPanels>) - kSheetBytes + sizeof(Square);
    launch(factor_kernel<T, kPanels>, early({p.places(), kWarpgroupSize, factor_bytes}), stream, p);
    for (int level = 1; level < p.levels; ++level) {
      launch(join_kernel<Fine<T>>, TransformPart::grid<Fine<T>>(p, 1 << level), stream, Level{p, level});
    }
    launch(carry_keys_kernel<T, kPanels>, early({p.places(), kWarpgroupSize, kPanels * kSheetBytes}), stream,
           p);
  });
}

}  // namespace fla_verify::gpu::path
