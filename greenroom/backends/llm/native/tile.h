// The inner loop of every matrix product: a few rows times one panel, summed in registers.

#pragma once

#include "vector.h"

// A panel is [depth][PANEL]. In bfloat16, columns c and c + LANES share a word.
enum { PANEL = 2 * LANES, TILE_ROWS = 6 };

typedef floats Tile[TILE_ROWS][2];

typedef struct {
  const char* next;  // Memory to fetch meanwhile, `pace` bytes for each two steps of depth.
  i64 pace;
} Prefetch;

INLINE void add_step(Tile sums, const int rows, const int half, const float* x, i64 stride,
                     const void* panel, i64 at) {
  floats left, right;
  if (half) {
    const words pairs = ((const words*)panel)[at];
    left = low_halves(pairs), right = high_halves(pairs);
  } else {
    left = ((const floats*)panel)[2 * at], right = ((const floats*)panel)[2 * at + 1];
  }
#pragma GCC unroll 6
  for (int row = 0; row < rows; row++) {
    const floats factor = splat(x[row * stride + at]);
    sums[row][0] += factor * left;
    sums[row][1] += factor * right;
  }
}

// Each sum runs in the same order whatever `rows` is, so a row's neighbours cannot change it.
INLINE void multiply_fixed(Tile out, const int rows, const int half, const float* x, i64 stride,
                           const void* panel, i64 depth, Prefetch ahead) {
  Tile sums = {{{0}}};
  i64 at = 0;
  for (; at + 2 <= depth; at += 2, ahead.next += ahead.pace) {
    __builtin_prefetch(ahead.next, 0, 2);
    if (!half) __builtin_prefetch(ahead.next + ahead.pace / 2, 0, 2);
    add_step(sums, rows, half, x, stride, panel, at);
    add_step(sums, rows, half, x, stride, panel, at + 1);
  }
  if (at < depth) add_step(sums, rows, half, x, stride, panel, at);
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
