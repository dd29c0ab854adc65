// The inner loops of a product with quantised weights.
//
// The rows are 16-bit integers, so the weights alone lose digits. A group's sum is exact, which
// makes a result the same whichever loop or instruction gave it.

#pragma once

#include "tile.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

// A panel is a run of groups. Each has a float16 scale for every column, and then GROUP weights
// for every column. A step covers two of those, which lie in the two shorts of the column's lane.
// A short is shared: from its low bits up come the left column and the right one, and in INT4 the
// same for the next step.
enum { GROUP = 32, STEPS = GROUP / 2, VECTOR_BYTES = 4 * LANES };

typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t pair_of_shorts __attribute__((may_alias));

// A group, ready to multiply.
typedef struct {
  floats scales[2];
  shorts steps[STEPS][2];
} WideGroup;

INLINE int bits_of(Format format) { return format == INT8 ? 8 : 4; }
INLINE i64 group_bytes(Format format) { return VECTOR_BYTES * (1 + 2 * bits_of(format)); }

// In each lane, the sum of the products of its two shorts.
INLINE ints multiply_pairs(shorts a, shorts b) {
#if LANES == 16 && defined(__AVX512BW__)
  return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVX2__)
  return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif LANES == 4 && defined(__SSE2__)
  return (ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const ints low = ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
  return low + ((ints)a >> 16) * ((ints)b >> 16);
#endif
}

INLINE ints add_pairs(ints sum, shorts a, shorts b) {
#if LANES == 16 && defined(__AVX512VNNI__)
  return (ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVXVNNI__)
  return (ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  return sum + multiply_pairs(a, b);
#endif
}

// One step's weights for the left columns (side 0) or the right.
INLINE shorts unpack(const char* group, const Format format, int step, int side) {
  const int bits = bits_of(format), place = (2 * step + side) * bits;
  const unsigned_shorts packed = ((const unsigned_shorts*)group)[1 + place / 16];
  return (shorts)(packed << (16 - bits - place % 16)) >> (16 - bits);
}

INLINE void widen_group(WideGroup* wide, const char* group, const Format format) {
  for (int side = 0; side < 2; side++) wide->scales[side] = load_float16(group, side);
#pragma GCC unroll 16
  for (int step = 0; step < STEPS; step++) {
    const shorts left = unpack(group, format, step, 0), right = unpack(group, format, step, 1);
    wide->steps[step][0] = left, wide->steps[step][1] = right;
  }
}

// Adds to `out`. The weights are those of the `panel`, or with a `format` of 0 the `wide` ones.
INLINE void add_groups(Tile out, const int rows, const char* x, i64 stride, const WideGroup* wide,
                       const char* panel, const Format format, i64 groups, Prefetch ahead) {
  const pair_of_shorts* from[TILE_ROWS];
  for (int row = 0; row < rows; row++) from[row] = (const pair_of_shorts*)(x + row * stride);
  for (; groups; groups--) {
    for (i64 line = 0; line < ahead.pace; line += 64) __builtin_prefetch(ahead.next + line, 0, 2);
    ints sums[TILE_ROWS][2];
#pragma GCC unroll 16
    for (int step = 0; step < STEPS; step++) {
      const shorts left = format ? unpack(panel, format, step, 0) : wide->steps[step][0];
      const shorts right = format ? unpack(panel, format, step, 1) : wide->steps[step][1];
#pragma GCC unroll 6
      for (int row = 0; row < rows; row++) {
        const shorts pair = (shorts)(from[row][step] + (ints){0});
        sums[row][0] = step ? add_pairs(sums[row][0], left, pair) : multiply_pairs(left, pair);
        sums[row][1] = step ? add_pairs(sums[row][1], right, pair) : multiply_pairs(right, pair);
        KEEP_IN_REGISTERS(sums[row][0], sums[row][1]);
      }
    }
    for (int side = 0; side < 2; side++) {
      const floats scales = format ? load_float16(panel, side) : wide->scales[side];
#pragma GCC unroll 6
      for (int row = 0; row < rows; row++)
        out[row][side] += __builtin_convertvector(sums[row][side], floats) * scales;
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
      from[row] += STEPS;
      __asm__("" : "+r"(from[row]));
    }
    if (format) panel += group_bytes(format);
    else wide++;
    ahead.next += ahead.pace;
  }
}

// So few rows that memory sets the pace. They unpack the weights as they go.
enum { FEW_ROWS = 4, FETCHED_AHEAD = 2048 };

static __attribute__((noinline)) void add_packed(Tile out, int rows, const char* x, i64 stride,
                                                 const char* panel, Format format, i64 groups) {
#define PACKED_FORMAT(count, which)                                    \
  if (format == which)                                                 \
    add_groups(out, count, x, stride, NULL, panel, which, groups,      \
               (Prefetch){panel + FETCHED_AHEAD, group_bytes(which)});
#define PACKED_ROWS(count) \
  case count: PACKED_FORMAT(count, INT8) PACKED_FORMAT(count, INT4) break;
  switch (rows) { PACKED_ROWS(1) PACKED_ROWS(2) PACKED_ROWS(3) PACKED_ROWS(4) }
}

// For a share of more than FEW_ROWS, which is at least three.
static __attribute__((noinline)) void add_wide(Tile out, int rows, const char* x, i64 stride,
                                               const WideGroup* wide, i64 groups, Prefetch ahead) {
#define WIDE_ROWS(count) \
  case count: add_groups(out, count, x, stride, wide, NULL, 0, groups, ahead); break;
  switch (rows) { WIDE_ROWS(3) WIDE_ROWS(4) WIDE_ROWS(5) WIDE_ROWS(6) }
}
