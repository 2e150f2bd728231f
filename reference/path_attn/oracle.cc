// Vectors are carried through the tokens one reflection at a time. A block of them travels together, as the
// rows of a matrix, so that a token is fetched once for all of them.
#include <array>

#include "reference/core/causal_tiles.h"
#include "reference/path_attn/path_attn.h"

namespace fla_verify::path {
namespace {

constexpr int kBlockTokens = 16;

template <class Scalar>
using Rows = Eigen::Ref<Matrix<Scalar>>;

template <class Scalar>
struct Path {
  explicit Path(const Head<Scalar>& head)
      : q(head["q"]),
        k(head["k"]),
        v(head["v"]),
        w(head["w"]),
        beta(head["beta"]),
        g(head.get_or("g", head.length, 1, 0)),
        scale(head.call.number("scale")) {}

  // x <- H_t x for each row.
  [[gnu::flatten]] void reflect(Index t, Rows<Scalar> x) const {
    for (auto row : x.rowwise()) row -= beta(t) * row.cwiseProduct(w.row(t)).sum() * w.row(t);
  }

  const Matrix<Scalar>&q, &k, &v, &w, &beta;
  const Matrix<Scalar> g;
  const double scale;
};

// The attention of a block of queries, a row each. Query i reaches key j as x_ij = H_{j+1} ... H_i q_i.
template <class Scalar>
struct Attention {
  Attention(const Path<Scalar>& path, const Chunk& block)
      : first(block.begin),
        tiles(causal_tiles(block, kBlockTokens)),
        arrivals(tiles.size()),
        p(block.size, first + block.size),
        lse(block.size) {
    Matrix<Scalar> x = rows_in(path.q, block);
    Vector<Scalar> gates = Vector<Scalar>::Zero(block.size);
    for (Index n = std::ssize(tiles) - 1; n >= 0; --n) {
      const auto& [queries, keys] = tiles[n];
      auto carried = own_rows(x, queries);
      auto gate = own_rows(gates, queries);
      arrivals[n] = carried;
      Matrix<Scalar> s(keys.size, queries.size);
      for (Index j = keys.begin + keys.size - 1; j >= keys.begin; --j) {
        s.row(j - keys.begin) = path.scale * (carried.lazyProduct(path.k.row(j).transpose()) + gate);
        path.reflect(j, carried);
        gate.array() += path.g(j);
      }
      part(p, tiles[n]) = s.transpose();
    }
    for (Index r = 0; r < block.size; ++r) softmax(r);
  }

  // Turns a row of logits into probabilities.
  void softmax(Index r) {
    auto s = p.row(r).head(first + r + 1).array();
    const double top = s.real().maxCoeff();
    s = (s - top).exp();
    const Scalar total = s.sum();
    s /= total;
    lse(r) = top + std::log(total);
  }

  // Of a matrix with a row for each of the block's queries.
  auto own_rows(auto& matrix, const Chunk& queries) const {
    return matrix.middleRows(queries.begin - first, queries.size);
  }
  auto part(auto& matrix, const CausalTile& tile) const {
    return matrix.block(tile.queries.begin - first, tile.keys.begin, tile.queries.size, tile.keys.size);
  }

  Index first;
  std::vector<CausalTile> tiles;
  std::vector<Matrix<Scalar>>
      arrivals;      // x at each tile's last key, from which the backward recomputes the rest
  Matrix<Scalar> p;  // set for j <= i alone
  Vector<Scalar> lse;
};

class Backward {
 public:
  Backward(const Head<double>& head, Matrices<double>& results)
      : path_(head),
        do_(head.get_or("do", head.length, path_.v.cols(), 0)),
        dlse_(head.get_or("dlse", head.length, 1, 0)),
        dq_(results["dq"].setZero(head.length, path_.q.cols())),
        dk_(results["dk"].setZero(head.length, path_.k.cols())),
        dv_(results["dv"].setZero(head.length, path_.v.cols())),
        dw_(results["dw"].setZero(head.length, path_.w.cols())),
        dbeta_(results["dbeta"].setZero(head.length, 1)),
        dg_(results["dg"].setZero(head.length, 1)) {}

  // Each query's path is retraced from token 0 up to i, and g_t collects the ds_ij of all j < t.
  void through_queries(const Attention<double>& attention) {
    const Matrix<double> d_logits = through_softmax(attention);
    Vector<double> earlier = Vector<double>::Zero(d_logits.rows());
    for (size_t n = 0; n < attention.tiles.size(); ++n) {
      const auto& [queries, keys] = attention.tiles[n];
      const Matrix<double> ds = attention.part(d_logits, attention.tiles[n]).transpose();
      x_[keys.size - 1] = attention.arrivals[n];
      for (Index c = keys.size - 1; c > 0; --c) path_.reflect(keys.begin + c, x_[c - 1] = x_[c]);
      for (Index c = 0; c < keys.size; ++c) {
        const Index j = keys.begin + c;
        through_reflection(j, x_[c], rows_in(dq_, queries));
        through_logits(j, x_[c], ds.row(c), rows_in(dq_, queries));
        dg_(j) += attention.own_rows(earlier, queries).sum();
        attention.own_rows(earlier, queries) += ds.row(c).transpose();
      }
    }
  }

