// The driver: cuts a call into heads of sequences, runs an operator's maths on each, and joins the results.
#include "reference/core/evaluate.h"
#include "reference/tensor/error.h"

#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <stdexcept>

#include "reference/core/derivative.h"
#include "reference/core/head.h"
#include "reference/core/tape.h"
#include "reference/tensor/denormals.h"
#include "reference/tensor/rounding.h"

namespace fla_verify {
namespace {

struct Task {
  Sequence sequence;
  int64_t head = 0;    // a wide one
  uint64_t index = 0;  // among all the call's sequences and heads
};

// Where one head's matrix lies in a tensor.
struct Window {
  int64_t first = 0, rows = 1, columns = 1, row_stride = 0;
};

// A C++ function under test may pass on a call that was spelled in another convention.
void check_axis_order(const Call& call, const Field& field) {
  const bool turned_state = field.axis("V") >= 0 && field.axis("K") > field.axis("V");
  if (field.axis("T") < field.head_axis() && (!turned_state || call.size("K") == call.size("V"))) return;
  throw InputError(
      fmt::format("{}: {} has the axes [{}]", call.op().name, field.name, fmt::join(field.axes, ", ")),
      "the definitions take tokens before heads, and states of K by V",
      "transpose the tensors, and make a new Call of find_operator()");
}

// How a field is cut into heads. It is worked out once, since a call may have 100,000 of them.
class Cut {
 public:
  Cut(const Call& call, const Field& field) : field_(&field), has_states_(field.axis("N") >= 0) {
    check_axis_order(call, field);
    const int axis = field.head_axis();
    heads_ = field.shape[axis];
    sharers_ = call.wide_heads() / heads_;
    width_ = element_count(Shape(field.shape.begin() + axis + 1, field.shape.end()));
    columns_ = axis + 1 < std::ssize(field.shape) ? field.shape.back() : 1;
    if (field.axis("T") >= 0) tokens_ = field.shape[field.axis("T")];
  }

  const std::string& name() const { return field_->name; }

  Window window(const Task& task) const {
    const int64_t head = task.head / sharers_;
    if (tokens_) {
      const int64_t token = task.sequence.batch * *tokens_ + task.sequence.begin;
      return {(token * heads_ + head) * width_, task.sequence.length(), width_, heads_ * width_};
    }
    const int64_t state = has_states_ ? task.sequence.state : 0;
    return {(state * heads_ + head) * width_, width_ / columns_, columns_, columns_};
  }

  // Every head of a group gives the same output on narrow heads; the first speaks for them.
  bool is_repeat(const Task& task) const { return field_->output != nullptr && task.head % sharers_ != 0; }

  // Whether several tasks add to the same elements: a shared head's gradient, or a parameter's.
  bool is_summed() const {
    return field_->kind == Field::Kind::gradient && (sharers_ > 1 || (!tokens_ && !has_states_));
  }

