// The hand-derived backward of the recurrences. One token's forward, and its backward from the bottom up:
//
//   forget    D = M diag(exp g)     dM = dD diag(exp g)     dg = the column sums of dD D
//   compare   e = y - D x           dD = dM' - de x^T       dx -= D^T de        dy = de
//   correct   M' = D + beta e x^T   du = dM' x              dx = dM'^T beta e   de = beta du   dbeta = du e
//   read      o = M' q              dM' += do q^T           dq = M'^T do
//     Oja     o = M'^T q            dM' += q do^T           dq = M' do
//
// The linear rule has e = y. No row of M depends on another, so the work goes one band of rows at a time:
// forwards to recompute each token's D, then backwards. Each loop over a band does all that it can, since
// passes over memory are the whole cost.
#include "reference/recurrences/oracle_backward.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

namespace fla_verify::recurrences {
namespace {

constexpr int kRows = 8, kLanes = 4;

// Some neighbouring columns of one row. GCC copies Eigen's small arrays through memory, so this is a
// built-in.
using Lanes = double __attribute__((vector_size(kLanes * sizeof(double))));
using Tile = std::array<Lanes, kRows>;          // the same columns of a whole band
using Column = Eigen::Array<double, kRows, 1>;  // a number for each row of a band

// A matrix whose rows are padded with zeros, to be read in pieces.
template <class Piece>
class Padded {
 public:
  static constexpr int kSize = sizeof(Piece) / sizeof(double);

  Padded(Index rows, Index columns)
      : rows_(rows), columns_(columns), width_((columns + kSize - 1) / kSize), pieces_(rows * width_) {
    std::fill_n(matrix().data(), pieces_.size() * kSize, 0.0);
  }
  explicit Padded(const Matrix<double>& values) : Padded(values.rows(), values.cols()) { matrix() = values; }

  Index width() const { return width_; }
  Piece* operator[](Index row) { return &pieces_[row * width_]; }

  Eigen::Map<Matrix<double>, 0, Eigen::OuterStride<>> matrix() {
    return {reinterpret_cast<double*>(pieces_.data()), rows_, columns_, Eigen::OuterStride<>(width_ * kSize)};
  }

 private:
  Index rows_, columns_, width_;
  std::vector<Piece> pieces_;
};

template <class Function>
void for_each_row(Function f) {
#pragma GCC unroll kRows
  for (int r = 0; r < kRows; ++r) f(r);
}

Column row_sums(const Tile& tile) {
  Column sums;
  for_each_row([&](int r) { sums(r) = (tile[r][0] + tile[r][1]) + (tile[r][2] + tile[r][3]); });
  return sums;
}

// Calls f(numbers in a tile, the same in the matrix, their count) for each piece of a band.
template <class Rows, class Function>
void for_each_piece(Tile* tiles, Rows& matrix, Index band, Function f) {
  const Index whole = matrix.cols() / kLanes, rest = matrix.cols() % kLanes;
  for (Index r = 0; r < kRows && band * kRows + r < matrix.rows(); ++r) {
    auto* row = matrix.row(band * kRows + r).data();
    for (Index c = 0; c < whole; ++c) f(&tiles[c][r], row + c * kLanes, kLanes);
    if (rest > 0) f(&tiles[whole][r], row + whole * kLanes, rest);
  }
}

[[gnu::flatten]] void load_band(const Matrix<double>& matrix, Index band, Tile* tiles) {
  for_each_piece(tiles, matrix, band, [](Lanes* to, const double* from, Index count) {
    std::memcpy(to, from, count * sizeof(double));
  });
}

[[gnu::flatten]] void store_band(Tile* tiles, Index band, Matrix<double>& matrix) {
  for_each_piece(tiles, matrix, band, [](const Lanes* from, double* to, Index count) {
    std::memcpy(to, from, count * sizeof(double));
  });
}

class Backward {
 public:
  // The read adds w z^T to dM', where w runs along M's rows and z along its columns.
  Backward(Rule rule, const Tokens<double>& in, const Matrix<double>& d_o)
      : rule_(rule),
        tokens_(in.x.rows()),
        x_(in.x),
        decay_(decays_of(in)),
        z_(rule == Rule::oja ? d_o : in.q),
        dx_(tokens_, in.x.cols()),
        dg_(dx_),
        dz_(dx_),
        y_(in.y),
        beta_(widened(in.beta, in.y.cols())),
        w_(rule == Rule::oja ? in.q : d_o),
        dy_(tokens_, in.y.cols()),
        dbeta_(dy_),
        dw_(dy_),
        z_dot_x_(z_.matrix().cwiseProduct(in.x).rowwise().sum()),
        errors_(tokens_) {}

