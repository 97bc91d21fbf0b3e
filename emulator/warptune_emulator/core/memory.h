// Loads and stores, and shared memory's checks: bounds, alignment, races and uninitialised reads.
#pragma once
#include "global_memory.h"

struct SharedPlace {
  Block& block;
  u32 address;

  u8* bytes() const { return &block.shared[address]; }
  Line& line() const { return block.lines[address / 16]; }
  u16 mask(u32 size) const { return ((1 << size) - 1) << address % 16; }
};

inline SharedPlace shared_place(const Step& step, u32 address, u32 size) {
  const Launch& launch = step.machine.launch;
  const u32 rank = address >> RANK_SHIFT, at = address & ((1 << RANK_SHIFT) - 1);
  const auto within = [&](u32 base, u32 bytes) { return at >= base && at + size <= base + bytes; };
  if (rank >= launch.cluster || !(within(launch.dynamic_base, launch.dynamic_bytes) ||
                                  within(SHARED_START, launch.static_bytes)))
    fail(step, ILLEGAL_ADDRESS, "shared access out of bounds: ", size, " bytes at offset ",
         i64(address) - launch.dynamic_base, " of ", launch.dynamic_bytes);
  require_aligned(step, at, size);
  Block& block = step.machine.blocks[rank];
  if (!block.running)
    fail(step, ILLEGAL_ADDRESS, "access to block ", block.index, ", which has exited");
  return {block, at};
}

[[noreturn]] inline void report_race(const Step& step, SharedPlace place, const Access& other,
                                     const char* did) {
  const Thread& racer = step.machine.threads[other.thread];
  fail(step, LAUNCH_FAILED, "race on shared memory at offset ",
       i64(place.address) - step.machine.launch.dynamic_base, ", ", did,
       other.how == How::PLAIN || other.how == How::MBARRIER ? "" : " asynchronously", " by ",
       whose(step.machine, racer.block->index, racer.in_block, other.pc),
       " with no barrier or wait between");
}

inline Stamp stamp_of(const Thread& thread, How how) {
  const u32* agent = thread.knows.agent;
  if (how == How::COPY) return {agent[COPIES], thread.copy_groups + 1};
  if (how == How::WGMMA) return {agent[WGMMAS], thread.warp->wgmma_groups + 1};
  if (how == How::TMA) return {agent[STORES], thread.store_groups + 1};
  return {agent[SELF], thread.knows.seen[SELF]};
}

inline void check_written(const Step& step, SharedPlace place, u16 mask, How how) {
  const Line& line = place.line();
  if (mask & ~line.initialised)
    fail(step, LAUNCH_FAILED, "read of uninitialised shared memory at offset ",
         i64(place.address) - step.machine.launch.dynamic_base);
  for (const Access& write : line.writes) {
    if (!(write.bytes & mask)) continue;
    if (!step.thread.knows.sees(write.stamp)) report_race(step, place, write, "written");
    const bool crosses = (how == How::WGMMA || how == How::TMA) && write.how != How::TMA;
    if (crosses && !step.thread.knows.has_fenced(write.stamp))
      fail(step, LAUNCH_FAILED, "race between proxies: no fence.proxy.async follows the write by ",
           whose(step.machine, place.block.index, step.machine.threads[write.thread].in_block,
                 write.pc));
  }
}

inline const u8* read_shared(const Step& step, u32 address, u32 size, How how = How::PLAIN) {
  const SharedPlace place = shared_place(step, address, size);
  const u16 mask = place.mask(size);
  check_written(step, place, mask, how);
  auto& reads = place.line().reads;
  const Access access{stamp_of(step.thread, how), step.thread.pc, place.block.era,
                      u16(step.thread.id),        mask,           how};
  if (!reads.empty() && reads.back().era != access.era) {
    const auto settled = [&](const Access& old) {
      return old.how == How::PLAIN && step.machine.launch.cluster == 1;
    };
    reads.erase(std::remove_if(reads.begin(), reads.end(), settled), reads.end());
  }
  const bool repeats = !reads.empty() && reads.back().stamp.agent == access.stamp.agent &&
                       reads.back().stamp.clock == access.stamp.clock;
  if (repeats)
    reads.back().bytes |= mask;
  else
    reads.push_back(access);
  return place.bytes();
}

inline void write_shared(const Step& step, u32 address, const void* data, u32 size, How how,
                         Stamp stamp) {
  const SharedPlace place = shared_place(step, address, size);
  const u16 mask = place.mask(size);
  Line& line = place.line();
  const auto supersede = [&](std::vector<Access>& earlier, bool are_writes) {
    for (Access& other : earlier) {
      if (!(other.bytes & mask)) continue;
      if (other.how == How::MBARRIER) fail(step, LAUNCH_FAILED, "write over a live mbarrier");
      // Compilers let spare threads repeat a store of the same value.
      const bool repeats = are_writes && other.pc == step.thread.pc &&
                           other.thread != step.thread.id &&
                           !std::memcmp(place.bytes(), data, size);
      if (!repeats && !step.thread.knows.sees(other.stamp))
        report_race(step, place, other, are_writes ? "written" : "read");
      other.bytes &= ~mask;
    }
    const auto spent = [](const Access& other) { return !other.bytes; };
    earlier.erase(std::remove_if(earlier.begin(), earlier.end(), spent), earlier.end());
  };
  supersede(line.writes, true);
  supersede(line.reads, false);
  line.writes.push_back({stamp, step.thread.pc, place.block.era, u16(step.thread.id), mask, how});
  line.initialised |= mask;
  std::memcpy(place.bytes(), data, size);
}

