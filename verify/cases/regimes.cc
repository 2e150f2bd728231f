#include "verify/cases/regimes.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

namespace fla_verify {
namespace {

using portable::log_uniform;
using portable::sigmoid;
using portable::softplus;

double normal(const Row& r, int64_t c) { return r.own.at(c).normal(); }
double uniform(const Row& r, int64_t c) { return r.own.at(c).uniform(); }
double small_integer(const Row& r, int64_t c) { return static_cast<double>(r.own.at(c).below(5) - 2); }
double zero(const Row& /*row*/, int64_t /*channel*/) { return 0; }
double one(const Row& /*row*/, int64_t /*channel*/) { return 1; }

// A draw for the whole row, independent of its channels' draws.
RandomKey whole(const Row& r) { return r.own.at(~uint64_t{0}); }

double plain_gate(const Row& r, int64_t c) { return -softplus(normal(r, c)) / 16; }
double weak_gate(const Row& r, int64_t c) { return -uniform(r, c) * r.head.uniform(0.005, 0.05); }

// fp32 overflows at e^88.7. Each head reaches 85 to 92 in 8, 16, 32 or 64 tokens.
double edge_gate(const Row& r, int64_t /*channel*/) {
  return -r.head.at(1).uniform(85, 92) / static_cast<double>(8 << r.head.at(2).below(4));
}

double huge_gate(const Row& r, int64_t c) {
  if (whole(r).below(24) != 0 || uniform(r, c) < 0.25) return weak_gate(r, c);
  const double choices[] = {-1e4, -1e7, -std::numeric_limits<double>::infinity()};
  return choices[whole(r).at(1).below(3)];
}

// -A softplus(x + bias), with A and dt drawn for each head as these layers initialise them.
double qwen_gate(const Row& r, int64_t c) { return -r.head.uniform(0, 16) * softplus(normal(r, c) + 1); }
double mamba_gate(const Row& r, int64_t c) {
  return -r.head.uniform(1, 16) *
         softplus(normal(r, c) + portable::log(log_uniform(r.head.at(c), 1e-3, 0.1)));
}

// The `trained` regimes follow tools/activations/trained.json: see docs/activations.md.
double channel_size(const Row& r, int64_t c) { return portable::exp(0.6 * r.head.at("size").at(c).normal()); }

// A head that remembers for long still forgets at a few tokens, so its gates spread the most.
double trained_gate(const Row& r, int64_t c) {
  const double slowness = r.head.uniform();
  return -std::min(40.0, portable::exp(0.7 - 10.8 * slowness + (0.6 + 2 * slowness) * normal(r, c)));
}

double trained_key(const Row& r, int64_t c) {
  constexpr int kDirections = 6;
  double value = 0.6 * r.head.at(c).normal() + 0.4 * normal(r, c);
  for (int d = 0; d < kDirections; ++d) value += 0.27 * whole(r).at(d).normal() * r.head.at(c).at(d).normal();
  return channel_size(r, c) * value;
}

double trained_value(const Row& r, int64_t c) {
  const double x = std::clamp(channel_size(r, c) * normal(r, c), -20.0, 20.0);
  return x * sigmoid(x);
}

RegimeKey gates() {
  return {"gate",
          "log decay per token",
          {Role::gate, Role::gate_sum},
          {{"plain", "logsigmoid(normal) / 16: about -0.05", 6, plain_gate},
           {"none", "exactly 0", 3, zero},
           {"weak", "0.15 to 1.6 in all over 64 tokens", 5, weak_gate},
           {"half_zero", "half the gates exactly 0, the others down to -1", 2,
            [](const Row& r, int64_t c) { return std::min(0.0, 1 - 2 * uniform(r, c)); }},
           {"sigmoid", "logsigmoid(uniform): about -0.5, as most tests have it", 1,
            [](const Row& r, int64_t c) { return -softplus(-uniform(r, c)); }},
           {"fast", "about -2", 2, [](const Row& r, int64_t c) { return -1.5 - uniform(r, c); }},
           {"edge", "constant, with a total near -88 over 8, 16, 32 or 64 tokens", 2, edge_gate},
           {"steep", "down to -40", 2, [](const Row& r, int64_t c) { return -40 * uniform(r, c); }},
           {"mixed", "each head and channel has its own rate, from 0.001 to 10", 3,
            [](const Row& r, int64_t c) { return -2 * uniform(r, c) * log_uniform(r.head.at(c), 1e-3, 10); }},
           {"spiky", "weak, with one token in 16 between -20 and -70", 2,
            [](const Row& r, int64_t c) {
              return whole(r).below(16) == 0 ? -20 - 50 * uniform(r, c) : weak_gate(r, c);
            }},
           {"qwen", "as Qwen3.5 initialises them: median -9", 1, qwen_gate},
           {"mamba", "as Mamba-style layers initialise them: median -0.07", 1, mamba_gate},
           {"huge", "weak, with rare gates of -1e4, -1e7 or -inf (-100 where gates must be finite)", 2,
            huge_gate, true},
           {"faint", "each head forgets over 1,000 to 20,000 tokens", 1,
            [](const Row& r, int64_t c) { return -2 * uniform(r, c) * log_uniform(r.head, 5e-5, 1e-3); }},
           {"saturated", "weak, with one token in 8 at 0 or -5; as a raw gate or a logit, at -100 or 100", 1,
            [](const Row& r, int64_t c) {
              return saturation(r) == 0 ? weak_gate(r, c) : -2.5 * (1 + saturation(r));
            }},
           {"trained", "as in a trained model: medians from -4e-5 to -2, and rare tokens far below them", 2,
            trained_gate}}};
}

// Directions only: build_call scales written keys to unit length.
RegimeKey keys() {
  return {"keys",
          "directions of the keys",
          {Role::written_key, Role::key},
          {{"random", "independent", 14, normal},
           {"parallel", "near-parallel: one direction plus 20% noise", 2,
            [](const Row& r, int64_t c) { return r.stream.at(c).normal() + 0.2 * normal(r, c); }},
           {"repeated", "one key for each sequence and head", 1,
            [](const Row& r, int64_t c) { return r.stream.at(c).normal(); }},
           {"runs", "runs of 24 equal keys", 2,
            [](const Row& r, int64_t c) { return r.stream.at(r.token / 24).at(c).normal(); }},
           {"basis", "one of the first eight unit vectors, or its negative; zero if the row is too short", 1,
            [](const Row& r, int64_t c) {
              return c != whole(r).below(8) ? 0.0 : (normal(r, c) < 0 ? -1.0 : 1.0);
            }},
           {"trained", "as in a trained model: a common direction, and few others", 1, trained_key}}};
}

RegimeKey steps() {
  return {
      "beta",
      "step sizes",
      {Role::step},
      {{"plain", "sigmoid(normal)", 9, [](const Row& r, int64_t c) { return sigmoid(normal(r, c)); }},
       {"wide", "uniform in (0, 2)", 3, [](const Row& r, int64_t c) { return 2 * uniform(r, c); }},
       {"small", "below 0.02", 1, [](const Row& r, int64_t c) { return 0.02 * uniform(r, c); }},
       {"near_one", "between 0.98 and 1", 3,
        [](const Row& r, int64_t c) { return 1 - 0.02 * uniform(r, c); }},
       {"one", "exactly 1", 1, one},
       {"near_two", "between 1.9 and 2", 1, [](const Row& r, int64_t c) { return 2 - 0.1 * uniform(r, c); }},
       {"edges", "exactly 0, 1 or 2", 2,
        [](const Row& r, int64_t c) { return static_cast<double>(r.own.at(c).below(3)); }},
       {"trained", "as in a trained model: each head has its own median, from 0.2 to 0.98", 1,
        [](const Row& r, int64_t c) { return sigmoid(r.head.uniform(-1.3, 3.8) + 1.3 * normal(r, c)); }}}};
}

RegimeKey values() {
  return {
      "values",
      "queries, values and keys that need not have unit length",
      {Role::query, Role::value, Role::key},
      {{"normal", "unit variance", 10, normal},
       {"tiny", "near 0.001", 2, [](const Row& r, int64_t c) { return 1e-3 * normal(r, c); }},
       {"large", "near 4", 2, [](const Row& r, int64_t c) { return 4 * normal(r, c); }},
       {"heavy", "row sizes from 0.02 to 5", 2,
        [](const Row& r, int64_t c) { return log_uniform(whole(r), 0.02, 5) * normal(r, c); }},
       {"fading", "row sizes from 1 down to 1e-5, and rows of zeros", 2,
        [](const Row& r, int64_t c) {
          return whole(r).at(1).below(8) == 0 ? 0 : log_uniform(whole(r), 1e-5, 1) * normal(r, c);
        }},
       {"positive", "uniform in (0, 1), so that sums do not cancel", 1, uniform},
       {"constant", "the same row for every token", 1,
        [](const Row& r, int64_t c) { return r.stream.at(c).normal(); }},
       {"integers", "whole numbers from -2 to 2, in states and cotangents too", 1, small_integer},
       // channel_scales.h gives the next three their factors.
       {"outliers", "values near 0.1, and one channel in 32 that is 100 to 1000 times as large", 2, normal},
       {"opposed", "each channel of q is scaled by up to 1024, and that of k by the inverse", 2, normal},
       {"massive", "the values of the first token, and of every 50th, are near 200", 1, normal},
       {"trained", "as in a trained model: what a SiLU leaves of channels of unequal size", 1,
        trained_value}}};
}

RegimeKey states() {
  return {"state",
          "the initial state",
          {Role::state},
          {{"normal", "unit variance", 8, normal},
           {"small", "near 0.01", 1, [](const Row& r, int64_t c) { return 0.01 * normal(r, c); }},
           {"large", "near 200", 1, [](const Row& r, int64_t c) { return 200 * normal(r, c); }}}};
}

RegimeKey cotangents() {
  return {"cotangent",
          "the gradients that flow in",
          {},
          {{"normal", "unit variance", 10, normal},
           {"sparse", "one row in eight, and the last", 2,
            [](const Row& r, int64_t c) {
              return whole(r).below(8) == 0 || r.token + 1 == r.length ? normal(r, c) : 0;
            }},
           {"fading", "falls 4,000-fold over every 64 tokens", 2,
            [](const Row& r, int64_t c) {
              return portable::exp(-0.13 * static_cast<double>(r.token % 64)) * normal(r, c);
            }},
           {"ones", "all 1, as from a sum", 1, one},
           {"trained", "as in a trained model: a few tokens are 100 times the median", 1,
            [](const Row& r, int64_t c) {
              return portable::exp(1.4 * whole(r).normal() - 2) * channel_size(r, c) * normal(r, c);
            }}}};
}

RegimeKey unread() {
  return {"unread",
          "elements that the operator must ignore",
          {Role::derived},
          {{"zeros", "all 0", 1, zero}, {"noise", "unit variance", 1, normal, true}}};
}

}  // namespace

double saturation(const Row& row) {
  return whole(row).below(8) != 0 ? 0 : (whole(row).at(1).below(2) == 0 ? 1 : -1);
}

const Regime& RegimeKey::find(std::string_view regime) const {
  const auto found = std::ranges::find(regimes, regime, &Regime::name);
  if (found == regimes.end()) throw std::out_of_range("no such regime for " + name);
  return *found;
}

const std::vector<RegimeKey>& regime_keys() {
  static const std::vector<RegimeKey> all{gates(),  keys(),       steps(), values(),
                                          states(), cotangents(), unread()};
  return all;
}

const RegimeKey& regime_key(std::string_view name) {
  const auto found = std::ranges::find(regime_keys(), name, &RegimeKey::name);
  if (found == regime_keys().end()) throw std::out_of_range("no such regime key");
  return *found;
}

}  // namespace fla_verify
