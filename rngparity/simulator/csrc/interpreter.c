// Runs a decoded PTX kernel on one host thread.
//
// Each CUDA thread runs until it waits, sleeps, exits or has had its turn; each block until none of
// its threads can go on. A block that waits for another stays resident while later ones start, so
// grid-wide semaphores work. The order is fixed, so every launch is reproducible.
#include <stdlib.h>
#include <string.h>

#include "floats.h"

enum {
  WARP_SIZE = 32,
  BARRIER_COUNT = 16,
  MAX_RESIDENT_BLOCKS = 132 * 32,  // as on an H100
  TURN = 1 << 14,                  // loop iterations before other threads get to run
  SLEEP_COST = 64,                 // in loop iterations: it takes a round of the scheduler
  ALIGNMENT = 128,
};

typedef enum { READY, YIELDED, AT_BARRIER, AT_SHUFFLE, EXITED } State;

typedef struct {
  State state;
  const Instruction *at;  // the next to run; for a waiting thread, the one that it waits at
  Slot *slots;
} Thread;

typedef struct {
  char *memory;  // shared memory, then each thread's local memory and slots
  int live;
  Thread threads[];
} Block;

typedef struct {
  Launch *launch;
  int block_size;
  size_t block_bytes;  // of a block's memory, from its shared memory on
  uint64_t idle;  // loop iterations since a thread last exited
  enum Outcome outcome;
} Machine;

static void stop(Machine *machine, enum Outcome outcome, const Instruction *at) {
  machine->outcome = outcome;
  machine->launch->stopped_at = at - machine->launch->instructions;
}

// ---- Threads

static inline Slot load(Slot address, int type) {
  const void *from = (const void *)address;
  switch (width(type)) {
    case 8: return extend(*(const uint8_t *)from, type);
    case 16: return extend(*(const uint16_t *)from, type);
    case 32: return extend(*(const uint32_t *)from, type);
    default: return *(const uint64_t *)from;
  }
}

static inline void store(Slot address, Slot value, int type) {
  void *to = (void *)address;
  switch (width(type)) {
    case 8: *(uint8_t *)to = value; break;
    case 16: *(uint16_t *)to = value; break;
    case 32: *(uint32_t *)to = value; break;
    default: *(uint64_t *)to = value;
  }
}

static inline bool is_mapped(const Machine *machine, const Slot *slots, Slot address, Slot bytes) {
  if (address - slots[SHARED_BASE] < machine->block_bytes) return true;
  const Range *range = machine->launch->mapped;
  for (size_t count = machine->launch->mapped_count; count > 1; count -= count / 2)
    if (range[count / 2].start <= address) range += count / 2;
  return range->start <= address && address < range->end && bytes <= range->end - address;
}

