// A Llama layer but for its attention, in two calls: the part before it and the part after.

#pragma once

#include "linear.h"

typedef struct {
  Weights qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;  // Over each head, or null.
  i64 heads, kv_heads, head_size;
  double epsilon;
} Layer;

INLINE void normalize(float* out, const float* x, const float* weight, i64 width, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (i64 at = 0; at < width; at++) squares += x[at] * x[at];
  const float factor = 1 / sqrtf(squares / width + epsilon);
#pragma omp simd
  for (i64 at = 0; at < width; at++) out[at] = weight[at] * (x[at] * factor);
}

static void normalize_rows(const Layer* layer, float* out, const float* x, const float* weight,
                           i64 rows) {
  const i64 width = layer->qkv.inputs;
#pragma omp for schedule(static)
  for (i64 row = 0; row < rows; row++)
    normalize(out + row * width, x + row * width, weight, width, layer->epsilon);
}

INLINE void rotate(float* head, const float* cosines, const float* sines, i64 half) {
#pragma omp simd
  for (i64 at = 0; at < half; at++) {
    const float first = head[at], second = head[at + half];
    head[at] = first * cosines[at] - second * sines[at];
    head[at + half] = second * cosines[at + half] + first * sines[at + half];
  }
}

// Each row of `qkv` gets a token's queries, keys and values. `normed` is scratch.
void llama_project(const Layer* layer, const float* x, i64 rows, const float* cosines,
                   const float* sines, float* normed, float* qkv, i64 threads) {
  const i64 size = layer->head_size;
#pragma omp parallel num_threads(threads)
  {
    normalize_rows(layer, normed, x, layer->attention_norm, rows);
    multiply(&layer->qkv, normed, rows, qkv, SET);
#pragma omp for schedule(static) nowait
    for (i64 row = 0; row < rows; row++)
      for (i64 index = 0; index < layer->heads + layer->kv_heads; index++) {
        float* head = qkv + row * layer->qkv.outputs + index * size;
        const float* norm = index < layer->heads ? layer->query_norm : layer->key_norm;
        if (norm) normalize(head, head, norm, size, layer->epsilon);
        rotate(head, cosines + row * size, sines + row * size, size / 2);
      }
  }
}

// Adds the attention's projection and then the MLP to `x`. `normed` and `gated` are scratch.
void llama_finish(const Layer* layer, float* x, i64 rows, const float* attended, float* normed,
                  float* gated, i64 threads) {
#pragma omp parallel num_threads(threads)
  {
    multiply(&layer->out, attended, rows, x, ADD);
    normalize_rows(layer, normed, x, layer->mlp_norm, rows);
    multiply(&layer->gate_up, normed, rows, gated, GATE);
    multiply(&layer->down, gated, rows, x, ADD);
  }
}

// The MLP alone, into `out`, for a rank that holds part of it. `normed` and `gated` are scratch.
void llama_mlp(const Layer* layer, const float* x, i64 rows, float* out, float* normed,
               float* gated, i64 threads) {
#pragma omp parallel num_threads(threads)
  {
    normalize_rows(layer, normed, x, layer->mlp_norm, rows);
    multiply(&layer->gate_up, normed, rows, gated, GATE);
    multiply(&layer->down, gated, rows, out, SET);
  }
}
