// Puts the rows of a weight into panels, and reads them back for an embedding.

#pragma once

#include "linear.h"

// Which of a step's numbers belongs to a column of a panel of floats.
INLINE i64 place_of(i64 column, Format format) {
  return format == BFLOAT16 ? column % LANES * 2 + column / LANES : column;
}

static void pack_floats(char* panel, const char* rows, i64 depth, Format format) {
  for (i64 at = 0; at < depth; at++)
#pragma GCC unroll 32
    for (i64 column = 0; column < PANEL; column++) {
      const i64 from = column * depth + at;
      if (format == FLOAT32) ((float*)panel)[at * PANEL + column] = ((const float*)rows)[from];
      else ((uint16_t*)panel)[at * PANEL + place_of(column, format)] = ((const uint16_t*)rows)[from];
    }
}

INLINE void pack_group(uint16_t* group, const int8_t* values, const uint16_t* scales, i64 groups,
                       const Format format) {
  const int bits = bits_of(format), sharing = 16 / bits;
  for (int column = 0; column < PANEL; column++) group[column] = scales[column * groups];
  for (int lane = 0; lane < LANES; lane++)
#pragma GCC unroll 32
    for (int nth = 0; nth < 2 * GROUP / sharing; nth++) {
      const int vector = nth / 2, second = nth % 2;
      unsigned packed = 0;
#pragma GCC unroll 4
      for (int part = 0; part < sharing; part++) {
        const int step = (vector * sharing + part) / 2, column = part % 2 * LANES + lane;
        const int value = values[column * groups * GROUP + 2 * step + second];
        packed |= (unsigned)(value & ((1 << bits) - 1)) << part * bits;
      }
      group[(1 + vector) * PANEL + 2 * lane + second] = packed;
    }
}

// `values` is [count * PANEL][inputs] of the format's floats. Or it is int8 in whole groups, and
// `scales` has a float16 for each of those.
void pack_weights(const Weights* w, i64 first_panel, i64 count, const char* values,
                  const uint16_t* scales, i64 threads) {
  const i64 groups = DIVIDE_UP(w->inputs, GROUP), bytes = panel_bytes(w);
#pragma omp parallel for num_threads(threads)
  for (i64 nth = 0; nth < count; nth++) {
    char* panel = (char*)w->panels + (first_panel + nth) * bytes;
    if (w->format < INT8) pack_floats(panel, values + nth * bytes, w->inputs, w->format);
    for (i64 group = 0; w->format >= INT8 && group < groups; group++) {
      const i64 from = nth * PANEL * groups + group;
      uint16_t* to = (uint16_t*)(panel + group * group_bytes(w->format));
      const int8_t* own = (const int8_t*)values + from * GROUP;
      if (w->format == INT8) pack_group(to, own, scales + from, groups, INT8);
      else pack_group(to, own, scales + from, groups, INT4);
    }
  }
}

void read_rows(const Weights* w, const i64* indices, i64 count, float* out) {
  for (i64 nth = 0; nth < count; nth++, out += w->inputs) {
    const char* panel = w->panels + indices[nth] / PANEL * panel_bytes(w);
    const int side = indices[nth] % PANEL / LANES, lane = indices[nth] % LANES;
    for (i64 at = 0; at < w->inputs; at++)
      if (w->format < INT8) {
        floats sides[2];
        load_step(panel, at, w->format, sides, sides + 1);
        out[at] = sides[side][lane];
      } else {
        const char* group = panel + at / GROUP * group_bytes(w->format);
        const shorts step = unpack(group, w->format, at % GROUP / 2, side);
        out[at] = step[2 * lane + at % 2] * load_float16(group, side)[lane];
      }
  }
}
