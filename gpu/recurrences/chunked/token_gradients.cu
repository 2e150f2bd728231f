// All the gradients of one chunk whose head has one gate for each token, from the traces of both scans. The
// formulas are those of gradients.cu and readout.cuh. With decays that are single numbers they become plain
// products, given L_ij = exp(G_i - G_j):
//
//   P = scale lower(B U^T L)            N = strict_lower(D U^T L)            elementwise in L
//   O = scale exp(G) B M + P X          R = exp(G) D M + N X                 F = exp(G_last - G) U dM
//   E = F + P^T A - (beta N)^T X
//
//   dg_t = sum_{i >= t} (A . O - X . (beta R + E - F))_i + sum_{j < t} (X . F)_j + exp(G_last) sum(M dM)
//
// In the first sum each pair of tokens from t on comes twice, and cancels. To keep dg's digits, both copies
// come from one rounding of P or N, and a token's pair with itself, which no gate weakens, is left out.
//
// Ownership
//   Block:    every so-manyth group of records. For each it takes 128 channels of X in a pass, within a pass
//             every head of the group, and within a head 64 channels of Y in a stage.
//   Producer: a warpgroup that fills one pipeline with X and A, and one with the rest. It stores results.
//   Consumer: a warpgroup with 64 channels of X, of which each warp has 16 tokens. It sums O and dx over the
//             group in fp32. It also makes half the columns of P and N, and dy of every other stage.
//
// Shared memory: 220 kB. A smaller GPU gets 99 kB: pipelines of one stage, in which P and N replace U, D and
// M.
//
// Rounding to 16 bits: P without its diagonal and N, which share a scale factor; and the results (but see
// epilogue.cuh).
#include <algorithm>

#include "gpu/core/runtime.h"
#include "gpu/recurrences/chunked/epilogue.cuh"
#include "gpu/recurrences/chunked/problem.cuh"
#include "gpu/recurrences/chunked/products.cuh"
#include "gpu/recurrences/chunked/roles.cuh"
#include "gpu/triangular/inverse.cuh"

namespace fla_verify::gpu::chunked {
namespace {

constexpr int kConsumers = kMostConsumers;
constexpr int kStages = 2;
constexpr int kHalf = kSide / kConsumers;  // blocks of columns of P and N for each consumer

struct GradientParams {
  TensorMap x, a, b, y, o, dx, dy;
  Problem problem;
  int groups, stages;
};

template <class T>
struct AddressStage {
  TokenTile<T> x[kConsumers], a[kConsumers];  // become dx and O
};

template <class T>
struct ContentStage {
  TokenTile<T> b[1], y[1];  // y becomes dy
  Square u, d, memory[kConsumers], dmemory[kConsumers];
  alignas(kTileAlignment) TokenGates head;
};

// What a content stage holds. The producer says so, which spares the consumers the arithmetic and the
// registers.
struct Label {
  TileCoord place;
  bool first_pass;
  int64_t record;
};

// beta = power mantissa. N is rounded with the mantissa in it, so that beta N follows without rounding.
struct SplitBeta {
  static constexpr uint32_t kFraction = 0x007fffffU;
  float beta;

