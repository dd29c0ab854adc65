// Attention over the paged cache. One layer's keys, and its values, are [kv head][slot][channel].
//
// Each sum runs in one order, however many queries a step has. Quantised layers would enlarge a
// difference in the last bit, and then the way a prompt was cut could change a token.

#pragma once

#include <stdlib.h>

#include "linear.h"

// What every layer of a pool has in common during one step.
typedef struct {
  const i64* slots;          // [sequences][widest]: where each key that a sequence sees is kept.
  const i64* key_counts;     // With `causal`, its queries are the last of these.
  const i64* query_starts;   // [sequences + 1]
  const i64* slot_mapping;      // Where each token's key and value go.
  i64 sequences, widest, pool_slots;
  i64 causal, window, sinks;
  i64 half;  // Whether the cache is bfloat16.
  const char* tree_mask;  // [tokens][tree_columns]: whether the key so many back is seen.
  i64 tree_columns;
} AttentionMetadata;

// One sequence and one KV head, with the `group` query heads that share it.
typedef struct {
  const AttentionMetadata* metadata;
  const char *keys, *values;
  const i64* slots;
  const float* queries;
  float* out;
  i64 query_stride, out_stride, group, size;
  float scale;
  float soft_cap;            // Or 0.
  const float* sink_logits;  // One for each of the group, or null.
  i64 token;  // Of its first query.
} Head;

enum { QUERIES_IN_PLACE = 3, QUERIES_PER_TASK = 64, VALUE_SPAN = 4 };

INLINE float element(const char* row, i64 at, const int half) {
  return half ? widen(((const bf16*)row)[at]) : ((const float*)row)[at];
}

// In bfloat16, `load_pair` gives a row's even channels and then its odd ones.
INLINE i64 channel_at(i64 place, const int half) {
  return half ? place / PANEL * PANEL + place % LANES * 2 + place % PANEL / LANES : place;
}

// Near zero it takes the series, since the other form would lose its digits there.
INLINE floats hyperbolic_tangent(floats x) {
  const floats square = x * x;
  floats series = splat(62.0f / 2835);
  series = series * square - 17.0f / 315;
  series = series * square + 2.0f / 15;
  series = series * square - 1.0f / 3;
  const floats far = 1.0f - 2.0f / (exponential(2.0f * x) + 1.0f);
  return choose(square < 0.1f, x + x * square * series, far);
}

// Turns the scores of the first `seen` keys into weights, and the rest of `padded` into zeros.
// Returns the factor that makes them add up to one.
static __attribute__((noinline)) float soften(const Head* h, i64 token, i64 member, float* scores,
                                              i64 seen, i64 padded) {
  const AttentionMetadata* metadata = h->metadata;
  if (h->soft_cap)
    for (i64 key = 0; key < seen; key += LANES)
      store(scores + key, h->soft_cap * hyperbolic_tangent(load(scores + key) / h->soft_cap));
  i64 in_line = seen;  // A window does not count the drafts of other branches.
  for (i64 back = 0; back < MIN(metadata->tree_columns, seen); back++)
    if (!metadata->tree_mask[token * metadata->tree_columns + back])
      scores[seen - 1 - back] = -INFINITY, in_line--;
  if (metadata->window)
    for (i64 key = metadata->sinks; key < in_line - metadata->window; key++) scores[key] = -INFINITY;
  const i64 whole = DIVIDE_UP(seen, LANES) * LANES;
  for (i64 key = seen; key < whole; key++) scores[key] = -INFINITY;
  floats tops = splat(-INFINITY), totals = {0};
  for (i64 key = 0; key < whole; key += LANES)
    tops = choose(load(scores + key) > tops, load(scores + key), tops);
  const float sink = h->sink_logits ? h->sink_logits[member] : -INFINITY;
  float top = sink;
  for (int lane = 0; lane < LANES; lane++) top = MAX(top, tops[lane]);
  for (i64 key = 0; key < whole; key += LANES) {
    const floats weights = exponential(load(scores + key) - top);
    store(scores + key, weights);
    totals += weights;
  }
  for (i64 key = whole; key < padded; key++) scores[key] = 0;
  return 1 / (sum_lanes(totals) + (h->sink_logits ? expf(sink - top) : 0));
}