static State run_thread(Machine *machine, Thread *thread) {
  Slot *const slots = thread->slots;
  const Instruction *const first = machine->launch->instructions;
  const uint64_t end_of_turn = machine->idle + TURN;
#define D slots[i->d]
#define A slots[i->a]
#define B slots[i->b]
#define C slots[i->c]
#define E slots[i->e]
  for (const Instruction *i = thread->at;; i++) {
    switch ((enum Opcode)i->opcode) {
      case MOVE: D = A; break;
      case SELECT: D = C & 1 ? A : B; break;
      case ADD: D = A + B; break;
      case SUB: D = A - B; break;
      case ADD_CARRY:
      case SUB_BORROW: {
        __int128 other = value_of(B, i->type) + C;
        __int128 exact = value_of(A, i->type) + (i->opcode == ADD_CARRY ? other : -other);
        D = exact, E = exact >> width(i->type) & 1;
        break;
      }
      case MUL: D = A * B; break;
      case MUL_HIGH: D = multiply_high(A, B, i->type); break;
      case MUL_WIDE: D = extend(A, i->type) * extend(B, i->type); break;
      case DIV: D = divide(A, B, i->type); break;
      case REM: D = A - divide(A, B, i->type) * B; break;
      case ABS: D = value_of(A, i->type) < 0 ? -A : A; break;
      case MIN: D = integer_relation(A, B, i->type) == LESS ? A : B; break;
      case MAX: D = integer_relation(A, B, i->type) == LESS ? B : A; break;
      case AND: D = A & B; break;
      case OR: D = A | B; break;
      case XOR: D = A ^ B; break;
      case SHIFT_LEFT: D = (uint32_t)B < 64 ? A << (uint32_t)B : 0; break;
      case SHIFT_RIGHT: D = shift_right(A, B, i->type); break;
      case COUNT_LEADING_ZEROS: D = count_leading_zeros(A, i->type); break;
      case COUNT_ONES: D = __builtin_popcountll(extend(A, i->type)); break;
      case REVERSE_BITS: D = reverse_bits(A, i->type); break;
      case EXTRACT_BITS: D = extract_bits(A, B, C, i->type); break;
      case INSERT_BITS: D = insert_bits(A, B, C, E); break;
      case PERMUTE_BYTES: D = permute_bytes(A, B, C); break;
      case COMPARE: D = (integer_relation(A, B, i->type) & i->mode) != 0; break;
      case EXTEND: D = extend(extend(A, i->source_type), i->type); break;

      case FLOAT_ADD ... FLOAT_TO_INTEGER: D = float_result(i, slots); break;
      case FLOAT_COMPARE:
        D = (float_relation(read_float(A, i->type, i->flags), read_float(B, i->type, i->flags)) & i->mode) != 0;
        break;

      case ADDRESS:
        D = A + B;
        if (D & (i->immediate - 1)) return stop(machine, MISALIGNED, i), YIELDED;
        if (!is_mapped(machine, slots, D, i->immediate)) return stop(machine, UNMAPPED, i), YIELDED;
        break;
      case SHARED_ADDRESS: {
        Slot offset = (uint32_t)(A + B);
        if (offset & (i->immediate - 1)) return stop(machine, MISALIGNED, i), YIELDED;
        if (offset + i->immediate > machine->launch->shared_bytes)
          return stop(machine, OUTSIDE_SHARED_MEMORY, i), YIELDED;
        D = slots[SHARED_BASE] + offset;
        break;
      }
      case LOAD: D = load(A + i->immediate, i->type); break;
      case STORE: store(A + i->immediate, B, i->type); break;

      case JUMP_IF:
      case JUMP_UNLESS:
        if ((A & 1) != (i->opcode == JUMP_IF)) break;
        // fall through
      case JUMP: {
        const Instruction *target = first + i->immediate;
        if (target <= i && ++machine->idle > end_of_turn) return thread->at = target, YIELDED;
        i = target - 1;
        break;
      }
      case BARRIER: return thread->at = i, AT_BARRIER;
      case SHUFFLE: return thread->at = i, AT_SHUFFLE;
      case SLEEP: return machine->idle += SLEEP_COST, thread->at = i + 1, YIELDED;
      case EXIT: return machine->idle = 0, EXITED;
      case REFUSE: return stop(machine, REFUSED, i), YIELDED;
    }
  }
#undef D
#undef A
#undef B
#undef C
#undef E
}

// ---- Meeting points. Threads that have exited are not waited for.

static void release(Thread *thread) {
  thread->state = READY;
  thread->at++;
}

static int barrier_of(const Thread *thread) { return thread->slots[thread->at->a] % BARRIER_COUNT; }

static bool release_barriers(Block *block, int block_size) {
  int waiting[BARRIER_COUNT] = {0};
  Thread *const end = block->threads + block_size;
  for (Thread *thread = block->threads; thread < end; thread++)
    if (thread->state == AT_BARRIER) waiting[barrier_of(thread)]++;
  bool released = false;
  for (Thread *thread = block->threads; thread < end; thread++) {
    if (thread->state != AT_BARRIER) continue;
    int expected = (uint32_t)thread->slots[thread->at->b], arrived = waiting[barrier_of(thread)];
    if (arrived == block->live || (expected && arrived >= expected)) release(thread), released = true;
  }
  return released;
}

