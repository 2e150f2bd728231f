// The blocks are part of the definition, so this form has no chunk grid of its own.
#include <algorithm>
#include <numbers>

#include "reference/operators/path_attn/blocks.h"
#include "reference/operators/path_fwd_stage/path_fwd_stage.h"

namespace fla_verify::path_stage {
namespace {

using std::numbers::ln2;

// Blocks of queries are taped this many at a time: the tape stays small, and the keys are seldom reloaded.
constexpr Index kBlocksPerPanel = 4;

class Stage {
 public:
  // Loads tokens [0, end).
  Stage(const Head<double>& head, Tape& tape, Index block, Index end)
      : head_(head), tape_(tape), scale_(head.call.number("scale")) {
    tape.clear();
    tape.begin_chunk({-1, 0});
    const Chunk all{0, end};
    const Var k = round(load("k", all)), w1 = round(load("w1", all)), w2 = round(load("w2", all));
    v_ = round(load("v", all));
    if (head.has("g_cumsum")) G_ = with_fp32_error(load("g_cumsum", all));
    for (Chunk tokens{0, block}; tokens.begin + block < end; tokens.begin += block) {
      blocks_.push_back({tokens, rows_of(k, tokens), rows_of(w1, tokens), rows_of(w2, tokens)});
    }
  }

  // o_new and L_new, side by side, for the queries of one block.
  Matrix<double> resume(const Chunk& queries, Index earlier_blocks) {
    const std::vector<Var> scores = path::scores_with_earlier(load("q", queries), queries.begin,
                                                              std::span(blocks_).first(earlier_blocks));
    tape_.begin_chunk({-2 - queries.begin, queries.size});
    const Var M = with_fp32_error(ln2 * load("M", queries));
    Var numerator = round(load("o", queries)), total = load("L", queries), top = M;

    if (earlier_blocks > 0) {
      Var s = join_columns(scores);
      if (head_.has("g_cumsum")) s = s + rows_of(G_, queries) - transposed(rows_of(G_, 0, queries.begin));
      const Var logits = scale_ * s;
      top = row_maxima(join_columns({row_maxima(logits), M}));
      const path::Attention sums = path::attend(logits, top, rows_of(v_, 0, queries.begin));
      const Var shrink = exp(M - top);
      numerator = numerator * shrink + sums.numerator;
      total = total * shrink + sums.total;
    }
    total = round(total);
    return tape_.value(join_columns({numerator / total, (1 / ln2) * (log(total) + top)}));
  }

 private:
  Var load(const std::string& name, const Chunk& tokens) const {
    return tape_.constant(head_[name].middleRows(tokens.begin, tokens.size));
  }

  const Head<double>& head_;
  Tape& tape_;
  double scale_;
  Var v_, G_;
  std::vector<path::KeyBlock> blocks_;
};

}  // namespace

Matrices<double> chunked(const Head<double>& head, Tape& tape) {
  const auto block = static_cast<Index>(head.call.number("block_size"));
  const Index width = head["v"].cols();
  Matrix<double> both(head.length, width + 1);
  for (Index first = 0; first < head.length; first += kBlocksPerPanel * block) {
    const Index end = std::min(first + kBlocksPerPanel * block, head.length);
    Stage stage(head, tape, block, end);
    for (Index begin = first; begin < end; begin += block) {
      const Chunk queries{begin, std::min(block, end - begin)};
      both.middleRows(begin, queries.size) = stage.resume(queries, begin / block);
    }
  }
  return {{"o_new", both.leftCols(width)}, {"L_new", both.rightCols(1)}};
}

}  // namespace fla_verify::path_stage