INLINE void weigh_values(const Head* h, const int half, const int span, i64 first,
                         const float* weights, i64 seen, float factor, float* out) {
  floats sums[2 * VALUE_SPAN] = {{0}};
  for (i64 key = 0; key < seen; key++) {
    const char* row = h->values + h->slots[key] * h->size * (half ? 2 : 4);
#pragma GCC unroll 4
    for (int nth = 0; nth < span; nth++) {
      floats left, right;
      load_pair(row, first + nth, half, &left, &right);
      sums[2 * nth] += weights[key] * left;
      sums[2 * nth + 1] += weights[key] * right;
    }
  }
  float flat[2 * VALUE_SPAN * LANES];
#pragma GCC unroll 8
  for (int part = 0; part < 2 * span; part++) store(flat + part * LANES, sums[part] * factor);
  for (i64 at = 0; at < span * PANEL; at++) out[first * PANEL + channel_at(at, half)] = flat[at];
}

INLINE floats load_channels(const char* row, i64 at, const int half) {
  typedef bf16 halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  if (!half) return load((const float*)row + at);
  return (floats)(__builtin_convertvector(*(const halves*)((const bf16*)row + at), words) << 16);
}

// The keys from `first` on, scaled, as a panel of [channel][key]. The last that is `seen` repeats.
static __attribute__((noinline)) void pack_keys(const Head* h, i64 first, i64 seen, float* panel) {
  const int half = h->metadata->half;
  const i64 size = h->size, row_bytes = size * (half ? 2 : 4);
  const float scale = h->scale;
  for (const i64 end = first + PANEL; first < end; first += LANES, panel += LANES) {
    const char* rows[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      const i64 own = h->slots[MIN(first + lane, seen - 1)] * row_bytes;
      const i64 later = h->slots[MIN(first + lane + PANEL, seen - 1)] * row_bytes;
      rows[lane] = h->keys + own;
      for (i64 line = 0; line < row_bytes; line += 64) {
        __builtin_prefetch(h->keys + later + line, 0, 2);
        __builtin_prefetch(h->values + own + line, 0, 2);
      }
    }
    i64 at = 0;
    for (; at + LANES <= size; at += LANES) {
      floats block[LANES];
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; lane++) block[lane] = load_channels(rows[lane], at, half);
      transpose(block);
#pragma GCC unroll 16
      for (int lane = 0; lane < LANES; lane++) store(panel + (at + lane) * PANEL, block[lane] * scale);
    }
    for (; at < size; at++)
      for (int lane = 0; lane < LANES; lane++)
        panel[at * PANEL + lane] = element(rows[lane], at, half) * scale;
  }
}

static void pack_values(const Head* h, i64 seen, i64 padded, float* panels) {
  const int half = h->metadata->half;
  const i64 size = h->size;
  for (i64 key = 0; key < seen; key++) {
    const char* row = h->values + h->slots[key] * size * (half ? 2 : 4);
    for (i64 at = 0; at < DIVIDE_UP(size, PANEL) * PANEL; at += LANES) {
      floats part = {0};
      if (at + LANES <= size) part = load_channels(row, at, half);
      else for (i64 lane = 0; at + lane < size; lane++) part[lane] = element(row, at + lane, half);
      store(panels + (at / PANEL * padded + key) * PANEL + at % PANEL, part);
    }
  }
}

// Of a few queries, `stride` apart, with one panel of keys. A query's scores are `padded` apart.
INLINE void score_panel(const Head* h, const float* queries, i64 stride, i64 rows,
                        const float* keys, float* scores, i64 padded) {
  Tile sums;
  multiply_tile(sums, rows, FLOAT32, queries, stride, keys, h->size, (Prefetch){(const char*)keys});
  for (i64 row = 0; row < rows; row++) memcpy(scores + row * padded, sums[row], sizeof sums[row]);
}

