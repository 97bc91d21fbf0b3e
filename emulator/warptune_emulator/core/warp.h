// Instructions that a warp runs together. `step` is lane 0's.
#pragma once
#include "barriers.h"

enum Shuffle { BY_INDEX, BUTTERFLY, FROM_BELOW, FROM_ABOVE };

inline void require_full_warp(const Step& step) {
  if (step.thread.warp->size != 32)
    fail(step, LAUNCH_FAILED, "this instruction needs a whole warp");
}

inline void sync_warp(const Step& step) {
  Warp& warp = *step.thread.warp;
  Meeting meeting;
  for (u32 lane = 0; lane < warp.size; ++lane) meeting.arrive(warp.lanes[lane].knows);
  const SharedClocks known = meeting.close();
  for (u32 lane = 0; lane < warp.size; ++lane) warp.lanes[lane].knows.common = known;
}

// Operands: result, whether in range, value, lane, clamp and segment mask.
inline void shuffle(const Step& step) {
  const int size = step.thread.warp->size, mode = step.is.mode;
  u64 values[32] = {};
  for (int lane = 0; lane < size; ++lane) values[lane] = step.of_lane(lane)[2];
  for (int lane = 0; lane < size; ++lane) {
    const Step mine = step.of_lane(lane);
    const int b = mine[3] & 31, segment = mine[4] >> 8 & 31;
    const int first = lane & segment, limit = first | (mine[4] & 31 & ~segment);
    const int from = mode == BY_INDEX     ? first | (b & ~segment)
                     : mode == BUTTERFLY  ? lane ^ b
                     : mode == FROM_BELOW ? lane - b
                                          : lane + b;
    const bool valid = mode == FROM_BELOW ? from >= limit : from <= limit;
    mine.set(0, values[valid ? from : lane]);
    mine.set(1, valid);
  }
}

inline void elect(const Step& step) {
  for (u32 lane = 0; lane < step.thread.warp->size; ++lane) {
    step.of_lane(lane).set(0, 0);
    step.of_lane(lane).set(1, lane == 0);
  }
}

// Operands: the row's address, then a register for each matrix. Mode: transposed.
inline void move_matrices(const Step& step, bool stores) {
  require_full_warp(step);
  const int rows = 8 * (step.is.count - 1);
  Request addresses;
  addresses.fill(NO_ACCESS);
  u16 tile[32][8];
  for (int row = 0; row < rows; ++row) {
    addresses[row] = u32(step.of_lane(row)[0] + step.is.offsets[0]);
    if (!stores) std::memcpy(tile[row], read_shared(step.of_lane(row), addresses[row], 16), 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const Step mine = step.of_lane(lane);
    for (int matrix = 0; matrix < rows / 8; ++matrix) {
      const auto half = [&](int h) -> u16& {
        const int g = lane / 4, x = lane % 4 * 2 + h;
        return step.is.mode ? tile[8 * matrix + x][g] : tile[8 * matrix + g][x];
      };
      if (stores)
        half(0) = mine[matrix + 1], half(1) = mine[matrix + 1] >> 16;
      else
        mine.set(matrix + 1, half(0) | u32(half(1)) << 16);
    }
  }
  for (int row = 0; stores && row < rows; ++row)
    write_shared(step.of_lane(row), addresses[row], tile[row], 16);
  count_banks(addresses, 16, step.machine.launch.counts);
}
