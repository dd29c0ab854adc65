// Matrix products, in float32 or in 16-bit integers.
//
// One instruction multiplies twice as many 16-bit integers as floats, and they take half the
// memory. A row of activations or of weights is scaled to a length of at most 46,000, so by the
// Cauchy-Schwarz inequality no 32-bit sum overflows.
//
// Everything is kept in panels of PANEL 32-bit words across: activations as [panel][row][PANEL],
// and weights as [panel][step][PANEL]. A word is one float or two integers, so a tile's loop is the
// same for both. The two integers come from the same column of two neighbouring panels.
//
// Plain AVX2 has more adders than multipliers, so there two steps go together in Winograd's way:
// (x0 + w1)(x1 + w0) is x0 w0 + x1 w1, plus x0 x1 and w0 w1, whose sums are known for each row.

#pragma once

#include "vector.h"

#if defined(__AVX512BW__) && LANES == 16
#include <immintrin.h>
#define X86(operation) _mm512_##operation
typedef __m512i integers;
#elif defined(__AVX2__) && LANES == 8
#include <immintrin.h>
#define X86(operation) _mm256_##operation
typedef __m256i integers;
#endif

#if defined(X86) && LANES == 8 && !defined(__AVXVNNI__)
#define WINOGRAD 1
#else
#define WINOGRAD 0
#endif

// A tile's sums, its weights and the multipliers fill the registers.
enum { PANEL = 2 * LANES, TILE_ROWS = LANES == 16 ? 12 : 6, INTEGER_ROWS = WINOGRAD ? 4 : TILE_ROWS };
enum { LONGEST_ROW = 46000, LARGEST_VALUE = 22000 };  // With a weight added, it fits 16 bits.
enum { ROUGH_TERMS = 11, EXACT_TERMS = 19 };          // Of an activation function's polynomial.

typedef floats Tile[TILE_ROWS][2];

// What goes with a row of integers.
typedef struct {
  float unit;      // What 1 is worth.
  int32_t excess;  // The sum of x0 x1.
} Scale;

typedef struct {
  float* data;
  i64 stride;     // From one panel to the next.
  Scale* scales;  // For each row. Null for floats.
} Rows;

typedef struct {
  const float *panels, *bias;
  const float *units, *excesses;  // As in a Scale, for each output. Null for floats.
  i64 inputs, outputs;
} Matrix;

// GELU and its like are max(x, 0) less a bump that depends on |x|, and is gone past `reach`.
typedef struct {
  float reach, terms[EXACT_TERMS];  // A polynomial in 2 |x| / reach - 1, highest power first.
} Activation;

typedef enum { SET, ADD, ACTIVATE } Epilogue;

INLINE float* at(Rows rows, i64 panel, i64 row) {
  return rows.data + panel * rows.stride + row * PANEL;
}

INLINE Rows from_row(Rows rows, i64 row) { return (Rows){at(rows, 0, row), rows.stride, 0}; }

INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7fffffff); }

// Integers travel in vectors of floats, as plain bits.
INLINE floats broadcast(const float* from) { return (floats)(*(const uint32_t*)from + (words){0}); }

#ifdef X86
INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE words multiply_pairs(floats a, floats b) { return (words)X86(madd_epi16)((integers)a, (integers)b); }
#else
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE words multiply_pairs(floats a, floats b) {
  const ints low = ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
  return (words)(low + ((ints)a >> 16) * ((ints)b >> 16));
}
#endif

// Given intrinsics, GCC copies each sum to another register and back, or mixes steps and spills.
INLINE floats add_product(floats sum, floats x, floats weights, const int integer) {
#ifndef X86
  if (!integer) sum += x * weights;
  else sum = (floats)((words)sum + multiply_pairs(x, weights));
#else
  if (!integer) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
#if LANES == 16 && defined(__AVX512VNNI__)
  else __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
#elif LANES == 8 && defined(__AVXVNNI__)
  else __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(weights));
#else
  else __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(multiply_pairs(x, weights)));
#endif
#endif
  return sum;
}

// A row's multiplier is `pitch` words after the last row's.
INLINE void add_step(Tile sums, const int rows, const int integer, const float* x, const int pitch,
                     const float* weights) {
  const floats left = load(weights), right = load(weights + LANES);
#pragma GCC unroll 12
  for (int row = 0; row < rows; row++) {
    const floats factor = broadcast(x + row * pitch);
    sums[row][0] = add_product(sums[row][0], factor, left, integer);
    sums[row][1] = add_product(sums[row][1], factor, right, integer);
  }
}

