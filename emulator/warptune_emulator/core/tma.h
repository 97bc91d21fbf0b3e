// Bulk copies between global and shared memory: contiguous, tiled, or im2col.
#pragma once
#include "barriers.h"

// Our own layout for the opaque 128 bytes. tensor_maps.py writes it.
struct TensorMap {
  u32 magic;
  u8 rank, element_bytes, swizzle_bytes, im2col;
  u64 base, extents[5], strides[4];
  u16 box[5];  // for im2col, the channels and the pixels
  int16_t lower[3], upper[3];
  u8 steps[5];
};

constexpr u32 TENSOR_MAP_MAGIC = 0x70616d74;
constexpr int BY_TMA = 5;

// Mode of a tensor copy: its rank, and these.
enum TmaMode { RANK_BITS = 7, MULTICASTS = 8, IM2COL = 16 };

// Operand 1 is the map's address.
inline TensorMap tensor_map_of(const Step& step) {
  const u64 address = step[1];
  require_aligned(step, address, 64);
  TensorMap map;
  const Space space = space_of(address);
  if (space == GLOBAL) allocation_of(step, address, sizeof map);
  std::memcpy(&map,
              space == GLOBAL ? (u8*)address : private_access(step, PARAM, address, sizeof map),
              sizeof map);
  const int rank = step.is.mode & RANK_BITS;
  const bool im2col = step.is.mode & IM2COL;
  if (map.magic != TENSOR_MAP_MAGIC || map.rank != rank || map.im2col != im2col)
    fail(step, LAUNCH_FAILED, "not ", im2col ? "an im2col" : "a tiled", " tensor map of rank ",
         rank);
  return map;
}

// Goes through the coordinates of a box's rows. Axis 0 stays at the start of the row.
class Rows {
 public:
  Rows(const Step& step, const TensorMap& map, int first_coordinate) : map_(map) {
    for (int axis = 0; axis < map.rank; ++axis) {
      at_[axis] = first_[axis] = i32(step[first_coordinate + axis]);
      end_[axis] = first_[axis] + map.box[axis];
    }
    if (!map.im2col) return;
    end_[map.rank - 1] = INT64_MAX;
    for (int axis = 1; axis < map.rank - 1; ++axis) {
      first_[axis] = map.lower[axis - 1], end_[axis] = map.extents[axis] + map.upper[axis - 1];
      offset_[axis] = u16(step[first_coordinate + map.rank + axis - 1]);
      if (at_[axis] < first_[axis] || at_[axis] >= end_[axis])
        fail(step, LAUNCH_FAILED, "an im2col copy starts outside its map's corners, on axis ",
             axis);
      if (offset_[axis] >> 16 / (map.rank - 2))
        fail(step, LAUNCH_FAILED, "an im2col offset is too large for this rank, on axis ", axis);
    }
  }

  u32 count() const {
    u32 rows = 1;
    for (int axis = 1; axis < (map_.im2col ? 2 : map_.rank); ++axis) rows *= map_.box[axis];
    return rows;
  }

  i64 operator[](int axis) const { return at_[axis] + offset_[axis]; }

  void advance() {
    for (int axis = 1; axis < map_.rank; at_[axis] = first_[axis], ++axis)
      if ((at_[axis] += map_.im2col ? map_.steps[axis] : 1) < end_[axis]) return;
  }

 private:
  const TensorMap& map_;
  i64 at_[5], first_[5], end_[5], offset_[5] = {};
};

// Calls visit(shared address, global address, inside) for each 16 bytes of the box, of which the
// first `inside` lie in the tensor. Returns the size of the box.
template <class Visit>
u32 each_piece(const Step& step, const TensorMap& map, u32 shared, int first_coordinate,
               Visit visit) {
  require_aligned(step, shared, 128);
  Rows at(step, map, first_coordinate);
  const u32 row_bytes = map.box[0] * map.element_bytes, rows = at.count();
  const i64 left = at[0] * map.element_bytes;
  require_aligned(step, left, 16);
  for (u32 row = 0; row < rows; ++row, at.advance()) {
    u64 start = map.base;
    i64 width = map.extents[0] * map.element_bytes;
    for (u32 axis = 1; axis < map.rank; ++axis) {
      if (at[axis] < 0 || u64(at[axis]) >= map.extents[axis]) width = 0;
      start += at[axis] * map.strides[axis - 1];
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

inline void load_piece(const Step& step, const Mbarrier& barrier, u32 to, u64 from, u32 inside) {
  u8 data[16] = {};
  if (inside) std::memcpy(data, touch_global(step, from, inside, READS, BY_TMA), inside);
  write_shared(step, to, data, 16, How::TMA, {barrier.agent, barrier.phase + 1});
}

// Operands: shared address, map, mbarrier, block mask, coordinates, and im2col's offsets.
inline void tma_load(const Step& step) {
  const TensorMap map = tensor_map_of(step);
  const u32 shared = step[0] + step.is.offsets[0], signalled = step[2] + step.is.offsets[1];
  const u32 mask = step.is.mode & MULTICASTS ? u16(step[3]) : 1u << (shared >> RANK_SHIFT);
  for (u32 rank = 0; mask >> rank; ++rank) {
    if (!(mask >> rank & 1)) continue;
    const auto there = [&](u32 address) {
      return (address & ((1 << RANK_SHIFT) - 1)) | rank << RANK_SHIFT;
    };
    Mbarrier& barrier = mbarrier_at(step, there(signalled));
    barrier.bytes -= each_piece(step, map, there(shared), 4, [&](u32 to, u64 from, u32 inside) {
      load_piece(step, barrier, to, from, inside);
    });
    try_to_complete(step.machine, barrier);
  }
}

// Operands: shared address, global address, size, mbarrier.
inline void bulk_load(const Step& step) {
  const u32 to = step[0] + step.is.offsets[0], size = step[2];
  const u64 from = step[1] + step.is.offsets[1];
  require_aligned(step, from, 16);
  if (size % 16) fail(step, LAUNCH_FAILED, "a bulk copy's size must be a multiple of 16");
  Mbarrier& barrier = mbarrier_at(step, step[3] + step.is.offsets[2]);
  for (u32 x = 0; x < size; x += 16) load_piece(step, barrier, to + x, from + x, 16);
  step.machine.launch.counts.sectors += size / 32;
  barrier.bytes -= size;
  try_to_complete(step.machine, barrier);
}

// Operands: shared address, map, coordinates.
inline void tma_store(const Step& step) {
  const TensorMap map = tensor_map_of(step);
  each_piece(step, map, step[0] + step.is.offsets[0], 2, [&](u32 from, u64 to, u32 inside) {
    const u8* data = read_shared(step, from, 16, How::TMA);
    if (inside) std::memcpy(touch_global(step, to, inside, WRITES, BY_TMA), data, inside);
  });
}