  FLA_DEVICE float power() const { return __uint_as_float(__float_as_uint(beta) & ~kFraction); }
  FLA_DEVICE float mantissa() const {
    return __uint_as_float((__float_as_uint(beta) & kFraction) | 0x3f800000U);
  }
};

// What the consumers exchange about one head.
struct Weights {
  Square p, n, erasing;                                                      // the last is -beta N
  float diagonal[kChunk];                                                    // P's
  float later_terms[kConsumers][kChunk], earlier_terms[kConsumers][kChunk];  // of dg's two sums
  float dbeta[kConsumers][kChunk];
  float along[2][kConsumers][kChunk];  // X . dx and A . O, for the norms
};

// The two pipelines' stages follow it, and then the weights if there is room.
struct GradientShared {
  TraceScaling forward[kStages], reverse[kStages];                 // of each stage
  float carried[kConsumers * kSide], largest[kConsumers * kSide];  // of each warp
  PipelineBarriers barriers[2];
  Norms norms[kStages];  // of each address stage
  TileCoord address_places[kStages];
  Label labels[kStages], heads[kConsumers * kSide];  // of each stage, and of each warp's last
};

constexpr size_t kFixedBytes = round_up(sizeof(GradientShared), kTileAlignment);
constexpr size_t kStageBytes = sizeof(AddressStage<Bf16>) + sizeof(ContentStage<Bf16>);
constexpr size_t kRoomyBytes = kFixedBytes + kStages * kStageBytes + sizeof(Weights),
                 kTightBytes = kFixedBytes + kStageBytes;
static_assert(sizeof(ContentStage<Bf16>) % kTileAlignment == 0 && kTightBytes <= size_t{99} << 10);

// Calls visit(group, first x tile) for each of the block's passes.
template <class Visit>
FLA_DEVICE void for_each_pass(const GradientParams& launch, Visit visit) {
#pragma unroll 1
  for (int64_t number = block_index(); number < launch.groups; number += gridDim.x) {
    const RecordGroup group(launch.problem, static_cast<int>(number));
    if (launch.problem.sequences.packed() && group.idle()) continue;
#pragma unroll 1
    for (int tile = 0; tile < launch.problem.x_tiles; tile += kConsumers) visit(group, tile);
  }
}

// The producer's two pipelines. It writes out what the consumers have left in a stage before it fills it
// again.
template <class T, bool kCorrects>
struct Producer {
  const GradientParams& launch;
  GradientShared& shared;
  Pipeline<AddressStage<T>>& addresses;
  Pipeline<ContentStage<T>>& contents;

  // X and A are needed only at the end of a head, so they follow the first head's stages.
  FLA_DEVICE void run() const {
    const Problem& p = launch.problem;
    for_each_pass(launch, [&](const RecordGroup& group, int first_tile) {
#pragma unroll 1
      for (int member = 0; member < p.x.group; ++member) {
#pragma unroll 1
        for (int n = 0; n < p.y_tiles; ++n)
          load_contents(group.record(p, member), first_tile, {group.tokens, group.head(p, member), n});
        if (member == 0) load_addresses(group.record(p, 0), {group.tokens, group.x_head, first_tile});
      }
    });
#pragma unroll 1
    for (int stage = 0; stage < launch.stages; ++stage) {
      acquire_contents();
      finish_stores();
      contents.producer_skip();
      acquire_addresses();
      addresses.producer_skip();
    }
  }

  FLA_DEVICE ContentStage<T>& acquire_contents() const {
    ContentStage<T>& stage = contents.producer_acquire();
    const Label& label = shared.labels[contents.index()];
    if (contents.is_used() && label.first_pass)
      store_tiles(stage.y, launch.problem.dy, launch.dy, label.place, 1);
    return stage;
  }

  FLA_DEVICE void load_contents(int64_t record, int first_tile, const TileCoord& place) const {
    const Problem& p = launch.problem;
    ContentStage<T>& stage = acquire_contents();
    const Loads loads(contents.full_barrier());
    const int64_t tokens = record * p.y_tiles + place.tile;
    loads.copy(&stage.u, p.forward.tokens + tokens);
    if (kCorrects || first_tile == 0) loads.copy(&stage.d, p.reverse.tokens + tokens);
#pragma unroll 1
    for (int n = 0; n < min(int{kConsumers}, p.x_tiles - first_tile); ++n) {
      const int64_t memory = (record * p.x_tiles + first_tile + n) * p.y_tiles + place.tile;
      loads.copy(stage.memory + n, p.forward.memories + memory);
      loads.copy(stage.dmemory + n, p.reverse.memories + memory);
    }
    loads.copy(&stage.head, p.token_gates + record);
    if constexpr (kNeedsScaling<T>) {
      loads.copy(shared.forward + contents.index(), p.forward.scaling_of(record, p.y_tiles));
      loads.copy(shared.reverse + contents.index(), p.reverse.scaling_of(record, p.y_tiles));
    }
    loads.load(stage.b, p.b.tensor, launch.b, place);
    finish_stores();
    if (kCorrects && first_tile == 0) loads.load(stage.y, p.y.tensor, launch.y, place);
    if (thread_in_group() == 0) shared.labels[contents.index()] = {place, first_tile == 0, record};
    contents.producer_commit();
  }

