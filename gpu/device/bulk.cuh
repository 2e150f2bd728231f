// Hopper's bulk copies, which one thread starts and the copy engine makes. They exist only with FLA_WGMMA; a
// kernel that uses them has a second way to copy for other GPUs and the emulation.
#pragma once

#include "gpu/device/warpgroup.cuh"

#ifdef FLA_WGMMA

namespace fla_verify::gpu {

// The barrier's present phase also waits for this many bytes of bulk copies.
FLA_DEVICE void expect_bytes(uint64_t& barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Starts a copy from global to shared memory. Both addresses and the size are multiples of 16 bytes.
FLA_DEVICE void copy_bulk(void* shared, const void* global, uint32_t bytes, uint64_t& barrier) {
  expect_bytes(barrier, bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// These start moving one box of a tensor map, whose corner is given innermost axis first. The barrier must
// expect a load's bytes.
FLA_DEVICE void load_box(uint32_t shared, const void* map, const int (&corner)[4], uint64_t& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
      "%4, %5}], [%6];" ::"r"(shared),
      "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(shared_address(&barrier))
      : "memory");
}

FLA_DEVICE void store_box(uint32_t shared, const void* map, const int (&corner)[4]) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(shared),
      "l"(map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3])
      : "memory");
}

// Waits until this thread's stores have read their boxes.
FLA_DEVICE void wait_box_stores() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace fla_verify::gpu

#endif  // FLA_WGMMA
