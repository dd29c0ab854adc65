// The inner loop of every matrix product: a few rows times one panel, summed in registers.

#pragma once

#include "vector.h"

// A panel is [depth][PANEL]. In bfloat16, columns c and c + LANES share a word.
enum { PANEL = 2 * LANES, TILE_ROWS = 6 };

typedef floats Tile[TILE_ROWS][2];

typedef struct {
  const char* next;  // Memory to fetch meanwhile, `pace` bytes for each step of depth.
  i64 pace;
} Prefetch;

// Each sum runs in the same order whatever `rows` is, so a row's neighbours cannot change it.
INLINE void multiply_fixed(Tile out, const int rows, const int half, const float* x, i64 stride,
                           const void* panel, i64 depth, Prefetch ahead) {
  Tile sums = {{{0}}};
  // Unrolled, this loop needs more than AVX2's sixteen registers.
#pragma GCC unroll 1
  for (i64 at = 0; at < depth; at++, ahead.next += ahead.pace) {
    __builtin_prefetch(ahead.next, 0, 2);
    floats left, right;
    load_pair(panel, at, half, &left, &right);
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
      const floats factor = splat(x[row * stride + at]);
      sums[row][0] += factor * left;
      sums[row][1] += factor * right;
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

static __attribute__((noinline)) void multiply_tile(Tile out, int rows, int half, const float* x,
                                                    i64 stride, const void* panel, i64 depth,
                                                    Prefetch ahead) {
#define FOR_ROWS(count)                                                \
  case count:                                                          \
    if (half) multiply_fixed(out, count, 1, x, stride, panel, depth, ahead); \
    else multiply_fixed(out, count, 0, x, stride, panel, depth, ahead);      \
    break;
  switch (rows) { FOR_ROWS(1) FOR_ROWS(2) FOR_ROWS(3) FOR_ROWS(4) FOR_ROWS(5) FOR_ROWS(6) }
}
