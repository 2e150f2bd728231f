#include "fuzz/controls/matrix.h"

#include <functional>
#include <numeric>

namespace fla_verify::controls {
namespace {

template <class Function>
Matrix combine(Matrix a, const Matrix& b, Function f) {
  for (int64_t i = 0; i < a.rows; ++i) {
    const float* other = b[b.rows == 1 ? 0 : i];
    if (b.columns == 1) {
      std::transform(a[i], a[i + 1], a[i], [f, repeated = *other](float x) { return f(x, repeated); });
    } else {
      std::transform(a[i], a[i + 1], other, a[i], f);
    }
  }
  return a;
}

}  // namespace

Matrix operator+(Matrix a, const Matrix& b) { return combine(std::move(a), b, std::plus()); }
Matrix operator-(Matrix a, const Matrix& b) { return combine(std::move(a), b, std::minus()); }
Matrix operator*(Matrix a, const Matrix& b) { return combine(std::move(a), b, std::multiplies()); }

Matrix operator*(float factor, Matrix x) {
  return map(std::move(x), [factor](float value) { return factor * value; });
}

// Four terms at a time, which saves three in four stores.
Matrix matmul(const Matrix& a, const Matrix& b) {
  Matrix product(a.rows, b.columns);
  const int64_t n = b.columns;
  for (int64_t i = 0; i < a.rows; ++i) {
    float* out = product[i];
    int64_t k = 0;
    for (; k + 4 <= a.columns; k += 4) {
      const float *x = a[i] + k, *y = b[k];
#pragma omp simd
      for (int64_t j = 0; j < n; ++j) {
        out[j] += (x[0] * y[j] + x[1] * y[n + j]) + (x[2] * y[2 * n + j] + x[3] * y[3 * n + j]);
      }
    }
    for (; k < a.columns; ++k) add_scaled(out, a[i][k], b[k], n);
  }
  return product;
}

Matrix transposed(const Matrix& x) {
  Matrix result(x.columns, x.rows);
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t j = 0; j < x.columns; ++j) result[j][i] = x[i][j];
  }
  return result;
}

Matrix row_sums(const Matrix& x) {
  Matrix sums(x.rows, 1);
  for (int64_t i = 0; i < x.rows; ++i) sums[i][0] = std::accumulate(x[i], x[i + 1], 0.0F);
  return sums;
}

Matrix column_sums(const Matrix& x) { return matmul(Matrix(1, x.rows, 1), x); }

Matrix with_columns(const Matrix& x, int64_t columns) {
  if (x.columns == columns) return x;
  return columns == 1 ? row_sums(x) : Matrix(x.rows, columns) + x;
}

Matrix lower(Matrix x, int64_t diagonal) {
  for (int64_t i = 0; i < x.rows; ++i)
    std::fill(x[i] + std::min(i + diagonal + 1, x.columns), x[i + 1], 0.0F);
  return x;
}

Matrix rows_of(const Matrix& x, int64_t first, int64_t count) {
  Matrix rows(count, x.columns);
  std::copy(x[first], x[std::min(first + count, x.rows)], rows[0]);
  return rows;
}

void put_rows(Matrix& to, int64_t first, const Matrix& rows) {
  std::copy(rows[0], rows[std::min(rows.rows, to.rows - first)], to[first]);
}

Matrix unit_lower_inverse(const Matrix& a) {
  Matrix inverse(a.rows, a.columns);
  for (int64_t i = 0; i < a.rows; ++i) {
    inverse[i][i] = 1;
    for (int64_t j = 0; j < i; ++j) add_scaled(inverse[i], -a[i][j], inverse[j], j + 1);
  }
  return inverse;
}

}  // namespace fla_verify::controls
