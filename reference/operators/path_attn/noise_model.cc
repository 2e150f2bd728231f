// PaTH as kernels compute it. For one chunk with rows Q, K, W, and T = (I + strict(diag(beta) W W^T))^-1
// diag(beta):
//
//   C  = T strict(W K^T)       how much of each w_t the later transforms take from k_j
//   S  = Q K^T - lower(Q W^T) C         the scores within the chunk
//   Q' = Q - lower(Q W^T) T W           the queries at its left edge
//   K' = K - C^T W                      the keys at its right edge
//
// and the whole chunk acts on a later query as x -> x - (x W^T) T W.
#include <algorithm>
#include <limits>
#include <optional>

#include "reference/noise/gates.h"
#include "reference/operators/path_attn/blocks.h"
#include "reference/operators/path_attn/path_attn.h"

namespace fla_verify::path {
namespace {

// Queries are taped in panels with about this many scores, which bounds the tape's memory.
constexpr Index kPanelScores = 1 << 19, kShortestPanel = 256;

// Adds G_i - G_j to the logits. The gradient of G is a row sum less a column sum of one copy of their
// cotangent: see gates.h.
class Gate {
 public:
  explicit Gate(Var g) {
    const Var G = running_sum(g);
    column_ = with_fp32_error(G);
    row_ = transposed(column_);
    target_ = cancellation_target(G);
    one_ = g.tape->constant(Matrix<double>::Ones(1, 1));
  }

  Var add_to(Var scores, const Chunk& queries) const {
    const Var gated = scores + rows_of(column_, queries) - columns_of(row_, 0, scores.columns);
    return with_cancelled_term(gated, one_, target_.rows == 1 ? target_ : rows_of(target_, queries));
  }

 private:
  Var column_, row_, target_, one_;
};

class Panel {
 public:
  Panel(const Head<double>& head, Tape& tape, const Vars& in) : head_(head), tape_(tape) {
    tape.begin_chunk({-1, 0});
    q_ = round(in.at("q"));
    k_ = round(in.at("k"));
    v_ = round(in.at("v"));
    w_ = in.at("w");
    beta_ = in.at("beta");
    if (head.has("g")) gate_.emplace(in.at("g"));
  }

  // The outputs for the queries of chunks[first...], and zeros for all others. The last panel also gives
  // the key cache.
  Vars record(std::span<const Chunk> chunks, std::size_t first) {
    std::vector<Var> o{zeros(chunks[first].begin, v_.columns)}, lse{zeros(chunks[first].begin, 1)};
    for (std::size_t c = 0; c < chunks.size(); ++c) {
      const Factors factors = prepare(chunks[c]);
      if (c >= first) attend_from(chunks[c], factors, o, lse);
      blocks_.push_back(factors.block);
    }

    const Index rest = head_.length - chunks.back().begin - chunks.back().size;
    o.push_back(zeros(rest, v_.columns));
    lse.push_back(zeros(rest, 1));
    Vars outputs{{"o", join(o)}, {"lse", join(lse)}};
    if (rest == 0) outputs["k_cache"] = key_cache();
    return outputs;
  }

 private:
  struct Factors {
    KeyBlock block;
    Var C;
  };

  Factors prepare(const Chunk& chunk) {
    tape_.begin_chunk(chunk);
    const Var K = rows_of(k_, chunk), w = rows_of(w_, chunk), beta = rows_of(beta_, chunk);

    // Kernels often form the inverse from another copy of w than the one it is applied to.
    const Var W = round(w), gram = matmul(round(w), transpose(round(w)));
    const Var T = round(unit_lower_inverse(gram * beta) * transposed(beta));
    const Var C = round(matmul(T, round(lower(matmul(W, transpose(K)), -1))));
    return {{chunk, round(K - matmul(transpose(C), W)), W, round(matmul(T, W))}, C};
  }

  // Logits stay in fp32; their cotangent does not.
  void attend_from(const Chunk& chunk, const Factors& own, std::vector<Var>& o, std::vector<Var>& lse) {
    const Var Q = rows_of(q_, chunk), QW = round(lower(matmul(Q, transpose(own.block.w1))));
    std::vector<Var> scores;
    if (!blocks_.empty()) scores = scores_with_earlier(Q - matmul(QW, own.block.w2), chunk.begin, blocks_);
    scores.push_back(matmul(Q, transpose(rows_of(k_, chunk))) - matmul(QW, own.C));

    tape_.begin_chunk({-2 - chunk.begin, chunk.size});
    Var s = join_columns(scores);
    if (gate_) s = gate_->add_to(s, chunk);
    const Var logits = lower(head_.call.number("scale") * round_cotangent(s), chunk.begin, kMasked);
    const Var top = row_maxima(logits);
    const Attention sums = attend(logits, top, rows_of(v_, 0, logits.columns));
    const Var total = round(sums.total);
    o.push_back(round(sums.numerator) / total);
    lse.push_back(top + log(total));
  }

  // The product P of all later chunks' transforms is built from the last chunk back: P <- P - (T W)^T (W P).
  Var key_cache() {
    std::vector<Var> keys(blocks_.size(), blocks_.back().k);
    Var P = tape_.constant(Matrix<double>::Identity(k_.columns, k_.columns));
    for (std::size_t b = blocks_.size() - 1; b > 0; --b) {
      const KeyBlock& block = blocks_[b];
      tape_.begin_chunk({-2 - head_.length - block.tokens.begin, block.tokens.size});
      P = round(P - matmul(transpose(block.w2), round(matmul(block.w1, P))));
      keys[b - 1] = matmul(blocks_[b - 1].k, P);
    }
    return join_rows(keys);
  }

  Var zeros(Index rows, Index columns) const {
    return rows == 0 ? Var{} : tape_.constant(Matrix<double>::Zero(rows, columns));
  }

  static Var join(std::vector<Var> parts) {
    std::erase_if(parts, [](const Var& part) { return part.rows == 0; });
    return join_rows(parts);
  }

  static constexpr double kMasked = -std::numeric_limits<double>::infinity();

  const Head<double>& head_;
  Tape& tape_;
  Var q_, k_, v_, w_, beta_;
  std::optional<Gate> gate_;
  std::vector<KeyBlock> blocks_;  // those prepared so far
};

}  // namespace

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  const std::vector<Chunk> chunks = chunks_of(head.length, tape.rounding());
  const std::size_t per_panel =
      std::max(kPanelScores / head.length, kShortestPanel) / tape.rounding().chunk + 1;
  Matrices<double> results;
  for (std::size_t first = 0; first < chunks.size(); first += per_panel) {
    const std::span<const Chunk> reached(chunks.data(), std::min(first + per_panel, chunks.size()));
    tape.clear();
    const auto forward = [&](const Vars& in) { return Panel(head, tape, in).record(reached, first); };
    for (const auto& [name, share] : differentiate(head, tape, forward)) {
      if (const auto [sum, is_new] = results.try_emplace(name, share); !is_new) sum->second += share;
    }
  }
  return results;
}

}  // namespace fla_verify::path