  FLA_DEVICE AddressStage<T>& acquire_addresses() const {
    const Problem& p = launch.problem;
    AddressStage<T>& stage = addresses.producer_acquire();
    if (addresses.is_used()) {
      const TileCoord place = shared.address_places[addresses.index()];
      const int count = min(int{kConsumers}, p.x_tiles - place.tile);
      store_results(stage.x, p.dx, launch.dx, place, count);
      store_results(stage.a, p.along_y, launch.o, place, count);
      finish_stores();
    }
    return stage;
  }

  FLA_DEVICE void load_addresses(int64_t record, const TileCoord& place) const {
    AddressStage<T>& stage = acquire_addresses();
    const Loads loads(addresses.full_barrier());
    loads.load(stage.x, launch.problem.x.tensor, launch.x, place);
    loads.load(stage.a, launch.problem.a.tensor, launch.a, place);
    if (launch.problem.norms != nullptr)
      loads.copy(shared.norms + addresses.index(), launch.problem.norms + record);
    if (thread_in_group() == 0) shared.address_places[addresses.index()] = place;
    addresses.producer_commit();
  }
};

// One consumer's work on one head.
template <class T, bool kCorrects>
class HeadGradients {
 public:
  FLA_DEVICE HeadGradients(GradientShared& shared, const Problem& p, int first_tile, int consumer)
      : shared_(shared), p_(p), first_tile_(first_tile), consumer_(consumer) {}

  // Sums over one tile of Y.
  FLA_DEVICE void add(ContentStage<T>& stage, int index, int y_tile) {
    constexpr Over kRows = Over::kRows, kColumns = Over::kColumns;
    const int own = has_channels() ? consumer_ : 0, first = kHalf * consumer_;
    begin_products(o_, r_, e_, p_half_, n_half_);
    start_product<T, kColumns, kRows>(o_, stage.b[0], stage.memory[own], true);
    start_product<T, kRows, kRows>(e_, stage.u, stage.dmemory[own], true);
    if constexpr (kCorrects) start_product<T, kRows, kRows>(r_, stage.d, stage.memory[own], true);
    start_product<T, kColumns, kRows>(p_half_, stage.b[0], stage.u, true, first);
    if constexpr (kCorrects) start_product<T, kRows, kRows>(n_half_, stage.d, stage.u, true, first);
    commit_products();
    add_carried(stage.memory[own], stage.dmemory[own]);
    if (first_tile_ == 0 && y_tile % kConsumers == consumer_)
      make_dy(stage, scale_factors(shared_.reverse[index]).tokens);
    wait_products(o_, r_, e_, p_half_, n_half_);
  }