// The lane that `lane` reads from, or -1 if that is out of range.
static int source_lane(int mode, int lane, Slot operand, Slot limits) {
  int amount = operand & 31, segment = limits >> 8 & 31;
  int bound = (lane & segment) | (limits & 31 & ~segment);
  int source = mode == SHUFFLE_UP          ? lane - amount
               : mode == SHUFFLE_DOWN      ? lane + amount
               : mode == SHUFFLE_BUTTERFLY ? lane ^ amount
                                           : (lane & segment) | (amount & ~segment);
  return (mode == SHUFFLE_UP ? source >= bound : source <= bound) ? source : -1;
}

static Slot reduction(const Instruction *i, const Slot *offered, uint32_t lanes) {
  Slot total = offered[__builtin_ctz(lanes)];
  while (lanes &= lanes - 1) {
    const Slot x = offered[__builtin_ctz(lanes)];
    switch (i->mode) {
      case REDUCE_ADD: total += x; break;
      case REDUCE_MIN: total = integer_relation(x, total, i->type) == LESS ? x : total; break;
      case REDUCE_MAX: total = integer_relation(x, total, i->type) == LESS ? total : x; break;
      case REDUCE_AND: total &= x; break;
      case REDUCE_OR: total |= x; break;
      default: total ^= x;
    }
  }
  return total;
}

static bool release_shuffles(Thread *warp, int lanes) {
  uint32_t live = 0, waiting = 0;
  Slot offered[WARP_SIZE] = {0};
  for (int lane = 0; lane < lanes; lane++) {
    live |= (uint32_t)(warp[lane].state != EXITED) << lane;
    if (warp[lane].state != AT_SHUFFLE) continue;
    waiting |= 1u << lane;
    offered[lane] = warp[lane].slots[warp[lane].at->a];
  }
  bool released = false;
  for (int lane = 0; lane < lanes; lane++) {
    const Instruction *i = warp[lane].at;
    Slot *slots = warp[lane].slots;
    if (!(waiting >> lane & 1) || slots[i->e] & live & ~waiting) continue;
    if (i->mode >= REDUCE_ADD) {
      slots[i->d] = reduction(i, offered, (slots[i->e] & waiting) | 1u << lane);
    } else {
      int source = source_lane(i->mode, lane, slots[i->b], slots[i->c]);
      slots[i->d] = offered[source < 0 ? lane : source];
      slots[i->immediate] = source >= 0;
    }
    release(warp + lane), released = true;
  }
  return released;
}

// ---- Blocks

