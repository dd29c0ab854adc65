// LoRA: adds x A^T B to a layer's output, with each row's own A and B.

#pragma once

#include "linear.h"

enum { GROUP_ROWS = 4, PADDING = 32 };

// Rows are padded with zeros to a multiple of PADDING. The rank is even, or 0 for no change.
typedef struct {
  const float *a, *b;  // [rank][inputs] and [rank][outputs]
  i64 rank;
} LowRank;

// Rows with the same adapter, which share the reading of its weights.
typedef struct {
  const LowRank* targets;
  i64 count, rows[GROUP_ROWS];
} RowGroup;

typedef struct {
  const RowGroup* groups;
  i64 count;
  float* scratch;  // Of `scratch_floats` for each thread.
  i64 scratch_floats;
  float* halves;  // Room for both halves of a gated layer, for every row.
} Adapters;

// Where a target's columns go in a row of the output: from `first` on, a vector in every `step`.
typedef struct {
  i64 target, outputs, first, step;
} Columns;

INLINE i64 padded(i64 count) { return DIVIDE_UP(count, PADDING) * PADDING; }

// Each sum runs in the same order whatever `count` is, so a row's neighbours cannot change it.
INLINE void add_low_rank(const LowRank* w, const int count, const float* x, i64 depth,
                         float* shrunk, float* const* out, Columns to) {
  for (i64 r = 0; r < w->rank; r += 2) {
    const float* a = w->a + r * depth;
    floats sums[GROUP_ROWS][2] = {{{0}}};
    for (i64 at = 0; at < depth; at += LANES) {
      const floats left = load(a + at), right = load(a + depth + at);
      __builtin_prefetch(a + 2 * depth + 2 * at), __builtin_prefetch(a + 2 * depth + 2 * at + LANES);
      for (int row = 0; row < count; row++) {
        const floats factor = load(x + row * depth + at);
        sums[row][0] += factor * left, sums[row][1] += factor * right;
      }
    }
    for (int row = 0; row < count; row++)
      for (int half = 0; half < 2; half++)
        shrunk[(r + half) * GROUP_ROWS + row] = sum_lanes(sums[row][half]);
  }
  const float* b = w->b;
  for (i64 column = 0; column < to.outputs; column += PANEL) {
    floats sums[GROUP_ROWS][2] = {{{0}}};
    for (i64 r = 0; r < w->rank; r++) {
      const float* from = b + r * padded(to.outputs) + column;
      const floats left = load(from), right = load(from + LANES);
      for (int row = 0; row < count; row++) {
        const floats factor = splat(shrunk[r * GROUP_ROWS + row]);
        sums[row][0] += factor * left, sums[row][1] += factor * right;
      }
    }
    for (int row = 0; row < count; row++) {
      float* into = out[row] + to.first + column / LANES * to.step;
      write_columns(into, sums[row][0], to.outputs - column, 1);
      write_columns(into + to.step, sums[row][1], to.outputs - column - LANES, 1);
    }
  }
}

static int changes(const Adapters* adapters, const Columns* parts, i64 part_count) {
  for (i64 group = 0; adapters && group < adapters->count; group++)
    for (i64 part = 0; part < part_count; part++)
      if (adapters->groups[group].targets[parts[part].target].rank) return 1;
  return 0;
}

// Every thread of a team calls this. The `parts` are targets that all read `in`.
static void adapt(Member* me, const Adapters* adapters, Input in, i64 inputs, float* out,
                  i64 stride, const Columns* parts, i64 part_count) {
  if (!changes(adapters, parts, part_count)) return;
  const i64 depth = padded(inputs);
  float *x = adapters->scratch + me->index * adapters->scratch_floats;
  float *shrunk = x + GROUP_ROWS * depth, *rows[GROUP_ROWS];
  EACH_TASK(task, me, adapters->count * part_count) {
    const RowGroup* group = adapters->groups + task / part_count;
    const Columns to = parts[task % part_count];
    const LowRank* w = group->targets + to.target;
    if (!w->rank) continue;
    for (i64 nth = 0; nth < group->count; nth++) {
      const float* from = in.x + group->rows[nth] * inputs;
      if (in.norm) normalize(x + nth * depth, from, in.norm, inputs, in.epsilon);
      else memcpy(x + nth * depth, from, inputs * sizeof *x);
      memset(x + nth * depth + inputs, 0, (depth - inputs) * sizeof *x);
      rows[nth] = out + group->rows[nth] * stride;
    }
    switch (group->count) {
      case 1: add_low_rank(w, 1, x, depth, shrunk, rows, to); break;
      case 2: add_low_rank(w, 2, x, depth, shrunk, rows, to); break;
      case 3: add_low_rank(w, 3, x, depth, shrunk, rows, to); break;
      default: add_low_rank(w, GROUP_ROWS, x, depth, shrunk, rows, to);
    }
  }
}

void add_adapters(const Adapters* adapters, i64 target, const float* x, i64 inputs, float* out,
                  i64 outputs, i64 threads) {
  const Columns all = {target, outputs, 0, LANES};
  IN_TEAM(me, threads, adapt(me, adapters, (Input){.x = x}, inputs, out, outputs, &all, 1));
}
