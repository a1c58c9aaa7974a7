// The table that ptx/decoder.py makes of a kernel, and that interpreter.c runs.
// ptx/table.py reads the enums from this file, and mirrors the structs.
#pragma once
#include <stdint.h>

// Operands are slots: 64-bit cells of a thread, which hold its registers and the kernel's constants.
// The bits above a value's width are arbitrary, so whoever depends on them extends the value first.
typedef uint64_t Slot;

// `d` is the destination; `a`, `b`, `c` and `e` are sources unless stated otherwise.
enum Opcode {
  MOVE,
  SELECT,  // d = c ? a : b
  ADD,
  SUB,
  ADD_CARRY,   // d = a + b + c; the carry goes to e
  SUB_BORROW,  // d = a - b - c; the borrow goes to e
  MUL,
  MUL_HIGH,
  MUL_WIDE,
  DIV,
  REM,
  ABS,
  MIN,
  MAX,
  AND,
  OR,
  XOR,
  SHIFT_LEFT,
  SHIFT_RIGHT,
  COUNT_LEADING_ZEROS,
  COUNT_ONES,
  REVERSE_BITS,
  EXTRACT_BITS,   // c bits of a, from bit b
  INSERT_BITS,    // b, with e bits of a from bit c
  PERMUTE_BYTES,  // of b:a, as c selects
  COMPARE,        // whether a's Relation to b is among those in `mode`
  EXTEND,         // a, from `source_type` to `type`

  FLOAT_ADD,
  FLOAT_SUB,
  FLOAT_MUL,
  FLOAT_DIV,
  FLOAT_FMA,
  FLOAT_MIN,
  FLOAT_MAX,
  FLOAT_NEG,
  FLOAT_ABS,
  FLOAT_COPYSIGN,
  FLOAT_RCP,
  FLOAT_SQRT,
  FLOAT_RSQRT,
  FLOAT_EXP2,
  FLOAT_LOG2,
  FLOAT_SIN,
  FLOAT_COS,
  FLOAT_TANH,
  FLOAT_CONVERT,  // a, from any `source_type` to the float `type`
  FLOAT_ROUND,    // to a whole number
  FLOAT_TO_INTEGER,
  FLOAT_COMPARE,

  ADDRESS,         // d = a + b, which must be a multiple of `immediate`, and have so many bytes mapped
  SHARED_ADDRESS,  // the same, from an offset into shared memory
  LOAD,            // d = *(a + immediate)
  STORE,           // *(a + immediate) = b

  JUMP,  // to the instruction `immediate`
  JUMP_IF,
  JUMP_UNLESS,
  BARRIER,  // number a, for b threads; for the whole block if b is 0
  // The threads in the mask e meet, and each gets the a of the lane that `mode`, b and c choose.
  // Slot `immediate` is set to whether that lane was in range. A reduction combines the a of them all.
  SHUFFLE,
  SLEEP,
  EXIT,
  REFUSE,
};

// An integer type's low two bits are log2 of its size in bytes.
enum Type { U8, U16, U32, U64, S8, S16, S32, S64, F16, BF16, F32, F64 };
enum Rounding { NEAREST, TOWARD_ZERO, DOWNWARD, UPWARD };
enum Flag { FLUSH_SUBNORMALS = 1, SATURATE = 2, PROPAGATE_NAN = 4 };
enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
enum Shuffle {
  SHUFFLE_INDEX, SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BUTTERFLY,
  REDUCE_ADD, REDUCE_MIN, REDUCE_MAX, REDUCE_AND, REDUCE_OR, REDUCE_XOR,
};

// The first slots of every thread, which the interpreter fills.
enum Special {
  TID_X, TID_Y, TID_Z,
  NTID_X, NTID_Y, NTID_Z,
  CTAID_X, CTAID_Y, CTAID_Z,
  NCTAID_X, NCTAID_Y, NCTAID_Z,
  LANEID,
  SHARED_BASE,
};

// What a preset's value is added to: nothing, the thread's local memory, or it is an argument's index.
enum Base { CONSTANT, LOCAL, ARGUMENT };

enum Outcome { FINISHED, REFUSED, MISALIGNED, UNMAPPED, OUTSIDE_SHARED_MEMORY, DEADLOCKED, STALLED, OUT_OF_MEMORY };

typedef struct {
  uint8_t opcode, type, source_type;
  uint8_t mode;  // a Rounding, a set of Relations, or a Shuffle
  uint32_t flags, d, a, b, c, e, immediate;
} Instruction;

// A slot that no instruction writes.
typedef struct {
  uint32_t slot, base;
  uint64_t value;
} Preset;

typedef struct {
  uint64_t start, end;
} Range;

typedef struct {
  const Instruction *instructions;
  const Preset *presets;
  void **arguments;
  const Range *mapped;  // in order, and apart from each block's own memory
  uint64_t mapped_count, preset_count, slot_count, local_bytes, shared_bytes;
  uint64_t patience;  // how many loop iterations may pass, over all threads, with no thread finishing
  uint32_t grid[3], block[3];
  uint64_t stopped_at;  // set on failure: the index of the instruction
} Launch;
