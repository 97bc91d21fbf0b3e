// The state of one cluster of blocks as it runs. Clusters run one after another.
#pragma once
#include <cstdlib>
#include <map>
#include <utility>

#include "clocks.h"
#include "numbers.h"
#include "traffic.h"

constexpr u32 SHARED_START = 1024;  // the hardware reserves what lies below
constexpr u32 RANK_SHIFT = 24;      // a shared address holds its block's rank in the cluster
constexpr u32 MBARRIERS_PER_BLOCK = 64;
constexpr int WINDOW_SHIFT = 56;  // a generic address holds its space, unless that is global

enum class How : u8 { PLAIN, COPY, WGMMA, TMA, MBARRIER };

// One access to some bytes of a 16-byte line of shared memory.
struct Access {
  Stamp stamp;
  u32 pc, era;
  u16 thread, bytes;
  How how;
};

struct Line {
  std::vector<Access> writes, reads;
  u16 initialised = 0;
};

struct Mbarrier {
  u32 agent, phase, expected, pending;
  i64 bytes;
  Meeting arrivals;
  SharedClocks completed;
};

struct Barrier {
  u32 arrived = 0;
  bool any = false;  // of the predicates of a reduction
  Meeting meeting;
};

struct Block {
  u64 index;
  u32 rank, running;
  u32 era;  // how many barriers have joined all of its threads
  std::vector<u8> shared;
  std::vector<Line> lines;
  std::map<u32, Mbarrier> mbarriers;
  u32 mbarriers_made;
  Barrier barriers[16];
  std::map<u32, Access> visits;  // other blocks' latest accesses here, by thread
};

struct Thread;

struct Warp {
  Thread* lanes;
  u32 size, arrived;
  bool wgmma_fenced;
  u32 wgmma_groups;            // committed
  std::vector<u32> in_flight;  // for each register, the wgmma group that last used it
  u32 newest_in_flight;
  WarpTraffic traffic;
};

enum class State : u8 { READY, YIELDED, AT_WARP, AT_BARRIER, EXITED };

struct Thread {
  u64* registers;
  u8* local;
  Block* block;
  Warp* warp;
  u32 id, in_block, lane, pc;
  State state;
  u32 barrier, cluster_phase, copy_groups, store_groups, newest_store;
  bool awaited_grid;
  Knowledge knows;
};

// The first access of a launch to two bytes of global memory, or its first write.
struct Claim {
  u32 block, clock;  // the clock is 0 until there is one
  u32 thread : 10, pc : 20, written : 1, atomic : 1;
};

// By block, the clock up to which each of its threads' accesses have been released.
using Published = std::map<u32, std::shared_ptr<const std::vector<u32>>>;

struct Acquisition {
  Stamp stamp;
  Published seen;
};

// What a thread's next fence acquires, and what its last one released.
struct Fences {
  Published unacquired, released;
};

struct Machine {
  Launch& launch;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  std::vector<u64> registers;
  std::vector<u8> local;
  std::vector<std::shared_ptr<Claim>> claims;  // by allocation
  std::map<u64, Published> released;           // by the address of an atomic
  std::vector<Acquisition> acquisitions;       // by this cluster
  std::map<u32, Fences> fences;                // by thread
  Barrier cluster_barrier;
  u32 cluster_phase = 0;
  SharedClocks cluster_knows;
  Derivation acquiring, fencing;
  u64 progress = 0;  // rises whenever a waiting thread might have been freed

  explicit Machine(Launch& launch) : launch(launch) {}
};

// An instruction as one thread sees it.
struct Step {
  Machine& machine;
  Thread& thread;
  const Instruction& is;
  const i32* operands;

  Step(Machine& machine, Thread& thread)
      : machine(machine),
        thread(thread),
        is(machine.launch.code[thread.pc]),
        operands(machine.launch.operands + is.first) {}

  u64 value_of(i32 operand) const { return thread.registers[operand]; }
  u64 operator[](int i) const { return value_of(operands[i]); }
  i64 integer(int i) const { return narrowed(is.type, (*this)[i]); }
  void set(int i, u64 value) const { thread.registers[operands[i]] = value; }
  Step of_lane(int lane) const { return Step(machine, thread.warp->lanes[lane]); }
};

// Python replaces each @line@ by that line of the PTX.
inline std::string whose(const Machine& machine, u64 block, u32 thread, u32 pc) {
  return text("thread ", thread, " of block ", block, " at @", machine.launch.code[pc].line, "@");
}

inline std::string whose(const Machine& machine, const Thread& thread) {
  return whose(machine, thread.block->index, thread.in_block, thread.pc);
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Step& step, Error code,
                                                 const Parts&... what) {
  throw Fault{code, text(what..., "; by ", whose(step.machine, step.thread))};
}