INLINE void weigh_all_values(const Head* h, const int half, const float* weights, i64 seen,
                             float factor, float* out) {
  i64 nth = 0;
  for (; nth + VALUE_SPAN <= h->size / PANEL; nth += VALUE_SPAN)
    weigh_values(h, half, VALUE_SPAN, nth, weights, seen, factor, out);
  for (; nth + 2 <= h->size / PANEL; nth += 2) weigh_values(h, half, 2, nth, weights, seen, factor, out);
  if (nth < h->size / PANEL) weigh_values(h, half, 1, nth, weights, seen, factor, out);
}

// Too few queries to repay packing the values, which are read where they lie. The last query sees
// `seen` keys.
static void attend_few(const Head* h, i64 count, i64 seen, float* scratch) {
  const i64 size = h->size, group = h->group, padded = DIVIDE_UP(seen, PANEL) * PANEL;
  float *keys = scratch, *scores = scratch + PANEL * size;
  for (i64 key = 0; key < seen; key += PANEL) {
    pack_keys(h, key, seen, keys);
    for (i64 query = 0; query < count; query++)
      for (i64 member = 0; member < group; member += TILE_ROWS)
        score_panel(h, h->queries + query * h->query_stride + member * size, size,
                    MIN(TILE_ROWS, group - member), keys,
                    scores + (query * group + member) * padded + key, padded);
  }
  for (i64 query = 0; query < count; query++)
    for (i64 member = 0; member < group; member++, scores += padded) {
      const i64 reach = seen - h->metadata->causal * (count - 1 - query);
      const float factor = soften(h, h->token + query, member, scores, reach, reach);
      float* out = h->out + query * h->out_stride + member * size;
      if (h->metadata->half) weigh_all_values(h, 1, scores, reach, factor, out);
      else weigh_all_values(h, 0, scores, reach, factor, out);
    }
}

// Several queries, of which the last sees `seen` keys. They repay packing those into panels.
static void attend_many(const Head* h, i64 count, i64 seen, float* scratch) {
  const i64 size = h->size, padded = DIVIDE_UP(seen, PANEL) * PANEL, causal = h->metadata->causal;
  float *keys = scratch, *values = keys + padded * size, *scores = values + padded * (size + PANEL);
  for (i64 key = 0; key < seen; key += PANEL) pack_keys(h, key, seen, keys + key * size);
  pack_values(h, seen, padded, values);
  const Prefetch nothing = {(const char*)scores, 0};
  for (i64 first = 0; first < count; first += TILE_ROWS)
    for (i64 member = 0; member < h->group; member++) {
      const i64 rows = MIN(TILE_ROWS, count - first);
      const i64 reach = seen - causal * (count - first - rows);
      const float* queries = h->queries + first * h->query_stride + member * size;
      float factors[TILE_ROWS];
      Tile sums;
      for (i64 key = 0; key < reach; key += PANEL)
        score_panel(h, queries, h->query_stride, rows, keys + key * size, scores + key, padded);
      for (i64 row = 0; row < rows; row++)
        factors[row] = soften(h, h->token + first + row, member, scores + row * padded,
                              reach - causal * (rows - 1 - row), reach);
      for (i64 at = 0; at < size; at += PANEL) {
        multiply_tile(sums, rows, 0, scores, padded, values + at * padded, reach, nothing);
        for (i64 row = 0; row < rows; row++) {
          float* to = h->out + (first + row) * h->out_stride + member * size + at;
          write_columns(to, sums[row][0] * factors[row], size - at, 0);
          write_columns(to + LANES, sums[row][1] * factors[row], size - at - LANES, 0);
        }
      }
    }
}

INLINE void keep(char* pool, i64 slot, const float* row, i64 size, int half) {
  if (half)
    for (i64 at = 0; at < size; at++) ((bf16*)pool)[slot * size + at] = narrow(row[at]);
  else
    memcpy((float*)pool + slot * size, row, size * sizeof *row);
}

// One layer's attention in a step. Strides are between tokens, in floats.
typedef struct {
  const AttentionMetadata* metadata;
  char *keys, *values;
  const float* queries;
  i64 query_stride;
  float* out;
  i64 heads, kv_heads, size;
  float scale, soft_cap;
  const float* sink_logits;
  char* scratch;  // Of `attention_scratch_bytes` for each thread.
} Attention;

