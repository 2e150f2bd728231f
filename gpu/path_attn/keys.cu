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

template <class T, class From>
FLA_DEVICE void narrow(Sheet<T>& target, const Sheet<From>& source) {
  Strip strip;
  assign(strip, source);
  write_sheet(target, strip);
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupSize) factor_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  const int64_t entry = p.key_entry(at, at.block);
  auto& factors = panel_memory<Factors<T>>();
  factors.build(p, at);
  narrow(*p.c_sheets.at<T>(entry), factors.c);
#pragma unroll 1
  for (int i = 0; i < p.panels; ++i) {
    const auto& panel = factors.panel(i);
    Operand<T> values;
    read_panel(values, p.v.tokens(at.tokens(at.block), at.head), i);
    narrow(p.w_sheets.at<T>(entry)[i], panel.w);
    narrow(p.u_sheets.at<T>(entry)[i], panel.u);
    Strip strip;
    assign(strip, panel.k);
    write_sheet(p.keys.at<T>(entry)[i], strip);
    add_product(strip, transpose(factors.c), panel.w);
    write_sheet(p.edge_keys.at<T>(entry)[i], strip);
    write_sheet(p.values.at<T>(entry)[i], values);
    if (at.block == 0) continue;  // nothing passes through the first block
#pragma unroll 1
    for (int j = 0; j < p.panels; ++j) {
      for_each_element(
          [&](int n, int e, int row, int column) { strip[n].x[e] = i == j && row == column ? 1.0F : 0.0F; });
      add_product(strip, transpose(panel.w), factors.panel(j).u);
      write_sheet(p.transforms.at<Fine<T>>(entry)[i * p.panels + j], strip);
    }
  }
}

// P = P_right P_left
template <class F>
__global__ void __launch_bounds__(kWarpgroupSize) join_kernel(const __grid_constant__ Walk walk) {
  await_earlier_kernels();
  const Problem& p = walk.p;
  const TransformPart part(p, 1 << walk.level);
  const Place& at = part.at;
  const int middle = at.block + (1 << walk.level) / 2;
  if (at.block == 0 || middle >= at.blocks) return;
  const Sheet<F>* left = p.transforms.at<F>(p.node_entry(at, walk.level - 1, at.block));
  const Sheet<F>* right = p.transforms.at<F>(p.node_entry(at, walk.level - 1, middle));
  Strip product = {};
#pragma unroll 1
  for (int i = 0; i < p.panels; ++i) {
    add_stored_product<false, false>(product, right[part.row * p.panels + i],
                                     left[i * p.panels + part.column]);
  }
  write_sheet(p.transforms.at<F>(p.node_entry(at, walk.level, at.block))[part.index], product);
}

// Gives pass_through the rows of one transform.
template <class F, int kPanels>
struct TransformRows {
  struct Rows {
    Sheet<F> transform[kPanels];
  };

  const Sheet<F>* next;

  FLA_DEVICE const Rows& acquire() {
    start_copy(panel_memory<Rows>().transform, next, kPanels);
    next += kPanels;
    share_sheets();
    return panel_memory<Rows>();
  }

  static FLA_DEVICE void release() { sync_block(); }
};

template <class T, int kPanels>
__global__ void __launch_bounds__(kWarpgroupSize) carry_keys_kernel(const __grid_constant__ Problem p) {
  await_earlier_kernels();
  const Place at = p.place(block_index());
  if (at.idle()) return;
  Strip keys[kPanels];
  assign_panels(keys, p.edge_keys.at<T>(p.key_entry(at, at.block)));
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
    launch(factor_kernel<T>, early({p.places(), kWarpgroupSize, Factors<T>::bytes(kPanels)}), stream, p);
    for (int level = 1; level < p.levels; ++level) {
      launch(join_kernel<Fine<T>>, TransformPart::grid<Fine<T>>(p, 1 << level), stream, Walk{p, level, 0});
    }
    launch(carry_keys_kernel<T, kPanels>, early({p.places(), kWarpgroupSize, kPanels * kSheetBytes}), stream,
           p);
  });
}

}  // namespace fla_verify::gpu::path
