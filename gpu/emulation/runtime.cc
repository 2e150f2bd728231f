// Runs a grid on the CPU: one block at a time, each thread a fiber.
//
// The thread that became ready last runs first, so one warp runs until it reaches a barrier before the next
// begins. The order of blocks, warps and lanes is reversed from one block and one launch to the next. A
// missing barrier therefore gives a wrong result, or one that changes on a rerun.
#include "gpu/core/runtime.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/device/ptx.cuh"
#include "gpu/emulation/block.h"

namespace fla_verify::gpu {

GridIndex threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

// The largest limits of any GPU.
constexpr size_t kSharedBytes = size_t{227} << 10;
constexpr int kMaxThreads = 1024;
constexpr int kBarriers = 16;

constexpr int kPoison = 0xff;  // NaN in every float type
constexpr size_t kGuardBytes = 4096;

// Not a whole number of pages, so that the stacks' tops do not share a few cache sets.
constexpr size_t kStackBytes = (size_t{256} << 10) + 448;

using Fiber = boost::context::fiber;

struct Copy {
  void* shared;
  const void* global;
  int size, bytes, group;
};

struct Thread {
  Fiber fiber;
  std::vector<Copy> copies;
  int committed_groups = 0;
  bool barrier_result = false;
};

struct Warp {
  LaneOperands operands{};
  void (*instruction)(const LaneOperands&) = nullptr;
  int arrived = 0;
};

struct Barrier {
  std::vector<int> waiting;
  int arrived = 0;
  bool any = false;
};

struct MBarrier {
  int arrivals = 0, pending = 0, parity = 0;  // the last is the present phase's
  std::vector<int> waiting;
  std::vector<Copy> copies;
};

struct Block {
  alignas(1024) unsigned char shared[kSharedBytes + kGuardBytes];
  size_t shared_bytes = 0;
  Thread threads[kMaxThreads];
  Warp warps[kMaxThreads / 32];
  Barrier barriers[kBarriers];
  std::vector<int> ready;
  int live = 0;
  bool reversed = false;
  std::map<const uint64_t*, MBarrier> mbarriers;
  Fiber host;
  Fiber* left = nullptr;  // the place of the fiber that ran last
  boost::context::pooled_fixedsize_stack stacks{kStackBytes};
  void (*body)(const void*) = nullptr;
  const void* closure = nullptr;
};

Block block;

[[noreturn]] void fault(const char* what) {
  std::fprintf(stderr, "emulated kernel, block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, what);
  std::abort();
}

Thread& current() { return block.threads[threadIdx.x]; }

// The fiber to go on with, in place of `from`.
Fiber& next_after(Fiber& from) {
  block.left = &from;
  if (block.ready.empty()) {
    if (block.live > 0) fault("deadlock: some threads never reach a barrier or a warp-wide instruction");
    return block.host;
  }
  threadIdx.x = block.ready.back();
  block.ready.pop_back();
  return current().fiber;
}

void run_next(Fiber& from) {
  if (Fiber& next = next_after(from); &next != &from) {
    Fiber last = std::move(next).resume();
    *block.left = std::move(last);
  }
}

void wake(std::vector<int>& waiting) {
  std::sort(waiting.begin(), waiting.end());
  if (!block.reversed) std::reverse(waiting.begin(), waiting.end());
  block.ready.insert(block.ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void open(Barrier& barrier) {
  for (const int thread : barrier.waiting) block.threads[thread].barrier_result = barrier.any;
  wake(barrier.waiting);
  barrier.arrived = 0;
  barrier.any = false;
}

void land(const Copy& copy) {
  std::memset(copy.shared, 0, copy.size);
  if (copy.bytes > 0) std::memcpy(copy.shared, copy.global, copy.bytes);
}

MBarrier& mbarrier_at(const uint64_t& place) {
  const auto found = block.mbarriers.find(&place);
  if (found == block.mbarriers.end()) fault("an mbarrier that was not initialised");
  return found->second;
}

Fiber thread_entry(Fiber&& last) {
  *block.left = std::move(last);
  block.body(block.closure);
  --block.live;
  if (block.live > 0 && block.barriers[0].arrived == block.live) open(block.barriers[0]);
  return std::move(next_after(current().fiber));
}

void run_block(int threads) {
  std::memset(block.shared, kPoison, block.shared_bytes + kGuardBytes);
  for (Barrier& barrier : block.barriers) barrier.arrived = 0;
  block.mbarriers.clear();
  for (int i = 0; i < threads; ++i) {
    block.threads[i].fiber = Fiber(std::allocator_arg, block.stacks, thread_entry);
    block.threads[i].copies.clear();
    block.threads[i].committed_groups = 0;
    block.ready.push_back(block.reversed ? i : threads - 1 - i);
  }
  block.live = threads;
  run_next(block.host);
  const unsigned char* guard = block.shared + block.shared_bytes;
  if (std::count(guard, guard + kGuardBytes, kPoison) != kGuardBytes) fault("a write past the shared memory");
}

}  // namespace

void* shared_memory() { return block.shared; }

void require_aligned(const void* pointer, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(pointer) & (bytes - 1)) != 0) fault("a misaligned vector access");
}

void require_shared(const void* pointer, size_t bytes) {
  require_aligned(pointer, bytes);
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(block.shared);
  if (offset > block.shared_bytes || offset + bytes > block.shared_bytes)
    fault("an address outside shared memory");
}

void warp_collective(void (*instruction)(const LaneOperands&), void* operands) {
  const int self = static_cast<int>(threadIdx.x);
  Warp& warp = block.warps[self / 32];
  if (warp.arrived > 0 && warp.instruction != instruction)
    fault("lanes reach different warp-wide instructions");
  warp.instruction = instruction;
  warp.operands[self % 32] = operands;
  if (++warp.arrived == 32) {
    instruction(warp.operands);
    warp.arrived = 0;
    for (int i = 0; i < 32; ++i) block.ready.push_back(self / 32 * 32 + (block.reversed ? i : 31 - i));
  }
  run_next(current().fiber);
}

bool barrier(int id, int threads, bool wait, bool predicate) {
  if (id < 0 || id >= kBarriers || threads % 32 != 0)
    fault("a barrier's number or thread count is out of range");
  Barrier& state = block.barriers[id];
  state.any = state.any || predicate;
  if (wait) state.waiting.push_back(static_cast<int>(threadIdx.x));
  if (++state.arrived == (threads == 0 ? block.live : threads)) open(state);
  if (wait) run_next(current().fiber);
  return current().barrier_result;
}

void copy_async(void* shared, const void* global, int size, int bytes) {
  require_shared(shared, size);
  require_aligned(global, size);
  if (bytes < 0 || bytes > size) fault("an asynchronous copy of a wrong size");
  std::memset(shared, kPoison, size);
  current().copies.push_back({shared, global, size, bytes, current().committed_groups});
}

void wait_copies(int pending) {
  std::vector<Copy>& copies = current().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current().committed_groups - pending; ++copy) land(*copy);
  copies.erase(copies.begin(), copy);
}

}  // namespace emulation

