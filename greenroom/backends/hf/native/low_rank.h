// LoRA: adds x A^T B to a layer's output, with each row's own A and B.

#pragma once

#include "linear.h"

enum { GROUP_ROWS = 4, PADDING = 32, RANK_STEP = 4, FLOATS_AHEAD = 1024 };

// Each is filled up with zeros, and is read once from start to end.
typedef struct {
  const float* a;  // [rank / RANK_STEP][inputs / PADDING][RANK_STEP][PADDING]
  const float* b;  // [outputs / PADDING][rank][PADDING]
  i64 rank;        // 0 for no change.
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

INLINE void fetch_ahead(const float* from, const int count) {
  for (int at = 0; at < count; at += 16) __builtin_prefetch(from + FLOATS_AHEAD + at, 0, 2);
}

// Written out in full, or the compiler keeps the sums in memory.
#define EACH(name, count) _Pragma("GCC unroll 8") for (int name = 0; name < (count); name++)

// Each sum runs in the same order whatever `count` is, so a row's neighbours cannot change it.
INLINE void add_low_rank(const LowRank* w, const int count, const float* x, i64 depth,
                         float* shrunk, float* const* out, Columns to) {
  enum { VECTORS = PADDING / LANES };
  const float *a = w->a, *b = w->b;
  for (i64 first = 0; first < w->rank; first += RANK_STEP) {
    floats sums[GROUP_ROWS][RANK_STEP];
    EACH(row, count) EACH(r, RANK_STEP) sums[row][r] = splat(0);
    for (i64 at = 0; at < depth; at += PADDING, a += RANK_STEP * PADDING) {
      fetch_ahead(a, RANK_STEP * PADDING);
      EACH(nth, VECTORS) EACH(row, count) {
        const floats factor = load(x + row * depth + at + nth * LANES);
        EACH(r, RANK_STEP) sums[row][r] += factor * load(a + r * PADDING + nth * LANES);
      }
    }
    EACH(row, count) EACH(r, RANK_STEP)
      shrunk[(first + r) * GROUP_ROWS + row] = sum_lanes(sums[row][r]);
  }
  for (i64 column = 0; column < to.outputs; column += PADDING) {
    floats sums[GROUP_ROWS][VECTORS];
    EACH(row, count) EACH(nth, VECTORS) sums[row][nth] = splat(0);
    for (i64 r = 0; r < w->rank; r++, b += PADDING) {
      fetch_ahead(b, PADDING);
      EACH(row, count) EACH(nth, VECTORS)
        sums[row][nth] += splat(shrunk[r * GROUP_ROWS + row]) * load(b + nth * LANES);
    }
    EACH(row, count) EACH(nth, VECTORS) {
      float* into = out[row] + to.first + (column / LANES + nth) * to.step;
      __builtin_prefetch(into + 2 * VECTORS * to.step, 1);
      write_columns(into, sums[row][nth], to.outputs - column - nth * LANES, 1);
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
    // Narrower vectors come in fewer registers, which hold the sums of only two rows.
    const i64 most = LANES < 16 ? 2 : GROUP_ROWS;
    for (i64 first = 0; first < group->count; first += most)
      EACH(fewer, most) if (MIN(group->count - first, most) == most - fewer)
        add_low_rank(w, most - fewer, x + first * depth, depth, shrunk, rows + first, to);
  }
}

void add_adapters(const Adapters* adapters, i64 target, const float* x, i64 inputs, float* out,
                  i64 outputs, i64 threads) {
  const Columns all = {target, outputs, 0, LANES};
  IN_TEAM(me, threads, adapt(me, adapters, (Input){.x = x}, inputs, out, outputs, &all, 1));
}