  // Applies the decays, and leaves P, N and -beta N in shared memory. `index` is the last stage's.
  FLA_DEVICE void weigh(Weights& weights, const TokenGates& head, int index) {
    if (lane_index() == 0) shared_.heads[warp_index()] = shared_.labels[index];
    const TraceScaling forward = scale_factors(shared_.forward[index]),
                       reverse = scale_factors(shared_.reverse[index]);
    float from_start[2], to_end[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      beta_[half] = {head.beta[token(half)]};
      from_start[half] = head.gates.decay_through(token(half)) * forward.memory;
      to_end[half] = head.gates.decay(kChunk - 1, token(half)) * (forward.tokens * reverse.memory);
    }
    carried_ *= head.gates.decay_through(kChunk - 1) * (forward.memory * reverse.memory);
    const int input = consumer_ == 0 ? thread_in_group() / kChunk : int{TokenSlopes::kBeta};
    slope_ = p_.token_slopes[shared_.labels[index].record].of[input][thread_in_group() % kChunk];
    const Accumulator of_d = by_row(beta_[0].mantissa(), beta_[1].mantissa()) * reverse.tokens;
#pragma unroll
    for (int j = 0; j < kHalf; ++j) {
      const int column = kHalf * consumer_ + j;
      const Accumulator decay = head.decays(warp_in_group(), column) * forward.tokens;
      p_half_[j] = p_half_[j] * decay * p_.scale;
      n_half_[j] = n_half_[j] * decay * of_d;
      if (column != warp_in_group()) continue;
      float diagonal[2] = {};
      add_diagonal(diagonal, p_half_[j]);
      if (Accumulator::row(0) / 2 == lane_index() % 4) {
        weights.diagonal[token(0)] = diagonal[0];
        weights.diagonal[token(1)] = diagonal[1];
      }
      keep_strictly_lower(p_half_[j]);
      keep_strictly_lower(n_half_[j]);
    }
    if constexpr (kNeedsScaling<T>) scale_factor_ = find_scale_factor();
    const float up = inverse(scale_factor_);
#pragma unroll
    for (int j = 0; j < kHalf; ++j) {
      const int row = warp_in_group(), column = kHalf * consumer_ + j;
      weights.p.at(row, column).put(to_a<T>(p_half_[j] * up));
      if constexpr (kCorrects) {
        weights.n.at(row, column).put(to_a<T>(n_half_[j] * up));
        weights.erasing.at(row, column).put(to_a<T>(n_half_[j] * (minus_power() * up)));
      }
    }
    scale_rows(o_, {from_start[0] * p_.scale * up, from_start[1] * p_.scale * up});
    scale_rows(r_, {from_start[0] * of_d.x[0] * up, from_start[1] * of_d.x[2] * up});
    scale_rows(e_, {to_end[0] * up, to_end[1] * up});
    // For the weights. It also keeps the stage's release from overtaking the loads of beta_ and the label.
    publish_tiles();
  }

  // Adds this head's O and dx to the group's, and writes dg and dbeta.
  FLA_DEVICE void finish(Weights& weights, const TokenTile<T>& x, const TokenTile<T>& a, Fragment& all_o,
                         Fragment& all_dx) {
    constexpr Over kRows = Over::kRows, kColumns = Over::kColumns;
    const auto own = [](const TokenTile<T>& tile, int c) {
      return to_accumulator(get_block(tile, warp_in_group(), c));
    };
    float written[2] = {}, terms[2] = {}, read[2] = {}, as_address[2] = {};
#pragma unroll
    for (int c = 0; c < kSide; ++c) add_dots(written, own(x, c), e_[c]);
    sync_consumers();
    begin_products(o_, r_, e_);
    start_product<T, kColumns, kRows>(o_, weights.p, x, true);
    commit_products();
    start_product<T, kRows, kRows>(e_, weights.p, a, true);
    if constexpr (kCorrects) {
      start_product<T, kRows, kRows>(e_, weights.erasing, x, true);
      start_product<T, kColumns, kRows>(r_, weights.n, x, true);
    }
    commit_products();
    const Accumulator scale_factor = by_row(scale_factor_, scale_factor_),
                      diagonal = by_row(weights.diagonal[token(0)], weights.diagonal[token(1)]);
    wait_products<1>(o_);
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const Accumulator probe = own(a, c);
      add_dots(terms, probe, o_[c]);
      add_product(all_o[c], o_[c], scale_factor);
      add_product(all_dx[c], probe, diagonal);
    }
    wait_products(r_, e_);
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const Accumulator address = own(x, c);
      add_dots(as_address, address, e_[c]);
      add_product(all_o[c], address, diagonal);
      add_product(all_dx[c], e_[c], scale_factor);
      if constexpr (kCorrects) {
        add_dots(read, address, r_[c]);
        add_product(all_dx[c], r_[c], minus_power() * scale_factor_);
      }
    }