inline void write_shared(const Step& step, u32 address, const void* data, u32 size,
                         How how = How::PLAIN) {
  write_shared(step, address, data, size, how, stamp_of(step.thread, how));
}

inline u8* private_access(const Step& step, Space space, u32 address, u32 size) {
  const Launch& launch = step.machine.launch;
  if (u64(address) + size > (space == LOCAL ? launch.local_bytes : launch.parameter_bytes))
    fail(step, ILLEGAL_ADDRESS, space == LOCAL ? "local" : "parameter", " access out of bounds");
  require_aligned(step, address, std::min(size, 16u));
  return (space == LOCAL ? step.thread.local : const_cast<u8*>(launch.parameters)) + address;
}

inline Space space_of(u64 generic) {
  const u64 window = generic >> WINDOW_SHIFT;
  return window >= SHARED && window <= PARAM ? Space(window) : GLOBAL;
}

inline void move_bytes(u8* to, const u8* from, u32 size) {
  if (size == 16)
    std::memcpy(to, from, 16);
  else if (size == 4)
    std::memcpy(to, from, 4);
  else
    std::memcpy(to, from, size);
}

// Notes an access to another block's shared memory, which must not exit before it.
inline void note_visit(const Step& step, u32 address) {
  Block& host = step.machine.blocks[address >> RANK_SHIFT];
  if (&host != step.thread.block)
    host.visits[step.thread.id] = {stamp_of(step.thread, How::PLAIN), step.thread.pc};
}

// Mode of a load or a store: its space, and these.
enum AccessMode { SPACE_BITS = 7, NOT_COHERENT = 8, OWN_BLOCK_ONLY = 16 };

// Operands: the address, then the values.
inline void load_or_store(const Step& step, bool stores) {
  const u64 address = step[0] + step.is.offsets[0];
  const Space stated = Space(step.is.mode & SPACE_BITS);
  const Space space = stated == GENERIC ? space_of(address) : stated;
  const u32 count = step.is.count - 1, each = step.is.type.bits / 8, size = count * each;
  u8 data[40];  // values move 8 bytes at a time, whatever their size
  for (u32 i = 0; stores && i < count; ++i) {
    const u64 value = step[i + 1];
    std::memcpy(data + i * each, &value, 8);
  }
  const u8* from = data;
  if (space == SHARED) {
    step.thread.warp->traffic.log(step.thread.pc, true, size, step.thread.lane, u32(address));
    if (stores)
      write_shared(step, address, data, size);
    else
      from = read_shared(step, address, size);
    if (u32(address) >> RANK_SHIFT != step.thread.block->rank) {
      if (step.is.mode & OWN_BLOCK_ONLY)
        fail(step, ILLEGAL_ADDRESS, "another block's shared memory needs .shared::cluster");
      note_visit(step, address);
    }
  } else {
    const int intent = stores ? WRITES : step.is.mode & NOT_COHERENT ? INCOHERENTLY : READS;
    u8* place = space == GLOBAL ? global_access(step, address, size, intent)
                                : private_access(step, space, address, size);
    if (stores) std::memcpy(place, data, size);
    from = place;
  }
  if (!stores) move_bytes(data, from, size);
  for (u32 i = 0; !stores && i < count; ++i) {
    u64 value;
    std::memcpy(&value, data + i * each, 8);
    step.set(i + 1, narrowed(step.is.type, value));
  }
}

// Operands: to, from, size, and how much of it to read. The data moves at once; its stamp does not.
inline void copy_async(const Step& step) {
  const u32 to = step[0] + step.is.offsets[0], size = step[2], wanted = step[3];
  const u64 from = step[1] + step.is.offsets[1];
  if (wanted > size) fail(step, LAUNCH_FAILED, "cp.async reads more than it writes");
  u8 data[16] = {};
  if (wanted) {
    require_aligned(step, from, size);
    step.thread.warp->traffic.log(step.thread.pc, false, size, step.thread.lane, from);
    std::memcpy(data, touch_global(step, from, wanted, READS, __builtin_ctz(size)), wanted);
  }
  step.thread.warp->traffic.log(step.thread.pc, true, size, step.thread.lane, to);
  write_shared(step, to, data, size, How::COPY);
}

// For TMA and wgmma alike. `span` is 0 for none.
inline u32 swizzled(u32 address, u32 span) {
  return span ? address ^ ((address >> 7 & (span / 16 - 1)) << 4) : address;
}
