// mma.sync and wgmma. A warp computes its own 16 rows at once; stamps keep the rest in flight.
#pragma once
#include "warp.h"

// Every instruction covers 32 bytes of k: 32 bytes, 16 halves, or 8 TF32 values.
struct Operands {
  float a[16][32], b[32][256];
};

inline int depth_of(Type type) { return 256 / type.bits; }

inline float element_of(Type type, const u8* bytes, int i) {
  u32 bits = 0;
  if (type.bits == 8) return type.kind == SIGNED ? int8_t(bytes[i]) : from_e4m3(bytes[i]);
  if (type.bits == 16) return std::memcpy(&bits, bytes + 2 * i, 2), from_half(type.kind, bits);
  std::memcpy(&bits, bytes + 4 * i, 4);
  return reinterpret<float>(bits & 0xffffe000);
}

// Calls put(g, k, value) for each element in one register of every lane; k counts from 0.
template <class Put>
void each_in_register(const Step& step, int operand, Put put) {
  const int per_register = 32 / step.is.source.bits;
  for (int lane = 0; lane < 32; ++lane) {
    const u32 word = step.of_lane(lane)[operand];
    for (int h = 0; h < per_register; ++h)
      put(lane / 4, lane % 4 * per_register + h, element_of(step.is.source, (const u8*)&word, h));
  }
}

inline void gather_a(const Step& step, int first, Operands& in) {
  const int half = depth_of(step.is.source) / 2;
  for (int i = 0; i < 4; ++i)
    each_in_register(step, first + i, [&](int g, int k, float x) {
      in.a[g + 8 * (i & 1)][k + half * (i >> 1)] = x;
    });
}

// One instruction's sum of 8-bit integers is exact in a float. Sums of fp8 keep only 14 bits.
inline u32 accumulated(const Instruction& is, u32 old, float sum) {
  if (is.type.kind == SIGNED) return std::clamp<i64>(i64(i32(old)) + i64(sum), INT32_MIN, INT32_MAX);
  const u32 total = reinterpret<u32>(reinterpret<float>(old) + sum);
  return is.source.bits == 8 ? total & 0xfffffc00 : total;
}

// Operands from 0 become those from `addend` (if that is not negative) plus scale * a x b.
inline void multiply(const Step& step, const Operands& in, int n, int addend, float scale) {
  const int depth = depth_of(step.is.source);
  float sums[16][256];
  for (int row = 0; row < 16; ++row) {
    std::fill_n(sums[row], n, 0.0f);
    for (int k = 0; k < depth; ++k)
      for (int column = 0; column < n; ++column)
        sums[row][column] += in.a[row][k] * in.b[k][column];
  }
  for (int lane = 0; lane < 32; ++lane) {
    const Step mine = step.of_lane(lane);
    for (int i = 0; i < n / 2; ++i) {
      const u32 old = addend < 0 ? 0 : mine[addend + i];
      const float sum = sums[lane / 4 + 8 * (i >> 1 & 1)][i / 4 * 8 + lane % 4 * 2 + (i & 1)];
      mine.set(i, accumulated(step.is, old, scale * sum));
    }
  }
  step.machine.launch.counts.tensor_flops += 2 * 16 * n * depth;
}

// Operands: d[4], a[4], b[2], c[4].
inline void mma(const Step& step) {
  require_full_warp(step);
  Operands in;
  gather_a(step, 4, in);
  const int half = depth_of(step.is.source) / 2;
  for (int i = 0; i < 2; ++i)
    each_in_register(step, 8 + i, [&](int g, int k, float x) { in.b[k + half * i][g] = x; });
  multiply(step, in, 8, 10, 1);
}

// Calls put(row, k, value) for `rows` values of m or n, from `first` on.
template <class Put>
void read_described(const Step& step, u64 descriptor, bool transposed, u32 first, u32 rows,
                    Put put) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  const u32 span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0;
  if (descriptor >> 49 & 7) fail(step, LAUNCH_FAILED, "a descriptor's base offset is not emulated");
  const Type type = step.is.source;
  const auto piece = [&](u32 offset) {
    return read_shared(step, swizzled(start + offset, span) | step.thread.block->rank << RANK_SHIFT,
                       16, How::WGMMA);
  };
  const int count = 128 / type.bits;
  for (u32 r = first; !transposed && r < first + rows; ++r)
    for (u32 half = 0; half < 2; ++half) {
      const u8* data =
          piece(r / 8 * stride + (span ? r % 8 * span + 16 * half : r % 8 * 16 + half * leading));
      for (int i = 0; i < count; ++i) put(r - first, half * count + i, element_of(type, data, i));
    }
  for (u32 r = first; transposed && r < first + rows; r += 8)
    for (u32 k = 0; k < 16; ++k) {
      const u8* data =
          piece(span ? 2 * r / span * leading + 2 * r % span + k % 8 * span + k / 8 * stride
                     : r / 8 * stride + k % 8 * 16 + k / 8 * leading);
      for (int i = 0; i < 8; ++i) put(r - first + i, k, element_of(type, data, i));
    }
}

// Operands: d[n/2], b, scale_d, scale_a, scale_b, trans_a, trans_b, and a as 1 or 4. Mode: n.
inline void wgmma(const Step& step) {
  require_full_warp(step);
  Warp& warp = *step.thread.warp;
  if (!warp.wgmma_fenced)
    fail(step, LAUNCH_FAILED, "race on accumulators: no wgmma.fence came first");
  const int n = step.is.mode, b = n / 2, a = b + 6;
  Operands in;
  if (step.is.count - a == 4)
    gather_a(step, a, in);
  else
    read_described(step, step[a], step[b + 4] & 1, step.thread.in_block / 32 % 4 * 16, 16,
                   [&](int row, int k, float x) { in.a[row][k] = x; });
  read_described(step, step[b], step[b + 5] & 1, 0, n,
                 [&](int row, int k, float x) { in.b[k][row] = x; });
  multiply(step, in, n, step[b + 1] & 1 ? 0 : -1, i32(step[b + 2]) * i32(step[b + 3]));
  warp.in_flight.resize(step.machine.launch.registers);
  warp.newest_in_flight = warp.wgmma_groups + 1;
  for (int i = 0; i < step.is.count; ++i)
    if ((i < b || (i >= a && step.is.count - a == 4)) && step.operands[i] >= 0)
      warp.in_flight[step.operands[i]] = warp.newest_in_flight;
}

// Copies between virtual registers vanish in ptxas, so a copy only passes the mark on.
inline void check_not_in_flight(const Step& step) {
  std::vector<u32>& groups = step.thread.warp->in_flight;
  if (step.is.op == Op::mov && step.operands[1] >= 0 &&
      groups[step.operands[1]] > step.thread.knows.seen[WGMMAS]) {
    groups[step.operands[0]] = groups[step.operands[1]];
    return;
  }
  for (int i = 0; i < step.is.count && step.is.op != Op::wgmma; ++i)
    if (step.operands[i] > SINK && groups[step.operands[i]] > step.thread.knows.seen[WGMMAS])
      fail(step, LAUNCH_FAILED, "race on a register that a wgmma still uses: no wait covers it");
}
