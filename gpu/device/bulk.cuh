// Hopper's bulk copies, and the barriers in shared memory that they signal. These exist only with FLA_WGMMA;
// a kernel that uses them has a second way to copy for other GPUs and the emulation.
#pragma once

#include "gpu/device/warpgroup.cuh"

#ifdef FLA_WGMMA

namespace fla_verify::gpu {

// A signal completes a phase once it has had `arrivals` arrivals and all the copies tied to it have landed.
// A barrier must separate this from its first use.
FLA_DEVICE void init_signal(uint64_t& signal, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&signal)), "r"(arrivals)
               : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

FLA_DEVICE void arrive_signal(uint64_t& signal) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&signal)) : "memory");
}

// Waits for the phase of this parity. A fresh signal has just completed one of parity 1.
FLA_DEVICE void wait_signal(uint64_t& signal, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nWAIT:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra DONE;\nbra WAIT;\nDONE:\n}" ::"r"(shared_address(&signal)),
      "r"(parity)
      : "memory");
}

// Starts a copy from global to shared memory. Both addresses and the size are multiples of 16 bytes.
FLA_DEVICE void copy_bulk(void* shared, const void* global, uint32_t bytes, uint64_t& signal) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&signal)),
               "r"(bytes)
               : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&signal))
      : "memory");
}

}  // namespace fla_verify::gpu

#endif  // FLA_WGMMA
