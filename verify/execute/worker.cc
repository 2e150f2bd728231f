#include "verify/execute/worker.h"

#include <fmt/core.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "reference/tensor/error.h"
#include "verify/execute/protocol.h"
#include "verify/formats/conventions/descriptions.h"
#include "verify/text/split.h"

namespace fla_verify {
namespace {

constexpr Seconds kStartLimit(180);

std::string end_of(const std::string& printed) {
  constexpr std::size_t kShown = 4000;
  if (printed.size() <= kShown) return printed;
  std::size_t first = printed.size() - kShown;
  while (first < printed.size() && (printed[first] & 0xc0) == 0x80) ++first;  // not inside a UTF-8 character
  return printed.substr(first);
}

// Many times what plain scalar code needs for the call, and a few seconds at the least. Every element meets
// one row of a state, or in attention every token of its sequence.
Seconds time_limit_for(const Call& call, const Enlargement& enlargement) {
  constexpr double kLeastSeconds = 3, kProductsPerSecond = 5e7;
  int64_t elements = 0, reach = 64;
  for (const std::vector<Field>* fields : {&call.arguments(), &call.results()}) {
    for (const Field& field : *fields) elements += element_count(field.shape);
  }
  elements *= (enlargement.batch / call.size("B") + (enlargement.batch == 0)) *
              (enlargement.groups / call.size("H") + (enlargement.groups == 0));
  for (const AxisSpec& axis : call.op().sizes) reach = std::max(reach, call.size(axis.name));
  if (call.op().quadratic) {
    for (const Sequence& sequence : call.sequences()) reach = std::max(reach, sequence.length());
  }
  return Seconds(kLeastSeconds +
                 static_cast<double>(elements) * static_cast<double>(reach) / kProductsPerSecond);
}

// Throws what the other end reports in place of an answer.
void receive_answer(Channel& channel, auto& answer, const std::function<void(Reply)>& on_reply = nullptr) {
  Reply reply = Reply::busy;
  while (reply == Reply::busy) {
    channel(reply);
    if (on_reply) on_reply(reply);
  }
  if (reply == Reply::ready) return channel(answer);
  if (reply == Reply::unfit_gpu) throw UnfitGpu(channel.receive<std::string>());
  if (reply == Reply::unavailable) throw Unavailable(channel.receive<std::string>());
  if (reply != Reply::bad_input) throw ChannelBroken("a garbled message");
  std::string problem, cause, fix;
  channel(problem, cause, fix);
  throw InputError(problem, cause, fix);
}

class Caller : public Implementation {
 public:
  explicit Caller(const WorkerSettings& settings) { ask(info_, std::string("caller"), settings); }

  const ImplementationInfo& info() override { return info_; }
  void restart() override {}

  Run run(const Call& call, const RunSettings& settings) override {
    if (fatal_) return after_fatal(call, settings);
    SentRun answer{kept_};
    ask(answer, Request::run, description_key(call.op()), SentArguments{kept_, call.tensors()},
        call.options(), settings);
    const Run& run = answer.run;
    if (run.outcome == Run::Outcome::crash && run.message.find("CUDA_ERROR_") != std::string::npos)
      fatal_ = Fatal{call, settings.layout, run};
    return run;
  }

 private:
  // A fault of the GPU lasts as long as its process, and the caller's cannot be restarted.
  struct Fatal {
    Call call;
    Layout layout;
    Run run;
  };

  Run after_fatal(const Call& call, const RunSettings& settings) const {
    const auto same = [](const auto& a, const auto& b) {
      return a.first == b.first && a.second.identical(b.second);
    };
    if (settings.variant == fatal_->run.variant && settings.layout == fatal_->layout &&
        call.options() == fatal_->call.options() &&
        std::ranges::equal(call.tensors(), fatal_->call.tensors(), same))
      return fatal_->run;
    return {.outcome = Run::Outcome::not_run,
            .variant = settings.variant,
            .message =
                "an earlier case left this process without its GPU; pass the function's name, as "
                "\"module:function\", to run it in workers"};
  }

  static void ask(auto& answer, const auto&... request) try {
    Channel channel(STDIN_FILENO);
    channel.send(request...);
    receive_answer(channel, answer);
  } catch (const ChannelBroken&) {
    throw Unavailable("the process that holds the kernel has gone");
  }

  ImplementationInfo info_;
  KeptTensors kept_;
  std::optional<Fatal> fatal_;
};

Run abandoned_run() { return {.outcome = Run::Outcome::abandoned, .message = "interrupted"}; }

class Worker : public Implementation {
 public:
  Worker(Launch launch, std::string name, WorkerSettings settings, double slowness)
      : launch_(std::move(launch)),
        name_(std::move(name)),
        settings_(std::move(settings)),
        slowness_(slowness) {
    launch_.environment[kWorkerVariable] = "1";
    start();
  }

  const ImplementationInfo& info() override { return info_; }
  void restart() override { process_.reset(); }

