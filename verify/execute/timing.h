// How long one call takes: the median of many, each timed alone.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace fla_verify {

class Gpu;

struct Timing {
  std::string problem;  // why there is no figure
  double milliseconds = 0;
  int64_t repetitions = 0;
  int64_t extra_bytes = 0;           // the peak beyond the arguments: results, workspace and what is saved
  double copy_bytes_per_second = 0;  // read plus written by a plain copy on the same GPU; 0 on the CPU
  bool abandoned = false;            // the problem is not the kernel's: the user would not wait
};

// By the wall clock.
Timing time_on_host(const std::function<void()>& call);

// By a pair of events on `stream`, with the L2 cache flushed before each call. From then on the process
// keeps the host memory that it frees. Throws DeviceError.
Timing time_on_gpu(const Gpu& gpu, void* stream, const std::function<void()>& call);
double copy_bandwidth(const Gpu& gpu);

// If the host can hardly queue calls as fast as the GPU runs them, the events would time the host. Further
// flushes then keep the GPU busy until a call is queued.
int flushes_for_head_start(double host_milliseconds, double call_milliseconds, double flush_milliseconds);

}  // namespace fla_verify