 private:
  const Field* field_;
  bool has_states_;
  std::optional<int64_t> tokens_;  // in a batch entry
  int64_t heads_, sharers_, width_, columns_;
};

// Of the floating fields.
std::vector<Cut> cuts_of(const Call& call, const std::vector<Field>& fields) {
  std::vector<Cut> cuts;
  for (const Field& field : fields) {
    if (is_floating(field.dtype)) cuts.emplace_back(call, field);
  }
  return cuts;
}

Matrix<double> gather(const Tensor& tensor, const Window& window) {
  Matrix<double> matrix(window.rows, window.columns);
  if (window.row_stride == window.columns) {
    tensor.read(window.first, std::span(matrix.data(), matrix.size()));
    return matrix;
  }
  for (int64_t row = 0; row < window.rows; ++row) {
    tensor.read(window.first + row * window.row_stride, std::span(&matrix(row, 0), window.columns));
  }
  return matrix;
}

void scatter(const Matrix<double>& matrix, const Window& window, bool add, Tensor& fp64) {
  if (matrix.rows() != window.rows || matrix.cols() != window.columns) {
    throw std::logic_error("an operator returned a matrix whose shape is not in its description");
  }
  Eigen::Map<Matrix<double>, 0, Eigen::OuterStride<>> target(
      reinterpret_cast<double*>(fp64.bytes().data()) + window.first, window.rows, window.columns,
      Eigen::OuterStride<>(window.row_stride));
  if (add) {
    target += matrix;
  } else {
    target = matrix;
  }
}

Head<double> head_of(const Call& call, const std::vector<Cut>& arguments, const Task& task) {
  Head<double> head{call, task.sequence.length(), {}};
  for (const Cut& cut : arguments) {
    if (!cut.is_repeat(task))
      head.tensors.emplace(cut.name(), gather(call.tensor(cut.name()), cut.window(task)));
  }
  return head;
}

// An empty sequence hands its state on, and that state's cotangent back.
Matrices<double> pass_states(const Head<double>& head) {
  Matrices<double> results;
  for (const OutputSpec& output : head.call.op().outputs) {
    if (output.resumes.empty()) continue;
    if (head.has(output.resumes)) results[output.name] = head[output.resumes];
    if (head.has("d" + output.name)) results["d" + output.resumes] = head["d" + output.name];
  }
  return results;
}

// Longest first, to keep threads busy. Sums follow this order.
std::vector<Task> tasks_of(const Call& call) {
  std::vector<Task> tasks;
  for (const Sequence& sequence : call.sequences()) {
    if (sequence.state < 0) continue;
    for (int64_t head = 0; head < call.wide_heads(); ++head) tasks.push_back({sequence, head, tasks.size()});
  }
  std::ranges::stable_sort(tasks, std::greater(), [](const Task& task) { return task.sequence.length(); });
  return tasks;
}

// Zeros, except that a pool starts as it is in `inputs`.
Tensors blank_results(const Call& call, const Tensors& inputs) {
  Tensors results;
  for (const Field& field : call.results()) {
    Tensor& result = results[field.name] = Tensor(DType::fp64, field.shape);
    if (!call.pooled() || field.kind != Field::Kind::output) continue;
    if (const auto pool = inputs.find(field.output->resumes); pool != inputs.end()) {
      result.write(0, pool->second.values());
    }
  }
  return results;
}

void store(const std::vector<Cut>& cuts, const Task& task, const Matrices<double>& matrices, bool summed,
           Tensors& results) {
  for (const Cut& cut : cuts) {
    if (cut.is_summed() != summed || cut.is_repeat(task)) continue;
    if (const auto matrix = matrices.find(cut.name()); matrix != matrices.end())
      scatter(matrix->second, cut.window(task), summed, results.at(cut.name()));
  }
}

// Waking threads costs more than a few tokens do.
int threads_for(const Call& call, int64_t tasks) {
  if (omp_in_parallel() != 0 || call.size("B") * call.size("T") * call.wide_heads() < 64) return 1;
  return static_cast<int>(std::clamp<int64_t>(tasks, 1, omp_get_max_threads()));
}

// Threads wait for their turn at the sums. On a busy machine a wait can last a time slice, so thousands of
// short tasks take their turns in batches.
std::vector<std::span<const Task>> batches_of(const std::vector<Task>& tasks) {
  constexpr int64_t kBatchesPerThread = 32, kFewestTokens = 32;
  const auto work_of = [](const Task& task) { return task.sequence.length() + 1; };
  const int64_t total = std::transform_reduce(tasks.begin(), tasks.end(), int64_t{0}, std::plus(), work_of);
  const int64_t enough = std::max(kFewestTokens, total / (kBatchesPerThread * omp_get_max_threads()));
  std::vector<std::span<const Task>> batches;
  for (auto end = tasks.begin(); end != tasks.end();) {
    const auto begin = end;
    for (int64_t work = 0; end != tasks.end() && work < enough; ++end) work += work_of(*end);
    batches.emplace_back(begin, end);
  }
  return batches;
}

Tensors for_each_head(const Call& call, Tensors results,
                      const std::function<Matrices<double>(const Task&, const Head<double>&)>& evaluate) {
  const std::vector<Cut> inputs = cuts_of(call, call.arguments()), outputs = cuts_of(call, call.results());
  const std::vector<Task> tasks = tasks_of(call);
  std::exception_ptr failure;
  const auto guarded = [&failure](const auto& work) {
    try {
      work();
    } catch (...) {
#pragma omp critical(fla_verify_evaluate_failure)
      failure = std::current_exception();
    }
  };
  const std::vector<std::span<const Task>> batches = batches_of(tasks);
#pragma omp parallel for ordered schedule(dynamic) num_threads(threads_for(call, std::ssize(batches)))
  for (const std::span<const Task>& batch : batches) {
    std::vector<Matrices<double>> evaluated;
    guarded([&] {
      const FlushDenormals flush;
      for (const Task& task : batch) {
        evaluated.push_back(evaluate(task, head_of(call, inputs, task)));
        store(outputs, task, evaluated.back(), false, results);
      }
    });
#pragma omp ordered
    guarded([&] {
      for (size_t i = 0; i < evaluated.size(); ++i) store(outputs, batch[i], evaluated[i], true, results);
    });
  }
  if (failure) std::rethrow_exception(failure);
  return results;
}

void round_results(const Call& call, const Task& task, const Rounding& run, Matrices<double>& matrices) {
  NoiseKey key{.site = ~uint64_t{0}, .stream = task.index};
  for (const Field& field : call.results()) {
    --key.site;
    const auto found = matrices.find(field.name);
    if (found == matrices.end()) continue;
    Matrix<double>& matrix = found->second;
    Rounding rounding = run;
    rounding.precision = std::min(run.precision, precision_of(field.dtype));
    apply_rounding<double>(rounding, key, std::span(matrix.data(), matrix.size()), matrix.data());
  }
}

}  // namespace

Tensors evaluate_oracle(const Call& call) {
  return for_each_head(call, blank_results(call, call.tensors()), [&](const Task&, const Head<double>& head) {
    return head.length == 0 ? pass_states(head) : call.op().head->oracle(head);
  });
}

Tensors evaluate_chunked(const Call& call, const Rounding& rounding, double* peak) {
  if (rounding.phase < 0 || rounding.phase >= rounding.chunk) {
    throw std::invalid_argument("evaluate_chunked needs 0 <= phase < chunk");
  }
  if (peak != nullptr) *peak = 0;
  return for_each_head(
      call, blank_results(call, call.tensors()), [&](const Task& task, const Head<double>& head) {
        const std::unique_ptr<Tape> tape = Tape::make(rounding, call.backward(), peak != nullptr);
        tape->begin_head(task.index);
        Matrices<double> matrices =
            head.length == 0 ? pass_states(head) : call.op().head->chunked(head, *tape);
        if (is_random(rounding)) round_results(call, task, rounding, matrices);
        if (peak != nullptr) {
#pragma omp critical(fla_verify_evaluate_peak)
          *peak = std::max(*peak, tape->peak());
        }
        return matrices;
      });
}

Tensors directional_derivative(const Call& call, const Tensors& direction) {
  constexpr double kStep = 0x1p-80;
  const Call forward = call.forward_only();
  for (const auto& [name, tensor] : direction) {
    if (forward.tensor(name).shape() != tensor.shape()) {
      throw std::invalid_argument("the direction for " + name + " does not have that input's shape");
    }
  }
  return for_each_head(
      forward, blank_results(forward, direction), [&](const Task& task, const Head<double>& head) {
        Head<double> tangent{forward, task.sequence.length(), {}};
        for (const auto& [name, tensor] : direction) {
          tangent.tensors[name] = gather(tensor, Cut(forward, *forward.find_field(name)).window(task));
        }
        if (tangent.length == 0) return pass_states(tangent);

        Head<Complex> moved{forward, tangent.length, {}};
        for (const auto& [name, matrix] : head.tensors) {
          moved.tensors[name] = matrix.cast<Complex>();
          if (tangent.has(name)) moved.tensors[name].imag() = kStep * tangent[name];
        }
        Matrices<double> derivatives;
        for (const auto& [name, output] : forward.op().head->complex_forward(moved)) {
          derivatives[name] = output.imag() / kStep;
        }
        return derivatives;
      });
}

}  // namespace fla_verify