  Run run(const Call& call, const RunSettings& settings) override {
    const auto asked = prepared_ = std::chrono::steady_clock::now();
    try {
      if (!interrupted() && (!process_ || process_->ended())) start();
    } catch (const std::exception& error) {
      process_.reset();
      return {.outcome = Run::Outcome::crash,
              .message = std::string("the worker did not restart: ") + error.what()};
    }
    if (interrupted()) return abandoned_run();
    const Seconds chosen = settings_.timeout;
    limit_ = chosen > Seconds(0) ? chosen : slowness_ * time_limit_for(call, settings.enlargement);
    if (settings.layout == Layout::far) {  // the verifier's own work: it maps and copies slice by slice
      constexpr Seconds kPerSlice(0.05);
      limit_ +=
          std::min(kPerSlice * (call.size("N") + call.size(call.size("B") > 1 ? "B" : "T")), kStartLimit);
    }
    SentRun answer{kept_};
    const std::optional<Run> lost = exchange(limit_, answer, Request::run, description_key(call.op()),
                                             SentArguments{kept_, call.tensors()}, call.options(), settings);
    Run run = lost.value_or(std::move(answer.run));
    if (run.variant.empty()) run.variant = settings.variant;
    run.preparing_seconds = Seconds(prepared_ - asked).count();
    finish(run);
    return run;
  }

  Timing time_last_run() override {
    if (!process_) return {.problem = "the last run did not succeed"};
    Timing timing;
    if (const std::optional<Run> lost = exchange(20 * limit_, timing, Request::time)) {
      process_.reset();
      return {.problem = lost->message, .abandoned = lost->outcome == Run::Outcome::abandoned};
    }
    return timing;
  }

 private:
  bool interrupted() const { return settings_.interrupted && settings_.interrupted(); }

  // Leaves no process if it is interrupted.
  void start() {
    process_.emplace(launch_);
    kept_ = {};
    ImplementationInfo info = {.name = name_};
    const std::optional<Run> lost = exchange(kStartLimit, info, name_, settings_);
    const std::string printed = end_of(process_->take_output());
    if (lost) process_.reset();
    if (lost && lost->outcome != Run::Outcome::abandoned) {
      throw Unavailable(fmt::format("cannot load {}: {}{}{}", name_, lost->message,
                                    printed.empty() ? "" : "; it printed:\n", printed));
    }
    if (info_.name.empty()) info_ = info;  // callers may hold references into it
    prepared_ = std::chrono::steady_clock::now();
  }

  // Sends a request and receives its answer, or returns what became of the worker.
  template <class Answer>
  std::optional<Run> exchange(Seconds limit, Answer& answer, const auto&... request) try {
    Deadline deadline(process_->id(), limit);
    Channel channel = process_->channel(&deadline, settings_.interrupted);
    channel.send(request...);
    receive_answer(channel, answer, [&](Reply reply) {
      deadline.restart();
      if (reply != Reply::busy) return;
      prepared_ = std::chrono::steady_clock::now();
      if (settings_.on_compiling) settings_.on_compiling(settings_.index);
    });
    return std::nullopt;
  } catch (const Abandoned&) {
    return abandoned_run();
  } catch (const TimedOut&) {
    return Run{.outcome = Run::Outcome::timeout,
               .message = fmt::format("no answer within {:.3g} s", limit.count())};
  } catch (const ChannelBroken&) {
    return Run{.outcome = Run::Outcome::crash, .message = "the worker " + process_->describe_end()};
  }

  // The sanitizer prints from a process of its own, so its report may trail the answer.
  void finish(Run& run) {
    const bool sanitized = !settings_.sanitizer.empty();
    const std::string printed = process_->take_output(Seconds(sanitized ? 0.05 : 0));
    const std::string report = sanitized ? sanitizer_report(printed) : "";
    run.printed = end_of(printed + run.printed);
    if (!report.empty()) {
      const bool crashed = run.outcome == Run::Outcome::crash;
      run = {.outcome = crashed ? Run::Outcome::crash : Run::Outcome::error,
             .variant = run.variant,
             .message = fmt::format("compute-sanitizer {}: {}", settings_.sanitizer, report),
             .printed = run.printed};
    }
    // The sanitizer reports each place only once, so a worker that it has reported on is spent too.
    const bool lost = run.outcome == Run::Outcome::crash || run.outcome == Run::Outcome::timeout ||
                      run.outcome == Run::Outcome::abandoned;
    if (!report.empty() || lost) process_.reset();
  }

  Launch launch_;
  std::string name_;
  WorkerSettings settings_;
  double slowness_;
  Seconds limit_{0};
  std::chrono::steady_clock::time_point prepared_;  // when it last started, or was seen compiling
  ImplementationInfo info_;
  KeptTensors kept_;  // as this process has them
  std::optional<Process> process_;
};

}  // namespace

std::unique_ptr<Implementation> start_worker(Launch launch, const std::string& name,
                                             const WorkerSettings& settings, double slowness) {
  return std::make_unique<Worker>(std::move(launch), name, settings, slowness);
}

std::unique_ptr<Implementation> connect_to_caller(const WorkerSettings& settings) {
  return std::make_unique<Caller>(settings);
}

std::string sanitizer_report(const std::string& printed) {
  constexpr std::string_view kMark = "=========";
  constexpr int kLinesShown = 4;
  std::string report;
  int shown = 0;
  for (const std::string& line : split(printed, '\n')) {
    if (shown == kLinesShown || !line.starts_with(kMark)) continue;
    const std::size_t first = line.find_first_not_of("= ");
    const std::string text = first == std::string::npos ? "" : line.substr(first);
    if (shown > 0 && (text.empty() || text.starts_with("Saved host backtrace"))) break;
    if (text.empty() || text == "COMPUTE-SANITIZER" || text.find("SUMMARY: 0 ") != std::string::npos)
      continue;
    report += (shown++ > 0 ? " " : "") + text;
  }
  return report;
}

}  // namespace fla_verify