INLINE i64 attention_scratch_bytes(const AttentionMetadata* m, i64 group, i64 size) {
  const i64 count = (m->widest + PANEL) * (2 * size + PANEL + TILE_ROWS + QUERIES_IN_PLACE * group);
  return DIVIDE_UP(count, 16) * 64;
}

static void keep_token(const Attention* a, i64 token, const float* keys, const float* values) {
  const AttentionMetadata* m = a->metadata;
  for (i64 head = 0; head < a->kv_heads; head++) {
    const i64 slot = head * m->pool_slots + m->slot_mapping[token];
    keep(a->keys, slot, keys + head * a->size, a->size, m->half);
    keep(a->values, slot, values + head * a->size, a->size, m->half);
  }
}

// Every thread of a team calls this, once the step's keys and values are kept.
static void attend_all(Member* me, const Attention* a) {
  const AttentionMetadata* m = a->metadata;
  const i64 size = a->size, kv_heads = a->kv_heads, group = a->heads / kv_heads;
  const i64 head_bytes = m->pool_slots * size * (m->half ? 2 : 4);
  float* scratch = (float*)(a->scratch + me->index * attention_scratch_bytes(m, group, size));
  i64 most_parts = 0;
  for (i64 sequence = 0; sequence < m->sequences; sequence++) {
    const i64 count = m->query_starts[sequence + 1] - m->query_starts[sequence];
    most_parts = MAX(most_parts, DIVIDE_UP(count, QUERIES_PER_TASK));
  }
  const i64 tasks = most_parts * m->sequences * kv_heads;
  EACH_TASK(nth, me, tasks) {
    const i64 task = tasks - 1 - nth;  // The longest are the last, so they are dealt first.
    const i64 head = task % kv_heads, sequence = task / kv_heads % m->sequences;
    const i64 end = m->query_starts[sequence + 1];
    const i64 first = m->query_starts[sequence] + task / kv_heads / m->sequences * QUERIES_PER_TASK;
    const i64 count = MIN(QUERIES_PER_TASK, end - first);
    const i64 seen = m->key_counts[sequence] - m->causal * (end - first - count);
    if (count <= 0) continue;
    const Head h = {m, a->keys + head * head_bytes, a->values + head * head_bytes,
                    m->slots + sequence * m->widest,
                    a->queries + first * a->query_stride + head * group * size,
                    a->out + (first * a->heads + head * group) * size,
                    a->query_stride, a->heads * size, group, size, a->scale, a->soft_cap,
                    a->sink_logits ? a->sink_logits + head * group : NULL, first};
    if (!seen)
      for (i64 row = 0; row < count; row++)
        memset(h.out + row * h.out_stride, 0, group * size * sizeof(float));
    else if (count <= QUERIES_IN_PLACE && size % PANEL == 0)
      attend_few(&h, count, seen, scratch);
    else
      attend_many(&h, count, seen, scratch);
  }
}

// Stores `new_count` keys and values, then attends. Returns 0 if there was no memory to work in.
int attend(const AttentionMetadata* m, char* keys, char* values, const float* queries,
           i64 query_stride, const float* new_keys, i64 key_stride, const float* new_values,
           i64 value_stride, i64 new_count, float* out, i64 heads, i64 kv_heads, i64 size,
           double scale, double soft_cap, const float* sink_logits, i64 threads) {
  char* scratch = aligned_alloc(64, threads * attention_scratch_bytes(m, heads / kv_heads, size));
  if (!scratch) return 0;
  const Attention a = {m,        keys, values, queries,  query_stride, out,    heads,
                       kv_heads, size, scale,  soft_cap, sink_logits,  scratch};
  IN_TEAM(me, threads, {
    EACH_IN_RUNS(token, me, new_count, RUN_ROWS)
      keep_token(&a, token, new_keys + token * key_stride, new_values + token * value_stride);
    attend_all(me, &a);
  });
  free(scratch);
  return 1;
}
