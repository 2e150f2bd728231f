#include "fuzz/controls/launch.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdio>

#include "fuzz/controls/layers.h"

namespace fla_verify::controls {
namespace {

bool is_state(const FlaTensor& t) { return std::string_view(t.name).ends_with("_state"); }
bool is_parameter(const FlaTensor& t) { return t.tensor.ndim < 3; }
bool is_index(const FlaTensor& t) { return t.tensor.dtype.code == kDLInt; }
int head_axis(const FlaTensor& t) { return is_parameter(t) ? 0 : (is_state(t) ? 1 : 2); }
int64_t heads_of(const FlaTensor& t) { return t.tensor.shape[head_axis(t)]; }

int64_t index_at(const DLTensor& tensor, int64_t i) {
  if (tensor.dtype.bits == 64) return static_cast<const int64_t*>(tensor.data)[i * tensor.strides[0]];
  return static_cast<const int32_t*>(tensor.data)[i * tensor.strides[0]];
}

uint16_t bf16_bits(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// The finite magnitudes of an fp8 type, by their codes.
std::span<const float> fp8_magnitudes(DLDataType type) {
  const auto table = [](int mantissa_bits, int bias) {
    std::array<float, 128> values{};
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> mantissa_bits, leading = exponent > 0 ? 1 << mantissa_bits : 0;
      values[code] = std::ldexp(static_cast<float>(leading + code % (1 << mantissa_bits)),
                                std::max(exponent, 1) - bias - mantissa_bits);
    }
    return values;
  };
  static const std::array<float, 128> e4m3 = table(3, 7), e5m2 = table(2, 15);
  return type.code == FLA_FLOAT8_E4M3 ? std::span(e4m3).first(127) : std::span(e5m2).first(124);
}

float from_fp8(DLDataType type, uint8_t bits) {
  const std::span<const float> magnitudes = fp8_magnitudes(type);
  const size_t code = bits & 0x7F;
  return (code < magnitudes.size() ? magnitudes[code] : NAN) * (bits > 0x7F ? -1.0F : 1.0F);
}

// To nearest and even. It saturates, as a GPU's conversion does.
uint8_t fp8_bits(DLDataType type, float x) {
  if (std::isnan(x)) return 0x7F;
  const std::span<const float> sizes = fp8_magnitudes(type);
  const auto above = std::lower_bound(sizes.begin() + 1, sizes.end() - 1, std::abs(x)) - sizes.begin();
  const float middle = (sizes[above - 1] + sizes[above]) / 2;
  const bool up = std::abs(x) > middle || (std::abs(x) == middle && above % 2 == 0);
  return (up ? above : above - 1) | (x < 0 ? 0x80 : 0);
}

float read_element(const DLTensor& tensor, int64_t offset) {
  if (tensor.dtype.bits == 8) return from_fp8(tensor.dtype, static_cast<const uint8_t*>(tensor.data)[offset]);
  if (tensor.dtype.bits == 32) return static_cast<const float*>(tensor.data)[offset];
  if (tensor.dtype.code == kDLBfloat) return from_bf16(static_cast<const uint16_t*>(tensor.data)[offset]);
  return static_cast<const _Float16*>(tensor.data)[offset];
}

void write_element(const DLTensor& tensor, int64_t offset, float value) {
  if (tensor.dtype.bits == 32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else if (tensor.dtype.bits == 8) {
    static_cast<uint8_t*>(tensor.data)[offset] = fp8_bits(tensor.dtype, value);
  } else if (tensor.dtype.code == kDLBfloat) {
    static_cast<uint16_t*>(tensor.data)[offset] = bf16_bits(value);
  } else {
    static_cast<_Float16*>(tensor.data)[offset] = static_cast<_Float16>(value);
  }
}

}  // namespace

float round_to_bf16(float x) { return from_bf16(bf16_bits(x)); }

Matrices evaluate(const Head& head, const Scanner& scanner) {
  if (head.op == "based") return based(head);
  if (head.op == "path_attn") return path_attn(head);
  if (head.op == "path_fwd_stage") return path_fwd_stage(head);
  if (head.op == "scaled_dot_kkt") return scaled_dot_kkt(head);
  if (head.op == "solve_tril") return solve_tril(head);
  if (head.op == "gdn2") return gdn2(head);
  if (head.op == "rwkv7") return rwkv7(head);
  if (head.op == "mamba2") return mamba2(head);
  return recurrence(head, scanner);
}

void Launch::run() {
  Head head{.op = call_.op, .backward = backward_};
  for (const FlaOption& option : std::span(call_.options, call_.option_count)) {
    head.options[option.name] = static_cast<float>(option.number);
  }
  const auto flush = [this](const Sums& sums, const Sequence& sequence) {
    for (const auto& [place, sum] : sums)
      store(*place.first, locate(*place.first, sequence, place.second), sum);
  };
  zero_unowned_tokens();
  Sums of_call;
  for (const Sequence& sequence : sequences()) {
    if (sequence.state < 0) continue;
    Sums of_sequence;
    head.origin = sequence.begin;
    for (head.index = 0; head.index < wide_heads(); ++head.index)
      run_head(sequence, head, of_sequence, of_call);
    flush(of_sequence, sequence);
  }
  flush(of_call, {});
}

// An output on narrow heads is the same for every head of a group.
void Launch::run_head(const Sequence& sequence, Head& head, Sums& of_sequence, Sums& of_call) {
  for (const FlaTensor& tensor : tensors()) {
    if ((tensor.access & FLA_READ) == 0 || is_index(tensor)) continue;
    head.tensors[tensor.name] =
        load(tensor, locate(tensor, sequence, narrow_head(head.index, heads_of(tensor))));
  }
  const Matrices results = compute(head);
  for (const FlaTensor& tensor : tensors()) {
    const auto result = results.find(tensor.name);
    if ((tensor.access & FLA_WRITE) == 0 || result == results.end()) continue;
    Sums& sums = is_parameter(tensor) ? of_call : of_sequence;
    const auto [sum, first] =
        sums.try_emplace({&tensor, narrow_head(head.index, heads_of(tensor))}, result->second);
    if (!first && backward_) sum->second = sum->second + result->second;
  }
}

void Launch::zero_unowned_tokens() const {
  const DLTensor* offsets = fla_tensor(&call_, "cu_seqlens");
  for (const FlaTensor& tensor : tensors()) {
    if (offsets == nullptr || (tensor.access & FLA_WRITE) == 0 || head_axis(tensor) != 2) continue;
    const Sequence tail{.begin = index_at(*offsets, offsets->shape[0] - 1), .end = tensor.tensor.shape[1]};
    for (int64_t head = 0; head < heads_of(tensor); ++head) {
      const Window window = Launch::locate(tensor, tail, head);
      Launch::store(tensor, window, Matrix(window.rows, window.columns));
    }
  }
}

std::vector<Sequence> Launch::sequences() const {
  const DLTensor *offsets = fla_tensor(&call_, "cu_seqlens"), *slots = fla_tensor(&call_, "state_indices");
  const int64_t* shape = tensors().front().tensor.shape;
  std::vector<Sequence> all(offsets != nullptr ? offsets->shape[0] - 1 : shape[0]);
  for (int64_t n = 0; n < std::ssize(all); ++n) {
    all[n] = {n, 0, shape[1], slots != nullptr ? index_at(*slots, n) : n};
    if (offsets != nullptr) all[n] = {0, index_at(*offsets, n), index_at(*offsets, n + 1), all[n].state};
  }
  return all;
}

int64_t Launch::wide_heads() const {
  int64_t most = 1;
  for (const FlaTensor& tensor : tensors()) most = is_index(tensor) ? most : std::max(most, heads_of(tensor));
  return most;
}

int64_t Launch::narrow_head(int64_t wide, int64_t narrow_heads) const {
  return wide / (wide_heads() / narrow_heads);
}

Window Launch::locate(const FlaTensor& tensor, const Sequence& sequence, int64_t head) const {
  const int64_t *shape = tensor.tensor.shape, *strides = tensor.tensor.strides;
  const int axis = head_axis(tensor), last = tensor.tensor.ndim - 1;
  Window window{.first = head * strides[axis],
                .columns = last > axis ? shape[last] : 1,
                .column_stride = strides[last]};
  if (is_parameter(tensor)) return window;
  window.first += is_state(tensor) ? sequence.state * strides[0]
                                   : sequence.batch * strides[0] + sequence.begin * strides[1];
  window.rows = is_state(tensor) ? shape[2] : sequence.end - sequence.begin;
  window.row_stride = strides[is_state(tensor) ? 2 : 1];
  return window;
}

int64_t Launch::row_offset(const Window& window, int64_t row) const {
  return window.first + row * window.row_stride;
}

Matrix Launch::load(const FlaTensor& tensor, const Window& window) const {
  Matrix values(window.rows, window.columns);
  for (int64_t i = 0; i < window.rows; ++i) {
    const int64_t row = row_offset(window, i);
    for (int64_t j = 0; j < window.columns; ++j)
      values[i][j] = read_element(tensor.tensor, row + j * window.column_stride);
  }
  return values;
}

void Launch::store(const FlaTensor& tensor, const Window& window, const Matrix& values) const {
  for (int64_t i = 0; i < window.rows; ++i) {
    const int64_t row = row_offset(window, i);
    for (int64_t j = 0; j < window.columns; ++j)
      write_element(tensor.tensor, row + j * window.column_stride, values[i][j]);
  }
}

std::string_view refusal(const FlaCall& call) {
  for (const FlaTensor& tensor : std::span(call.tensors, call.tensor_count)) {
    if (!is_index(tensor) && tensor.tensor.dtype.bits == 64) return "it works in fp32, and takes no fp64";
  }
  return fla_tensor(&call, "dk_cache") != nullptr ? "it takes no cotangent on k_cache" : "";
}

int answer(const FlaCall& call, std::string_view refusal) {
  if (refusal.empty()) return FLA_OK;
  std::snprintf(call.message, FLA_MESSAGE_BYTES, "%.*s", static_cast<int>(refusal.size()), refusal.data());
  return FLA_UNSUPPORTED;
}

}  // namespace fla_verify::controls
