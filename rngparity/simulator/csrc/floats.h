// PTX's floating-point arithmetic. Every format is computed in double and then rounded to its own.
// For + - * / and sqrt that equals rounding once. The `.approx` functions are computed accurately.
#pragma once
#include <fenv.h>
#include <float.h>
#include <math.h>

#include "integers.h"

#define REINTERPRET(From, To, x) (((union { From from; To to; }){.from = (x)}).to)

static inline bool is_float(int type) { return type >= F16; }

static double read_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? ldexp(fraction, -24)
                                     : ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}

// A 16-bit format with `fraction_bits`, in the current rounding direction.
static Slot write_16_bits(double x, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  const int sign = signbit(x) ? 0x8000 : 0;
  if (isnan(x)) return 0x7fff;
  if (isinf(x)) return sign | infinity;
  int exponent = x == 0 || ilogb(x) < 1 - bias ? 1 - bias : ilogb(x);
  // The significand's leading bit, and a carry out of it, add themselves to the exponent field.
  int significand = fabs(nearbyint(ldexp(x, fraction_bits - exponent)));
  int magnitude = ((exponent + bias - 1) << fraction_bits) + significand;
  if (magnitude < infinity) return sign | magnitude;
  bool rounds_inward = fegetround() == FE_TOWARDZERO || fegetround() == (sign ? FE_UPWARD : FE_DOWNWARD);
  return sign | (infinity - rounds_inward);
}

static inline float flush(float x, uint32_t flags) {
  return flags & FLUSH_SUBNORMALS && fabsf(x) < FLT_MIN ? copysignf(0, x) : x;
}

static inline double read_float(Slot bits, int type, uint32_t flags) {
  switch (type) {
    case F32: return flush(REINTERPRET(uint32_t, float, bits), flags);
    case F64: return REINTERPRET(Slot, double, bits);
    case BF16: return REINTERPRET(uint32_t, float, bits << 16);
    default: return read_half(bits);
  }
}

static inline Slot write_float(double x, int type, uint32_t flags) {
  if (flags & SATURATE) x = x > 1 ? 1 : x > 0 ? x : 0;
  switch (type) {
    case F32: return REINTERPRET(float, uint32_t, flush(x, flags));
    case F64: return REINTERPRET(double, Slot, x);
    case BF16: return write_16_bits(x, 7);
    default: return write_16_bits(x, 10);
  }
}

static inline int float_relation(double x, double y) {
  return x < y ? LESS : x == y ? EQUAL : x > y ? GREATER : UNORDERED;
}

// Unlike fmin and fmax, PTX orders -0 below +0.
static double extreme(double x, double y, bool largest, uint32_t flags) {
  if (isnan(x) || isnan(y)) return flags & PROPAGATE_NAN ? NAN : isnan(x) ? y : x;
  bool x_is_less = x < y || (x == y && signbit(x));
  return x_is_less == largest ? y : x;
}

static Slot float_to_integer(double x, int type, int source_type) {
  Slot top_bit = 1ull << (width(type) - 1);
  if (isnan(x)) return source_type == F64 || width(type) == 64 ? extend(top_bit, type) : 0;
  Slot least = is_signed(type) ? -top_bit : 0, greatest = is_signed(type) ? top_bit - 1 : 2 * top_bit - 1;
  x = nearbyint(x);
  if (x <= (int64_t)least) return least;
  if (x >= ldexp(1, width(type) - is_signed(type))) return greatest;
  return is_signed(type) ? (Slot)(int64_t)x : (Slot)x;
}

static double integer_to_float(Slot bits, int source_type, int type) {
  bits = extend(bits, source_type);
  // Straight to float, since a 64-bit integer would be rounded twice through double.
  if (type == F32) return is_signed(source_type) ? (float)(int64_t)bits : (float)bits;
  return is_signed(source_type) ? (double)(int64_t)bits : (double)bits;
}

// Not inlined, so that the compiler cannot move its arithmetic across a change of rounding direction.
__attribute__((noinline)) static Slot float_in_current_rounding(const Instruction *i, const Slot *slots) {
  const int type = i->type, source = i->source_type;
  double x = is_float(source) ? read_float(slots[i->a], source, i->flags) : integer_to_float(slots[i->a], source, type);
#define Y read_float(slots[i->b], source, i->flags)
#define Z read_float(slots[i->c], source, i->flags)
  switch (i->opcode) {
    case FLOAT_ADD: x += Y; break;
    case FLOAT_SUB: x -= Y; break;
    case FLOAT_MUL: x *= Y; break;
    case FLOAT_DIV: x /= Y; break;
    case FLOAT_FMA: x = type == F32 ? fmaf(x, Y, Z) : fma(x, Y, Z); break;
    case FLOAT_MIN: x = extreme(x, Y, false, i->flags); break;
    case FLOAT_MAX: x = extreme(x, Y, true, i->flags); break;
    case FLOAT_NEG: x = -x; break;
    case FLOAT_ABS: x = fabs(x); break;
    case FLOAT_COPYSIGN: x = copysign(Y, x); break;
    case FLOAT_RCP: x = 1 / x; break;
    case FLOAT_SQRT: x = sqrt(x); break;
    case FLOAT_RSQRT: x = 1 / sqrt(x); break;
    case FLOAT_EXP2: x = exp2(x); break;
    case FLOAT_LOG2: x = log2(x); break;
    case FLOAT_SIN: x = sin(x); break;
    case FLOAT_COS: x = cos(x); break;
    case FLOAT_TANH: x = tanh(x); break;
    case FLOAT_ROUND: x = nearbyint(x); break;
    case FLOAT_TO_INTEGER: return float_to_integer(x, type, source);
    case FLOAT_CONVERT: break;
  }
#undef Y
#undef Z
  return write_float(x, type, i->flags);
}

static inline Slot float_result(const Instruction *i, const Slot *slots) {
  static const int directions[] = {[TOWARD_ZERO] = FE_TOWARDZERO, [DOWNWARD] = FE_DOWNWARD, [UPWARD] = FE_UPWARD};
  if (i->mode == NEAREST) return float_in_current_rounding(i, slots);
  fesetround(directions[i->mode]);
  Slot result = float_in_current_rounding(i, slots);
  fesetround(FE_TONEAREST);
  return result;
}
