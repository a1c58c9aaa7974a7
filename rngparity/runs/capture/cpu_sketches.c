// Sketches and digests in one pass over a tensor's own memory. sketches.py defines them.
#include <stdint.h>
#include <string.h>

// The cache may be shared by unlike machines, so the instruction set is chosen when the library loads.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif
#define INLINE static inline __attribute__((always_inline))

enum { FOLD = 127, BLOCK = 64, LINE = 16, AHEAD = 1024, WORDS = 1 << 13, ELEMENTS_FOR_A_THREAD = 1 << 18 };
static const float MASKED = -1e30f;

typedef struct {
  float signs[WORDS];
  uint64_t words[WORDS];
  float lanes[FOLD * FOLD];
  float sketch[FOLD];
} Workspace;

// Returns the sum of the values' bits.
INLINE uint32_t add(float *restrict sums, const float *restrict values, int64_t length, float sign,
                    int may_be_masked) {
  uint32_t checksum = 0;
  for (int64_t i = 0; i < length; i++) {
    uint32_t bits;
    memcpy(&bits, values + i, sizeof bits);
    checksum += bits;
    sums[i] += sign * (may_be_masked && values[i] <= MASKED ? 0 : values[i]);
  }
  return checksum;
}

// The processor's own prefetching stops at the end of each page.
VECTORISED static uint32_t add_row(float *sums, const float *values, int64_t length, float sign,
                                   int may_be_masked) {
  uint32_t checksum = 0;
  int64_t i = 0;
  for (; i + BLOCK <= length; i += BLOCK) {
    for (int line = 0; line < BLOCK; line += LINE) __builtin_prefetch(values + i + line + AHEAD);
    checksum += add(sums + i, values + i, BLOCK, sign, may_be_masked);
  }
  return checksum + add(sums + i, values + i, length - i, sign, may_be_masked);
}

// `spans` holds the tensors' addresses, and then their lengths.
// They lie end to end, in rows of `lanes`. This sums the columns from `low` to `high`.
static uint32_t sum_columns(Workspace *space, const int64_t *spans, int count, int64_t lanes, int64_t low,
                            int64_t high, int may_be_masked) {
  uint32_t checksum = 0;
  int64_t begin = 0;
  memset(space->lanes + low, 0, (high - low) * sizeof(float));
  for (int i = 0; i < count; begin += spans[count + i++]) {
    const float *values = (const float *)(intptr_t)spans[i];
    const int64_t end = begin + spans[count + i];
    for (int64_t row = begin / lanes; row * lanes < end; row++) {
      const int64_t left = row * lanes + low, right = row * lanes + high;
      const int64_t from = left > begin ? left : begin, to = right < end ? right : end;
      if (from < to)
        checksum += add_row(space->lanes + (from - row * lanes), values + (from - begin), to - from,
                            space->signs[row], may_be_masked);
    }
  }
  return checksum;
}

// Leaves the sketch in the workspace, and returns the checksum. Neither depends on the number of threads.
uint32_t sketch(Workspace *space, const int64_t *spans, int count, int width, int may_be_masked, int threads) {
  int64_t total = 0;
  for (int i = 0; i < count; i++) total += spans[count + i];
  const int64_t lanes = total <= width * FOLD ? width : width * FOLD;
  const int64_t useful = total / ELEMENTS_FOR_A_THREAD, parts = useful < threads ? useful : threads;
  uint32_t checksum = 0;
  if (parts <= 1) {
    checksum = sum_columns(space, spans, count, lanes, 0, lanes, may_be_masked);
  } else {
#pragma omp parallel for num_threads(threads) reduction(+ : checksum)
    for (int64_t part = 0; part < parts; part++)
      checksum += sum_columns(space, spans, count, lanes, lanes * part / parts, lanes * (part + 1) / parts,
                              may_be_masked);
  }
  memset(space->sketch, 0, sizeof space->sketch);
  for (int64_t row = 0; row < lanes / width; row++)
    add_row(space->sketch, space->lanes + row * width, width, space->signs[row], 0);
  return checksum;
}

VECTORISED static int32_t sum_of_bits(const int32_t *bits, int64_t length) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < length; i++) sum += bits[i];
  return sum;
}

uint64_t digest_float32(const Workspace *space, const int32_t *bits, int64_t length) {
  const int64_t stride = length / WORDS + 1;
  uint64_t hash = stride == 1 ? 0 : (int64_t)sum_of_bits(bits, length);
  for (int64_t i = 0; i * stride < length; i++) hash += space->words[i] * (int64_t)bits[i * stride];
  return hash;
}

// For fewer than WORDS * WORDS values.
uint64_t digest_int64(const Workspace *space, const int64_t *values, int64_t length) {
  uint64_t hash = 0;
  if (length <= WORDS) {
    for (int64_t i = 0; i < length; i++) hash += space->words[i] * values[i];
    return hash;
  }
  for (int64_t row = 0; row <= length / WORDS; row++) {
    const int64_t rest = length - row * WORDS;
    hash += space->words[row] * digest_int64(space, values + row * WORDS, rest < WORDS ? rest : WORDS);
  }
  return hash;
}