void commit_copies() { ++emulation::current().committed_groups; }

void init_mbarrier(uint64_t& barrier, int arrivals) {
  emulation::require_shared(&barrier, sizeof(barrier));
  emulation::block.mbarriers[&barrier] = {arrivals, arrivals};
}

// Copies land only as their phase completes.
void arrive_mbarrier(uint64_t& barrier) {
  emulation::MBarrier& state = emulation::mbarrier_at(barrier);
  if (--state.pending > 0) return;
  std::ranges::for_each(state.copies, emulation::land);
  state.copies.clear();
  state.pending = state.arrivals;
  state.parity ^= 1;
  emulation::wake(state.waiting);
}

void tie_copies_to(uint64_t& barrier) {
  auto &own = emulation::current().copies, &tied = emulation::mbarrier_at(barrier).copies;
  tied.insert(tied.end(), own.begin(), own.end());
  own.clear();
}

void wait_mbarrier(uint64_t& barrier, int parity) {
  emulation::MBarrier& state = emulation::mbarrier_at(barrier);
  if (state.parity != parity) return;
  state.waiting.push_back(static_cast<int>(threadIdx.x));
  emulation::run_next(emulation::current().fiber);
}

DeviceLimits& emulation::limits() {
  static DeviceLimits limits = capped({132, kSharedBytes, false});
  return limits;
}

DeviceLimits device_limits() { return emulation::limits(); }
bool has_device() { return true; }

void copy_to_host(void* host, const void* device, size_t element_bytes, int64_t pitch, int64_t count,
                  Stream /*stream*/) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<char*>(host) + i * element_bytes, static_cast<const char*>(device) + i * pitch,
                element_bytes);
  }
}

void launch_kernel(void (*thread)(const void*), const Grid& grid, const void* closure) {
  using emulation::block;
  static std::mutex one_at_a_time;
  static bool reversed = false;
  const std::lock_guard lock(one_at_a_time);
  if (grid.threads > emulation::kMaxThreads || grid.shared_bytes > device_limits().shared_bytes) {
    emulation::fault("the launch asks for more threads or shared memory than a block can have");
  }
  reversed = !reversed;
  block.body = thread;
  block.closure = closure;
  block.shared_bytes = grid.shared_bytes;
  blockDim.x = grid.threads;
  gridDim.x = static_cast<unsigned>(grid.blocks);
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = reversed ? gridDim.x - 1 - i : i;
    block.reversed = reversed != (blockIdx.x % 2 == 1);
    emulation::run_block(grid.threads);
  }
}

}  // namespace fla_verify::gpu
