// The evidence around one place in a call, for a reader to check a diagnosis against.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "reference/core/evaluate.h"
#include "reference/tensor/chunk.h"
#include "verify/explain/diagnose/cut.h"
#include "verify/explain/diagnose/diagnosis.h"
#include "verify/explain/diagnose/traces.h"

namespace fla_verify {
namespace {

constexpr int64_t kSmallChunk = 16, kChunksAround = 2, kPlotPoints = 400;
constexpr double kAccurate = 0.02;

using Values = std::span<const double>;

bool has_nan(Values values) {
  return std::ranges::any_of(values, [](double x) { return std::isnan(x); });
}
double largest(Values values) { return has_nan(values) ? NAN : *std::ranges::max_element(values); }
double least(Values values) { return has_nan(values) ? NAN : *std::ranges::min_element(values); }
double sum(Values values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double mean(Values values) { return sum(values) / static_cast<double>(values.size()); }
double last(Values values) { return values.back(); }

std::string shown(double x) {
  if (std::isnan(x)) return "NaN";
  return std::abs(x) >= 100 && std::abs(x) < 1e6 ? fmt::format("{:.0f}", x) : fmt::format("{:.3g}", x);
}

Values window(const Trace& trace, int64_t begin, int64_t length) {
  return Values(trace).subspan(begin, std::min(length, std::ssize(trace) - begin));
}

// A trace, and how a column of the table and a plot sum it up.
struct Quantity {
  std::string column, title;
  Trace trace;
  double (*per_chunk)(Values);
  double (*per_point)(Values) = largest;
  bool logarithmic = false;
  std::optional<double> limit;
};

class Profiler {
 public:
  Profiler(const CaseFile& whole, const Location& at)
      : file_(cut_sequence(cut_group(whole, at.head), at.sequence)),
        call_(file_.call.forward_only()),
        output_(call_.results().front()),
        at_(at),
        head_(at.head % whole.call.heads_per_group()),
        precision_(whole.allowed_precision()),
        step_(
            static_cast<int64_t>(std::bit_ceil<uint64_t>((call_.size("T") + kPlotPoints - 1) / kPlotPoints))),
        exact_(evaluate_oracle(call_).at(output_.name)) {}

  Profile run(bool replay) {
    Profile found;
    if (call_.size("T") == 0 || output_.axis("T") < 0) return found;
    const std::vector<Quantity> all = quantities();
    found.tables.push_back(chunk_table(all));
    for (const Quantity& q : all) {
      if (q.title.empty()) continue;
      found.plots.push_back(
          {q.title, {{q.column, points(q.trace, q.per_point)}}, step_, at_.token, q.limit, q.logarithmic});
    }
    if (replay) add_replays(found);
    return found;
  }

 private:
  std::vector<Quantity> quantities() const {
    const std::string key = key_field(call_) == nullptr ? "" : key_field(call_)->name;
    const Trace beta = steps(call_, head_);
    std::vector<Quantity> all = {
        {"gate sum", "Log decay of each token", log_decays(call_, head_), sum, least},
        {fmt::format("|{}|", key), fmt::format("Norm of {}", key), key_norms(call_, head_), largest},
        {"alignment", fmt::format("Alignment of {} with the token before", key), key_alignment(call_, head_),
         mean, mean},
        {"beta from", "", beta, least},
        {"to", "beta", beta, largest},
        {fmt::format("beta|{}|²", key), fmt::format("beta |{}|², which is stable up to 2", key),
         write_gains(call_, head_), largest, largest, false, 2},
        {"|state|", "Norm of the exact state", state_norms(call_, head_, std::min(step_, kUsualChunk)), last,
         largest, true},
        {fmt::format("|{}|", output_.name), fmt::format("Norm of the exact {}", output_.name),
         row_norms(output_, exact_, head_), largest, largest, true}};
    std::erase_if(all, [](const Quantity& q) { return q.trace.empty(); });
    return all;
  }

  std::vector<float> points(const Trace& trace, double (*reduce)(Values)) const {
    std::vector<float> values;
    for (int64_t t = 0; t < std::ssize(trace); t += step_) {
      const double x = reduce(window(trace, t, step_));
      values.push_back(std::abs(x) < std::numeric_limits<float>::max() ? static_cast<float>(x) : HUGE_VALF);
    }
    return values;
  }

  Table chunk_table(const std::vector<Quantity>& all) const {
    Table table = {.title = fmt::format("Head {} of sequence {}, chunk by chunk", at_.head, at_.sequence),
                   .caption =
                       "Norms are each chunk's largest; the state is exact, at its end. Alignment is the "
                       "mean |cosine| of neighbouring keys.",
                   .columns = {"tokens"}};
    for (const Quantity& q : all) table.columns.push_back(q.column);
    const int64_t tokens = call_.size("T"), middle = std::max<int64_t>(at_.token, 0) / kUsualChunk;
    for (int64_t chunk = 0; chunk * kUsualChunk < tokens; ++chunk) {
      if (std::abs(chunk - middle) > kChunksAround && (chunk + 1) * kUsualChunk < tokens) continue;
      const int64_t begin = chunk * kUsualChunk;
      std::vector<std::string>& row = table.rows.emplace_back();
      row.push_back(fmt::format("{}–{}{}", begin, std::min(begin + kUsualChunk, tokens) - 1,
                                chunk == middle && at_.token >= 0 ? " ←" : ""));
      for (const Quantity& q : all) row.push_back(shown(q.per_chunk(window(q.trace, begin, kUsualChunk))));
    }
    return table;
  }

  // Each token's error over the RMS norm of the head's exact rows.
  Trace errors(const Tensor& result) const {
    std::vector<double> difference = result.values();
    const std::vector<double> truth = exact_.values();
    std::ranges::transform(difference, truth, difference.begin(), std::minus());
    Trace trace = row_norms(output_, Tensor(DType::fp64, output_.shape, difference), head_);
    const double scale = rms(row_norms(output_, exact_, head_));
    for (double& x : trace) x = x == 0 ? 0 : x / scale;
    return trace;
  }

  static double rms(const Trace& trace) {
    return std::sqrt(std::inner_product(trace.begin(), trace.end(), trace.begin(), 0.0) /
                     static_cast<double>(trace.size()));
  }

  void add_replays(Profile& found) const {
    Table table = {.title = fmt::format("That head's {}, replayed with honest rounding", output_.name),
                   .caption = "RMS error over RMS value.",
                   .columns = {"precision", fmt::format("chunks of {}", kUsualChunk),
                               fmt::format("chunks of {}", kSmallChunk), ""}};
    Plot plot = {fmt::format("Error of {}, over its RMS", output_.name), {}, step_, at_.token, {}, true};
    if (file_.results.contains(output_.name)) {
      const Trace trace = errors(file_.results.at(output_.name));
      plot.lines["the kernel"] = points(trace, largest);
      table.caption += fmt::format(" The kernel's is {}.", shown(rms(trace)));
    }
    const double reach = largest(row_norms(output_, exact_, head_));
    for (const Precision precision : {Precision::bf16, Precision::fp16, Precision::tf32, Precision::fp32}) {
      double peak = 0;
      const auto replay = [&](int chunk) {
        return errors(
            evaluate_chunked(call_, {Rounding::Kind::nearest, precision, chunk}, &peak).at(output_.name));
      };
      const Trace small = replay(kSmallChunk), usual = replay(kUsualChunk);
      const bool overflows = !(std::max(peak, reach) <= format_of(precision).largest);
      table.rows.push_back(
          {std::string(name_of(precision)), shown(rms(usual)), shown(rms(small)),
           overflows ? fmt::format("but a value of {} overflows", shown(std::max(peak, reach))) : ""});
      if (precision == precision_ || precision == Precision::fp32) {
        plot.lines[fmt::format("honest {}", name_of(precision))] = points(usual, largest);
      }
      if (found.remedy.empty() && !overflows && precision != precision_ && rms(usual) <= kAccurate) {
        found.remedy = fmt::format("with {} arithmetic the error of {} is {}", name_of(precision),
                                   output_.name, shown(rms(usual)));
      }
    }
    found.tables.push_back(std::move(table));
    found.plots.push_back(std::move(plot));
  }

  CaseFile file_;
  Call call_;
  const Field& output_;
  Location at_;
  int64_t head_;
  Precision precision_;
  int64_t step_;  // tokens for each point of a plot
  Tensor exact_;
};

}  // namespace

Profile profile(const CaseFile& file, const Location& at, bool replay) {
  return Profiler(file, at).run(replay);
}

}  // namespace fla_verify
