// Atomics and fences at the scope of the device: how one block's writes become another's to read.
#pragma once
#include "global_memory.h"

enum Ordering { ACQUIRES = 1, RELEASES = 2 };

inline void merge(Published& into, const Published& more) {
  for (const auto& [block, clocks] : more) {
    auto& known = into[block];
    if (!known || known == clocks) {
      known = clocks;
      continue;
    }
    auto both = std::make_shared<std::vector<u32>>(*known);
    for (size_t i = 0; i < both->size(); ++i) (*both)[i] = std::max((*both)[i], (*clocks)[i]);
    known = both;
  }
}

// All that the thread knows of its own block's accesses, and of those that it has acquired.
inline Published release(const Step& step) {
  Thread& thread = step.thread;
  const u32 size = step.machine.threads.size() / step.machine.blocks.size();
  auto clocks = std::make_shared<std::vector<u32>>(size);
  for (u32 i = 0; i < size; ++i)
    (*clocks)[i] = thread.knows.common->seen[OWN_AGENTS * (thread.block->rank * size + i)];
  (*clocks)[thread.in_block] = thread.knows.seen[SELF]++;
  Published known{{thread.block->index, clocks}};
  for (const Acquisition& each : step.machine.acquisitions)
    if (thread.knows.sees(each.stamp)) merge(known, each.seen);
  return known;
}

inline void acquire_published(const Step& step, const Published& seen) {
  const Knowledge& knows = step.thread.knows;
  if (!seen.empty())
    step.machine.acquisitions.push_back({{knows.agent[SELF], knows.seen[SELF]}, seen});
}

// It makes the thread's earlier atomics acquire, and its later ones release.
inline void fence_device(const Step& step) {
  Fences& fences = step.machine.fences[step.thread.id];
  acquire_published(step, std::exchange(fences.unacquired, {}));
  fences.released = release(step);
}

// A store starts a new release sequence, and a read-modify-write carries the last one on.
inline void order_atomic(const Step& step, u64 address, bool reads, bool writes) {
  Published& sequence = step.machine.released[address];
  Fences& fences = step.machine.fences[step.thread.id];
  if (!reads)
    sequence.clear();
  else if (step.is.mode & ACQUIRES)
    acquire_published(step, sequence);
  else
    merge(fences.unacquired, sequence);
  if (writes) merge(sequence, step.is.mode & RELEASES ? release(step) : fences.released);
}

// Operands: the old value, the address, then the operation's own. Mode: the ordering.
inline void atomic(const Step& step) {
  const Op op = step.is.op;
  const u64 address = step[1] + step.is.offsets[0];
  const u32 size = step.is.type.bits / 8;
  u8* place = global_access(step, address, size, ATOMICALLY | (op != Op::atomic_ld));
  u64 old = 0;
  std::memcpy(&old, place, size);
  const bool swaps = op == Op::atomic_cas && narrowed(step.is.type, old) == step.integer(2);
  const bool writes = swaps || op == Op::atomic_add || op == Op::atomic_st;
  if (writes) {
    const u64 value = swaps ? step[3] : op == Op::atomic_add ? old + step[2] : step[2];
    std::memcpy(place, &value, size);
  }
  order_atomic(step, address, op != Op::atomic_st, writes);
  step.set(0, old);
}
