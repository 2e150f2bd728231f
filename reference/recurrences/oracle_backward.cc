// The hand-derived backward of the recurrences. One token's forward, and its backward from the bottom up:
//
//   forget    D = M diag(exp g)     dM = dD diag(exp g)     dg = the column sums of dM M
//   compare   e = y - D x           dD = dM' - de x^T       dx -= D^T de        dy = de
//   correct   M' = D + beta e x^T   du = dM' x              dx = dM'^T beta e   de = beta du   dbeta = du e
//   read      o = M' q              dM' += do q^T           dq = M'^T do
//     Oja     o = M'^T q            dM' += q do^T           dq = M' do
//
// The linear rule has e = y. The work goes one band of rows at a time: forwards to recompute each token's M,
// then backwards.
#include "reference/recurrences/oracle_backward.h"

#include <memory>

namespace fla_verify::recurrences {
namespace {

class Backward {
 public:
  // The read adds w z^T to dM', where w runs along M's rows and z along its columns.
  Backward(Rule rule, const Tokens<double>& in, AlongRows<double> errors, const Matrix<double>& d_o)
      : rule_(rule),
        tokens_(in.x.rows()),
        x_(in.x),
        decay_(decays_of(in)),
        z_(rule == Rule::oja ? d_o : in.q),
        dx_(tokens_, in.x.cols()),
        dg_(dx_),
        dz_(dx_),
        e_(std::move(errors)),
        beta_(widened(in.beta, in.y.cols())),
        w_(rule == Rule::oja ? in.q : d_o),
        dy_(tokens_, in.y.cols()),
        dbeta_(dy_),
        dw_(dy_),
        z_dot_x_(z_.matrix().cwiseProduct(in.x).rowwise().sum()) {}

  Tokens<double> run(std::span<Tile<double>> start, Bands<double>& dM) {
    const Index width = dM.width();
    const auto later = std::make_unique_for_overwrite<Tile<double>[]>(tokens_ * width);
    for (Index band = 0; band < dM.count(); ++band) {
      const auto before = [&](Index t) {
        return t == 0 ? start.subspan(band * width, width) : Band<double>(&later[(t - 1) * width], width);
      };
      for (Index t = 0; t < tokens_; ++t) recompute(band, t, before(t), before(t + 1));
      for (Index t = tokens_ - 1; t >= 0; --t) step_back(band, t, before(t), dM[band]);
    }
    Tokens<double> d{.x = dx_.matrix(), .y = dy_.matrix(), .g = dg_.matrix(), .beta = dbeta_.matrix()};
    d.q = rule_ == Rule::oja ? dw_.matrix() : dz_.matrix();
    return d;
  }

 private:
  // dq needs no cotangent of the memory, so it is taken while M' is in cache.
  [[gnu::flatten]] void recompute(Index band, Index t, Band<double> M, Band<double> after) {
    update<double>(after, M, decay_[t], beta_[t][band] * e_[t][band], x_[t]);
    if (rule_ == Rule::oja) {
      dw_[t][band] = times<double>(after, z_[t]);
    } else {
      add_transposed_times<double>(after, w_[t][band], dz_[t]);
    }
  }

  // One loop does all that it can, since passes over memory are the whole cost.
  [[gnu::flatten]] void step_back(Index band, Index t, Band<double> M, Band<double> dM) {
    const Column<double> w = w_[t][band], u = beta_[t][band] * e_[t][band];
    const Column<double> du = times<double>(dM, x_[t]) + w * z_dot_x_(t);
    dbeta_[t][band] = du * e_[t][band];
    dy_[t][band] = beta_[t][band] * du;
    const Column<double> de = rule_ == Rule::linear ? Column<double>(Column<double>::Zero()) : dy_[t][band];
    const Doubles *xs = x_[t], *zs = z_[t], *decays = decay_[t];
    Doubles *dxs = dx_[t], *dgs = dg_[t];
    for (size_t c = 0; c < M.size(); ++c) {
      const Doubles x = xs[c], z = zs[c], decay = decays[c];
      Doubles as_written = dxs[c], as_read = {}, dg = dgs[c];
      for_each_row([&](int r) {
        const Doubles m = M[c][r], d_after = dM[c][r] + w(r) * z, d_before = (d_after - de(r) * x) * decay;
        as_written += u(r) * d_after;
        as_read += de(r) * m;
        dg += d_before * m;
        dM[c][r] = d_before;
      });
      dxs[c] = as_written - as_read * decay;
      dgs[c] = dg;
    }
  }

  Rule rule_;
  Index tokens_;
  AlongColumns<double> x_, decay_, z_, dx_, dg_, dz_;
  AlongRows<double> e_, beta_, w_, dy_, dbeta_, dw_;
  Vector<double> z_dot_x_;
};

}  // namespace

Tokens<double> backward(Rule rule, const Tokens<double>& tokens, Checkpoint<double> kept,
                        const Matrix<double>& d_o, Bands<double>& dM) {
  Tokens<double> d = Backward(rule, tokens, std::move(kept.errors), d_o).run(kept.M, dM);
  if (tokens.g.cols() == 1) d.g = d.g.rowwise().sum().eval();
  if (tokens.beta.cols() == 1) d.beta = d.beta.rowwise().sum().eval();
  return d;
}

}  // namespace fla_verify::recurrences
