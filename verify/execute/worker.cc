#include "verify/execute/worker.h"

#include <fmt/core.h>
#include <poll.h>

#include <sstream>

#include "reference/tensor/error.h"
#include "verify/execute/protocol.h"
#include "verify/formats/conventions/descriptions.h"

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

Run abandoned_run() { return {.outcome = Run::Outcome::abandoned, .message = "interrupted"}; }

class Worker : public Implementation {
 public:
  Worker(Launch launch, Opening opening, double slowness)
      : launch_(std::move(launch)), opening_(std::move(opening)), slowness_(slowness) {
    start();
  }

  const ImplementationInfo& info() override { return info_; }
  void restart() override { process_.reset(); }

  Run run(const Call& call, const RunSettings& settings) override {
    try {
      if (!interrupted() && (process_ == nullptr || process_->ended())) start();
    } catch (const std::exception& error) {
      process_.reset();
      return {.outcome = Run::Outcome::crash,
              .message = std::string("the worker did not restart: ") + error.what()};
    }
    if (interrupted()) return abandoned_run();
    const Seconds chosen = opening_.settings.timeout;
    limit_ = chosen > Seconds(0) ? chosen : slowness_ * time_limit_for(call);
    if (settings.layout == Layout::far) {  // the verifier's own work: it maps and copies slice by slice
      constexpr Seconds kPerSlice(0.05);
      limit_ +=
          std::min(kPerSlice * (call.size("N") + call.size(call.size("B") > 1 ? "B" : "T")), kStartLimit);
    }
    Request kind = Request::run;
    RunRequest request{description_key(call.op()), call.tensors(), call.options(), settings};
    Run run;
    if (const std::optional<Run> lost = exchange(limit_, run, kind, request)) run = *lost;
    if (run.variant.empty()) run.variant = settings.variant;
    finish(run);
    return run;
  }

  Timing time_last_run() override {
    if (process_ == nullptr) return {.problem = "the last run did not succeed"};
    Request kind = Request::time;
    Timing timing;
    if (const std::optional<Run> lost = exchange(20 * limit_, timing, kind)) {
      process_.reset();
      return {.problem = lost->message, .abandoned = lost->outcome == Run::Outcome::abandoned};
    }
    return timing;
  }

 private:
  bool interrupted() const { return opening_.settings.interrupted && opening_.settings.interrupted(); }

  // Leaves no process if it is interrupted.
  void start() {
    process_.reset();
    process_ = std::make_unique<Process>(launch_);
    Greeting greeting;
    const std::optional<Run> lost = exchange(kStartLimit, greeting, opening_);
    const std::string printed = end_of(process_->take_output());
    if (lost || !greeting.unavailable.empty()) process_.reset();
    if (lost && lost->outcome == Run::Outcome::abandoned) {
      if (info_.name.empty()) info_.name = opening_.name;
      return;
    }
    if (lost) {
      throw Unavailable(fmt::format("cannot load {}: {}{}{}", opening_.name, lost->message,
                                    printed.empty() ? "" : "; it printed:\n", printed));
    }
    if (!greeting.unavailable.empty()) throw Unavailable(greeting.unavailable);
    if (info_.name.empty()) info_ = greeting.info;  // callers may hold references into it
  }

  // Sends a request and receives its answer, or returns what became of the worker.
  template <class Answer, class... Parts>
  std::optional<Run> exchange(Seconds limit, Answer& answer, Parts&... request) {
    Deadline deadline(process_->id(), limit);
    const auto wait_for = [&](short events) {
      return [&, events] { process_->wait_for(events, deadline, opening_.settings.interrupted); };
    };
    Channel out(process_->socket(), Channel::Direction::send, wait_for(POLLOUT));
    Channel in(process_->socket(), Channel::Direction::receive, wait_for(POLLIN));
    try {
      out(request...).flush();
      Reply reply = Reply::busy;
      for (; reply == Reply::busy; deadline.restart()) in(reply);
      receive_answer(in, reply, answer);
      return std::nullopt;
    } catch (const Abandoned&) {
      return abandoned_run();
    } catch (const TimedOut&) {
      return Run{.outcome = Run::Outcome::timeout,
                 .message = fmt::format("no answer within {:.3g} s", limit.count())};
    } catch (const ChannelBroken&) {
      return Run{.outcome = Run::Outcome::crash, .message = "the worker " + process_->describe_end()};
    }
  }

  // The sanitizer prints from a process of its own, so its report may trail the answer.
  void finish(Run& run) {
    const bool sanitized = !opening_.settings.sanitizer.empty();
    const std::string printed = process_->take_output(Seconds(sanitized ? 0.05 : 0));
    const std::string report = sanitized ? sanitizer_report(printed) : "";
    run.printed = end_of(printed + run.printed);
    if (!report.empty()) {
      const bool crashed = run.outcome == Run::Outcome::crash;
      run = {.outcome = crashed ? Run::Outcome::crash : Run::Outcome::error,
             .variant = run.variant,
             .message = fmt::format("compute-sanitizer {}: {}", opening_.settings.sanitizer, report),
             .printed = run.printed};
    }
    // The sanitizer reports each place only once, so a worker that it has reported on is spent too.
    const bool lost = run.outcome == Run::Outcome::crash || run.outcome == Run::Outcome::timeout ||
                      run.outcome == Run::Outcome::abandoned;
    if (!report.empty() || lost) process_.reset();
  }

  Launch launch_;
  Opening opening_;
  double slowness_;
  Seconds limit_{0};
  ImplementationInfo info_;
  std::unique_ptr<Process> process_;
};

}  // namespace

std::unique_ptr<Implementation> start_worker(Launch launch, const std::string& name,
                                             const WorkerSettings& settings, double slowness) {
  return std::make_unique<Worker>(std::move(launch), Opening{name, settings}, slowness);
}

std::string sanitizer_report(const std::string& printed) {
  constexpr std::string_view kMark = "=========";
  constexpr int kLinesShown = 4;
  std::istringstream lines(printed);
  std::string report;
  int shown = 0;
  for (std::string line; shown < kLinesShown && std::getline(lines, line);) {
    if (!line.starts_with(kMark)) continue;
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
