// Accesses to global memory, with their checks: bounds, alignment, and races with other blocks and
// with earlier launches.
#pragma once
#include <sys/mman.h>

#include "machine.h"

inline void require_aligned(const Step& step, u64 address, u64 size) {
  if (address & (size - 1))
    fail(step, MISALIGNED_ADDRESS, "misaligned access of ", size, " bytes at ", (void*)address);
}

inline int allocation_of(const Step& step, u64 address, u64 size) {
  const Launch& launch = step.machine.launch;
  const Allocation* after =
      std::upper_bound(launch.allocations, launch.allocations + launch.allocation_count, address,
                       [](u64 at, const Allocation& each) { return at < each.base; });
  if (after == launch.allocations || address + size > after[-1].base + after[-1].size)
    fail(step, ILLEGAL_ADDRESS, "global access out of bounds: ", size, " bytes at ",
         (void*)address);
  return after - 1 - launch.allocations;
}

// Only the pages that are touched take memory.
inline std::shared_ptr<Claim> zeroed_claims(const Step& step, u64 count) {
  const u64 size = count * sizeof(Claim);
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED)
    fail(step, LAUNCH_FAILED, "the host has too little memory to watch this allocation");
  return {(Claim*)pages, [size](Claim* held) { munmap(held, size); }};
}

// Whether an acquire that this thread knows of has seen the claim's access released.
inline bool is_acquired(const Step& step, const Claim& claim) {
  const auto& all = step.machine.acquisitions;
  return std::any_of(all.rbegin(), all.rend(), [&](const Acquisition& each) {
    if (!step.thread.knows.sees(each.stamp)) return false;
    const auto found = each.seen.find(claim.block);
    return found != each.seen.end() && (*found->second)[claim.thread] >= claim.clock;
  });
}

enum Intent { READS = 0, WRITES = 1, ATOMICALLY = 2, INCOHERENTLY = 4 };

// `width` says which of the allocation's counts a read goes to.
inline u8* touch_global(const Step& step, u64 address, u64 size, int intent, int width) {
  Machine& machine = step.machine;
  const Thread& thread = step.thread;
  const bool writes = intent & WRITES, atomic = intent & ATOMICALLY;
  const int index = allocation_of(step, address, size);
  Allocation& allocation = machine.launch.allocations[index];
  const u64 start = address - allocation.base;
  if (machine.launch.overlaps && (!thread.awaited_grid || intent & INCOHERENTLY))
    fail(step, LAUNCH_FAILED, "race with the previous launch: ",
         thread.awaited_grid ? "a non-coherent load may be moved before griddepcontrol.wait"
                             : "no griddepcontrol.wait came first");
  if (!writes) allocation.loaded[width] += size;
  auto& claims = machine.claims[index];
  if (!claims) claims = zeroed_claims(step, allocation.size / 2 + 1);
  const u32 block = thread.block->index;
  for (u64 i = start / 2; i < (start + size + 1) / 2; ++i) {
    Claim& claim = claims.get()[i];
    const bool conflicts = claim.clock && claim.block != block && (writes || claim.written) &&
                           !(atomic && claim.atomic);
    if (conflicts && (intent & INCOHERENTLY || !is_acquired(step, claim)))
      fail(step, LAUNCH_FAILED, "race between blocks on global memory at ", (void*)address,
           ", also ", claim.written ? "written" : "read", " by ",
           whose(machine, claim.block, claim.thread, claim.pc));
    if (writes || !claim.clock)
      claim = {block, thread.knows.seen[SELF], thread.in_block, thread.pc, writes, atomic};
  }
  return (u8*)address;
}

inline u8* global_access(const Step& step, u64 address, u32 size, int intent) {
  require_aligned(step, address, size);
  step.thread.warp->traffic.log(step.thread.pc, false, size, step.thread.lane, address);
  return touch_global(step, address, size, intent, __builtin_ctz(size));
}