static size_t aligned(size_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static size_t bytes_per_thread(const Launch *launch) {
  return aligned(launch->local_bytes) + aligned(launch->slot_count * sizeof(Slot));
}

static void set_coordinates(Slot *xyz, uint64_t index, const uint32_t *extent) {
  for (int axis = 0; axis < 3; index /= extent[axis++]) xyz[axis] = index % extent[axis];
}

static void free_block(Block *block) {
  if (block) free(block->memory);
  free(block);
}

// Fills the slots that are the same in every block, so that a finished block can be started again.
static Block *new_block(const Launch *launch, int block_size) {
  const size_t thread_bytes = bytes_per_thread(launch);
  Block *block = malloc(sizeof *block + block_size * sizeof(Thread));
  if (!block) return NULL;
  block->memory = calloc(1, ALIGNMENT + aligned(launch->shared_bytes) + block_size * thread_bytes);
  if (!block->memory) return free(block), NULL;
  const Slot shared = aligned((Slot)block->memory);
  for (int index = 0; index < block_size; index++) {
    const Slot local = shared + aligned(launch->shared_bytes) + index * thread_bytes;
    Slot *slots = block->threads[index].slots = (Slot *)(local + aligned(launch->local_bytes));
    set_coordinates(slots + TID_X, index, launch->block);
    for (int axis = 0; axis < 3; axis++) {
      slots[NTID_X + axis] = launch->block[axis];
      slots[NCTAID_X + axis] = launch->grid[axis];
    }
    slots[LANEID] = index % WARP_SIZE;
    slots[SHARED_BASE] = shared;
    for (const Preset *p = launch->presets; p < launch->presets + launch->preset_count; p++)
      slots[p->slot] = p->base == ARGUMENT ? (Slot)launch->arguments[p->value]
                       : p->base == LOCAL  ? local + p->value
                                           : p->value;
  }
  return block;
}

static void start_block(const Machine *machine, Block *block, uint64_t index) {
  Slot coordinates[3];
  set_coordinates(coordinates, index, machine->launch->grid);
  block->live = machine->block_size;
  for (Thread *thread = block->threads; thread < block->threads + machine->block_size; thread++) {
    thread->state = READY;
    thread->at = machine->launch->instructions;
    memcpy(thread->slots + CTAID_X, coordinates, sizeof coordinates);
  }
}

static void run_block(Machine *machine, Block *block) {
  const int size = machine->block_size;
  Thread *const end = block->threads + size;
  bool yielded, released;
  do {
    yielded = false;
    for (Thread *thread = block->threads; thread < end; thread++) {
      if (thread->state != READY && thread->state != YIELDED) continue;
      thread->state = run_thread(machine, thread);
      yielded |= thread->state == YIELDED;
      block->live -= thread->state == EXITED;
      if (!machine->outcome && machine->idle > machine->launch->patience) stop(machine, STALLED, thread->at);
      if (machine->outcome) return;
    }
    if (!block->live) return;
    released = release_barriers(block, size);
    for (int lane = 0; lane < size; lane += WARP_SIZE)
      released |= release_shuffles(block->threads + lane, size - lane < WARP_SIZE ? size - lane : WARP_SIZE);
  } while (released && !yielded);
  if (yielded) return;
  Thread *stuck = block->threads;
  while (stuck->state == EXITED) stuck++;
  stop(machine, DEADLOCKED, stuck->at);
}

// ---- The grid

enum Outcome run_kernel(Launch *launch) {
  Machine machine = {.launch = launch, .block_size = launch->block[0] * launch->block[1] * launch->block[2]};
  machine.block_bytes = aligned(launch->shared_bytes) + machine.block_size * bytes_per_thread(launch);
  const uint64_t block_count = (uint64_t)launch->grid[0] * launch->grid[1] * launch->grid[2];
  // The first `resident` blocks are waiting; those after them are finished, and free for reuse.
  Block *blocks[MAX_RESIDENT_BLOCKS] = {0};
  int resident = 0;
  uint64_t started = 0;
  while (!machine.outcome && (resident || started < block_count)) {
    for (int n = 0; n < resident && !machine.outcome; n++) {
      run_block(&machine, blocks[n]);
      if (blocks[n]->live) continue;
      Block *finished = blocks[n];
      blocks[n--] = blocks[--resident];
      blocks[resident] = finished;
    }
    while (!machine.outcome && started < block_count && resident < MAX_RESIDENT_BLOCKS) {
      if (!blocks[resident] && !(blocks[resident] = new_block(launch, machine.block_size))) {
        stop(&machine, OUT_OF_MEMORY, launch->instructions);
        break;
      }
      start_block(&machine, blocks[resident], started++);
      run_block(&machine, blocks[resident]);
      if (blocks[resident]->live) resident++;
    }
  }
  for (int n = 0; n < MAX_RESIDENT_BLOCKS; n++) free_block(blocks[n]);
  return machine.outcome;
}
