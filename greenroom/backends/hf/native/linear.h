// Linear layers over weights that were packed into panels when the model was loaded.

#pragma once

#include <stdlib.h>

#include "integer_tile.h"
#include "team.h"

typedef struct {
  const char* panels;
  const float* bias;  // Padded to whole panels, or null.
  i64 inputs, outputs;
  i64 format;
} Weights;

// A layer's rows, which pass through an RMS norm first if it has weights.
typedef struct {
  const float *x, *norm;
  float epsilon;
  i64 rows;
} Input;

// With GATE, each panel is LANES gate columns and their LANES up columns: out = silu(gate) * up.
typedef enum { SET, ADD, GATE } Epilogue;

enum { ROW_BLOCK_BYTES = 96 * 1024, LEAST_BLOCK_ROWS = 24, MOST_BLOCK_ROWS = 192 };
enum { WIDE_BYTES = 20 * 1024, WIDE_GROUPS = WIDE_BYTES / sizeof(WideGroup) };
enum { RUN_ROWS = 64, RUN_PRODUCTS = 1 << 24 };  // The most that a thread takes on at once.
enum { SCALE_BYTES = 64 };  // A row of integers comes after its scale.

INLINE i64 panel_bytes(const Weights* w) {
  if (w->format >= INT8) return DIVIDE_UP(w->inputs, GROUP) * group_bytes(w->format);
  return w->inputs * PANEL * (w->format == FLOAT32 ? 4 : 2);
}

// Of a row that is ready to multiply.
INLINE i64 row_bytes(i64 depth, Format format) {
  return format >= INT8 ? SCALE_BYTES + DIVIDE_UP(depth, GROUP) * GROUP * 2 : 4 * depth;
}

// What `multiply` needs for weights of up to this depth, in any format.
INLINE i64 scratch_bytes_for(i64 depth, i64 rows, i64 threads) {
  return MAX(rows, threads * FEW_ROWS) * MAX(row_bytes(depth, FLOAT32), row_bytes(depth, INT8));
}

INLINE float inverse_rms(const float* x, i64 width, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (i64 at = 0; at < width; at++) squares += x[at] * x[at];
  return 1 / sqrtf(squares / width + epsilon);
}

INLINE void normalize(float* out, const float* x, const float* weight, i64 width, float epsilon) {
  const float factor = inverse_rms(x, width, epsilon);
#pragma omp simd
  for (i64 at = 0; at < width; at++) out[at] = weight[at] * (x[at] * factor);
}

typedef union { float number; int32_t bits; } FloatBits;

INLINE void quantize_row(char* out, const float* x, const float* norm, i64 depth, float factor) {
  FloatBits top = {1e-30f};
  int32_t largest = top.bits;  // As bits, so that a NaN is the largest and reaches the result.
#pragma omp simd reduction(max : largest)
  for (i64 at = 0; at < depth; at++) {
    const int32_t size = (FloatBits){norm ? x[at] * norm[at] : x[at]}.bits & 0x7fffffff;
    largest = MAX(largest, size);
  }
  top.bits = largest;
  const float gain = INT16_MAX / top.number;
  *(float*)out = factor * (top.number / INT16_MAX);
  int16_t* row = (int16_t*)(out + SCALE_BYTES);
#pragma omp simd
  for (i64 at = 0; at < depth; at++)  // The sum's low bits are the nearest whole number.
    row[at] = (FloatBits){(norm ? x[at] * norm[at] : x[at]) * gain + 12582912.0f}.bits;
  for (i64 at = depth; at % GROUP; at++) row[at] = 0;
}

static __attribute__((noinline)) void prepare_row(const Weights* w, Input in, i64 row, char* all) {
  const i64 depth = w->inputs;
  const float* x = in.x + row * depth;
  char* out = all + row * row_bytes(depth, w->format);
  if (w->format < INT8) normalize((float*)out, x, in.norm, depth, in.epsilon);
  else if (in.norm) quantize_row(out, x, in.norm, depth, inverse_rms(x, depth, in.epsilon));
  else quantize_row(out, x, NULL, depth, 1);
}

INLINE void write_columns(float* to, floats value, i64 count, int add) {
  if (count >= LANES) {
    if (add) value += load(to);
    store(to, value);
    return;
  }
  for (i64 lane = 0; lane < count; lane++) to[lane] = add ? to[lane] + value[lane] : value[lane];
}

INLINE void write_tile(Tile sums, int rows, const Weights* w, i64 panel, float* out,
                       Epilogue epilogue) {
  for (int row = 0; row < rows; row++) {
    floats left = sums[row][0], right = sums[row][1];
    if (w->bias) {
      left += load(w->bias + panel * PANEL);
      right += load(w->bias + panel * PANEL + LANES);
    }
    const i64 column = panel * (epilogue == GATE ? LANES : PANEL), room = w->outputs - column;
    float* to = out + row * w->outputs + column;
    if (epilogue == GATE) {
      write_columns(to, left / (1.0f + exponential(-left)) * right, room, 0);
    } else {
      write_columns(to, left, room, epilogue == ADD);
      write_columns(to + LANES, right, room - LANES, epilogue == ADD);
    }
  }
}

// The next two multiply a block of rows by one panel, in tiles of even size. The tiles share the
// fetching of the weights that follow, so that memory works while they compute.

