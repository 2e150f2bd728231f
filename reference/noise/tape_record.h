// The tape's book-keeping: values, cotangents, the steps of the backward, and the noise's numbering. The
// operations are in tape_operations.cc.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "reference/core/tape.h"
#include "reference/noise/dense.h"
#include "reference/tensor/rounding.h"

namespace fla_verify {

template <class Real>
class TapeRecord : public Tape {
 public:
  TapeRecord(const Rounding& rounding, bool gradients, bool track_peak)
      : rounding_(rounding), gradients_(gradients), track_peak_(track_peak) {
    nodes_.reserve(kUsualNodes);
  }

  const Rounding& rounding() const override { return rounding_; }
  double peak() const override { return peak_; }

  void begin_head(uint64_t stream) override {
    clear();
    head_ = stream;
    key_ = {.site = uint64_t{1} << 32, .stream = stream};
  }

  void begin_chunk(const Chunk& chunk) override {
    key_ = {.site = 0, .stream = mix_bits(head_, chunk.begin)};
  }

  Var variable(const Values& values) override {
    const Var x = constant(values);
    nodes_[x.id].varies = gradients_;
    return x;
  }

  Var constant(const Values& values) override {
    const Array copy = fresh(values.rows(), values.cols());
    if (values.outerStride() == values.cols()) {
      std::copy_n(values.data(), values.size(), copy.data);
    } else {
      copy.matrix() = values.template cast<Real>();
    }
    return record(copy);
  }

  Matrix<double> value(Var x) const override { return widened(at(x)); }
  bool varies(Var x) const override { return nodes_[x.id].varies; }

  void add_cotangent(Var x, const Values& cotangent) override { give(x, at(constant(cotangent))); }

  void backward() override {
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      if (node->run != nullptr && node->cotangent.data != nullptr)
        node->run(node->step, node->cotangent.as_lower(node->value.lower));
    }
  }

  Matrix<double> gradient(Var x) const override {
    const Array& sum = nodes_[x.id].cotangent;
    if (sum.data == nullptr) return Matrix<double>::Zero(x.rows, x.columns);
    return widened(sum);
  }

  void clear() override {
    nodes_.clear();
    decays_.clear();
    arena_.reset();
  }

  Decay decay(Var G) override {
    decays_.emplace_back(arena_, at(G));
    return {static_cast<int>(decays_.size()) - 1, G};
  }

 protected:
  using Array = Dense<Real>;

  // A step of the backward owns the cotangent that it is handed: it may change it, and give it away once.
  template <class Step>
  Var record(Array value, bool varies, const Step& backward) {
    const Var x = record(value);
    if (!varies) return x;
    Node& node = nodes_.back();
    node.varies = true;
    node.step = new (arena_.allocate<Step>(1)) Step(backward);  // never destroyed, so it must own nothing
    node.run = [](const void* step, Array cotangent) { (*static_cast<const Step*>(step))(cotangent); };
    return x;
  }

  // A constant.
  Var record(Array value) {
    nodes_.push_back({.value = value});
    return {this, static_cast<int>(nodes_.size()) - 1, value.rows, value.columns};
  }

  // A copy that lasts as long as the tape's contents.
  std::span<const Var> kept(std::span<const Var> vars) {
    Var* copy = arena_.allocate<Var>(vars.size());
    return {copy, std::uninitialized_copy(vars.begin(), vars.end(), copy)};
  }

  Array at(Var x) const { return nodes_[x.id].value; }
  const DecayWeights<Real>& weights(Decay decay) const { return decays_[decay.id]; }

  Array fresh(Index rows, Index columns) { return Array::allocate(arena_, rows, columns); }
  Array fresh_like(Array x) { return fresh(x.rows, x.columns); }

  Array zeros(Index rows, Index columns) {
    const Array x = fresh(rows, columns);
    x.flat().setZero();
    return x;
  }

  Array copy_of(Array x) {
    const Array copy = fresh_like(x);
    combine(copy, x, x, [](Real a, Real) { return a; });
    return copy;
  }

  // x's cotangent so far, to add to. Where x is zero by construction, it does not matter.
  Array cotangent_of(Var x) {
    Array& sum = nodes_[x.id].cotangent;
    if (sum.data == nullptr) sum = zeros(x.rows, x.columns);
    return sum.as_lower(at(x).lower);
  }

  // Adds to x's cotangent, summing over the axes along which x was repeated. `term` stays the caller's.
  void add(Var x, Array term) {
    if (!varies(x)) return;
    Array& sum = nodes_[x.id].cotangent;
    if (x.rows == term.rows && x.columns == term.columns) {
      if (sum.data == nullptr) {
        sum = copy_of(term);
      } else {
        combine(sum, sum, term, std::plus());
      }
      return;
    }
    const Array target = cotangent_of(x);
    for (Index i = 0; i < term.rows; ++i) {
      const Array row = target.row_range(x.rows == 1 ? 0 : i, 1);
      if (x.columns == 1) {
        *row.data += term.row_range(i, 1).flat().sum();
      } else {
        row.flat() += term.row_range(i, 1).flat();
      }
    }
  }

  // The same, but may keep `term`.
  void give(Var x, Array term) {
    Array& sum = nodes_[x.id].cotangent;
    if (!varies(x) || x.rows != term.rows || x.columns != term.columns) {
      add(x, term);
    } else if (sum.data == nullptr) {
      sum = term;
    } else {
      sum.flat() += term.flat();
    }
  }

  NoiseKey next_key() { return {key_.site++, key_.stream}; }
  bool hooks_are_idle() const { return rounding_.kind == Rounding::Kind::none && !track_peak_; }

  // `out` may be x.
  Array rounded(Array out, Array x, NoiseKey key) {
    if (track_peak_ && x.size() > 0) peak_ = std::max<double>(peak_, x.flat().abs().maxCoeff());
    apply_rounding<Real>(rounding_, key, std::span(x.data, x.size()), out.data);
    return out.as_lower(x.lower);
  }

 private:
  static constexpr size_t kUsualNodes = 256;

  static Matrix<double> widened(Array x) {
    Matrix<double> wide(x.rows, x.columns);
    std::copy_n(x.data, x.size(), wide.data());
    return wide;
  }

  struct Node {
    Array value, cotangent;
    bool varies = false;
    const void* step = nullptr;
    void (*run)(const void* step, Array cotangent) = nullptr;
  };

  Rounding rounding_;
  bool gradients_, track_peak_;
  double peak_ = 0;
  uint64_t head_ = 0;
  NoiseKey key_;
  MatrixArena arena_;
  std::vector<Node> nodes_;
  std::vector<DecayWeights<Real>> decays_;
};

}  // namespace fla_verify
