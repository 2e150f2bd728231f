// The driver: cuts a call into heads of sequences, runs an operator's maths on each, and joins the results.
#include "reference/core/evaluate.h"

#include <omp.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <stdexcept>

#include "reference/core/denormals.h"
#include "reference/core/derivative.h"
#include "reference/core/head.h"
#include "reference/core/noise.h"
#include "reference/core/tape.h"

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

bool on_narrow_heads(const Call& call, const Field& field) {
  return field.shape[field.head_axis()] != call.wide_heads();
}

Window window_of(const Call& call, const Field& field, const Task& task) {
  const int axis = field.head_axis();
  const int64_t heads = field.shape[axis];
  const int64_t head = task.head / (call.wide_heads() / heads);
  const int64_t width = element_count(Shape(field.shape.begin() + axis + 1, field.shape.end()));
  if (const int tokens = field.axis("T"); tokens >= 0) {
    const int64_t token = task.sequence.batch * field.shape[tokens] + task.sequence.begin;
    return {(token * heads + head) * width, task.sequence.length(), width, heads * width};
  }
  const int64_t state = field.axis("N") >= 0 ? task.sequence.state : 0;
  const int64_t columns = axis + 1 < std::ssize(field.shape) ? field.shape.back() : 1;
  return {(state * heads + head) * width, width / columns, columns, columns};
}

Matrix<double> gather(const Tensor& tensor, const Window& window) {
  Matrix<double> matrix(window.rows, window.columns);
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

// Every head of a group gives the same output on narrow heads; the first speaks for them.
bool is_repeat(const Call& call, const Field& field, const Task& task) {
  return field.output != nullptr && on_narrow_heads(call, field) && task.head % call.group_size() != 0;
}

// Whether several tasks add to the same elements: a shared head's gradient, or a parameter's.
bool is_summed(const Call& call, const Field& field) {
  if (field.kind != Field::Kind::gradient) return false;
  return on_narrow_heads(call, field) || (field.axis("T") < 0 && field.axis("N") < 0);
}

Head<double> head_of(const Call& call, const Task& task) {
  Head<double> head{call, task.sequence.length(), {}};
  for (const Field& field : call.arguments()) {
    if (!is_floating(field.dtype) || is_repeat(call, field, task)) continue;
    head.tensors[field.name] = gather(call.tensor(field.name), window_of(call, field, task));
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

void store(const Call& call, const Task& task, const Matrices<double>& matrices, bool summed,
           Tensors& results) {
  for (const Field& field : call.results()) {
    const auto matrix = matrices.find(field.name);
    if (matrix == matrices.end() || is_summed(call, field) != summed || is_repeat(call, field, task))
      continue;
    scatter(matrix->second, window_of(call, field, task), summed, results.at(field.name));
  }
}

// Waking threads costs more than a few tokens do.
int threads_for(const Call& call, int64_t tasks) {
  if (omp_in_parallel() != 0 || call.size("B") * call.size("T") * call.wide_heads() < 64) return 1;
  return static_cast<int>(std::clamp<int64_t>(tasks, 1, omp_get_max_threads()));
}

Tensors for_each_head(const Call& call, Tensors results,
                      const std::function<Matrices<double>(const Task&)>& evaluate) {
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
#pragma omp parallel for ordered schedule(dynamic) num_threads(threads_for(call, std::ssize(tasks)))
  for (size_t i = 0; i < tasks.size(); ++i) {
    Matrices<double> matrices;
    guarded([&] {
      const FlushDenormals flush;
      matrices = evaluate(tasks[i]);
      store(call, tasks[i], matrices, false, results);
    });
#pragma omp ordered
    guarded([&] { store(call, tasks[i], matrices, true, results); });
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
  return for_each_head(call, blank_results(call, call.tensors()), [&](const Task& task) {
    const Head<double> head = head_of(call, task);
    return head.length == 0 ? pass_states(head) : call.op().head->oracle(head);
  });
}

Tensors evaluate_chunked(const Call& call, const Rounding& rounding, double* peak) {
  if (rounding.phase < 0 || rounding.phase >= rounding.chunk) {
    throw std::invalid_argument("evaluate_chunked needs 0 <= phase < chunk");
  }
  if (peak != nullptr) *peak = 0;
  return for_each_head(call, blank_results(call, call.tensors()), [&](const Task& task) {
    const Head<double> head = head_of(call, task);
    const std::unique_ptr<Tape> tape = Tape::make(rounding, call.backward(), peak != nullptr);
    tape->begin_head(task.index);
    Matrices<double> matrices = head.length == 0 ? pass_states(head) : call.op().head->chunked(head, *tape);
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
  return for_each_head(forward, blank_results(forward, direction), [&](const Task& task) {
    Head<double> tangent{forward, task.sequence.length(), {}};
    for (const auto& [name, tensor] : direction) {
      tangent.tensors[name] = gather(tensor, window_of(forward, *forward.find_field(name), task));
    }
    if (tangent.length == 0) return pass_states(tangent);

    Head<Complex> moved{forward, tangent.length, {}};
    for (const auto& [name, matrix] : head_of(forward, task).tensors) {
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
