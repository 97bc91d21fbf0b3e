// Instructions that touch only registers. Operand 0 is the result.
#pragma once
#include "machine.h"

enum Comparison { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
enum Rounding { NEAREST, TOWARD_ZERO, DOWN, UP };
enum FloatMode { FLUSHES = 1, KEEPS_NAN = 2 };

inline bool is_float(Type type) { return type.kind >= FLOAT; }

inline float single(u32 bits) { return reinterpret<float>(bits); }

inline int compare(const Step& step) {
  if (is_float(step.is.type)) {
    const double a = to_double(step.is.type, step[1]), b = to_double(step.is.type, step[2]);
    return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
  }
  const i64 a = step.integer(1), b = step.integer(2);
  const bool less = step.is.type.kind == SIGNED ? a < b : u64(a) < u64(b);
  return less ? LESS : a == b ? EQUAL : GREATER;
}

inline u64 convert(const Step& step) {
  const Type to = step.is.type, from = step.is.source;
  if (!is_float(from)) {
    const i64 value = narrowed(from, step[1]);
    if (!is_float(to)) return narrowed(to, value);
    return from_double(to, from.kind == SIGNED ? double(value) : double(u64(value)));
  }
  const double value = to_double(from, step[1]);
  if (is_float(to)) return from_double(to, value);
  const int mode = step.is.mode;
  const double whole = mode == TOWARD_ZERO ? std::trunc(value)
                       : mode == DOWN      ? std::floor(value)
                       : mode == UP        ? std::ceil(value)
                                           : std::nearbyint(value);
  const double high = std::ldexp(1, to.bits - (to.kind == SIGNED)),
               low = to.kind == SIGNED ? -high : 0;
  return std::isnan(whole) ? 0 : i64(std::clamp(whole, low, std::nextafter(high, 0)));
}

// Rounded to 11 bits, so that it is as far off as tanh.approx is allowed to be.
inline double coarse_tanh(double x) {
  int exponent;
  const double fraction = std::frexp(std::tanh(x), &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, 11)), exponent - 11);
}

inline double float_result(const Instruction& is, double a, double b, double c) {
  const bool poisoned = (is.mode & KEEPS_NAN) && (std::isnan(a) || std::isnan(b));
  switch (is.op) {
    case Op::fadd:
      return a + b;
    case Op::fsub:
      return a - b;
    case Op::fmul:
      return a * b;
    case Op::fma:
      return is.type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
    case Op::fdiv:
      return a / b;
    case Op::fneg:
      return -a;
    case Op::fabs:
      return std::fabs(a);
    case Op::fmin:
      return poisoned ? NAN : std::fmin(a, b);
    case Op::fmax:
      return poisoned ? NAN : std::fmax(a, b);
    case Op::ex2:
      return std::exp2(a);
    case Op::tanh:
      return coarse_tanh(a);
    default:
      return 1 / a;
  }
}

inline u64 float_operation(const Step& step) {
  const Type type = step.is.type;
  u64 result = 0;
  for (int shift = 0; shift < type.bits * type.lanes; shift += type.bits) {
    const auto operand = [&](int i) {
      return i < step.is.count ? to_double(type, step[i] >> shift) : 0;
    };
    double value = float_result(step.is, operand(1), operand(2), operand(3));
    if ((step.is.mode & FLUSHES) && std::fabs(value) < 0x1p-126) value = std::copysign(0.0, value);
    result |= from_double(type, value) << shift;
  }
  return result;
}

inline u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

inline u64 extract_field(const Step& step) {
  const u32 start = u8(step[2]), length = u8(step[3]);
  if (!length) return 0;
  const Type type = step.is.type;
  if (type.kind == UNSIGNED)
    return start >= 64 ? 0 : u64(step.integer(1)) >> start & low_bits(length);
  return narrowed({SIGNED, u8(std::min(length, 64u))}, step.integer(1) >> std::min(start, 63u));
}

inline u64 permute_bytes(const Step& step) {
  const u64 bytes = u64(u32(step[2])) << 32 | u32(step[1]);
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 pick = step[3] >> 4 * i & 15, byte = bytes >> 8 * (pick & 7) & 255;
    result |= (pick & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline u64 truth_table(const Step& step) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    const auto term = [&](int i) { return row >> (3 - i) & 1 ? step[i] : ~step[i]; };
    if (step[4] >> row & 1) result |= term(1) & term(2) & term(3);
  }
  return result;
}

// Mode: 1 for left, and 2 to clamp the count rather than wrap it.
inline u64 funnel_shift(const Step& step) {
  const u64 both = u64(u32(step[2])) << 32 | u32(step[1]);
  const u32 count = step.is.mode & 2 ? std::min(u32(step[3]), 32u) : step[3] & 31;
  return step.is.mode & 1 ? both << count >> 32 : both >> count;
}

