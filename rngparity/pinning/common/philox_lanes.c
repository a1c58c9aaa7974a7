// The Philox stream's units on the CPU, with vector instructions. philox_stream.py defines them.
#include <stdint.h>
#include <string.h>

// The cache may be shared by unlike machines, so the instruction set is chosen as the code runs.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(PORTABLE)
#include <immintrin.h>
#define MAY_HAVE_AVX2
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

static const uint32_t MULTIPLIERS[2] = {0xD2511F53u, 0xCD9E8D57u}, KEY_STEPS[2] = {0x9E3779B9u, 0xBB67AE85u};

#ifdef MAY_HAVE_AVX2
// Each half of a register is a block, so one instruction makes a round's products for two blocks.
// Left to itself, a compiler widens and narrows every word, and takes four times as long.
__attribute__((target("avx2")))
static void compute_with_avx2(uint32_t *words, const uint64_t blocks[LANES], Stream stream) {
  enum { CHAINS = 8 };  // independent ones, to hide the multiplier's latency
#define IN_EACH_BLOCK(first, third) _mm256_setr_epi32(first, 0, third, 0, first, 0, third, 0)
  const __m256i multipliers = IN_EACH_BLOCK(MULTIPLIERS[0], MULTIPLIERS[1]);
  const __m256i key_steps = IN_EACH_BLOCK(KEY_STEPS[0], KEY_STEPS[1]);
  for (int lane = 0; lane < LANES; lane += 2 * CHAINS) {
    __m256i x[CHAINS], key = IN_EACH_BLOCK(stream.key, stream.key >> 32);
    for (int i = 0; i < CHAINS; i++)
      x[i] = _mm256_setr_epi64x(stream.offset, blocks[lane + 2 * i], stream.offset, blocks[lane + 2 * i + 1]);
    for (int round = 0; round < 10; round++, key = _mm256_add_epi32(key, key_steps))
      for (int i = 0; i < CHAINS; i++) {
        const __m256i reversed = _mm256_shuffle_epi32(_mm256_mul_epu32(x[i], multipliers), 0x1B);
        x[i] = reversed ^ _mm256_srli_epi64(x[i], 32) ^ key;
      }
    for (int i = 0; i < CHAINS; i++) _mm256_storeu_si256((__m256i *)(words + 4 * lane) + i, x[i]);
  }
}
#endif

// The four words of each block, in order.
INLINE void compute(uint32_t *words, const uint64_t blocks[LANES], Stream stream) {
#ifdef MAY_HAVE_AVX2
  if (__builtin_cpu_supports("avx2")) return compute_with_avx2(words, blocks, stream);
#endif
  for (int lane = 0; lane < LANES; lane++, words += 4) {
    uint32_t a = stream.offset, b = stream.offset >> 32, c = blocks[lane], d = blocks[lane] >> 32;
    uint32_t key0 = stream.key, key1 = stream.key >> 32;
#pragma GCC unroll 10
    for (int round = 0; round < 10; round++, key0 += KEY_STEPS[0], key1 += KEY_STEPS[1]) {
      const uint64_t p = (uint64_t)a * MULTIPLIERS[0], q = (uint64_t)c * MULTIPLIERS[1];
      a = (uint32_t)(q >> 32) ^ b ^ key0, b = q, c = (uint32_t)(p >> 32) ^ d ^ key1, d = p;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
  }
}

INLINE float float_unit(uint32_t word, float one) {
  const float unit = (float)word * 0x1p-32f + 0x1p-33f;
  return unit == 1 ? one : unit;
}

INLINE double double_unit(const uint32_t pair[2], double one) {
  const double unit = (double)(int64_t)(pair[0] ^ (uint64_t)pair[1] << 21) * 0x1p-53 + 0x1p-54;
  return unit == 1 ? one : unit;
}

// A block gives 16 bytes, as four floats or two doubles.
VECTORISED static void fill_lanes(char *out, int64_t bytes, uint64_t first, Stream stream) {
  uint64_t blocks[LANES];
  uint32_t words[4 * LANES];
  union { float floats[4 * LANES]; double doubles[2 * LANES]; } units;
  for (int lane = 0; lane < LANES; lane++) blocks[lane] = first + lane;
  compute(words, blocks, stream);
  if (stream.is_double)
    for (int i = 0; i < 2 * LANES; i++) units.doubles[i] = double_unit(words + 2 * i, stream.one);
  else
    for (int i = 0; i < 4 * LANES; i++) units.floats[i] = float_unit(words[i], stream.one);
  memcpy(out, &units, bytes < 16 * LANES ? bytes : 16 * LANES);
}

VECTORISED static void gather_lanes(void *out, const int64_t *positions, int count, Stream stream) {
  uint64_t blocks[LANES] = {0};
  uint32_t words[4 * LANES];
  for (int lane = 0; lane < count; lane++) blocks[lane] = positions[lane] >> (stream.is_double ? 1 : 2);
  compute(words, blocks, stream);
  for (int lane = 0; lane < count; lane++) {
    const uint32_t *own = words + 4 * lane;
    if (stream.is_double) ((double *)out)[lane] = double_unit(own + 2 * (positions[lane] & 1), stream.one);
    else ((float *)out)[lane] = float_unit(own[positions[lane] & 3], stream.one);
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
