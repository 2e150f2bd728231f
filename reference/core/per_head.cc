// The evaluator of Operator::head: cuts a call into heads of sequences, runs the maths on each, and joins the
// results.
#include <omp.h>

#include <algorithm>
#include <functional>
#include <span>
#include <stdexcept>

#include "reference/core/parallel.h"
#include "reference/core/tape.h"
#include "reference/tensor/denormals.h"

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

// How a field is cut into heads. It is worked out once, since a call may have 100,000 of them.
class Cut {
 public:
  Cut(const Call& call, const Field& field)
      : field_(&field),
        per_token_(field.per_token()),
        heads_(field.heads()),
        sharers_(call.wide_heads() / heads_),
        width_(element_count(field.sizes())),
        columns_(field.sizes().empty() ? 1 : field.shape.back()),
        is_summed_(field.is_shared() || (field.kind == Field::Kind::gradient && sharers_ > 1)) {}

  const std::string& name() const { return field_->name; }

  Window window(const Task& task) const {
    const auto [position, count] = field_->positions_of(task.sequence);
    const int64_t first = (position * heads_ + task.head / sharers_) * width_;
    return per_token_ ? Window{first, count, width_, heads_ * width_}
                      : Window{first, width_ / columns_, columns_, columns_};
  }

  // Every head of a group gives the same output on narrow heads; the first speaks for them.
  bool is_repeat(const Task& task) const { return field_->output != nullptr && task.head % sharers_ != 0; }

  // Whether several tasks add to the same elements of a result: a shared head's gradient, or a weight's.
  bool is_summed() const { return is_summed_; }

 private:
  const Field* field_;
  bool per_token_;
  int64_t heads_, sharers_, width_, columns_;
  bool is_summed_;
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
  for (int64_t row = 0; row < window.rows; ++row) {
    tensor.read(window.first + row * window.row_stride, std::span(&matrix(row, 0), window.columns));
  }
  return matrix;
}

// Where `matrix` belongs.
Eigen::Map<Matrix<double>, 0, Eigen::OuterStride<>> window_of(Tensor& fp64, const Window& window,
                                                              const Matrix<double>& matrix) {
  if (matrix.rows() != window.rows || matrix.cols() != window.columns) {
    throw std::logic_error("an operator returned a matrix whose shape is not in its description");
  }
  return {reinterpret_cast<double*>(fp64.bytes().data()) + window.first, window.rows, window.columns,
          Eigen::OuterStride<>(window.row_stride)};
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

// A task stores the results that are its own. Its shares of sums wait, and are added in the tasks' order.
Tensors for_each_head(const Call& call, Tensors results,
                      const std::function<Matrices<double>(const Task&, const Head<double>&)>& evaluate) {
  const std::vector<Cut> inputs = cuts_of(call, call.arguments()), outputs = cuts_of(call, call.results());
  const std::vector<Task> tasks = tasks_of(call);
  std::vector<std::vector<std::pair<const Cut*, Matrix<double>>>> shares(tasks.size());

  // Waking threads costs more than a few tokens do.
  const bool alone = omp_in_parallel() != 0 || call.size("B") * call.size("T") * call.wide_heads() < 64;
  parallel_for(std::ssize(tasks), alone ? 1 : omp_get_max_threads(), [&](int64_t i) {
    const FlushDenormals flush;
    Matrices<double> matrices = evaluate(tasks[i], head_of(call, inputs, tasks[i]));
    for (const Cut& cut : outputs) {
      const auto matrix = matrices.find(cut.name());
      if (matrix == matrices.end() || cut.is_repeat(tasks[i])) continue;
      if (cut.is_summed()) {
        shares[i].emplace_back(&cut, std::move(matrix->second));
      } else {
        window_of(results.at(cut.name()), cut.window(tasks[i]), matrix->second) = matrix->second;
      }
    }
  });
  for (size_t i = 0; i < tasks.size(); ++i) {
    for (const auto& [cut, share] : shares[i])
      window_of(results.at(cut->name()), cut->window(tasks[i]), share) += share;
  }
  return results;
}

// Noise also rounds each head's results, to the finer of their stored type and the precision.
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

class PerHead final : public Evaluator {
 public:
  Tensors exact(const Call& call) const override {
    return for_each_head(call, blank_results(call, call.tensors()),
                         [&](const Task&, const Head<double>& head) {
                           return head.length == 0 ? pass_states(head) : call.op().head->oracle(head);
                         });
  }

  std::vector<Tensors> rounded(const Call& call, std::span<const Rounding> runs,
                               double* peak) const override {
    std::vector<Tensors> answers;
    for (const Rounding& rounding : runs) {
      const auto evaluate = [&](const Task& task, const Head<double>& head) {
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
      };
      answers.push_back(for_each_head(call, blank_results(call, call.tensors()), evaluate));
    }
    return answers;
  }

  // A complex step, Im f(x + i h direction) / h, subtracts nothing and so is exact to rounding.
  Tensors derivative(const Call& call, const Tensors& direction) const override {
    constexpr double kStep = 0x1p-80;
    if (call.op().head->complex_forward == nullptr) return {};
    return for_each_head(
        call, blank_results(call, direction), [&](const Task& task, const Head<double>& head) {
          Head<double> tangent{call, task.sequence.length(), {}};
          for (const auto& [name, tensor] : direction) {
            tangent.tensors[name] = gather(tensor, Cut(call, *call.find_field(name)).window(task));
          }
          if (tangent.length == 0) return pass_states(tangent);

          Head<Complex> moved{call, tangent.length, {}};
          for (const auto& [name, matrix] : head.tensors) {
            moved.tensors[name] = matrix.cast<Complex>();
            if (tangent.has(name)) moved.tensors[name].imag() = kStep * tangent[name];
          }
          Matrices<double> derivatives;
          for (const auto& [name, output] : call.op().head->complex_forward(moved))
            derivatives[name] = output.imag() / kStep;
          return derivatives;
        });
  }
};

}  // namespace

std::shared_ptr<const Evaluator> per_head_evaluator() {
  static const auto evaluator = std::make_shared<const PerHead>();
  return evaluator;
}

}  // namespace fla_verify