  Tokens<double> run(const Matrix<double>& memory, Matrix<double>& d_memory) {
    const Index width = x_.width();
    const auto D = std::make_unique_for_overwrite<Tile[]>(tokens_ * width);
    std::vector<Tile> M, dM;
    for (Index band = 0; band < y_.width(); ++band) {
      M.assign(width, Tile{});
      dM = M;
      load_band(memory, band, M.data());
      load_band(d_memory, band, dM.data());
      for (Index t = 0; t < tokens_; ++t)
        recompute(band, t, t == 0 ? M.data() : &D[(t - 1) * width], &D[t * width]);
      for (Index t = tokens_ - 1; t >= 0; --t) step_back(band, t, &D[t * width], dM.data());
      store_band(dM.data(), band, d_memory);
    }
    Tokens<double> d{.x = dx_.matrix(), .y = dy_.matrix(), .g = dg_.matrix(), .beta = dbeta_.matrix()};
    d.q = rule_ == Rule::oja ? dw_.matrix() : dz_.matrix();
    return d;
  }

 private:
  // Finishes the previous token's correction of `before`, then forgets and compares for this one.
  [[gnu::flatten]] void recompute(Index band, Index t, const Tile* before, Tile* D) {
    const Column u = t == 0 ? Column(Column::Zero()) : Column(beta_[t - 1][band] * errors_[t - 1]);
    const Lanes *previous = x_[t == 0 ? 0 : t - 1], *xs = x_[t], *decays = decay_[t];
    Tile recalled = Tile{};
    for (Index c = 0, width = x_.width(); c < width; ++c) {
      const Lanes written = previous[c], x = xs[c], decay = decays[c];
      for_each_row([&](int r) {
        const Lanes decayed = (before[c][r] + u(r) * written) * decay;
        recalled[r] += decayed * x;
        D[c][r] = decayed;
      });
    }
    errors_[t] = y_[t][band];
    if (rule_ != Rule::linear) errors_[t] -= row_sums(recalled);
  }

  // Returns du. The read's share of dM' is not stored, but added wherever dM' is used.
  Column read_back(Index band, Index t, const Tile* D, const Column& u, const Tile* dM) {
    const Column w = w_[t][band];
    const Lanes *xs = x_[t], *zs = z_[t];
    const Index width = x_.width();
    Tile du = Tile{};
    for (Index c = 0; c < width; ++c) for_each_row([&](int r) { du[r] += dM[c][r] * xs[c]; });
    if (rule_ == Rule::oja) {
      Tile dw = Tile{};
      for (Index c = 0; c < width; ++c) for_each_row([&](int r) { dw[r] += D[c][r] * zs[c]; });
      dw_[t][band] = row_sums(dw) + u * z_dot_x_(t);
    } else {
      const double overlap = (w * u).sum();
      Lanes* dzs = dz_[t];
      for (Index c = 0; c < width; ++c) {
        Lanes dz = overlap * xs[c];
        for_each_row([&](int r) { dz += w(r) * D[c][r]; });
        dzs[c] += dz;
      }
    }
    return row_sums(du) + w * z_dot_x_(t);
  }

  [[gnu::flatten]] void step_back(Index band, Index t, const Tile* D, Tile* dM) {
    const Column u = beta_[t][band] * errors_[t];
    const Column du = read_back(band, t, D, u, dM);
    dbeta_[t][band] = du * errors_[t];
    dy_[t][band] = beta_[t][band] * du;
    const Column de = rule_ == Rule::linear ? Column(Column::Zero()) : dy_[t][band];
    const Column w = w_[t][band];
    const Lanes *xs = x_[t], *zs = z_[t], *decays = decay_[t];
    Lanes *dxs = dx_[t], *dgs = dg_[t];
    for (Index c = 0, width = x_.width(); c < width; ++c) {
      const Lanes x = xs[c], z = zs[c], decay = decays[c];
      Lanes as_written = dxs[c], as_read = {}, dg = dgs[c];
      for_each_row([&](int r) {
        const Lanes decayed = D[c][r], after = dM[c][r] + w(r) * z, dD = after - de(r) * x;
        as_written += u(r) * after;
        as_read -= de(r) * decayed;
        dg += dD * decayed;
        dM[c][r] = dD * decay;
      });
      dxs[c] = as_written + as_read;
      dgs[c] = dg;
    }
  }

  Rule rule_;
  Index tokens_;
  Padded<Lanes> x_, decay_, z_, dx_, dg_, dz_;
  Padded<Column> y_, beta_, w_, dy_, dbeta_, dw_;
  Vector<double> z_dot_x_;
  std::vector<Column> errors_;
};

}  // namespace

Tokens<double> backward(Rule rule, const Tokens<double>& tokens, const Matrix<double>& M,
                        const Matrix<double>& d_o, Matrix<double>& dM) {
  Tokens<double> d = Backward(rule, tokens, d_o).run(M, dM);
  if (tokens.g.cols() == 1) d.g = d.g.rowwise().sum().eval();
  if (tokens.beta.cols() == 1) d.beta = d.beta.rowwise().sum().eval();
  return d;
}

}  // namespace fla_verify::recurrences
