// The inner loop of every matrix product: a few rows times one panel, summed in registers.

#pragma once

#include "vector.h"

#if defined(__AVX__)
#include <immintrin.h>
#endif

// A panel is [depth][PANEL]. In bfloat16, columns c and c + LANES share a word.
enum { PANEL = 2 * LANES, TILE_ROWS = 6, UNROLL = 8 };

// Of a panel's weights. integer_tile.h has the last two.
typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 } Format;

typedef floats Tile[TILE_ROWS][2];

typedef struct {
  const char* next;  // Memory to fetch meanwhile, `pace` bytes for each step of depth.
  i64 pace;
} Prefetch;

// A tile takes all sixteen of AVX2's registers. Left free to mix its steps, GCC spills a sum.
#if defined(__AVX__) && LANES == 8
#define KEEP_IN_REGISTERS(left, right) __asm__ volatile("" : "+x"(left), "+x"(right))
#else
#define KEEP_IN_REGISTERS(left, right)
#endif

// The nth vector of an array of float16.
INLINE floats load_float16(const void* from, i64 nth) {
#if LANES == 16 && defined(__AVX512F__)
  return (floats)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from + nth));
#elif LANES == 8 && defined(__F16C__)
  return (floats)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from + nth));
#else
  typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  const words bits = __builtin_convertvector(((const halves*)from)[nth], words);
  const words size = (words)((floats)((bits & 0x7fff) << 13) * 0x1p112f);
  const words not_finite = (words)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (floats)((bits & 0x8000) << 16 | size | not_finite);
#endif
}

INLINE void load_step(const char* panel, i64 step, const Format format, floats* left,
                      floats* right) {
  if (format != FLOAT16) load_pair(panel, step, format == BFLOAT16, left, right);
  else *left = load_float16(panel, 2 * step), *right = load_float16(panel, 2 * step + 1);
}

INLINE void add_step(Tile sums, const int rows, const Format format, const float** from,
                     const char* panel, const int step) {
  floats left, right;
  load_step(panel, step, format, &left, &right);
#pragma GCC unroll 6
  for (int row = 0; row < rows; row++) {
    const floats factor = splat(from[row][step]);
    sums[row][0] += factor * left;
    sums[row][1] += factor * right;
    KEEP_IN_REGISTERS(sums[row][0], sums[row][1]);
  }
}

// Each sum runs in the same order whatever `rows` is, so a row's neighbours cannot change it.
INLINE void multiply_fixed(Tile out, const int rows, const Format format, const float* x,
                           i64 stride, const char* panel, i64 depth, Prefetch ahead) {
  const i64 step_bytes = PANEL * (format == FLOAT32 ? 4 : 2);
  const float* from[TILE_ROWS];
  for (int row = 0; row < rows; row++) from[row] = x + row * stride;
  Tile sums = {{{0}}};
  // Unrolled, since on a core that is shared every instruction but a multiplication is a loss.
  for (i64 left = depth / UNROLL; left; left--) {
#pragma GCC unroll 8
    for (int step = 0; step < UNROLL; step++) {
      if (step * step_bytes % 64 == 0) __builtin_prefetch(ahead.next + step * step_bytes, 0, 2);
      add_step(sums, rows, format, from, panel, step);
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
      from[row] += UNROLL;
      __asm__("" : "+r"(from[row]));  // Or GCC keeps an offset for each row and step.
    }
    panel += UNROLL * step_bytes, ahead.next += UNROLL * ahead.pace;
  }
#pragma GCC unroll 1
  for (int step = 0; step < depth % UNROLL; step++) add_step(sums, rows, format, from, panel, step);
#pragma GCC unroll 6
  for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

static __attribute__((noinline)) void multiply_tile(Tile out, int rows, Format format,
                                                    const float* x, i64 stride, const void* panel,
                                                    i64 depth, Prefetch ahead) {
#define FOR_FORMAT(count, which) \
  if (format == which) multiply_fixed(out, count, which, x, stride, panel, depth, ahead);
#define FOR_ROWS(count) \
  case count: FOR_FORMAT(count, FLOAT32) FOR_FORMAT(count, BFLOAT16) FOR_FORMAT(count, FLOAT16) break;
  switch (rows) { FOR_ROWS(1) FOR_ROWS(2) FOR_ROWS(3) FOR_ROWS(4) FOR_ROWS(5) FOR_ROWS(6) }
}
