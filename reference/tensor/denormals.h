#pragma once

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace fla_verify {

// While it lives, this thread treats denormal numbers as zero. Steep gates make many of them, on which x86
// processors can be a hundred times slower; all lie far below the smallest error that is ever judged.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushResults | kFlushOperands); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x0040;
  unsigned saved_ = _mm_getcsr();
#else
 public:
  ~FlushDenormals() {}  // not trivial, so that an instance does not count as unused
#endif
};

}  // namespace fla_verify
