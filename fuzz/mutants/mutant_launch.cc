// The faults that lie in how a kernel finds, loads and stores its data, and in what surrounds its maths.
#include <bit>
#include <cmath>
#include <random>
#include <tuple>

#include "fuzz/controls/launch.h"
#include "fuzz/mutants/chunked.h"

namespace fla_verify::mutants {
namespace {

using namespace controls;

constexpr int64_t kGridLimit = 65535, kValueTile = 64, kBlock = 16;

int64_t whole_chunks(int64_t tokens) { return (tokens + kChunk - 1) / kChunk * kChunk; }

// The table of chunks numbers only the sequences that yield one; each chunk then looks its sequence up.
std::vector<Sequence> numbered_by_chunks(const std::vector<Sequence>& all) {
  std::vector<Sequence> work;
  size_t number = 0;
  for (const Sequence& sequence : all) {
    if (sequence.end == sequence.begin) {
      work.push_back(sequence);
      continue;
    }
    Sequence& found = work.emplace_back(all[number++]);
    found.end = std::min(found.end, found.begin + whole_chunks(sequence.end - sequence.begin));
  }
  return work;
}

// The key has the offsets' address and the shapes, but not the offsets themselves.
std::vector<Sequence> cached(std::vector<Sequence> fresh, const DLTensor& offsets, int64_t tokens) {
  static std::tuple<const void*, size_t, int64_t> key;
  static std::vector<Sequence> table;
  if (const std::tuple current(offsets.data, fresh.size(), tokens); key != current) {
    key = current;
    table = fresh;
  }
  for (size_t n = 0; n < fresh.size(); ++n) fresh[n] = {0, table[n].begin, table[n].end, fresh[n].state};
  return fresh;
}

// Nothing stops the loader from refilling a tile's row before its reader is done. The schedule changes from
// call to call, and now and then the loader is first.
void refill_early(Matrix& rows) {
  static std::minstd_rand schedule;  // NOLINT(bugprone-random-generator-seed): a self-test must be repeatable
  for (int64_t next = kChunk; next < rows.rows; next += kChunk) {
    if (schedule() % 64 == 0) put_rows(rows, next - kChunk, rows_of(rows, next, 1));
  }
}

Head with_last_value_tile_only(Head head) {
  for (auto& [name, cotangent] : head.tensors) {
    if (name != "do" && name != "dfinal_state") continue;
    const int64_t before = (cotangent.columns - 1) / kValueTile * kValueTile;
    for (int64_t i = 0; i < cotangent.rows; ++i) std::fill_n(cotangent[i], before, 0.0F);
  }
  return head;
}

// Based, with the part of its gradients that passes through the denominator counted `times` times.
Matrices based_with_denominator(Head head, float times) {
  Matrices results = based(head);
  if (!head.backward || !head.flag("use_norm") || !head.has("do") || times == 1) return results;
  const Matrix shares = map(results["z"], [](float z) { return -1 / (z + 1e-6F); });
  head.tensors["dz"] = (times - 1) * row_sums(head["do"] * results["o"]) * shares;
  head.tensors.erase("do");
  const Matrices extra = based(head);
  for (const char* name : {"dq", "dk"}) results[name] = results[name] + extra.at(name);
  return results;
}

Matrices based_with_fp16_numerator(Head head) {
  if (head.backward || !head.flag("use_norm")) return based(head);
  head.options["use_norm"] = 0;
  Matrices results = based(head);
  results["o"] = map(results["o"], [](float x) { return static_cast<float>(static_cast<_Float16>(x)); }) *
                 map(results["z"], [](float z) { return 1 / (z + 1e-6F); });
  return results;
}

Matrices solve_by_squaring(const Head& head) {
  Matrices results = solve_tril(head);
  const Matrix& A = head["A"];
  for (int64_t first = 0; first < A.rows; first += A.columns) {
    put_rows(results["A_inv"], first, inverse_by_squaring(lower(rows_of(A, first, A.columns), -1)));
  }
  return results;
}

class MutantLaunch : public Launch {
 public:
  MutantLaunch(const FlaCall& call, bool backward, Fault fault) : Launch(call, backward), fault_(fault) {}

 protected:
  std::vector<Sequence> sequences() const override {
    std::vector<Sequence> all = Launch::sequences();
    if (fault_ == Fault::grid_limit) all.resize(std::min<size_t>(all.size(), kGridLimit / wide_heads()));
    const DLTensor* offsets = fla_tensor(&call(), "cu_seqlens");
    if (offsets == nullptr) return all;
    if (fault_ == Fault::empty_sequence) return numbered_by_chunks(all);
    if (fault_ == Fault::stale_cache) return cached(all, *offsets, call().tensors[0].tensor.shape[1]);
    if (fault_ == Fault::sequence_boundary && fla_option(&call(), "output_final_state") == nullptr) {
      // Attention starts at the packed buffer's chunk edge. The earlier sequence, done later, keeps its rows.
      for (Sequence& sequence : all) sequence.begin -= sequence.begin % kChunk;
      std::ranges::reverse(all);
    }
    return all;
  }

