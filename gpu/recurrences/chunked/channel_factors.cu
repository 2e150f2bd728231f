// The factors of channel_scores.cuh, for all chunks side by side.
//
// Ownership: a block is one warpgroup, and takes one chunk of one head, a tile of channels at a time.
//
// Shared memory: 42 kB for the addresses, 50 kB for the probes, 60 kB for both, or 75 with their norms.
//
// Rounding to 16 bits: T and W, and what the tile's way of factoring rounds.
#include "gpu/core/runtime.h"
#include "gpu/device/order.cuh"
#include "gpu/recurrences/chunked/anchored_factors.cuh"
#include "gpu/recurrences/chunked/level_factors.cuh"

namespace fla_verify::gpu::chunked {
namespace {

struct FactorParams {
  TensorMap x, a, gates;
  Problem problem;
  bool holds_two_tiles;  // to find the norms from them
};

template <class T, int kKinds, bool kProbes>
struct FactorShared {
  union {
    GateTile gates;
    ScoreMatrix<T> matrix;
  };
  union {
    LevelOperands<T, kKinds> levels;
    std::conditional_t<kKinds == 2, AnchoredOperands<2>, char> anchored;
  };
  Norms norms;
  ChannelGates gate_parameters;
  float beta[kChunk];
  float largest[kSide];  // of each warp's share of W
  uint64_t loaded;
  alignas(kTileAlignment) OperandTiles<T, kProbes> tiles[2];  // the second only if they are held
};

template <class T, bool kAddresses, bool kProbes>
__global__ void __launch_bounds__(kChunkThreads, kAddresses&& kProbes ? 3 : 4)
    factor_kernel(const __grid_constant__ FactorParams launch) {
  constexpr int kKinds = int{kAddresses} + int{kProbes};
  await_earlier_kernels();
  const Problem& p = launch.problem;
  if (p.fusion.on()) return;
  auto& shared = tile_memory<FactorShared<T, kKinds, kProbes>>();
  const Record record(p);
  if (record.idle()) return;
  const int warp = warp_index();

  OwnLoads loads(shared.loaded);
  const bool holds_two = kKinds == 2 && launch.holds_two_tiles;
  const auto fetch_operands = [&](OperandTiles<T, kProbes>& operands, int tile) {
    loads.load<true>(operands[0], p.x.tensor, launch.x, record.place(tile, p.x.group));
    if constexpr (kProbes) loads.load<true>(operands[1], p.a.tensor, launch.a, record.place(tile, p.a.group));
  };
  fetch_operands(shared.tiles[0], 0);
  if (holds_two) fetch_operands(shared.tiles[1], 1);
  loads.load<true>(shared.gates, p.gates, launch.gates, record.place(0));
  const GlobalMatrix betas = record.of(p.beta);
  const StoredNumber beta(betas.from(thread_index()).data, betas.dtype,
                          kAddresses && betas.contains(thread_index(), 0));
  const ChannelGates::Load gate_parameters(p.gate_rule, record.head);
  const Grouped &k = kProbes ? p.x : p.y, &q = kProbes ? p.a : p.b;
  const bool has_norms = kAddresses && (k.normalized || q.normalized);
  const auto chunk_of = [&](const Grouped& input) {
    return input.normalized ? record.place(0, input.group).in(input.tensor) : GlobalMatrix{};
  };
  if (has_norms && !holds_two) find_norms<T>(shared.norms, {chunk_of(k), chunk_of(q)});
  if (kAddresses && thread_index() < kChunk)
    shared.beta[thread_index()] = activate_beta(p.beta_rule, beta.get(betas.dtype));
  gate_parameters.put(shared.gate_parameters);
  sync_block();
  loads.finish();
  if constexpr (kKinds == 2) {
    if (holds_two) {
      find_norms(shared.norms, shared.tiles, p);
      sync_block();
    }
  }
  if (has_norms && p.norms != nullptr) store_copy(p.norms + record.index, &shared.norms);
  const Norms* norms = kProbes && has_norms ? &shared.norms : nullptr;

  DiagonalScores<kKinds> diagonal{};
  LowerScores<kKinds> lower{};
  Accumulator undecayed{};
#pragma unroll 1
  for (int tile = 0; tile < p.x_tiles; ++tile) {
    Addresses* addresses = p.addresses + (record.index * p.x_tiles + tile);
    Square* decayed = p.decayed + (record.index * p.x_tiles + tile);
    const auto& operands = shared.tiles[holds_two ? tile : 0];
    const TileGates gates = record.gates(p, shared.gate_parameters, tile);
    const auto fetch_next = [&] {
      if (tile + 1 == p.x_tiles) return;
      if (!holds_two) fetch_operands(shared.tiles[0], tile + 1);
      loads.load<true>(shared.gates, p.gates, launch.gates, record.place(tile + 1));
    };
    if (tile > 0) loads.finish();
    if constexpr (kProbes) add_undecayed(undecayed, operands);
    constexpr bool kMayAnchor = kKinds == 2 && !kNeedsScaling<T>;
    if constexpr (kMayAnchor) {
      Fragment g;
      gates.read_log2_decays(g, shared.gates);
      if (const AnchoredDecays decays(g); !sync_block_any(!decays.fit())) {
        shared.anchored.template put<false>(operands, decays, norms, addresses, decayed);
        sync_block();
        fetch_next();
        diagonal += shared.anchored.diagonal_scores();
        lower += shared.anchored.lower_scores();
        continue;
      }
      gates.leave(g, shared.gates, [] { sync_block(); });
    }
    const auto read_decays = [&](Channel& g, int channel) {
      kMayAnchor ? gates.read_left(g, shared.gates, channel) : gates.read_decays(g, shared.gates, channel);
    };
    DiagonalScores<kKinds> own_diagonal;
    LowerScores<kKinds> own_lower;
    score_by_levels<kAddresses, kProbes>(
        own_diagonal, own_lower, shared.levels, operands, read_decays, norms, addresses, decayed,
        [] { sync_block(); }, fetch_next);
    diagonal += own_diagonal;
    lower += own_lower;
  }

  if constexpr (kProbes) {
    const Accumulator own = diagonal.weights(undecayed, norms);
    const float scale_factor =
        choose_weight_scale_factor<T>(fmaxf(lane_largest(own), lower.largest_weight()), shared.largest);
    if (kNeedsScaling<T> && thread_index() == 0) p.x_weight_scale_factors[record.index] = scale_factor;
    p.x_weights[record.index].at(warp, warp).put(to_a<T>(own * inverse(scale_factor)));
    lower.template store_weights<T>(p.x_weights[record.index], inverse(scale_factor));
  }
  if (kAddresses && p.corrects) {
    diagonal.store_gram(shared.matrix, shared.beta);
    lower.store_gram(shared.matrix, shared.beta);
    solve(p.solvers[record.index], shared.matrix, shared.beta);
  }
  wait_stores();
}

template <bool kAddresses, bool kProbes>
void launch_factors(const Problem& p, Stream stream) {
  constexpr size_t kBytes = sizeof(FactorShared<Bf16, int{kAddresses} + int{kProbes}, kProbes>);
  const bool holds_two = kAddresses && kProbes && p.x_tiles == 2 && (p.x.normalized || p.a.normalized);
  launch(p.is_bf16() ? factor_kernel<Bf16, kAddresses, kProbes> : factor_kernel<Fp16, kAddresses, kProbes>,
         early({p.records(), kChunkThreads, kBytes - (holds_two ? 0 : sizeof(OperandTiles<Bf16, kProbes>))}),
         stream,
         {map_tensor(p.x.tensor, p.sequences), map_tensor(p.a.tensor, p.sequences),
          map_tensor(p.gates, p.sequences), p, holds_two});
}

}  // namespace

void factor_addresses(const Problem& problem, Stream stream) { launch_factors<true, false>(problem, stream); }
void factor_probes(const Problem& problem, Stream stream) { launch_factors<false, true>(problem, stream); }
void factor_by_channel(const Problem& problem, Stream stream) { launch_factors<true, true>(problem, stream); }

}  // namespace fla_verify::gpu::chunked