    // A consumer with no channels has zeros for X and A, so only `carried_` needs leaving out.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float later =
          warp_sum<4>(terms[half] - beta_[half].power() * read[half] - (as_address[half] - written[half]));
      const float earlier = warp_sum<4>(written[half]);
      const float dbeta =
          warp_sum<4>(dbeta_[half] - read[half] * scale_factor_ * fast_reciprocal(beta_[half].mantissa()));
      if (lane_index() % 4 != 0) continue;
      weights.later_terms[consumer_][token(half)] = later * scale_factor_;
      weights.earlier_terms[consumer_][token(half)] = earlier * scale_factor_;
      weights.dbeta[consumer_][token(half)] = dbeta;
    }
    const float carried = warp_sum(has_channels() ? carried_ : 0.0F);
    if (lane_index() == 0) shared_.carried[warp_index()] = carried;
    sync_consumers();
    if (thread_in_group() < kChunk || (consumer_ == 0 && p_.gate_rule.raw())) write_token_gradient(weights);
    sync_warp();
  }

 private:
  static FLA_DEVICE int token(int half) {
    return 16 * warp_in_group() + thread_in_group() % kWarpSize / 4 + 8 * half;
  }
  FLA_DEVICE bool has_channels() const { return first_tile_ + consumer_ < p_.x_tiles; }
  static FLA_DEVICE TraceScaling scale_factors(const TraceScaling& stored) {
    return kNeedsScaling<T> ? stored : TraceScaling{};
  }
  FLA_DEVICE Accumulator minus_power() const { return by_row(-beta_[0].power(), -beta_[1].power()); }

  // The sum of M dM, elementwise.
  FLA_DEVICE void add_carried(const Square& memory, const Square& dmemory) {
    const int warp = warp_in_group();
    Accumulator product{};
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      mma(product, memory.at(warp, c).a_transposed<T>(), dmemory.at(warp, c).b_transposed<T>());
    float sums[2] = {};
    add_diagonal(sums, product);
    carried_ += sums[0] + sums[1];
  }

  // Replaces Y by dy, and adds D . Y to dbeta.
  FLA_DEVICE void make_dy(ContentStage<T>& stage, float scale_factor) {
    const int warp = warp_in_group();
    const Accumulator beta = by_row(stage.head.beta[token(0)], stage.head.beta[token(1)]) * scale_factor;
    Accumulator product{};
#pragma unroll
    for (int c = 0; c < kSide; ++c) {
      const OperandA<T> d = stage.d.at(c, warp).template a_transposed<T>();
      if constexpr (kCorrects) mma(product, d, to_b(get_block(stage.y[0], warp, c)));
      put_block(stage.y[0], warp, c, kCorrects || kNeedsScaling<T> ? to_a<T>(to_accumulator(d) * beta) : d);
    }
    add_diagonal(dbeta_, product * scale_factor);
  }

  // One scale factor for all three matrices, since their products share sums.
  FLA_DEVICE float find_scale_factor() {
    float largest = lane_largest(p_half_);
#pragma unroll
    for (int half = 0; kCorrects && half < 2; ++half)
      largest = fmaxf(largest, lane_largest(n_half_, half) * fmaxf(1.0F, fabsf(beta_[half].power())));
    return scale_factor_for(block_largest(largest, shared_.largest, [] { sync_consumers(); }),
                            kLeastScaleFactor);
  }

  // The first consumer's thread t writes dg of token t, and the second's dbeta. For a raw gate, the first's
  // other 64 threads find the same sums, for A_log.
  FLA_DEVICE void write_token_gradient(const Weights& weights) const {
    const int t = thread_in_group() % kChunk,
              input = consumer_ == 0 ? thread_in_group() / kChunk : int{TokenSlopes::kBeta};
    const Label& label = shared_.heads[warp_index()];
    const auto of_both = [](const float (&terms)[kConsumers][kChunk], int i) {
      return i < 0 ? 0.0F : terms[0][i] + terms[1][i];
    };
    float sum = of_both(weights.dbeta, t);
    if (consumer_ == 0) {
      const int lane = lane_index(), last = kWarpSize - 1;
      const float beyond = t < kWarpSize ? of_both(weights.later_terms, t + kWarpSize)
                                         : of_both(weights.earlier_terms, t - 1 - kWarpSize);
      sum = shuffle(warp_prefix_sum(of_both(weights.later_terms, t ^ last)), lane ^ last) +
            warp_prefix_sum(of_both(weights.earlier_terms, t - 1)) +
            warp_sum(beyond + (lane < kConsumers * kSide ? shared_.carried[lane] : 0.0F));
    }
    if (p_.x_tiles > kConsumers) {
      float& partial = p_.token_partials[label.record].of[input][t];
      if (first_tile_ == 0) {
        partial = sum;
        return;
      }
      sum += partial;
    }
    const float gradient = slope_ == 0.0F ? 0.0F : sum * slope_;
    if (input != TokenSlopes::kLogRate)
      (consumer_ == 0 ? p_.dgates : p_.dbeta)
          .tokens(label.place.tokens, label.place.head)
          .store(t, 0, gradient);
    if (consumer_ != 0 || !p_.gate_rule.raw()) return;
    // Each half of a chunk is a span of sum_gate_partials.
    float2& partials = p_.gate_partials[2 * label.record - label.place.head + t / kWarpSize * p_.heads];
    const float total = warp_sum(gradient);
    if (lane_index() == 0) (input == TokenSlopes::kGate ? partials.x : partials.y) = total;
  }

  GradientShared& shared_;
  const Problem& p_;
  int first_tile_, consumer_;
  Fragment o_ = {}, r_ = {}, e_ = {};
  Accumulator p_half_[kHalf] = {}, n_half_[kHalf] = {};
  float dbeta_[2] = {};
  SplitBeta beta_[2] = {};
  float carried_ = 0.0F;       // the lane's share of the sum of M dM
  float slope_ = 0.0F;         // of write_token_gradient
  float scale_factor_ = 1.0F;  // of the weights, and of the sums once they are weighed
};

