// Llama's layers: all of them in one call, or one in parts, for a caller that steps in between.

#pragma once

#include "attention.h"
#include "low_rank.h"
#include "packing.h"

// A layer's targets for adapters, in the order in which they are numbered.
typedef enum { QUERY, KEY, VALUE, OUT, GATE_HALF, UP_HALF, DOWN, PROJECTIONS } Projection;

typedef struct {
  Weights qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;  // Over each head, or null.
  i64 heads, kv_heads, head_size;
  double epsilon;
  i64 index;
} Layer;

// What the layers of a step use in turn.
typedef struct {
  float *cosines, *sines;  // [rows][head size]
  float *qkv, *gated;
  char* scratch;  // Of `llama_scratch_bytes`.
  i64 threads;
  const Adapters* adapters;  // Or null.
} Activations;

INLINE void rotate(float* head, const float* cosines, const float* sines, i64 half) {
#pragma omp simd
  for (i64 at = 0; at < half; at++) {
    const float first = head[at], second = head[at + half];
    head[at] = first * cosines[at] - second * sines[at];
    head[at + half] = second * cosines[at + half] + first * sines[at + half];
  }
}

INLINE Columns columns_of(const Layer* layer, Projection target, i64 outputs, i64 first, i64 step) {
  return (Columns){layer->index * PROJECTIONS + target, outputs, first, step};
}

// Every thread of a team calls the next five.

static void multiply_adapted(Member* me, const Weights* w, const Activations* a, Input in,
                             float* out, Epilogue epilogue, const Columns* parts, i64 count) {
  multiply(me, w, in, out, epilogue, a->scratch);
  adapt(me, a->adapters, in, w->inputs, out, w->outputs, parts, count);
}

// Each row of `qkv` gets a token's queries, keys and values. So does the cache, if one is given.
static void project(Member* me, const Layer* layer, const Activations* a, const float* x, i64 rows,
                    const Attention* cache) {
  const i64 size = layer->head_size;
  const Input normed = {x, layer->attention_norm, layer->epsilon, rows};
  const i64 query_width = layer->heads * size, key_width = layer->kv_heads * size;
  const Columns parts[] = {columns_of(layer, QUERY, query_width, 0, LANES),
                           columns_of(layer, KEY, key_width, query_width, LANES),
                           columns_of(layer, VALUE, key_width, query_width + key_width, LANES)};
  multiply_adapted(me, &layer->qkv, a, normed, a->qkv, SET, parts, 3);
  EACH_IN_RUNS(row, me, rows, RUN_ROWS) {
    float* queries = a->qkv + row * layer->qkv.outputs;
    for (i64 index = 0; index < layer->heads + layer->kv_heads; index++) {
      float* head = queries + index * size;
      const float* norm = index < layer->heads ? layer->query_norm : layer->key_norm;
      if (norm) normalize(head, head, norm, size, layer->epsilon);
      rotate(head, a->cosines + row * size, a->sines + row * size, size / 2);
    }
    const float* keys = queries + layer->heads * size;
    if (cache) keep_token(cache, row, keys, keys + layer->kv_heads * size);
  }
}

// Adapters add to the gate before its activation, which so cannot be the product's epilogue.
static void gate(Member* me, const Layer* layer, const Activations* a, Input normed) {
  Weights both = layer->gate_up;
  const i64 inner = both.outputs;
  const Columns parts[] = {columns_of(layer, GATE_HALF, inner, 0, PANEL),
                           columns_of(layer, UP_HALF, inner, LANES, PANEL)};
  if (!changes(a->adapters, parts, 2)) {
    multiply(me, &both, normed, a->gated, GATE, a->scratch);
    return;
  }
  both.outputs = DIVIDE_UP(inner, LANES) * PANEL;
  multiply_adapted(me, &both, a, normed, a->adapters->halves, SET, parts, 2);
  EACH_IN_RUNS(row, me, normed.rows, RUN_ROWS)
    for (i64 column = 0; column < inner; column += LANES) {
      const float* from = a->adapters->halves + row * both.outputs + 2 * column;
      const floats left = load(from), gated = left / (1.0f + exponential(-left)) * load(from + LANES);
      write_columns(a->gated + row * inner + column, gated, inner - column, 0);
    }
}

static void mlp(Member* me, const Layer* layer, const Activations* a, const float* x, i64 rows,
                float* out, Epilogue epilogue) {
  const Columns all = columns_of(layer, DOWN, layer->down.outputs, 0, LANES);
  gate(me, layer, a, (Input){x, layer->mlp_norm, layer->epsilon, rows});
  multiply_adapted(me, &layer->down, a, (Input){.x = a->gated, .rows = rows}, out, epilogue, &all, 1);
}

// Adds the attention's projection and then the MLP to `x`.
static void finish(Member* me, const Layer* layer, const Activations* a, float* x, i64 rows,
                   const float* attended) {
  const Columns all = columns_of(layer, OUT, layer->out.outputs, 0, LANES);
  multiply_adapted(me, &layer->out, a, (Input){.x = attended, .rows = rows}, x, ADD, &all, 1);
  mlp(me, layer, a, x, rows, x, ADD);
}

INLINE i64 deepest(const Layer* layer) {
  return MAX(MAX(layer->qkv.inputs, layer->out.inputs), layer->down.inputs);
}

void llama_scratch_bytes(const Layer* layer, i64 rows, i64 threads, i64* bytes) {
  *bytes = scratch_bytes_for(deepest(layer), rows, threads);
}