INLINE void add_two_steps(Tile sums, const int rows, const int integer, const float* x, const float* weights) {
#if WINOGRAD
  if (integer) {
    const floats left0 = load(weights), right0 = load(weights + LANES);
    const floats left1 = load(weights + PANEL), right1 = load(weights + PANEL + LANES);
#pragma GCC unroll 4
    for (int row = 0; row < rows; row++) {
      floats x0 = broadcast(x + row * PANEL), x1 = broadcast(x + row * PANEL + 1), a, b;
      __asm__ volatile(
          "vpaddw %[left1], %[x0], %[a]\n vpaddw %[left0], %[x1], %[b]\n"
          "vpaddw %[right1], %[x0], %[x0]\n vpaddw %[right0], %[x1], %[x1]\n"
          "vpmaddwd %[b], %[a], %[a]\n vpmaddwd %[x1], %[x0], %[x0]\n"
          "vpaddd %[a], %0, %0\n vpaddd %[x0], %1, %1"
          : "+x"(sums[row][0]), "+x"(sums[row][1]), [x0] "+x"(x0), [x1] "+x"(x1), [a] "=&x"(a), [b] "=&x"(b)
          : [left0] "x"(left0), [right0] "x"(right0), [left1] "x"(left1), [right1] "x"(right1));
    }
    return;
  }
#endif
  add_step(sums, rows, integer, x, PANEL, weights);
  add_step(sums, rows, integer, x + 1, PANEL, weights + PANEL);
}

// The multiplier for a row and step is x[row][step] within each panel, or if `transposed`, which
// has one panel, x[step][row]. Meanwhile `pace` bytes from `ahead` are fetched for every FETCH_STEPS.
typedef struct {
  const float *x, *weights;
  i64 stride, steps;
  const char* ahead;
  i64 pace;
} Product;

enum { FETCH_STEPS = LANES == 16 ? 2 : 4, UNROLLED_STEPS = WINOGRAD ? PANEL : 4 };