// Into the consumer's tile, which every warp's products have finished with.
FLA_DEVICE void put_result(const auto& tile, const Fragment& result) {
#pragma unroll
  for (int c = 0; c < kSide; ++c) tile.put(warp_in_group(), c, result[c]);
}

// With y = r x the normalized row, dx = r (dy - (dy . y) y). Each consumer has half of the dot products.
template <class T>
struct NormGradient {
  Fragment& gradient;
  const TokenTile<T>& unit;
  float (&along)[kConsumers][kChunk];

  FLA_DEVICE void share_dots(int consumer) const {
    float dots[2] = {};
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      add_dots(dots, to_accumulator(get_block(unit, warp_in_group(), c)), gradient[c]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float dot = warp_sum<4>(dots[half]);
      if (lane_index() % 4 == 0) along[consumer][16 * warp_in_group() + lane_row(half)] = dot;
    }
  }

  FLA_DEVICE void pull(const float* norms) const {
    const int row = 16 * warp_in_group() + lane_row(0);
    const Accumulator minus_dots =
        by_row(-(along[0][row] + along[1][row]), -(along[0][row + 8] + along[1][row + 8]));
#pragma unroll
    for (int c = 0; c < kSide; ++c)
      add_product(gradient[c], to_accumulator(get_block(unit, warp_in_group(), c)), minus_dots);
    scale_rows(gradient, {norms[row], norms[row + 8]});
    sync_warp();
  }
};