  int64_t narrow_head(int64_t wide, int64_t narrow_heads) const override {
    return fault_ == Fault::head_mapping ? wide % narrow_heads : Launch::narrow_head(wide, narrow_heads);
  }

  Window locate(const FlaTensor& tensor, const Sequence& sequence, int64_t head) const override {
    const int64_t* shape = tensor.tensor.shape;
    if (is(Fault::layout_assumed, tensor, "k")) {
      int64_t dense[] = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
      FlaTensor assumed = tensor;
      assumed.tensor.strides = dense;
      return Launch::locate(assumed, sequence, head);
    }
    Window window = Launch::locate(tensor, sequence, head);
    if (is(Fault::kv_axis_mixup, tensor, "dv"))
      window.first += head * (fla_tensor(&call(), "k")->shape[3] - shape[3]);
    return window;
  }

  int64_t row_offset(const Window& window, int64_t row) const override {
    const int64_t offset = Launch::row_offset(window, row);
    return fault_ == Fault::index_overflow ? static_cast<int32_t>(offset) : offset;
  }

  Matrix load(const FlaTensor& tensor, const Window& window) const override {
    Matrix values = Launch::load(tensor, window);
    if (is(Fault::narrow_intermediate, tensor, "beta")) return map(values, round_to_bf16);
    if (is(Fault::state_handoff, tensor, "initial_state") && call().tensors[0].tensor.shape[1] > 1)
      return 0 * values;
    if (is(Fault::sync_hazard, tensor, "v")) refill_early(values);

    // The load spans a tile whose width is a power of two, and the surplus meets zeros.
    const bool gate = fla_tensor(&call(), "gv") != nullptr;
    if (is(Fault::overread, tensor, gate ? "gv" : "q")) {
      Window surplus = window;
      surplus.first += window.columns * window.column_stride;
      surplus.columns = static_cast<int64_t>(std::bit_ceil<uint64_t>(window.columns)) - window.columns;
      const Matrix stray = Launch::load(tensor, surplus);
      return values + row_sums(map(stray, [gate](float x) { return 0 * (gate ? std::exp(x) : x); }));
    }
    return values;
  }

  void store(const FlaTensor& tensor, const Window& window, const Matrix& values) const override {
    if (is(Fault::unwritten_memory, tensor, "A")) {
      for (int64_t i = 0; i < window.rows; ++i) {
        const int64_t written = std::min(window.columns, (i % window.columns / kBlock + 1) * kBlock);
        Launch::store(tensor, {row_offset(window, i), 1, written, 0, window.column_stride},
                      rows_of(values, i, 1));
      }
      return;
    }
    Launch::store(tensor, window, values);

    // The last chunk is accumulated whole. Its padding rows hold the last token's value.
    const bool gate = fla_tensor(&call(), "g") != nullptr || fla_tensor(&call(), "gv") != nullptr;
    if (gate ? is(Fault::overwrite, tensor, "dg") || is(Fault::overwrite, tensor, "dgv")
             : is(Fault::overwrite, tensor, "dk")) {
      Window padding = window;
      padding.first = row_offset(window, window.rows);
      padding.rows = whole_chunks(window.rows) - window.rows;
      if (padding.rows > 0)
        Launch::store(tensor, padding, Launch::load(tensor, padding) + rows_of(values, window.rows - 1, 1));
    }
  }

  Matrices compute(const Head& head) override {
    const auto tiles = [&] { return (head["v"].columns + kValueTile - 1) / kValueTile; };
    if (head.op == "based") {
      if (fault_ == Fault::split_reduction) return based_with_denominator(head, static_cast<float>(tiles()));
      if (fault_ == Fault::option_path) return based_with_denominator(head, 0);
      if (fault_ == Fault::narrow_intermediate) return based_with_fp16_numerator(head);
    }
    if (head.op == "solve_tril" && fault_ == Fault::unstable_inverse) return solve_by_squaring(head);
    if (fault_ == Fault::norm_epsilon) {
      Head changed = head;
      changed.norm_epsilon *= static_cast<float>(head["k"].columns);
      return run_maths(changed);
    }
    Matrices results = run_maths(head);

    // Each tile of V owes a part of dq, and stores it where it should add it.
    if (fault_ == Fault::split_reduction && head.backward && tiles() > 1) {
      results["dq"] = run_maths(with_last_value_tile_only(head))["dq"];
    }
    return results;
  }

 private:
  Matrices run_maths(const Head& head) {
    return evaluate(head, chunked_scanner({.fault = fault_,
                                           .gated = head.has("g") || head.has("gv"),
                                           .dtype = call().tensors[0].tensor.dtype,
                                           .origin = head.origin,
                                           .gate_sum = &gate_sums_[head.index],
                                           .workspace = static_cast<float*>(call().workspace)}));
  }

  bool is(Fault fault, const FlaTensor& tensor, std::string_view name) const {
    return fault_ == fault && tensor.name == name;
  }

  Fault fault_;
  std::map<int64_t, Matrix> gate_sums_;  // by head
};

}  // namespace

void run_mutant(const FlaCall& call, bool backward, Fault fault) {
  MutantLaunch(call, backward, fault).run();
}

}  // namespace fla_verify::mutants
