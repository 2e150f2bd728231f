#include "verify/execute/timing.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>
#include <vector>

#include "verify/execute/device/gpu.h"
#include "verify/execute/memory/space.h"
#include "verify/text/lists.h"

namespace fla_verify {
namespace {

// Times `count` calls and returns the milliseconds of each.
using Sampler = std::function<std::vector<double>(int count)>;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// A first round warms up, and tells how many calls fill the budget.
Timing measure(const Sampler& sample, int warm_up, int least) {
  constexpr double kBudgetMilliseconds = 100, kMost = 300;
  const double estimate = std::max(sample(warm_up).back(), 1e-3);
  const int count = static_cast<int>(std::clamp<double>(kBudgetMilliseconds / estimate, least, kMost));
  return {.milliseconds = median(sample(count)), .repetitions = count};
}

// A worker that is timed passes gigabytes through its host memory in every run, and in a virtual machine
// fresh pages cost more than all the copying. No GPU time depends on this.
void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
}

using Event = std::unique_ptr<void, int (*)(void*)>;

Event make_event() {
  void* event = nullptr;
  check_driver(driver().create_event(&event, 0), "creating an event");
  return {event, driver().destroy_event};
}

double wall_milliseconds(const std::function<void()>& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

// All calls are queued before any is waited for, so the host runs ahead during the flushes.
class EventTimer {
 public:
  EventTimer(const Gpu& gpu, void* stream)
      : gpu_(gpu),
        stream_(stream),
        buffer_(device_space(gpu)->allocate(std::max<std::size_t>(256 << 20, 4 * gpu.cache_bytes()))) {}

  void flush() const {
    check_driver(driver().fill(buffer_->begin(), 0, buffer_->size(), stream_), "flushing the cache");
  }

  std::vector<double> sample(const std::function<void()>& call, int count, int flushes = 1) const {
    std::vector<std::pair<Event, Event>> events;
    std::generate_n(std::back_inserter(events), count, [] { return std::pair(make_event(), make_event()); });
    for (const auto& [start, end] : events) {
      for (int n = 0; n < flushes; ++n) flush();
      check_driver(driver().record_event(start.get(), stream_), "recording an event");
      call();
      check_driver(driver().record_event(end.get(), stream_), "recording an event");
    }
    gpu_.synchronize();
    return mapped(events, [](const auto& pair) -> double {
      float elapsed = 0;
      check_driver(driver().elapsed_milliseconds(&elapsed, pair.first.get(), pair.second.get()),
                   "reading an event");
      return elapsed;
    });
  }

 private:
  const Gpu& gpu_;
  void* stream_;
  std::unique_ptr<Region> buffer_;
};

}  // namespace

Timing time_on_host(const std::function<void()>& call) {
  const auto sample = [&](int count) {
    std::vector<double> times(count);
    for (double& time : times) time = wall_milliseconds(call);
    return times;
  };
  return measure(sample, 1, 3);
}

int flushes_for_head_start(double host_milliseconds, double call_milliseconds, double flush_milliseconds) {
  constexpr double kMargin = 1.5, kLongestMilliseconds = 15;
  const double needed = kMargin * host_milliseconds;
  if (needed <= call_milliseconds + flush_milliseconds) return 1;
  return static_cast<int>(
      std::ceil(std::min(needed, kLongestMilliseconds) / std::max(flush_milliseconds, 0.01)));
}

Timing time_on_gpu(const Gpu& gpu, void* stream, const std::function<void()>& call) {
  keep_freed_memory();
  const EventTimer timer(gpu, stream);
  std::vector<double> host_times;
  const double trial = median(timer.sample([&] { host_times.push_back(wall_milliseconds(call)); }, 5));
  const int flushes =
      flushes_for_head_start(median(host_times), trial, median(timer.sample([&] { timer.flush(); }, 3)));
  return measure([&](int count) { return timer.sample(call, count, flushes); }, 1, 9);
}

double copy_bandwidth(const Gpu& gpu) {
  constexpr std::size_t kBytes = 512 << 20;
  const auto region = device_space(gpu)->allocate(2 * kBytes);
  const Timing timing = time_on_gpu(gpu, gpu.stream(), [&] {
    check_driver(driver().copy(region->begin() + kBytes, region->begin(), kBytes, gpu.stream()),
                 "copying on the GPU");
  });
  return 2.0 * kBytes / (timing.milliseconds * 1e-3);
}

}  // namespace fla_verify
