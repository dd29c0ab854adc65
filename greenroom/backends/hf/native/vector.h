// Vectors as wide as the machine's, in the compiler's portable notation.

#pragma once

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef uint16_t bf16;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE floats load(const float* from) { return *(const floats*)from; }
INLINE void store(float* to, floats value) { *(floats*)to = value; }
INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) {
  return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// The nth pair of vectors. A word holds a bfloat16 of each, which widens with one instruction.
INLINE void load_pair(const void* from, i64 nth, const int half, floats* left, floats* right) {
  if (half) {
    const words pairs = ((const words*)from)[nth];
    *left = (floats)(pairs << 16), *right = (floats)(pairs & 0xffff0000u);
  } else {
    *left = ((const floats*)from)[2 * nth], *right = ((const floats*)from)[2 * nth + 1];
  }
}

INLINE float widen(bf16 value) {
  union { uint32_t bits; float number; } cast = {(uint32_t)value << 16};
  return cast.number;
}

INLINE bf16 narrow(float value) {
  union { float number; uint32_t bits; } cast = {value};
  return value != value ? 0x7fc0 : (cast.bits + 0x7fff + (cast.bits >> 16 & 1)) >> 16;
}

INLINE float sum_lanes(floats value) {
  typedef float four __attribute__((vector_size(16)));
  union { floats whole; four parts[LANES / 4]; } cast = {value};
  four sum = cast.parts[0];
  for (int part = 1; part < LANES / 4; part++) sum += cast.parts[part];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Swaps ever smaller blocks across the diagonal.
INLINE void transpose(floats rows[LANES]) {
#pragma GCC unroll 4
  for (int block = LANES / 2; block; block /= 2)
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) {
      if (row & block) continue;
      const floats upper = rows[row], lower = rows[row + block];
#ifdef __clang__
      for (int lane = 0; lane < LANES; lane++) {
        rows[row][lane] = lane & block ? lower[lane - block] : upper[lane];
        rows[row + block][lane] = lane & block ? lower[lane] : upper[lane + block];
      }
#else
      static const int32_t LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const ints lanes = *(const ints*)LANE_NUMBERS;
      const ints picks = lanes + (((lanes & block) != 0) & (LANES - block));
      rows[row] = __builtin_shuffle(upper, lower, picks);
      rows[row + block] = __builtin_shuffle(upper, lower, picks + block);
#endif
    }
}

// To about one part in ten million. It gives 0 below -87, stops growing at 88, and keeps a NaN.
INLINE floats exponential(floats x) {
  const ints vanishes = x < -87.0f;
  x = choose(x > 88.0f, splat(88.0f), x);
  const floats shifted = x * 1.44269504f + 12582912.0f;  // Rounds to a whole number.
  const floats power = shifted - 12582912.0f;
  const floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
  floats series = splat(1.0f / 5040);
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return choose(vanishes, splat(0), series * (floats)(((words)shifted + 127) << 23));
}