static void multiply_floats(const Weights* w, i64 panel, const float* x, i64 rows, float* out,
                            Epilogue epilogue) {
  const i64 depth = w->inputs, bytes = panel_bytes(w), tiles = DIVIDE_UP(rows, TILE_ROWS);
  const char* weights = w->panels + panel * bytes;
  Prefetch ahead = {weights + (tiles > 1 ? bytes : FETCHED_AHEAD), DIVIDE_UP(bytes / depth, tiles)};
  for (i64 tile = 0; tile < tiles; tile++, ahead.next += depth * ahead.pace) {
    const i64 row = tile * rows / tiles, count = (tile + 1) * rows / tiles - row;
    Tile sums;
    multiply_tile(sums, count, w->format, x + row * depth, depth, weights, depth, ahead);
    write_tile(sums, count, w, panel, out + row * w->outputs, epilogue);
  }
}

static void multiply_integers(const Weights* w, i64 panel, const char* x, i64 rows, float* out,
                              Epilogue epilogue) {
  const i64 groups = DIVIDE_UP(w->inputs, GROUP), bytes = group_bytes(w->format);
  const i64 stride = row_bytes(w->inputs, w->format), tiles = DIVIDE_UP(rows, TILE_ROWS);
  const char* weights = w->panels + panel * groups * bytes;
  floats sums[MOST_BLOCK_ROWS][2] __attribute__((aligned(64)));
  WideGroup wide[WIDE_GROUPS] __attribute__((aligned(64)));  // It stays in the first-level cache.
  for (i64 row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
  if (rows <= FEW_ROWS) add_packed(sums, rows, x + SCALE_BYTES, stride, weights, w->format, groups);
  for (i64 first = 0; rows > FEW_ROWS && first < groups; first += WIDE_GROUPS) {
    const i64 some = MIN(WIDE_GROUPS, groups - first);
    for (i64 group = 0; group < some; group++, weights += bytes)
      if (w->format == INT8) widen_group(wide + group, weights, INT8);
      else widen_group(wide + group, weights, INT4);
    Prefetch ahead = {weights, DIVIDE_UP(bytes * MIN(WIDE_GROUPS, groups), tiles * some)};
    for (i64 tile = 0, row = 0; tile < tiles; tile++, ahead.next += some * ahead.pace) {
      const int count = (int)(rows - row) / (int)(tiles - tile);
      add_wide(sums + row, count, x + row * stride + SCALE_BYTES + first * GROUP * 2, stride, wide,
               some, ahead);
      row += count;
    }
  }
  for (i64 row = 0; row < rows; row++) {
    const float scale = *(const float*)(x + row * stride);
    sums[row][0] *= scale, sums[row][1] *= scale;
  }
  write_tile(sums, rows, w, panel, out, epilogue);
}

// Every thread of a team calls this.
static void multiply(Member* me, const Weights* w, Input in, float* out, Epilogue epilogue,
                     char* scratch) {
  const i64 stride = row_bytes(w->inputs, w->format);
  const int as_given = w->format < INT8 && !in.norm;
  // Of a few rows, each thread makes its own copy sooner than it could wait for one.
  i64 unprepared = !as_given && in.rows <= FEW_ROWS ? in.rows : 0;
  if (unprepared) scratch += me->index * FEW_ROWS * stride;
  else if (!as_given) EACH_IN_RUNS(row, me, in.rows, RUN_ROWS) prepare_row(w, in, row, scratch);
  const char* x = as_given ? (const char*)in.x : scratch;
  const i64 panels = DIVIDE_UP(w->outputs, epilogue == GATE ? LANES : PANEL);
  // A block of rows stays in the second-level cache while every panel passes over it.
  const i64 fit = (w->format >= INT8 ? 2 : 1) * ROW_BLOCK_BYTES / stride;
  const i64 most_tiles = MIN(MAX(fit, LEAST_BLOCK_ROWS), MOST_BLOCK_ROWS) / TILE_ROWS;
  const i64 tiles = DIVIDE_UP(in.rows, TILE_ROWS), blocks = DIVIDE_UP(tiles, most_tiles);
  const i64 products = MAX(MIN(tiles, most_tiles), 1) * TILE_ROWS * PANEL * w->inputs;
  const i64 longest_run = DIVIDE_UP(RUN_PRODUCTS, products);
  EACH_IN_RUNS(task, me, blocks * panels, longest_run) {
    while (unprepared) prepare_row(w, in, --unprepared, scratch);
    const i64 block = task / panels, panel = task % panels;
    const i64 row = block * tiles / blocks * TILE_ROWS;
    const i64 rows = MIN((block + 1) * tiles / blocks * TILE_ROWS, in.rows) - row;
    float* to = out + row * w->outputs;
    if (w->format >= INT8) multiply_integers(w, panel, x + row * stride, rows, to, epilogue);
    else multiply_floats(w, panel, (const float*)(x + row * stride), rows, to, epilogue);
  }
}

int vector_lanes(void) { return LANES; }

// Returns 0 if there was no memory to work in.
int linear(const Weights* w, const float* x, i64 rows, float* out, i64 threads) {
  char* scratch = malloc(w->format >= INT8 ? scratch_bytes_for(w->inputs, rows, threads) : 1);
  if (!scratch) return 0;
  IN_TEAM(me, threads, multiply(me, w, (Input){.x = x, .rows = rows}, out, SET, scratch));
  free(scratch);
  return 1;
}