template <class T, bool kCorrects>
__global__ void __launch_bounds__(kRoleThreads, 1)
    token_gradient_kernel(const __grid_constant__ GradientParams launch) {
  const Problem& p = launch.problem;
  auto& shared = tile_memory<GradientShared>();
  char* const stages = &tile_memory<char>() + kFixedBytes;
  Pipeline<AddressStage<T>> addresses(shared.barriers[0], stages, launch.stages, kConsumers);
  Pipeline<ContentStage<T>> contents(shared.barriers[1], stages + launch.stages * sizeof(AddressStage<T>),
                                     launch.stages, kConsumers);

#ifdef FLA_WGMMA
  constexpr bool tight = false;
#else
  const bool tight = launch.stages == 1;
#endif
  auto& weights = *reinterpret_cast<Weights*>(tight ? reinterpret_cast<char*>(&contents.current().u)
                                                    : stages + kStages * kStageBytes);

  const auto normalize = [&](AddressStage<T>& stage, int consumer) {
    if (p.norms == nullptr) return;
    normalize_tile(stage.x[consumer], shared.norms[addresses.index()].keys);
    normalize_tile(stage.a[consumer], shared.norms[addresses.index()].queries);
    sync_consumer(consumer);
  };
  const auto read = [&](int consumer) {
    for_each_pass(launch, [&](const RecordGroup& /*group*/, int first_tile) {
      Fragment all_o = {}, all_dx = {};
#pragma unroll 1
      for (int member = 0; member < p.x.group; ++member) {
        HeadGradients<T, kCorrects> head(shared, p, first_tile, consumer);
#pragma unroll 1
        for (int n = 0; n < p.y_tiles; ++n) {
          if (n > 0) contents.consumer_release();
          head.add(contents.consumer_wait(), contents.index(), n);
        }
        if (tight) sync_consumers();
        head.weigh(weights, contents.current().head, contents.index());
        if (!tight) contents.consumer_release();
        if (member == 0) normalize(addresses.consumer_wait(), consumer);
        head.finish(weights, addresses.current().x[consumer], addresses.current().a[consumer], all_o, all_dx);
        if (tight && member + 1 < p.x.group) contents.consumer_release();
      }
      if (p.pulls_through_norms) {
        const NormGradient<T> dx{all_dx, addresses.current().x[consumer], weights.along[0]},
            o{all_o, addresses.current().a[consumer], weights.along[1]};
        if (p.x.normalized) dx.share_dots(consumer);
        if (p.a.normalized) o.share_dots(consumer);
        sync_consumers();
        if (p.x.normalized) dx.pull(shared.norms[addresses.index()].keys);
        if (p.a.normalized) o.pull(shared.norms[addresses.index()].queries);
      }
      if (tight) contents.consumer_release();
      const auto place = [&] {
        TileCoord own = shared.address_places[addresses.index()];
        own.tile += consumer;
        return own;
      };
      put_result(Epilogue(addresses.current().a[consumer], p.along_y, place), all_o);
      put_result(Epilogue(addresses.current().x[consumer], p.dx, place), all_dx);
      addresses.consumer_release();
    });
  };
  run_roles<kConsumers, kConsumerRegisters>(
      kConsumers, [&] { Producer<T, kCorrects>{launch, shared, addresses, contents}.run(); }, read);
}

template <class T>
auto kernel_of_type(const Problem& p) {
  return p.corrects ? token_gradient_kernel<T, true> : token_gradient_kernel<T, false>;
}

}  // namespace

void find_gradients_by_token(const Problem& problem, Stream stream) {
  const DeviceLimits limits = device_limits();
  const bool roomy = kRoomyBytes <= limits.shared_bytes;
  const auto map = [&](const GlobalTensor& tensor) { return map_tensor(tensor, problem.sequences); };
  const int64_t groups = problem.record_groups();
  launch(problem.is_bf16() ? kernel_of_type<Bf16>(problem) : kernel_of_type<Fp16>(problem),
         {std::min<int64_t>(groups, limits.multiprocessors), kRoleThreads, roomy ? kRoomyBytes : kTightBytes},
         stream,
         {map(problem.x.tensor), map(problem.a.tensor), map(problem.b.tensor), map(problem.y.tensor),
          map(problem.along_y), map(problem.dx), map(problem.dy), problem, static_cast<int>(groups),
          roomy ? kStages : 1});
}

}  // namespace fla_verify::gpu::chunked
