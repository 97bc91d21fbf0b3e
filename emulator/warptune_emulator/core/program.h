// What Python hands over: a decoded kernel and one launch of it. interpreter.py mirrors this.
#pragma once
#include <cstdint>
#include <cstring>
#include <sstream>
#include <string>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// From `syncwarp` on, a warp's lanes meet and run the instruction together.
// clang-format off
#define OPERATIONS(X)                                                                              \
  X(nop) X(mov) X(pack) X(unpack) X(selp) X(add) X(sub) X(mul) X(mul_hi) X(mad) X(div) X(rem)      \
  X(abs) X(neg) X(min) X(max) X(bit_and) X(bit_or) X(bit_xor) X(bit_not) X(shl) X(shr) X(shf)      \
  X(bfe) X(bfi) X(prmt) X(lop3) X(dot) X(setp) X(cvt) X(cvt_pair)                                  \
  X(fadd) X(fsub) X(fmul) X(fma) X(fdiv)                                                           \
  X(fneg) X(fabs) X(fmin) X(fmax) X(ex2) X(rcp) X(tanh) X(to_generic) X(from_generic) X(mapa)      \
  X(bra) X(ld) X(st) X(prefetch) X(ret) X(trap)                                                    \
  X(atomic_ld) X(atomic_st) X(atomic_add) X(atomic_cas) X(fence)                                   \
  X(barrier) X(cluster_arrive) X(cluster_wait) X(grid_wait)                                        \
  X(copy) X(copy_commit) X(copy_wait) X(proxy_fence)                                               \
  X(mbarrier_init) X(mbarrier_inval) X(mbarrier_arrive) X(mbarrier_wait)                           \
  X(tma_load) X(tma_prefetch) X(bulk_load) X(tma_store) X(store_commit) X(store_wait)              \
  X(syncwarp) X(shfl) X(elect) X(ldmatrix) X(stmatrix) X(mma)                                      \
  X(wgmma) X(wgmma_fence) X(wgmma_commit) X(wgmma_wait)
// clang-format on

#define ENUMERATOR(name) name,
enum class Op : i32 { OPERATIONS(ENUMERATOR) };

enum Kind : u8 { UNSIGNED, SIGNED, FLOAT, BFLOAT };
enum Space : i32 { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };

struct Type {
  Kind kind;
  u8 bits, lanes, unused;
};

struct Instruction {
  Op op;
  Type type, source;
  i32 mode;            // its meaning is with each operation
  i32 guard, negated;  // a predicate operand
  i32 first, count;    // in `operands`: a register, or ~i for constant i
  i32 line;
  i64 offsets[3];  // of the address operands, in order
};

struct Allocation {
  u64 base, size;
  u64 loaded[6];  // bytes, by accesses of 1, 2, 4, 8 and 16 bytes, and by TMA
};

struct Counts {
  u64 instructions, sectors, shared_wavefronts, bank_conflicts, tensor_flops;
};

// The first registers of every thread.
enum Special {
  SINK,
  TID,
  NTID = 4,
  CTAID = 7,
  NCTAID = 10,
  LANE = 13,
  RANK,
  CLUSTER_BLOCKS,
  DYNAMIC_SHARED,
  STATIC_SHARED
};

struct Launch {
  const Instruction* code;
  const i32* operands;
  const u64* constants;
  const u8* parameters;
  Allocation* allocations;
  i32 constant_count, registers, parameter_bytes, allocation_count;
  u32 grid[3], block[3];
  u32 cluster, overlaps, local_bytes, static_bytes, dynamic_base, dynamic_bytes;
  u32 backwards;  // the last cluster runs first
  Counts counts;
  char fault[2048];
};

enum Error { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719 };

struct Fault {
  Error code;
  std::string message;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}