  // With x_t = H_t ... H_{j+1} k_j.
  void through_cached_keys(Matrix<double> d) {
    Matrix<double> x(d.rows(), d.cols());
    for (Index j = 0; j < x.rows(); ++j) {
      x.row(j) = path_.k.row(j);
      for (Index t = j + 1; t < x.rows(); ++t) path_.reflect(t, x.middleRows(t, 1) = x.row(t - 1));
      for (Index t = x.rows() - 1; t > j; --t)
        through_reflection(t, x.middleRows(t - 1, 1), d.middleRows(j, 1));
    }
    dk_ += d;
  }

 private:
  // With dp_j = do.v_j, a query's logits get ds_j = p_j (dp_j - sum_m p_m dp_m + dlse). Returns scale ds.
  Matrix<double> through_softmax(const Attention<double>& attention) {
    Matrix<double> d(attention.p.rows(), attention.p.cols());
    for (const CausalTile& tile : attention.tiles) {
      const auto d_o = rows_in(do_, tile.queries);
      attention.part(d, tile).noalias() = d_o * rows_in(path_.v, tile.keys).transpose();
      rows_in(dv_, tile.keys).noalias() += attention.part(attention.p, tile).transpose() * d_o;
    }
    for (Index r = 0; r < d.rows(); ++r) {
      const Index i = attention.first + r;
      const auto p = attention.p.row(r).head(i + 1).array();
      auto dp = d.row(r).head(i + 1).array();
      dp = path_.scale * p * (dp - (p * dp).sum() + dlse_(i));
    }
    return d;
  }

  // Of s = k_j.x for each row: dx += ds k_j, dk_j += ds x.
  [[gnu::flatten]] void through_logits(Index j, const Matrix<double>& x,
                                       const Eigen::Ref<const Eigen::RowVectorXd>& ds, Rows<double> dx) {
    for (Index r = 0; r < x.rows(); ++r) {
      dx.row(r) += ds(r) * path_.k.row(j);
      dk_.row(j) += ds(r) * x.row(r);
    }
  }

  // Turns the cotangent d of H_t x into that of x, for each row:
  //
  //   dbeta -= (w.d) (w.x)        dw -= beta ((w.x) d + (w.d) x)        d <- H_t d
  [[gnu::flatten]] void through_reflection(Index t, const Rows<double>& x, Rows<double> d) {
    const double beta = path_.beta(t);
    const auto w = path_.w.row(t);
    for (Index r = 0; r < x.rows(); ++r) {
      const double w_x = w.dot(x.row(r)), w_d = w.dot(d.row(r));
      dbeta_(t) -= w_d * w_x;
      dw_.row(t) -= beta * w_x * d.row(r) + beta * w_d * x.row(r);
      d.row(r) -= beta * w_d * w;
    }
  }

  Path<double> path_;
  const Matrix<double> do_, dlse_;
  Matrix<double>&dq_, &dk_, &dv_, &dw_, &dbeta_, &dg_;
  std::array<Matrix<double>, kBlockTokens> x_;  // at each key of one tile
};

// Fills in the outputs, and shows each block's attention to `visit`.
template <class Scalar>
void forward(const Head<Scalar>& head, Matrices<Scalar>& results, const auto& visit) {
  const Path<Scalar> path(head);
  Matrix<Scalar>& o = results["o"].setZero(head.length, path.v.cols());
  Matrix<Scalar>& lse = results["lse"].setZero(head.length, 1);
  Matrix<Scalar>& k_cache = results["k_cache"] = path.k;
  for (const Chunk& block : chunks_of(head.length, {.chunk = kBlockTokens})) {
    const Attention<Scalar> attention(path, block);
    for (const CausalTile& tile : attention.tiles) {
      rows_in(o, tile.queries).noalias() += attention.part(attention.p, tile) * rows_in(path.v, tile.keys);
    }
    rows_in(lse, block) = attention.lse;
    for (Index t = block.begin + 1; t < head.length; ++t) {
      path.reflect(t, k_cache.middleRows(block.begin, std::min(block.size, t - block.begin)));
    }
    visit(attention);
  }
}

template <class Scalar>
Matrices<Scalar> outputs(const Head<Scalar>& head) {
  Matrices<Scalar> results;
  forward(head, results, [](const Attention<Scalar>&) {});
  return results;
}

}  // namespace

Matrices<double> oracle(const Head<double>& head) {
  if (!head.call.backward()) return outputs(head);
  Matrices<double> results;
  Backward backward(head, results);
  forward(head, results, [&](const Attention<double>& attention) { backward.through_queries(attention); });
  if (head.has("dk_cache")) backward.through_cached_keys(head["dk_cache"]);
  return results;
}

Matrices<Complex> complex_forward(const Head<Complex>& head) { return outputs(head); }

}  // namespace fla_verify::path
