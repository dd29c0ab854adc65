// Linear layers over weights that were packed into panels when the model was loaded.

#pragma once

#include "tile.h"

typedef struct {
  const char* panels;
  const float* bias;  // Padded to whole panels, or null.
  i64 inputs, outputs;
  i64 half;  // Whether the panels are bfloat16.
} Weights;

// With GATE, each panel is LANES gate columns and their LANES up columns: out = silu(gate) * up.
typedef enum { SET, ADD, GATE } Epilogue;

enum { ROW_BLOCK_BYTES = 96 * 1024, LEAST_BLOCK_ROWS = 24 };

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

// Every thread of a team calls this. It ends with a barrier.
static void multiply(const Weights* w, const float* x, i64 rows, float* out, Epilogue epilogue) {
  const i64 depth = w->inputs, panels = DIVIDE_UP(w->outputs, epilogue == GATE ? LANES : PANEL);
  const i64 step_bytes = PANEL * (w->half ? 2 : 4), panel_bytes = depth * step_bytes;
  // A block of rows stays in the second-level cache while every panel passes over it.
  const i64 most_rows = MAX(ROW_BLOCK_BYTES / (4 * depth), LEAST_BLOCK_ROWS);
  const i64 tiles = DIVIDE_UP(rows, TILE_ROWS), blocks = DIVIDE_UP(rows, most_rows);
#pragma omp for schedule(guided, 2)
  for (i64 task = 0; task < blocks * panels; task++) {
    const i64 block = task / panels, panel = task % panels;
    const i64 first = block * tiles / blocks, last = (block + 1) * tiles / blocks;
    const char* weights = w->panels + panel * panel_bytes;
    // The tiles share the fetching of the next panel, so that memory works while they compute.
    const i64 pace = DIVIDE_UP(step_bytes, last - first);
    const char* next = last - first > 1 ? weights + panel_bytes : weights + 2048;
    for (i64 tile = first; tile < last; tile++, next += depth * pace) {
      const i64 row = tile * rows / tiles, count = (tile + 1) * rows / tiles - row;
      Tile sums;
      multiply_tile(sums, count, w->half, x + row * depth, depth, weights, depth,
                    (Prefetch){next, pace});
      write_tile(sums, count, w, panel, out + row * w->outputs, epilogue);
    }
  }
}

int vector_lanes(void) { return LANES; }

void linear(const Weights* weights, const float* x, i64 rows, float* out, i64 threads) {
#pragma omp parallel num_threads(threads)
  multiply(weights, x, rows, out, SET);
}