// Each sum runs in the same order whatever `rows` is, so a row's neighbours cannot change it.
INLINE void sum_tile(Tile out, const int rows, const int integer, const int transposed, Product p) {
  Tile sums = {{{0}}};
  const float* end = p.weights + p.steps * PANEL;
  if (transposed) {
#pragma GCC unroll 2
    for (; p.weights < end; p.x += PANEL, p.weights += PANEL) add_step(sums, rows, 0, p.x, 1, p.weights);
  } else {
    for (; p.weights < end; p.x += p.stride)
#pragma GCC unroll 1
      for (int run = 0; run < PANEL; run += UNROLLED_STEPS, p.weights += UNROLLED_STEPS * PANEL)
#pragma GCC unroll 8
        for (int step = 0; step < UNROLLED_STEPS; step += 2) {
          if (step % FETCH_STEPS == 0) __builtin_prefetch(p.ahead, 0, 2), p.ahead += p.pace;
          add_two_steps(sums, rows, integer, p.x + run + step, p.weights + step * PANEL);
        }
  }
#pragma GCC unroll 12
  for (int row = 0; row < rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

#define FOR_ROWS(count, most, integer, transposed) \
  if (count <= most && rows == count) return sum_tile(out, MIN(count, most), integer, transposed, *p);
#define TILE_FUNCTION(name, ...)                                                       \
  static __attribute__((noinline)) void name(Tile out, int rows, const Product* p) {   \
    FOR_ROWS(12, __VA_ARGS__) FOR_ROWS(11, __VA_ARGS__) FOR_ROWS(10, __VA_ARGS__)      \
    FOR_ROWS(9, __VA_ARGS__) FOR_ROWS(8, __VA_ARGS__) FOR_ROWS(7, __VA_ARGS__)         \
    FOR_ROWS(6, __VA_ARGS__) FOR_ROWS(5, __VA_ARGS__) FOR_ROWS(4, __VA_ARGS__)         \
    FOR_ROWS(3, __VA_ARGS__) FOR_ROWS(2, __VA_ARGS__) FOR_ROWS(1, __VA_ARGS__)         \
  }
TILE_FUNCTION(float_tile, TILE_ROWS, 0, 0)
TILE_FUNCTION(integer_tile, INTEGER_ROWS, 1, 0)
TILE_FUNCTION(transposed_tile, TILE_ROWS, 0, 1)

// Tiles of even height, since a low one leaves the multipliers waiting.
#define EACH_TILE(row, count, rows, most)                                                       \
  for (i64 tiles = DIVIDE_UP(rows, most), low = (rows) / tiles, high = (rows) % tiles, row = 0, \
           count;                                                                               \
       count = low + (high-- > 0), row < (rows); row += count)

INLINE floats activate(floats x, const Activation* f, const int terms) {
  const floats t = smaller(magnitude(x), splat(f->reach)) * (2 / f->reach) - 1.0f;
  floats bump = splat(f->terms[0]);
#pragma GCC unroll 20
  for (int term = 1; term < terms; term++) bump = bump * t + f->terms[term];
  return larger(splat(0), x) - bump;  // In this order, a NaN is kept.
}

INLINE void multiply_as(const Matrix* m, i64 from, i64 to, Rows x, i64 rows, Rows out,
                        const int integer, const Epilogue epilogue, const Activation* given) {
  const i64 steps = m->inputs / (integer ? 2 : 1), height = integer ? INTEGER_ROWS : TILE_ROWS;
  const Activation f = epilogue == ACTIVATE ? *given : (Activation){0};
  // The tiles share the fetching of the next panel, so that memory works while they compute.
  const i64 pace = MIN(DIVIDE_UP(4 * PANEL * FETCH_STEPS, DIVIDE_UP(rows, height)), 64);
  for (i64 panel = from; panel < to; panel++) {
    const float* weights = m->panels + panel * steps * PANEL;
    Product p = {0, weights, x.stride, steps, (const char*)(weights + steps * PANEL), pace};
    EACH_TILE(row, count, rows, height) {
      Tile sums;
      p.x = at(x, 0, row);
      (integer ? integer_tile : float_tile)(sums, count, &p);
      p.ahead += steps / FETCH_STEPS * pace;
      for (i64 own = 0; own < count; own++)
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
          const i64 output = panel * PANEL + half * LANES;
          float* result = at(out, panel, row + own) + half * LANES;
          floats value = sums[own][half], base = load(m->bias + output);
          if (epilogue == ADD) base += load(result);
          if (integer) {
            const Scale scale = x.scales[row + own];
            words sum = (words)value;
            if (WINOGRAD) sum -= (words)load(m->excesses + output) + (uint32_t)scale.excess;
            value = __builtin_convertvector((ints)sum, floats) * (load(m->units + output) * scale.unit);
          }
          value += base;
          if (epilogue == ACTIVATE) value = activate(value, &f, integer ? ROUGH_TERMS : EXACT_TERMS);
          store(result, value);
        }
    }
  }
}

// The panels of outputs from `from` up to `to`.
static void multiply(const Matrix* m, i64 from, i64 to, Rows x, i64 rows, Rows out,
                     Epilogue epilogue, const Activation* f) {
#define FOR_EPILOGUE(which)                                                               \
  if (epilogue == which && m->units) multiply_as(m, from, to, x, rows, out, 1, which, f); \
  if (epilogue == which && !m->units) multiply_as(m, from, to, x, rows, out, 0, which, f);
  FOR_EPILOGUE(SET) FOR_EPILOGUE(ADD) FOR_EPILOGUE(ACTIVATE)
}

// Write one row of `x` to the same row of `out`, as integers.
static void quantize(Rows x, i64 row, i64 panels, Rows out) {
  floats left = {0}, right = {0}, tops = {0};
  for (i64 panel = 0; panel < panels; panel++) {
    const floats a = load(at(x, panel, row)), b = load(at(x, panel, row) + LANES);
    left += a * a, right += b * b;
    tops = larger(tops, larger(magnitude(a), magnitude(b)));
  }
  float top = 0;
  for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);
  const float length = sqrtf(sum_lanes(left + right));
  const float unit = MAX(top / LARGEST_VALUE, length / LONGEST_ROW) + 1e-20f;  // It keeps a NaN.
  const float factor = 1 / unit, rounder = 0x1.8p23f;  // It leaves the integer in the low bits.
  words products = {0};
  for (i64 panel = 0; panel < panels; panel += 2)
    for (int lane = 0; lane < PANEL; lane += LANES) {
      const words low = (words)(load(at(x, panel, row) + lane) * factor + rounder);
      const words high = (words)(load(at(x, panel + 1, row) + lane) * factor + rounder);
      const floats pairs = (floats)((low & 0xffff) | high << 16);
      store(at(out, panel / 2, row) + lane, pairs);
#if WINOGRAD
      products += multiply_pairs(pairs, (floats)_mm256_srli_epi64((integers)pairs, 32));
#endif
    }
  uint32_t excess = 0;
  for (int lane = 0; lane < LANES; lane += 2) excess += products[lane];
  out.scales[row] = (Scale){unit, excess};
}
