// Block, named and cluster barriers, mbarriers, and the waits for asynchronous groups.
#pragma once
#include "memory.h"

inline void acquire(Machine& machine, Thread& thread, const SharedClocks& news) {
  thread.knows.common =
      machine.acquiring(thread.knows.common, news, [&](Clocks& mine) { mine.join(*news); });
}

enum BarrierMode { SYNCS, ONLY_ARRIVES, REDUCES };

// Operands: the barrier's number, its thread count or 0 for the whole block, and for a reduction
// the result and the predicate.
inline void arrive_at_barrier(const Step& step) {
  Machine& machine = step.machine;
  Thread& thread = step.thread;
  const u32 size = machine.threads.size() / machine.blocks.size(), count = step[1];
  thread.barrier = step[0];
  if (thread.barrier >= 16 || count % 32) fail(step, LAUNCH_FAILED, "no such barrier");
  const Thread& neighbour =
      thread.warp->lanes[thread.lane ? thread.lane - 1 : thread.warp->size - 1];
  if (neighbour.state == State::AT_BARRIER && neighbour.pc != thread.pc)
    fail(step, LAUNCH_FAILED, "divergent barrier: another is awaited by ",
         whose(machine, neighbour));
  Barrier& barrier = thread.block->barriers[thread.barrier];
  if (step.is.mode == ONLY_ARRIVES)
    ++thread.pc, ++machine.progress;
  else
    thread.state = State::AT_BARRIER;
  if (step.is.mode == REDUCES) barrier.any |= step[3] & 1;
  barrier.meeting.arrive(thread.knows);
  if (++barrier.arrived < (count ? count : size)) return;
  const SharedClocks known = barrier.meeting.close();
  const bool any = std::exchange(barrier.any, false);
  u32 freed = 0;
  barrier.arrived = 0;
  for (u32 i = 0; i < size; ++i) {
    Thread& other = machine.threads[thread.block->rank * size + i];
    if (other.state != State::AT_BARRIER || other.barrier != thread.barrier) continue;
    if (const Step theirs(machine, other); theirs.is.mode == REDUCES) theirs.set(2, any);
    other.state = State::READY, other.knows.common = known, ++other.pc, ++freed;
    other.warp->traffic.flush(machine.launch.counts);
  }
  thread.block->era += freed == size;
  ++machine.progress;
}

inline void arrive_at_cluster(const Step& step) {
  Machine& machine = step.machine;
  machine.cluster_barrier.meeting.arrive(step.thread.knows);
  ++step.thread.cluster_phase;
  if (++machine.cluster_barrier.arrived < machine.threads.size()) return;
  machine.cluster_knows = machine.cluster_barrier.meeting.close();
  machine.cluster_barrier.arrived = 0;
  ++machine.cluster_phase, ++machine.progress;
}

inline bool try_cluster_wait(const Step& step) {
  if (!step.thread.cluster_phase || step.machine.cluster_phase < step.thread.cluster_phase)
    return false;
  acquire(step.machine, step.thread, step.machine.cluster_knows);
  return true;
}

inline void wait_for_groups(Thread& thread, Own agent, u32 committed, u32 pending) {
  if (committed > pending)
    thread.knows.seen[agent] = std::max(thread.knows.seen[agent], committed - pending);
}

inline void fence_proxies(const Step& step) {
  Knowledge& knows = step.thread.knows;
  knows.common =
      step.machine.fencing(knows.common, nullptr, [](Clocks& mine) { mine.fenced = mine.seen; });
  std::copy_n(knows.seen, OWN_AGENTS, knows.fenced);
  ++knows.seen[SELF];
}

// Operands: the address and the count.
inline void init_mbarrier(const Step& step) {
  const u32 address = step[0] + step.is.offsets[0], count = step[1];
  const u64 opaque = 0;
  write_shared(step, address, &opaque, 8, How::MBARRIER);
  const SharedPlace place = shared_place(step, address, 8);
  if (!count || count >= 1 << 20) fail(step, LAUNCH_FAILED, "an mbarrier cannot count to ", count);
  if (place.block.mbarriers_made == MBARRIERS_PER_BLOCK)
    fail(step, LAUNCH_FAILED, "too many mbarriers to emulate");
  const u32 agent = OWN_AGENTS * step.machine.threads.size() +
                    place.block.rank * MBARRIERS_PER_BLOCK + place.block.mbarriers_made++;
  place.block.mbarriers[place.address] = {agent, 0, count, count, 0, {}, nullptr};
}

inline Mbarrier& mbarrier_at(const Step& step, u32 address) {
  const SharedPlace place = shared_place(step, address, 8);
  const auto found = place.block.mbarriers.find(place.address);
  if (found == place.block.mbarriers.end())
    fail(step, LAUNCH_FAILED, "use of an uninitialised mbarrier");
  check_written(step, place, place.mask(8), How::MBARRIER);
  return found->second;
}

inline void invalidate_mbarrier(const Step& step) {
  const u32 address = step[0] + step.is.offsets[0];
  mbarrier_at(step, address);
  const SharedPlace place = shared_place(step, address, 8);
  place.block.mbarriers.erase(place.address);
  for (Access& write : place.line().writes)
    if (write.bytes & place.mask(8)) write.how = How::PLAIN;
}

inline void try_to_complete(Machine& machine, Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.arrivals.note({barrier.agent, ++barrier.phase});
  barrier.completed = barrier.arrivals.close();
  barrier.pending = barrier.expected;
  ++machine.progress;
}

// Operands: the address, and the bytes to expect.
inline void arrive_at_mbarrier(const Step& step) {
  const u32 address = step[0] + step.is.offsets[0];
  Mbarrier& barrier = mbarrier_at(step, address);
  note_visit(step, address);
  if (!barrier.pending) fail(step, LAUNCH_FAILED, "more arrivals than the mbarrier counts");
  barrier.bytes += u32(step[1]);
  --barrier.pending;
  barrier.arrivals.arrive(step.thread.knows);
  try_to_complete(step.machine, barrier);
}

// Operands: the result, the address and the parity. It may suspend, so here it never fails.
inline bool try_mbarrier_wait(const Step& step) {
  const Mbarrier& barrier = mbarrier_at(step, step[1] + step.is.offsets[0]);
  if ((barrier.phase & 1) == (step[2] & 1)) return false;
  if (barrier.completed) acquire(step.machine, step.thread, barrier.completed);
  step.set(0, 1);
  return true;
}
