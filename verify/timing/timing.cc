#include "verify/timing/timing.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <vector>

#include "verify/device/gpu.h"
#include "verify/memory/space.h"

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
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

using Event = std::unique_ptr<void, int (*)(void*)>;

Event make_event() {
  void* event = nullptr;
  check_driver(driver().create_event(&event, 0), "creating an event");
  return {event, driver().destroy_event};
}

}  // namespace

Timing time_on_host(const std::function<void()>& call) {
  const auto sample = [&](int count) {
    std::vector<double> times(count);
    for (double& time : times) {
      const auto start = std::chrono::steady_clock::now();
      call();
      time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    }
    return times;
  };
  return measure(sample, 1, 3);
}

// All calls are queued before any is waited for. The host thus runs ahead during the flush, and its launch
// overhead counts only where it starves the GPU.
Timing time_on_gpu(const Gpu& gpu, void* stream, const std::function<void()>& call) {
  keep_freed_memory();
  const auto flush = device_space(gpu)->allocate(std::max<std::size_t>(256 << 20, 4 * gpu.cache_bytes()));
  const auto sample = [&](int count) {
    std::vector<Event> events;
    events.reserve(2 * count);
    for (int i = 0; i < 2 * count; ++i) events.push_back(make_event());
    for (int i = 0; i < count; ++i) {
      check_driver(driver().fill(flush->begin(), 0, flush->size(), stream), "flushing the cache");
      check_driver(driver().record_event(events[2 * i].get(), stream), "recording an event");
      call();
      check_driver(driver().record_event(events[2 * i + 1].get(), stream), "recording an event");
    }
    gpu.synchronize();
    std::vector<double> times(count);
    for (int i = 0; i < count; ++i) {
      float elapsed = 0;
      check_driver(driver().elapsed_milliseconds(&elapsed, events[2 * i].get(), events[2 * i + 1].get()),
                   "reading an event");
      times[i] = elapsed;
    }
    return times;
  };
  return measure(sample, 5, 9);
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
