#include "gpu/emulation/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace fla_verify::gpu::emulation {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

char* map_stack() {
  void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(memory);
}

}  // namespace

Fiber::~Fiber() {
  if (stack_ != nullptr) munmap(stack_, kStackBytes);
}

#ifdef __x86_64__

// swapcontext makes a system call, and a warp-wide instruction takes 32 switches.
extern "C" void fla_switch_stack(void** saved, void* next);
asm(R"(
  .pushsection .text
  .hidden fla_switch_stack
  .globl fla_switch_stack
fla_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

void Fiber::reset(void (*entry)()) {
  if (stack_ == nullptr) stack_ = map_stack();
  // Stacks start at different offsets within a page, so that their tops do not share a few cache sets.
  static size_t stagger = 0;
  stagger = (stagger + 448) % 4096;
  constexpr int kSavedRegisters = 6;
  void** frame = reinterpret_cast<void**>(stack_ + kStackBytes - stagger) - (kSavedRegisters + 2);
  std::fill_n(frame, kSavedRegisters + 2, nullptr);
  frame[kSavedRegisters] = reinterpret_cast<void*>(entry);
  stack_pointer_ = static_cast<void*>(frame);
}

void Fiber::switch_to(Fiber& next) { fla_switch_stack(&stack_pointer_, next.stack_pointer_); }

#else

void Fiber::reset(void (*entry)()) {
  if (stack_ == nullptr) stack_ = map_stack();
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack_;
  context_.uc_stack.ss_size = kStackBytes;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

#endif

}  // namespace fla_verify::gpu::emulation