void llama_project(const Layer* layer, const Activations* a, const float* x, i64 rows) {
  IN_TEAM(me, a->threads, project(me, layer, a, x, rows, NULL));
}

void llama_finish(const Layer* layer, const Activations* a, float* x, i64 rows,
                  const float* attended) {
  IN_TEAM(me, a->threads, finish(me, layer, a, x, rows, attended));
}

// The MLP alone, for a rank that holds part of it.
void llama_mlp(const Layer* layer, const Activations* a, const float* x, i64 rows, float* out) {
  IN_TEAM(me, a->threads, mlp(me, layer, a, x, rows, out, SET));
}

typedef struct {
  const Layer* layer;
  char *keys, *values;
  i64 pool;
  double scale;
  float* tap;  // Gets a copy of the layer's input, or null.
} CachedLayer;

// Its layers have the same sizes.
typedef struct {
  const Weights *embedding, *head;
  const CachedLayer* layers;
  i64 layer_count;
  const float *frequencies, *final_norm;
  double rotary_gain, epsilon;
} Decoder;

static void set_rotation(const Decoder* d, i64 position, i64 half, float* cosines, float* sines) {
  for (i64 at = 0; at < half; at++) {
    const float angle = d->frequencies[at] * (float)position;
    cosines[at] = cosines[at + half] = cosf(angle) * (float)d->rotary_gain;
    sines[at] = sines[at + half] = sinf(angle) * (float)d->rotary_gain;
  }
}

typedef struct {
  const AttentionMetadata* const* pools;
  const i64 *token_ids, *positions;
  i64 rows;
  const i64* wanted;  // The `count` rows that are finished.
  i64 count;
  float *states, *logits;  // For those rows. There may be no logits.
  i64 threads;
  const Adapters *adapters, *wanted_adapters;  // For all rows and for those, or null.
} Step;

// Every thread of a team calls this.
static void decode(Member* me, const Decoder* d, const Step* step, const Activations* a, float* x,
                   Attention attention) {
  const Layer* layer = d->layers[0].layer;
  const i64 width = layer->qkv.inputs, size = layer->head_size, queries = layer->heads * size;
  EACH_IN_RUNS(row, me, step->rows, RUN_ROWS) {
    read_rows(d->embedding, step->token_ids + row, 1, x + row * width);
    set_rotation(d, step->positions[row], size / 2, a->cosines + row * size, a->sines + row * size);
  }
  for (i64 index = 0; index < d->layer_count; index++) {
    const CachedLayer* own = d->layers + index;
    if (index) finish(me, layer, a, x, step->rows, attention.out);
    if (own->tap) EACH_TASK(only, me, 1) memcpy(own->tap, x, step->rows * width * sizeof *x);
    layer = own->layer;
    attention.metadata = step->pools[own->pool], attention.scale = own->scale;
    attention.keys = own->keys, attention.values = own->values;
    project(me, layer, a, x, step->rows, &attention);
    attend_all(me, &attention);
  }
  // Nothing reads the other rows after the last attention.
  float* states = step->states;
  EACH_IN_RUNS(nth, me, step->count, RUN_ROWS) {
    memcpy(states + nth * width, x + step->wanted[nth] * width, width * sizeof *x);
    memcpy(a->qkv + nth * queries, attention.out + step->wanted[nth] * queries, queries * sizeof *x);
  }
  Activations last = *a;
  last.adapters = step->wanted_adapters;
  finish(me, layer, &last, states, step->count, a->qkv);
  EACH_IN_RUNS(nth, me, step->count, RUN_ROWS)
    normalize(states + nth * width, states + nth * width, d->final_norm, width, d->epsilon);
  if (step->logits)
    multiply(me, d->head, (Input){.x = states, .rows = step->count}, step->logits, SET, a->scratch);
}

// From token ids to logits. Returns 0 if there was no memory to work in.
int llama_decode(const Decoder* d, const Step* step) {
  const Layer* layer = d->layers[0].layer;
  const i64 size = layer->head_size, stride = layer->qkv.outputs, threads = step->threads;
  const i64 most = MAX(step->rows, step->count), group = layer->heads / layer->kv_heads;
  const i64 columns[] = {layer->qkv.inputs, size, size, stride, layer->out.inputs, layer->down.inputs};
  i64 starts[7] = {0}, scratch_bytes = scratch_bytes_for(deepest(layer), most, threads);
  for (int nth = 0; nth < 6; nth++)
    starts[nth + 1] = starts[nth] + DIVIDE_UP(most * columns[nth], 16) * 16;
  for (i64 index = 0; index < d->layer_count; index++) {
    const AttentionMetadata* pool = step->pools[d->layers[index].pool];
    scratch_bytes = MAX(scratch_bytes, threads * attention_scratch_bytes(pool, group, size));
  }
  char* memory = malloc(64 + 4 * starts[6] + scratch_bytes);
  if (!memory) return 0;
  float* x = (float*)(memory + (-(uintptr_t)memory & 63));
  const Activations a = {x + starts[1], x + starts[2], x + starts[3], x + starts[5],
                         (char*)(x + starts[6]), threads, step->adapters};
  const Attention attention = {.queries = a.qkv, .query_stride = stride, .out = x + starts[4],
                               .heads = layer->heads, .kv_heads = layer->kv_heads, .size = size,
                               .scratch = a.scratch};
  IN_TEAM(me, threads, decode(me, d, step, &a, x, attention));
  free(memory);
  return 1;
}
