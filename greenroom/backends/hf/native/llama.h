// Llama's layers: all of them in one call, or one in parts, for a caller that steps in between.

#pragma once

#include "attention.h"
#include "packing.h"

typedef struct {
  Weights qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;  // Over each head, or null.
  i64 heads, kv_heads, head_size;
  double epsilon;
} Layer;

// What the layers of a step use in turn.
typedef struct {
  const float *cosines, *sines;  // [rows][head size]
  float *qkv, *gated;
  char* scratch;  // Of `llama_scratch_bytes`.
  i64 threads;
} Activations;

INLINE void rotate(float* head, const float* cosines, const float* sines, i64 half) {
#pragma omp simd
  for (i64 at = 0; at < half; at++) {
    const float first = head[at], second = head[at + half];
    head[at] = first * cosines[at] - second * sines[at];
    head[at + half] = second * cosines[at + half] + first * sines[at + half];
  }
}

// Every thread of a team calls the next three.

// Each row of `qkv` gets a token's queries, keys and values. It does not end with a barrier.
static void project(const Layer* layer, const Activations* a, const float* x, i64 rows) {
  const i64 size = layer->head_size;
  const Input normed = {x, layer->attention_norm, layer->epsilon, rows};
  multiply(&layer->qkv, normed, a->qkv, SET, a->scratch);
#pragma omp for schedule(static) nowait
  for (i64 row = 0; row < rows; row++)
    for (i64 index = 0; index < layer->heads + layer->kv_heads; index++) {
      float* head = a->qkv + row * layer->qkv.outputs + index * size;
      const float* norm = index < layer->heads ? layer->query_norm : layer->key_norm;
      if (norm) normalize(head, head, norm, size, layer->epsilon);
      rotate(head, a->cosines + row * size, a->sines + row * size, size / 2);
    }
}

static void mlp(const Layer* layer, const Activations* a, const float* x, i64 rows, float* out,
                Epilogue epilogue) {
  const Input normed = {x, layer->mlp_norm, layer->epsilon, rows};
  multiply(&layer->gate_up, normed, a->gated, GATE, a->scratch);
  multiply(&layer->down, (Input){.x = a->gated, .rows = rows}, out, epilogue, a->scratch);
}

// Adds the attention's projection and then the MLP to `x`.
static void finish(const Layer* layer, const Activations* a, float* x, i64 rows,
                   const float* attended) {
  multiply(&layer->out, (Input){.x = attended, .rows = rows}, x, ADD, a->scratch);
  mlp(layer, a, x, rows, x, ADD);
}

INLINE i64 deepest(const Layer* layer) {
  return MAX(MAX(layer->qkv.inputs, layer->out.inputs), layer->down.inputs);
}

void llama_scratch_bytes(const Layer* layer, i64 rows, i64 threads, i64* bytes) {
  *bytes = scratch_bytes_for(deepest(layer), rows, threads);
}

void llama_project(const Layer* layer, const Activations* a, const float* x, i64 rows) {
#pragma omp parallel num_threads(a->threads)
  project(layer, a, x, rows);
}

void llama_finish(const Layer* layer, const Activations* a, float* x, i64 rows,
                  const float* attended) {
#pragma omp parallel num_threads(a->threads)
  finish(layer, a, x, rows, attended);
}

// The MLP alone, for a rank that holds part of it.
void llama_mlp(const Layer* layer, const Activations* a, const float* x, i64 rows, float* out) {
#pragma omp parallel num_threads(a->threads)
  mlp(layer, a, x, rows, out, SET);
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
  const Weights* embedding;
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

// From token ids to the last hidden states of the rows that are `wanted`.
// Returns 0 if there was no memory to work in.
int llama_decode(const Decoder* d, const AttentionMetadata* const* pools, const i64* token_ids,
                 const i64* positions, i64 rows, const i64* wanted, i64 count, float* out,
                 i64 threads) {
  const Layer* layer = d->layers[0].layer;
  const i64 width = layer->qkv.inputs, size = layer->head_size, stride = layer->qkv.outputs;
  const i64 queries = layer->heads * size, keys = layer->kv_heads * size, most = MAX(rows, count);
  const i64 columns[] = {width, size, size, stride, queries, layer->down.inputs};
  i64 starts[7] = {0};
  for (int nth = 0; nth < 6; nth++)
    starts[nth + 1] = starts[nth] + DIVIDE_UP(most * columns[nth], 16) * 16;
  char* memory = malloc(64 + 4 * starts[6] + scratch_bytes_for(deepest(layer), most, threads));
  if (!memory) return 0;
  float* x = (float*)(memory + (-(uintptr_t)memory & 63));
  float *cosines = x + starts[1], *sines = x + starts[2], *attended = x + starts[4];
  const Activations a = {cosines, sines, x + starts[3], x + starts[5], (char*)(x + starts[6])};
  int done = 1;
  for (i64 index = 0; done && index < d->layer_count; index++) {
    const CachedLayer* own = d->layers + index;
#pragma omp parallel num_threads(threads)
    {
      if (index) {
        finish(own[-1].layer, &a, x, rows, attended);
      } else {
#pragma omp for schedule(static)
        for (i64 row = 0; row < rows; row++) {
          read_rows(d->embedding, token_ids + row, 1, x + row * width);
          set_rotation(d, positions[row], size / 2, cosines + row * size, sines + row * size);
        }
      }
      project(own->layer, &a, x, rows);
    }
    if (own->tap) memcpy(own->tap, x, rows * width * sizeof *x);
    done = attend(pools[own->pool], own->keys, own->values, a.qkv, stride, a.qkv + queries, stride,
                  a.qkv + queries + keys, stride, rows, attended, layer->heads, layer->kv_heads,
                  size, own->scale, 0, NULL, threads);
  }
  if (done) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
      for (i64 nth = 0; nth < count; nth++) {
        memcpy(out + nth * width, x + wanted[nth] * width, width * sizeof *x);
        memcpy(a.qkv + nth * queries, attended + wanted[nth] * queries, queries * sizeof *x);
      }
      finish(d->layers[d->layer_count - 1].layer, &a, out, count, a.qkv);
#pragma omp for schedule(static) nowait
      for (i64 nth = 0; nth < count; nth++)
        normalize(out + nth * width, out + nth * width, d->final_norm, width, d->epsilon);
    }
  }
  free(memory);
  return done;
}
