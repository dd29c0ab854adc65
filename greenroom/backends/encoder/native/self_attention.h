// Attention within one text, for one head, in float32.
//
// A vector's lanes hold queries, so the softmax runs down the keys with no sums across lanes. Keys
// and values are multiplied where they lie, and only the queries are transposed.

#pragma once

#include "products.h"

// 2 to the power of x, for x of at most 0, to about two parts in ten million. It keeps a NaN.
INLINE floats power_of_two(floats x) {
  x = larger(splat(-60), x);
  const floats shifted = x + 0x1.8p23f, r = x - (shifted - 0x1.8p23f);
  floats series = splat(1.3276470e-3f);
  series = series * r + 9.6755410e-3f;
  series = series * r + 5.5507133e-2f;
  series = series * r + 2.4022120e-1f;
  series = series * r + 6.9314697e-1f;
  series = series * r + 1.0000001f;
  return (floats)((words)series + ((words)shifted << 23));
}

// The lanes of `a` and `b` in turns, from the first half of each or the second.
INLINE floats zip(floats a, floats b, const int half) {
#ifdef __clang__
  floats zipped;
  for (int lane = 0; lane < LANES; lane++) zipped[lane] = (lane % 2 ? b : a)[(half * LANES + lane) / 2];
  return zipped;
#else
  ints order;
  for (int lane = 0; lane < LANES; lane++) order[lane] = lane % 2 * LANES + (half * LANES + lane) / 2;
  return __builtin_shuffle(a, b, order);
#endif
}

// A square of LANES rows, where those past `last` repeat it.
static void gather_queries(const float* from, i64 first, i64 last, float* to) {
  floats rows[LANES], zipped[LANES];
#pragma GCC unroll 16
  for (int row = 0; row < LANES; row++) rows[row] = load(from + MIN(first + row, last) * PANEL);
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) zipped[row] = zip(rows[row / 2], rows[(LANES + row) / 2], row % 2);
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) rows[row] = zipped[row];
  }
#pragma GCC unroll 16
  for (int row = 0; row < LANES; row++) store(to + row * PANEL, rows[row]);
}

// Turn LANES columns of scores into powers, and give what each column must be multiplied by.
INLINE floats exponentiate(float* scores, i64 keys, const float* bias) {
  floats top = splat(-INFINITY), total = {0};
  if (bias)
    for (i64 key = 0; key < keys; key++)
      store(scores + key * PANEL, load(scores + key * PANEL) + load(bias - key));
  floats other = load(scores + (keys - 1) * PANEL);  // Two chains, as each step waits for the last.
  for (i64 key = 0; key + 1 < keys; key += 2) {
    top = larger(top, load(scores + key * PANEL));
    other = larger(other, load(scores + (key + 1) * PANEL));
  }
  top = larger(top, other);
  for (i64 key = 0; key < keys; key++) {
    const floats power = power_of_two(load(scores + key * PANEL) - top);
    store(scores + key * PANEL, power);
    total += power;
  }
  return 1.0f / total;
}

// The queries come scaled for a softmax in base 2. So does the `bias`, if there is one, whose index
// is the query's position less the key's. `scratch` has room for (panels * PANEL + keys) * PANEL.
static void attend(Rows q, Rows k, Rows v, i64 panels, i64 queries, i64 keys, const float* bias,
                   Rows out, float* scratch) {
  float *asking = scratch, *scores = scratch + panels * PANEL * PANEL, factors[PANEL];
  Tile sums;
  for (i64 first = 0; first < queries; first += PANEL) {
    const i64 here = MIN(PANEL, queries - first);
    for (i64 column = 0; column < panels * PANEL; column += LANES)
      for (int lane = 0; lane < PANEL; lane += LANES)
        gather_queries(at(q, column / PANEL, 0) + column % PANEL, first + lane, queries - 1,
                       asking + column * PANEL + lane);
    EACH_TILE(key, count, keys, TILE_ROWS) {
      const Product p = {at(k, 0, key), asking, k.stride, panels * PANEL, (char*)at(v, 0, key), 0};
      float_tile((floats(*)[2])(scores + key * PANEL), count, &p);
    }
    for (int lane = 0; lane < here; lane += LANES)
      store(factors + lane, exponentiate(scores + lane, keys, bias ? bias + first + lane : 0));
    for (i64 panel = 0; panel < panels; panel++)
      EACH_TILE(query, count, here, TILE_ROWS) {
        transposed_tile(sums, count, &(Product){scores + query, at(v, panel, 0), 0, keys, 0, 0});
        for (i64 own = 0; own < count; own++) {
          float* result = at(out, panel, first + query + own);
          store(result, sums[own][0] * factors[query + own]);
          store(result + LANES, sums[own][1] * factors[query + own]);
        }
      }
  }
}
