// PTX's integer arithmetic, where it is more than one C operator.
#pragma once
#include <stdbool.h>

#include "instruction.h"

static inline bool is_signed(int type) { return type >= S8; }
static inline unsigned width(int type) { return 8u << (type & 3); }
static inline Slot low_bits(unsigned count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

static inline Slot extend(Slot x, int type) {
  unsigned unused = 64 - width(type);
  return is_signed(type) ? (Slot)((int64_t)(x << unused) >> unused) : x << unused >> unused;
}

// Wide enough for every signed and unsigned value.
static inline __int128 value_of(Slot x, int type) {
  return is_signed(type) ? (__int128)(int64_t)extend(x, type) : (__int128)extend(x, type);
}

static inline int integer_relation(Slot a, Slot b, int type) {
  __int128 x = value_of(a, type), y = value_of(b, type);
  return x < y ? LESS : x == y ? EQUAL : GREATER;
}

static inline Slot multiply_high(Slot a, Slot b, int type) {
  if (width(type) < 64) return extend(a, type) * extend(b, type) >> width(type);
  return (unsigned __int128)value_of(a, type) * value_of(b, type) >> 64;
}

// A GPU does not trap on division by zero or on overflow.
static inline Slot divide(Slot a, Slot b, int type) {
  a = extend(a, type), b = extend(b, type);
  if (!b) return ~0ull;
  if (!is_signed(type)) return a / b;
  return (int64_t)b == -1 ? -a : (Slot)((int64_t)a / (int64_t)b);
}

static inline Slot shift_right(Slot a, uint32_t count, int type) {
  return value_of(a, type) >> (count > 64 ? 64 : count);
}

static inline Slot count_leading_zeros(Slot a, int type) {
  a &= low_bits(width(type));
  return a ? __builtin_clzll(a) - (64 - width(type)) : width(type);
}

static inline Slot reverse_bits(Slot a, int type) {
  Slot reversed = 0;
  for (unsigned bit = 0; bit < width(type); bit++) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

static inline Slot extract_bits(Slot a, uint8_t start, uint8_t length, int type) {
  Slot field = shift_right(a, start, type) & low_bits(length);
  bool negative = is_signed(type) && length && length < 64 && field >> (length - 1);
  return negative ? field | ~low_bits(length) : field;
}

static inline Slot insert_bits(Slot field, Slot into, uint8_t start, uint8_t length) {
  if (start >= 64) return into;
  Slot mask = low_bits(length) << start;
  return (into & ~mask) | (field << start & mask);
}

static inline Slot permute_bytes(uint32_t a, uint32_t b, Slot selectors) {
  Slot bytes = (Slot)b << 32 | a, result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    uint8_t byte = bytes >> 8 * (selectors & 7);
    if (selectors & 8) byte = byte >> 7 ? 0xff : 0;
    result |= (Slot)byte << 8 * i;
  }
  return result;
}
