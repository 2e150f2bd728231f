// The forward scan's step, for one consumer's rows of the memory. Everything is transposed, as [y, token]:
//
//   U = T beta (Y - X+ M^T)        along x = scale (Z M^T + W U)        M <- M exp(G_last) + U^T X~
//
// The next chunk waits for the first and the last. The reading's products fill the gaps in that chain.
#pragma once

#include "gpu/recurrences/chunked/scan.cuh"

namespace fla_verify::gpu::chunked {

struct Nothing {
  FLA_DEVICE void operator()() const {}
};

// The parts of one step. Those named start_ commit one group of products, and leave the wait to their caller.
template <class Stage, class T>
struct ForwardParts {
  Memory<Stage>& memory;
  const Stage& stage;
  TokenTile<T>& rows;  // Y, which the reading replaces
  Fragment u, reading;
  OperandFragment<T> rounded, written;
  TraceScaling scale_factors;  // of `rounded`, and of the memory's copy

  FLA_DEVICE ForwardParts(Memory<Stage>& rows_of_memory, const Stage& chunk, TokenTile<T>& contents)
      : memory(rows_of_memory), stage(chunk), rows(contents) {}

  // Starts M X+^T in `u` and M Z^T in `reading`, as far as they are wanted.
  template <bool kCorrects, bool kReads>
  FLA_DEVICE void recall(const auto& trace) {
    const auto contents = [this](const OperandFragment<T>& m, int tile) {
      if constexpr (kCorrects) start_product<Stage::kOverChannels>(u, m, stage.read(tile), tile > 0);
    };
    const auto probed = [this](const OperandFragment<T>& m, int tile) {
      if constexpr (kReads) start_product<Stage::kOverChannels>(reading, m, stage.probes(tile), tile > 0);
    };
    scale_factors.memory = memory.recall(trace, contents, probed);
  }

  FLA_DEVICE void load_contents() {
#pragma unroll
    for (int i = 0; i < kSide; ++i) rounded[i] = get_block<true>(rows, i, warp_in_group());
  }

  // These two go from Y in `rounded` and M X+^T in `u` to U in both.
  FLA_DEVICE void start_correction() {
    Fragment errors;
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      errors[i] = to_accumulator(rounded[i]);
      add_product(
          errors[i], u[i],
          stage.weighted(by_row(-scale_factors.memory, -scale_factors.memory), TokenFactors::kRead, i));
      errors[i] = errors[i] * broadcast_columns(stage.solver.beta + 16 * i);
    }
    scale_factors.tokens = round_scaled(rounded, errors);
    begin_products();
    start_triangle_product<Over::kColumns>(u, rounded, stage.solver.inverse, false);
    commit_products();
  }

  FLA_DEVICE void finish_correction() {
    wait_products(u);
    convert<T>(u, scale_factors.tokens);
    scale_factors.tokens = round_scaled(rounded, u);
  }

  FLA_DEVICE void decay_reading() {
#pragma unroll
    for (int i = 0; i < kSide; ++i) reading[i] = stage.weighted(reading[i], TokenFactors::kProbe, i);
    pin(reading);
  }

  // Where W U is summed. The compiler lets narrow products go on from the sums of wide ones only if those
  // were scaled in between.
  FLA_DEVICE Fragment& within() { return Stage::kByToken ? reading : u; }

  FLA_DEVICE void start_within(const StepFactors& factors) {
    if constexpr (kNeedsScaling<T>) {
      convert<T>(reading, scale_factors.memory * inverse(scale_factors.tokens * factors.weight_scale_factor));
      pin(reading);
    }
    begin_products();
    start_triangle_product<Over::kColumns>(within(), rounded, stage.weights, Stage::kByToken);
    commit_products();
  }

  FLA_DEVICE void finish_reading(const StepFactors& factors) {
    const float factor = factors.scale * (scale_factors.tokens * factors.weight_scale_factor);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if constexpr (!Stage::kByToken) reading[i] += u[i];
      put_block<true>(rows, i, warp_in_group(), to_a<T>(reading[i] * factor));
    }
  }

  // U is in `rounded`, and with kInSums also in `u`.
  template <bool kInSums>
  FLA_DEVICE void start_write() {
    const auto addresses = [&](int tile) -> auto& { return stage.write(tile); };
    if constexpr (Stage::kByToken) {
#pragma unroll
      for (int i = 0; i < kSide; ++i)
        u[i] = stage.weighted(kInSums ? u[i] : to_accumulator(rounded[i]) * scale_factors.tokens,
                              TokenFactors::kWrite, i);
      memory.add_small_outer(u, written, addresses);
    } else {
      memory.add_outer(rounded, {scale_factors.tokens, scale_factors.tokens}, addresses);
    }
  }
};

template <bool kCorrects, bool kReads>
struct ForwardCase {
  // `meanwhile` runs beside the products with M. T and W are not read before it.
  template <class Stage, class T, class Meanwhile = Nothing>
    requires(!Memory<Stage>::kWide)
  static FLA_DEVICE void run(Memory<Stage>& memory, const Stage& stage, TokenTile<T>& rows, const auto& trace,
                             const StepFactors& factors, Meanwhile meanwhile = {}) {
    ForwardParts<Stage, T> step(memory, stage, rows);
    step.template recall<kCorrects, kReads>(trace);
    meanwhile();
    step.load_contents();
    if constexpr (kCorrects) {
      wait_products<1>(step.u);
      step.start_correction();
    } else if constexpr (kReads) {
      wait_products(step.reading);
    }
    memory.decay(stage);
    if constexpr (kReads) {
      wait_products<1>(step.reading);
      step.decay_reading();
    }
    if constexpr (kCorrects) step.finish_correction();
    if constexpr (kReads) step.start_within(factors);
    // With scale factors the write waits for its own products, so it goes last, which frees the reading's
    // registers.
    constexpr bool kWritesLast = kNeedsScaling<T> && Stage::kByToken;
    if constexpr (!kWritesLast) step.template start_write<kCorrects>();
    trace.put_tokens(step.rounded, step.scale_factors);
    if constexpr (kReads) {
      wait_products<kWritesLast ? 0 : 1>(step.within());
      step.finish_reading(factors);
    }
    if constexpr (kWritesLast) step.template start_write<kCorrects>();
    wait_products(memory.tiles);
  }

  // A wide memory leaves registers for only one part at a time.
  template <class Stage, class T>
    requires Memory<Stage>::kWide
  static FLA_DEVICE void run(Memory<Stage>& memory, const Stage& stage, TokenTile<T>& rows, const auto& trace,
                             const StepFactors& factors) {
    ForwardParts<Stage, T> step(memory, stage, rows);
    step.template recall<kCorrects, kReads>(trace);
    step.load_contents();
    if constexpr (kCorrects) {
      wait_products(step.u);
      step.start_correction();
      step.finish_correction();
    }
    trace.put_tokens(step.rounded, step.scale_factors);
    if constexpr (kReads) {
      wait_products(step.reading);
      step.decay_reading();
      step.start_within(factors);
      wait_products(step.within());
      step.finish_reading(factors);
    }
    memory.decay(stage);
    step.template start_write<false>();
    wait_products(memory.tiles);
  }
};

}  // namespace fla_verify::gpu::chunked
