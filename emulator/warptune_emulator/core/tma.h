// Tiled copies between a global tensor and shared memory.
#pragma once
#include "barriers.h"

// Our own layout for the opaque 128 bytes. tensor_maps.py writes it.
struct TensorMap {
  u64 magic, base, extents[5], strides[5];
  u16 box[5], rank, element_bytes, swizzle_bytes;
};

constexpr u64 TENSOR_MAP_MAGIC = 0x70616d726f736e74;
constexpr int BY_TMA = 5;

inline TensorMap tensor_map_at(const Step& step, u64 address, int rank) {
  require_aligned(step, address, 64);
  TensorMap map;
  const Space space = space_of(address);
  if (space == GLOBAL) allocation_of(step, address, sizeof map);
  std::memcpy(&map,
              space == GLOBAL ? (u8*)address : private_access(step, PARAM, address, sizeof map),
              sizeof map);
  if (map.magic != TENSOR_MAP_MAGIC || map.rank != rank)
    fail(step, LAUNCH_FAILED, "not a tensor map of rank ", rank);
  return map;
}

// Calls visit(shared address, global address, inside) for each 16 bytes of the box, of which the
// first `inside` lie in the tensor. Returns the size of the box.
template <class Visit>
u32 each_piece(const Step& step, const TensorMap& map, u32 shared, int first_coordinate,
               Visit visit) {
  require_aligned(step, shared, 128);
  const u32 row_bytes = map.box[0] * map.element_bytes;
  u32 rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  const i64 left = i64(i32(step[first_coordinate])) * map.element_bytes;
  require_aligned(step, left, 16);
  for (u32 row = 0; row < rows; ++row) {
    u64 start = map.base;
    i64 width = map.extents[0] * map.element_bytes;
    for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const i64 at = i32(step[first_coordinate + axis]) + i64(rest % map.box[axis]);
      if (at < 0 || u64(at) >= map.extents[axis]) width = 0;
      start += at * map.strides[axis];
    }
    for (u32 x = 0; x < row_bytes; x += 16) {
      const i64 inside = left + x < 0 ? 0 : std::clamp<i64>(width - left - x, 0, 16);
      visit(swizzled(shared + row * row_bytes + x, map.swizzle_bytes), start + left + x,
            u32(inside));
    }
  }
  step.machine.launch.counts.sectors += rows * row_bytes / 32;
  return rows * row_bytes;
}

// Operands: shared address, map, mbarrier, block mask, coordinates. Mode: whether it multicasts.
inline void tma_load(const Step& step) {
  const TensorMap map = tensor_map_at(step, step[1], step.is.count - 4);
  const u32 shared = step[0] + step.is.offsets[0], signalled = step[2] + step.is.offsets[1];
  const u32 mask = step.is.mode ? u16(step[3]) : 1u << (shared >> RANK_SHIFT);
  for (u32 rank = 0; mask >> rank; ++rank) {
    if (!(mask >> rank & 1)) continue;
    const auto there = [&](u32 address) {
      return (address & ((1 << RANK_SHIFT) - 1)) | rank << RANK_SHIFT;
    };
    Mbarrier& barrier = mbarrier_at(step, there(signalled));
    barrier.bytes -= each_piece(step, map, there(shared), 4, [&](u32 to, u64 from, u32 inside) {
      u8 data[16] = {};
      if (inside) std::memcpy(data, touch_global(step, from, inside, false, BY_TMA), inside);
      write_shared(step, to, data, 16, How::TMA, {barrier.agent, barrier.phase + 1});
    });
    try_to_complete(step.machine, barrier);
  }
}

// Operands: shared address, map, coordinates.
inline void tma_store(const Step& step) {
  const TensorMap map = tensor_map_at(step, step[1], step.is.count - 2);
  each_piece(step, map, step[0] + step.is.offsets[0], 2, [&](u32 from, u64 to, u32 inside) {
    const u8* data = read_shared(step, from, 16, How::TMA);
    if (inside) std::memcpy(touch_global(step, to, inside, true, BY_TMA), data, inside);
  });
}
