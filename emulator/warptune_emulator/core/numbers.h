// Floats of every width, as doubles.
#pragma once
#include <cmath>
#include <vector>

#include "program.h"

template <class To, class From>
To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline const std::vector<float> HALVES = [] {
  std::vector<float> values(65536);
  for (int bits = 0; bits < 65536; ++bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                 : exponent == 0 ? std::ldexp(fraction, -24)
                                 : std::ldexp(fraction + 1024, exponent - 25);
    values[bits] = bits >> 15 ? -size : size;
  }
  return values;
}();

inline float from_half(Kind kind, u16 bits) {
  return kind == BFLOAT ? reinterpret<float>(u32(bits) << 16) : HALVES[bits];
}

inline float from_e4m3(u8 bits) {
  return (bits & 127) == 127 ? NAN : 256 * HALVES[(bits & 128) << 8 | (bits & 127) << 7];
}

// To nearest, ties to even.
inline u16 to_half(Kind kind, double value) {
  if (std::isnan(value)) return 0x7fff;
  const int fraction_bits = kind == BFLOAT ? 7 : 10, bias = kind == BFLOAT ? 127 : 15;
  const u32 sign = std::signbit(value) << 15, infinity = (2 * bias + 1) << fraction_bits;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  const u64 steps = std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent));
  return sign | std::min<u64>((u64(exponent + bias - 1) << fraction_bits) + steps, infinity);
}

inline double to_double(Type type, u64 bits) {
  if (type.bits == 32) return reinterpret<float>(u32(bits));
  return type.bits == 64 ? reinterpret<double>(bits) : from_half(type.kind, bits);
}

inline u64 from_double(Type type, double value) {
  if (type.bits == 32) return reinterpret<u32>(float(value));
  return type.bits == 64 ? reinterpret<u64>(value) : to_half(type.kind, value);
}

// Registers may hold stale high bits, so every read narrows.
inline i64 narrowed(Type type, u64 bits) {
  const int spare = 64 - type.bits;
  return type.kind == SIGNED ? i64(bits << spare) >> spare : i64(bits << spare >> spare);
}
