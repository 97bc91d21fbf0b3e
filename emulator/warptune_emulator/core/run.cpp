// Runs a launch: each thread goes on until it must wait, and the scheduler goes round them.
#include "arithmetic.h"
#include "atomics.h"
#include "tensor_cores.h"
#include "tma.h"

namespace {

void run_together(const Step& step) {
  Warp& warp = *step.thread.warp;
  switch (step.is.op) {
    case Op::syncwarp:
      return sync_warp(step);
    case Op::shfl:
      return shuffle(step);
    case Op::elect:
      return elect(step);
    case Op::ldmatrix:
      return move_matrices(step, false);
    case Op::stmatrix:
      return move_matrices(step, true);
    case Op::mma:
      return mma(step);
    case Op::wgmma:
      return wgmma(step);
    case Op::wgmma_fence:
      warp.wgmma_fenced = true;
      return;
    case Op::wgmma_commit:
      ++warp.wgmma_groups;
      return;
    default:
      for (u32 lane = 0; lane < warp.size; ++lane)
        wait_for_groups(warp.lanes[lane], WGMMAS, warp.wgmma_groups, step[0]);
  }
}

void meet_warp(const Step& step) {
  Warp& warp = *step.thread.warp;
  step.thread.state = State::AT_WARP;
  if (++warp.arrived < warp.size) return;
  for (u32 lane = 0; lane < warp.size; ++lane)
    if (warp.lanes[lane].pc != step.thread.pc)
      fail(step, LAUNCH_FAILED, "divergent warp: elsewhere is ",
           whose(step.machine, warp.lanes[lane]));
  run_together(step.of_lane(0));
  warp.traffic.flush(step.machine.launch.counts);
  warp.arrived = 0;
  for (u32 lane = 0; lane < warp.size; ++lane)
    warp.lanes[lane].state = State::READY, ++warp.lanes[lane].pc;
  ++step.machine.progress;
}

void exit_thread(const Step& step) {
  Thread& thread = step.thread;
  if (thread.knows.seen[STORES] < thread.newest_store)
    fail(step, LAUNCH_FAILED, "race with the block's exit: nothing waits for a bulk store");
  auto& visits = thread.block->visits;
  for (auto visit = visits.begin(); visit != visits.end();) {
    const Thread& visitor = step.machine.threads[visit->first];
    if (thread.knows.sees(visit->second.stamp))
      visit = visits.erase(visit);
    else if (thread.block->running > 1)
      ++visit;
    else
      fail(step, LAUNCH_FAILED, "race between the block's exit and an access from ",
           whose(step.machine, visitor.block->index, visitor.in_block, visit->second.pc));
  }
  thread.state = State::EXITED;
  --thread.block->running, ++step.machine.progress;
  if (thread.block->running) return;
  for (const Barrier& barrier : thread.block->barriers)
    if (barrier.arrived)
      fail(step, LAUNCH_FAILED, "the block exits with arrivals at a barrier left over");
}

// Returns whether the thread goes on to the next instruction.
[[gnu::noinline]] bool run_special(const Step& step) {
  Thread& thread = step.thread;
  switch (step.is.op) {
    case Op::ld:
      load_or_store(step, false);
      break;
    case Op::st:
      load_or_store(step, true);
      break;
    case Op::prefetch:
      allocation_of(step, step[0] + step.is.offsets[0], 1);
      break;
    case Op::atomic_ld:  // other warps run next, so that what it has read may go stale
      atomic(step);
      thread.state = State::YIELDED, ++thread.pc, ++step.machine.progress;
      return false;
    case Op::atomic_st:
    case Op::atomic_add:
    case Op::atomic_cas:
      atomic(step);
      break;
    case Op::fence:
      fence_device(step);
      break;
    case Op::ret:
      exit_thread(step);
      return false;
    case Op::trap:
      fail(step, LAUNCH_FAILED, "trap");
    case Op::barrier:
      arrive_at_barrier(step);
      return false;
    case Op::cluster_arrive:
      arrive_at_cluster(step);
      break;
    case Op::cluster_wait:
      return try_cluster_wait(step);
    case Op::grid_wait:
      thread.awaited_grid = true;
      break;
    case Op::copy:
      copy_async(step);
      break;
    case Op::copy_commit:
      ++thread.copy_groups;
      break;
    case Op::copy_wait:
      thread.copy_groups += step.is.mode;  // wait_all commits first
      wait_for_groups(thread, COPIES, thread.copy_groups, step[0]);
      break;
    case Op::proxy_fence:
      fence_proxies(step);
      break;
    case Op::mbarrier_init:
      init_mbarrier(step);
      break;
    case Op::mbarrier_inval:
      invalidate_mbarrier(step);
      break;
    case Op::mbarrier_arrive:
      arrive_at_mbarrier(step);
      break;
    case Op::mbarrier_wait:
      return try_mbarrier_wait(step);
    case Op::tma_load:
      tma_load(step);
      break;
    case Op::tma_prefetch:
      tensor_map_of(step);
      break;
    case Op::bulk_load:
      bulk_load(step);
      break;
    case Op::tma_store:
      tma_store(step), thread.newest_store = thread.store_groups + 1;
      break;
    case Op::store_commit:
      ++thread.store_groups;
      break;
    case Op::store_wait:
      wait_for_groups(thread, STORES, thread.store_groups, step[0]);
      break;
    default:
      meet_warp(step);
      return false;
  }
  return true;
}

// Returns how many instructions it ran.
u64 run_thread(Machine& machine, Thread& thread) {
  for (u64 instructions = 0;; ++instructions) {
    const Step step(machine, thread);
    const Op op = step.is.op;
    if ((step.value_of(step.is.guard) & 1) == u64(step.is.negated)) {
      ++thread.pc;
      continue;
    }
    if (thread.warp->newest_in_flight > thread.knows.seen[WGMMAS]) check_not_in_flight(step);
    if (op == Op::bra) {
      thread.pc = step.is.mode;
      continue;
    }
    if (op == Op::unpack)
      unpack(step);
    else if (op > Op::bra && !run_special(step))
      return instructions;
    else if (op < Op::bra && op != Op::nop)
      step.set(0, evaluate(step));
    ++thread.pc;
  }
}

[[noreturn]] void report_stall(Machine& machine) {
  const auto first = [&](auto test) {
    return std::find_if(machine.threads.begin(), machine.threads.end(), test);
  };
  const auto end = machine.threads.end();
  auto stuck = first([](const Thread& t) { return t.state == State::READY; });
  if (stuck != end)
    throw Fault{LAUNCH_FAILED,
                text("deadlock: nothing will end the wait of ", whose(machine, *stuck))};
  stuck = first([](const Thread& t) { return t.state != State::EXITED; });
  const auto absent = first([&](const Thread& t) {
    const bool partner =
        stuck->state == State::AT_WARP ? t.warp == stuck->warp : t.block == stuck->block;
    return partner && t.pc != stuck->pc;
  });
  const std::string other = absent == end ? "more threads than there are" : whose(machine, *absent);
  throw Fault{LAUNCH_FAILED, text("deadlock at a divergent barrier: ", whose(machine, *stuck),
                                  " waits for ", other)};
}

void run_cluster(Machine& machine) {
  for (u64 before = ~0ull; before != machine.progress;) {
    before = machine.progress;
    for (Thread& thread : machine.threads)
      if (thread.state == State::YIELDED) thread.state = State::READY;
    for (Warp& warp : machine.warps)
      for (u64 latest = ~0ull; latest != machine.progress;) {
        latest = machine.progress;
        for (u32 lane = 0; lane < warp.size; ++lane)
          if (warp.lanes[lane].state == State::READY)
            machine.launch.counts.instructions += run_thread(machine, warp.lanes[lane]);
      }
  }
  for (const Block& block : machine.blocks)
    if (block.running) report_stall(machine);
  for (Warp& warp : machine.warps) warp.traffic.flush(machine.launch.counts);
}

void spread(u64 index, const u32* extents, u64* coordinates, u64* sizes) {
  for (int axis = 0; axis < 3; index /= extents[axis++])
    coordinates[axis] = index % extents[axis], sizes[axis] = extents[axis];
}

void start_thread(Machine& machine, Block& block, u32 in_block, const SharedClocks& nothing) {
  const Launch& launch = machine.launch;
  const u32 size = block.running, id = block.rank * size + in_block, lane = in_block % 32;
  Warp& warp = machine.warps[block.rank * ((size + 31) / 32) + in_block / 32];
  Thread& thread = machine.threads[id];
  u64* registers =
      &machine
           .registers[u64(id) * (launch.constant_count + launch.registers) + launch.constant_count];
  thread = {
      registers, machine.local.data() + u64(id) * launch.local_bytes, &block, &warp, id, in_block,
      lane};
  const u32 first = OWN_AGENTS * id;
  thread.knows = {
      nothing, {first, first + COPIES, first + STORES, OWN_AGENTS * (id - lane) + WGMMAS}, {1}, {}};
  spread(in_block, launch.block, registers + TID, registers + NTID);
  spread(block.index, launch.grid, registers + CTAID, registers + NCTAID);
  registers[CLUSTER_BLOCKS] = launch.cluster;
  registers[LANE] = lane, registers[RANK] = block.rank;
  registers[DYNAMIC_SHARED] = launch.dynamic_base | block.rank << RANK_SHIFT;
  registers[STATIC_SHARED] = SHARED_START | block.rank << RANK_SHIFT;
  if (lane) return;
  warp.lanes = &thread, warp.size = std::min(32u, size - in_block), warp.wgmma_fenced = false;
  warp.arrived = warp.wgmma_groups = warp.newest_in_flight = 0;
  warp.in_flight.clear();
}

void start_block(Machine& machine, u32 rank, u64 index, u32 size, const SharedClocks& nothing) {
  Block& block = machine.blocks[rank];
  block.index = index, block.rank = rank, block.running = size,
  block.era = block.mbarriers_made = 0;
  block.shared.resize(machine.launch.dynamic_base + machine.launch.dynamic_bytes + 16);
  block.lines.resize(block.shared.size() / 16);
  for (Line& line : block.lines) line.writes.clear(), line.reads.clear(), line.initialised = 0;
  block.mbarriers.clear();
  for (u32 i = 0; i < size; ++i) start_thread(machine, block, i, nothing);
}

void run(Launch& launch) {
  Machine machine(launch);
  const u32 size = launch.block[0] * launch.block[1] * launch.block[2],
            threads = size * launch.cluster;
  machine.blocks.resize(launch.cluster);
  machine.warps.resize((size + 31) / 32 * launch.cluster);
  machine.threads.resize(threads);
  for (u32 i = 0; i < threads; ++i) {  // constant i lies at register ~i, so operands need no test
    auto& all = machine.registers;
    all.insert(all.end(), std::reverse_iterator(launch.constants + launch.constant_count),
               std::reverse_iterator(launch.constants));
    all.insert(all.end(), launch.registers, 0xdeadbeefdeadbeef);
  }
  machine.local.assign(u64(threads) * launch.local_bytes, 0xff);
  machine.claims.resize(launch.allocation_count);
  const auto nothing =
      std::make_shared<const Clocks>(OWN_AGENTS * threads + MBARRIERS_PER_BLOCK * launch.cluster);
  const u64 blocks = u64(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  for (u64 done = 0; done < blocks; done += launch.cluster) {
    const u64 first = launch.backwards ? blocks - launch.cluster - done : done;
    machine.acquisitions.clear(), machine.fences.clear();
    for (u32 rank = 0; rank < launch.cluster; ++rank)
      start_block(machine, rank, first + rank, size, nothing);
    machine.cluster_phase = 0;
    run_cluster(machine);
  }
}

}  // namespace

#pragma GCC visibility push(default)

#define NAME(name) #name " "
extern "C" const char* operation_names() { return OPERATIONS(NAME); }

// Returns a CUDA error code, and leaves the report in `launch->fault`.
extern "C" int run_launch(Launch* launch) {
  try {
    run(*launch);
    return 0;
  } catch (const Fault& fault) {
    std::strncpy(launch->fault, fault.message.c_str(), sizeof launch->fault - 1);
    return fault.code;
  }
}
