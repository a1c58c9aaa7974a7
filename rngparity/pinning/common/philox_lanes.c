// The Philox stream's units on the CPU, with one block in each vector lane. philox_stream.py defines them.
#include <stdint.h>
#include <string.h>

// The cache may be shared by unlike machines, so the instruction set is chosen when the library loads.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 64, BLOCKS_FOR_A_THREAD = 1 << 13 };

typedef struct {
  uint64_t key, offset;
  int is_double;
  double one;  // what a unit of 1 becomes
} Stream;

INLINE void compute(uint32_t words[4][LANES], const uint64_t blocks[LANES], Stream stream) {
  for (int lane = 0; lane < LANES; lane++) {
    uint32_t a = stream.offset, b = stream.offset >> 32, c = blocks[lane], d = blocks[lane] >> 32;
    uint32_t key0 = stream.key, key1 = stream.key >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
      const uint64_t p = (uint64_t)a * 0xD2511F53u, q = (uint64_t)c * 0xCD9E8D57u;
      a = (uint32_t)(q >> 32) ^ b ^ key0, b = q, c = (uint32_t)(p >> 32) ^ d ^ key1, d = p;
    }
    words[0][lane] = a, words[1][lane] = b, words[2][lane] = c, words[3][lane] = d;
  }
}

INLINE float float_unit(uint32_t word, float one) {
  const float unit = (float)word * 0x1p-32f + 0x1p-33f;
  return unit == 1 ? one : unit;
}

INLINE double double_unit(uint32_t low, uint32_t high, double one) {
  const double unit = (double)(int64_t)(low ^ (uint64_t)high << 21) * 0x1p-53 + 0x1p-54;
  return unit == 1 ? one : unit;
}

// A block gives 16 bytes, as four floats or two doubles.
VECTORISED static void fill_lanes(char *out, int64_t bytes, uint64_t first, Stream stream) {
  uint64_t blocks[LANES];
  uint32_t words[4][LANES];
  union { float floats[LANES][4]; double doubles[LANES][2]; } units;
  for (int lane = 0; lane < LANES; lane++) blocks[lane] = first + lane;
  compute(words, blocks, stream);
  if (stream.is_double)
    for (int lane = 0; lane < LANES; lane++)
      for (int i = 0; i < 2; i++)
        units.doubles[lane][i] = double_unit(words[2 * i][lane], words[2 * i + 1][lane], stream.one);
  else
    for (int lane = 0; lane < LANES; lane++)
      for (int i = 0; i < 4; i++) units.floats[lane][i] = float_unit(words[i][lane], stream.one);
  memcpy(out, &units, bytes < 16 * LANES ? bytes : 16 * LANES);
}

VECTORISED static void gather_lanes(void *out, const int64_t *positions, int count, Stream stream) {
  uint64_t blocks[LANES] = {0};
  uint32_t words[4][LANES];
  for (int lane = 0; lane < count; lane++) blocks[lane] = positions[lane] >> (stream.is_double ? 1 : 2);
  compute(words, blocks, stream);
  for (int lane = 0; lane < count; lane++) {
    const int i = positions[lane] & 3, j = 2 * (i & 1);
    if (stream.is_double) ((double *)out)[lane] = double_unit(words[j][lane], words[j + 1][lane], stream.one);
    else ((float *)out)[lane] = float_unit(words[i][lane], stream.one);
  }
}

// `count` units, from the start of block `first`.
void fill(char *out, int64_t count, int64_t first, const Stream *stream, int threads) {
  const int64_t bytes = count * (stream->is_double ? 8 : 4), blocks = (bytes + 15) / 16;
#pragma omp parallel for num_threads(threads) if (threads > 1 && blocks > BLOCKS_FOR_A_THREAD)
  for (int64_t block = 0; block < blocks; block += LANES)
    fill_lanes(out + 16 * block, bytes - 16 * block, first + block, *stream);
}

// The units at `count` positions.
void gather(char *out, int64_t count, const int64_t *positions, const Stream *stream, int threads) {
  const int64_t size = stream->is_double ? 8 : 4;
#pragma omp parallel for num_threads(threads) if (threads > 1 && count > BLOCKS_FOR_A_THREAD)
  for (int64_t at = 0; at < count; at += LANES)
    gather_lanes(out + size * at, positions + at, count - at < LANES ? count - at : LANES, *stream);
}
