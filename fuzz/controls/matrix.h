// Just enough of a float matrix. The controls and mutants share no code with reference/, not even Eigen.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace fla_verify::controls {

struct Matrix {
  Matrix() = default;
  Matrix(int64_t rows, int64_t columns, float value = 0)
      : rows(rows), columns(columns), data(rows * columns, value) {}

  float* operator[](int64_t i) { return data.data() + i * columns; }
  const float* operator[](int64_t i) const { return data.data() + i * columns; }

  int64_t rows = 0, columns = 0;
  std::vector<float> data;
};

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float sigmoid_slope(float x) { return sigmoid(x) * sigmoid(-x); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

inline float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// to += factor from
inline void add_scaled(float* to, float factor, const float* from, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

template <class Function>
Matrix map(Matrix x, Function f) {
  for (float& value : x.data) value = f(value);
  return x;
}

// Element by element. The right operand may be one row or one column, and is then repeated.
Matrix operator+(Matrix a, const Matrix& b);
Matrix operator-(Matrix a, const Matrix& b);
Matrix operator*(Matrix a, const Matrix& b);
Matrix operator*(float factor, Matrix x);

Matrix matmul(const Matrix& a, const Matrix& b);
Matrix transposed(const Matrix& x);
Matrix row_sums(const Matrix& x);
Matrix column_sums(const Matrix& x);

// Repeats a single column, or sums to one.
Matrix with_columns(const Matrix& x, int64_t columns);

// Keeps x_ij where j <= i + diagonal.
Matrix lower(Matrix x, int64_t diagonal = 0);

// Rows past the end of x are zero.
Matrix rows_of(const Matrix& x, int64_t first, int64_t count);

// Writes as many of the rows as fit.
void put_rows(Matrix& to, int64_t first, const Matrix& rows);

// (I + the strictly lower part of a)^-1, by forward substitution. Columns past a's rows are zero.
Matrix unit_lower_inverse(const Matrix& a);

}  // namespace fla_verify::controls
