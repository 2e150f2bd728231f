// A stack and a place in the code that can be left and resumed.
#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace fla_verify::gpu::emulation {

class Fiber {
 public:
  Fiber() = default;  // until reset, it stands for the caller's own stack
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // The next switch to this fiber calls `entry`, which must never return.
  void reset(void (*entry)());

  // Leaves this fiber, which is running, for `next`.
  void switch_to(Fiber& next);

 private:
  char* stack_ = nullptr;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace fla_verify::gpu::emulation