// Mode: 0 for four bytes of each, or 1 or 2 for two halves times the low or the high two bytes.
inline u64 dot_product(const Step& step) {
  const int count = step.is.mode ? 2 : 4, first = step.is.mode == 2 ? 2 : 0;
  const Type left = {step.is.type.kind, u8(32 / count)}, right = {step.is.source.kind, 8};
  u64 total = step[3];
  for (int i = 0; i < count; ++i)
    total += narrowed(left, step[1] >> left.bits * i) * narrowed(right, step[2] >> 8 * (first + i));
  return total;
}

inline u64 divide(const Step& step, bool remainder) {
  const i64 a = step.integer(1), b = step.integer(2);
  if (!b) return ~0ull;
  if (step.is.type.kind == UNSIGNED) return remainder ? u64(a) % u64(b) : u64(a) / u64(b);
  return b == -1 ? (remainder ? 0 : -u64(a)) : remainder ? a % b : a / b;
}

inline u64 high_product(const Step& step) {
  const i64 a = step.integer(1), b = step.integer(2);
  if (step.is.type.kind == SIGNED) return __int128(a) * b >> step.is.type.bits;
  return (unsigned __int128)u64(a) * u64(b) >> step.is.type.bits;
}

[[gnu::always_inline]] inline u64 evaluate(const Step& step) {
  const Instruction& is = step.is;
  switch (is.op) {
    case Op::mov:
      return step[1];
    case Op::selp:
      return step[3] & 1 ? step[1] : step[2];
    case Op::add:
      return step[1] + step[2];
    case Op::sub:
      return step[1] - step[2];
    // Narrowed operands give the wide product, whose low half is the plain one.
    case Op::mul:
      return u64(step.integer(1)) * step.integer(2);
    case Op::mad:
      return u64(step.integer(1)) * step.integer(2) + step[3];
    case Op::mul_hi:
      return high_product(step);
    case Op::div:
      return divide(step, false);
    case Op::rem:
      return divide(step, true);
    case Op::abs:
      return step.integer(1) < 0 ? -step[1] : step[1];
    case Op::neg:
      return -step[1];
    case Op::min:
      return compare(step) == LESS ? step[1] : step[2];
    case Op::max:
      return compare(step) == LESS ? step[2] : step[1];
    case Op::bit_and:
      return step[1] & step[2];
    case Op::bit_or:
      return step[1] | step[2];
    case Op::bit_xor:
      return step[1] ^ step[2];
    case Op::bit_not:
      return ~step[1];
    case Op::shl:
      return u32(step[2]) >= 64 ? 0 : step[1] << u32(step[2]);
    case Op::shr:
      if (is.type.kind == SIGNED) return step.integer(1) >> std::min(u32(step[2]), 63u);
      return u32(step[2]) >= 64 ? 0 : u64(step.integer(1)) >> u32(step[2]);
    case Op::shf:
      return funnel_shift(step);
    case Op::bfe:
      return extract_field(step);
    case Op::bfi: {
      const u32 start = u8(step[3]);
      const u64 field = start >= 64 ? 0 : low_bits(u8(step[4])) << start;
      return (step[2] & ~field) | (step[1] << (start & 63) & field);
    }
    case Op::prmt:
      return permute_bytes(step);
    case Op::lop3:
      return truth_table(step);
    case Op::dot:
      return dot_product(step);
    case Op::setp:
      return (compare(step) & is.mode) != 0;
    case Op::cvt:
      return convert(step);
    case Op::cvt_pair:
      return from_double(is.type, to_double(is.source, step[1])) << 16 |
             from_double(is.type, to_double(is.source, step[2]));
    case Op::pack: {
      const int bits = is.type.bits / (is.count - 1);
      u64 whole = 0;
      for (int i = 1; i < is.count; ++i) whole |= (step[i] & low_bits(bits)) << bits * (i - 1);
      return whole;
    }
    case Op::to_generic:
      return is.mode == GLOBAL ? step[1] : u64(is.mode) << WINDOW_SHIFT | u32(step[1]);
    case Op::from_generic:
      return is.mode == GLOBAL ? step[1] : u32(step[1]);
    case Op::mapa:
      return (step[1] & ~(255ull << RANK_SHIFT)) | u32(step[2]) << RANK_SHIFT;
    case Op::fma:
      if (is.type.bits != 32) return float_operation(step);
      return reinterpret<u32>(std::fmaf(single(step[1]), single(step[2]), single(step[3])));
    default:
      return float_operation(step);
  }
}

// Operand 0 is the source here.
inline void unpack(const Step& step) {
  const int bits = step.is.type.bits / (step.is.count - 1);
  const u64 whole = step[0];
  for (int i = 1; i < step.is.count; ++i) step.set(i, whole >> bits * (i - 1));
}
