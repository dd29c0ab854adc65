// A whole BERT encoder over packed tokens: `encode` runs a batch, and `pool` reads its result.
//
// Attention needs all of a text, but the rest of a layer sees each token alone. So from one
// attention to the next, a block of rows goes through every product while it is in the cache.

#include "self_attention.h"
#include "team.h"

enum { BLOCK_ROWS = 144 };

// Widths are padded with zeros to pairs of panels, and each head to whole panels.
typedef struct {
  const float *words, *positions, *types;  // Plain tables of `width` columns. No `types` is null.
  const float* norms;                      // A weight and a bias for each LayerNorm, in order.
  const Matrix* matrices;  // For each layer: queries, keys and values; output; ups; downs.
  const Activation* activation;
  const float* bias;  // For each head, by distance from -longest to longest + PANEL. Or null.
  i64 longest, layers, hidden, width, heads, head_width;
  i64 parts;       // The feed-forward layer is cut into these, each quantised on its own.
  i64 padding_id;  // Positions start after it, and skip it. Or -1.
  double epsilon;
} Network;

typedef struct {
  const int32_t *ids, *types;
  const i64* starts;  // Of each text, and then the end.
  i64 texts;
  i64 first_only;  // Only each text's first token is wanted. It ends in the row of that number.
  i64 threads;     // To share among the batches that are running,
  const volatile i64* running;  // which are this many.
  i64 most_threads;             // For this batch.
  float* memory;
} Batch;

typedef struct {
  Rows x, qkv, attended;  // For the whole batch.
  Rows narrow, wide;      // For one block: integers, or for `wide` floats too.
  Rows activated;         // For one block, one part and each thread.
  float* scratch;         // For each thread's attention.
  int32_t* positions;
  i64 scratch_size, size;
} Buffers;

static float* take(Buffers* buffers, float* memory, i64 size) {
  buffers->size += DIVIDE_UP(size, 16) * 16;
  return (float*)((uintptr_t)memory + 4 * (buffers->size - DIVIDE_UP(size, 16) * 16));
}

// An odd number of rows, or a row's panels would all fall in the same few sets of the cache.
static Rows take_rows(Buffers* buffers, float* memory, i64 rows, i64 width) {
  return (Rows){take(buffers, memory, (rows | 1) * width), (rows | 1) * PANEL, 0};
}

static Buffers lay_out(const Network* net, const Batch* batch) {
  const i64 tokens = batch->starts[batch->texts], block = MIN(tokens, BLOCK_ROWS);
  const i64 inner = net->heads * net->head_width, part = net->matrices[2].outputs;
  const i64 packing = net->matrices->units ? 2 : 1;
  float* memory = batch->memory;
  Buffers b = {.scratch_size = (net->head_width + MIN(tokens, net->longest)) * PANEL};
  b.x = take_rows(&b, memory, tokens, net->width);
  b.qkv = take_rows(&b, memory, tokens, 3 * inner);
  b.attended = take_rows(&b, memory, tokens, inner);
  b.wide = take_rows(&b, memory, block, net->parts * part / packing);
  b.scratch = take(&b, memory, batch->most_threads * b.scratch_size);
  b.positions = (int32_t*)take(&b, memory, tokens);
  if (packing == 2) {
    b.narrow = take_rows(&b, memory, block, MAX(net->width, inner) / 2);
    b.activated = take_rows(&b, memory, block, batch->most_threads * part);
    b.narrow.scales = (Scale*)take(&b, memory, 2 * BLOCK_ROWS);
    b.wide.scales = (Scale*)take(&b, memory, 2 * net->parts * BLOCK_ROWS);
  }
  return b;
}

INLINE Rows from_panel(Rows rows, i64 panel) { return (Rows){at(rows, panel, 0), rows.stride, 0}; }

INLINE float* column_at(Rows x, i64 row, i64 column) {
  return at(x, column / PANEL, row) + column % PANEL;
}

static void embed(const Network* net, i64 id, i64 type, i64 position, Rows x, i64 row) {
  for (i64 column = 0; column < net->width; column += LANES) {
    floats sum = load(net->words + id * net->width + column);
    if (net->types) sum += load(net->types + type * net->width + column);
    store(column_at(x, row, column), sum + load(net->positions + position * net->width + column));
  }
}

static void layer_norm(const Network* net, i64 which, Rows x, i64 row) {
  const i64 panels = net->width / PANEL;
  const float *weight = net->norms + 2 * which * net->width, *bias = weight + net->width;
  floats left = {0}, right = {0};
  for (i64 panel = 0; panel < panels; panel++)
    left += load(at(x, panel, row)), right += load(at(x, panel, row) + LANES);
  const float mean = sum_lanes(left + right) / net->hidden;
  left = right = splat(0);
  for (i64 panel = 0; panel < panels; panel++) {
    const floats a = load(at(x, panel, row)) - mean, b = load(at(x, panel, row) + LANES) - mean;
    left += a * a, right += b * b;
  }
  const float squares = sum_lanes(left + right) - (net->width - net->hidden) * mean * mean;
  const float factor = 1 / sqrtf(fabsf(squares) / net->hidden + (float)net->epsilon);
  for (i64 panel = 0; panel < panels; panel++)
    for (int lane = 0; lane < PANEL; lane += LANES, weight += LANES, bias += LANES) {
      float* own = at(x, panel, row) + lane;
      store(own, (load(own) - mean) * factor * load(weight) + load(bias));
    }
}

// Normalise a block of `x`, and give it in the form that the next product reads.
static Rows normalize(const Network* net, const Buffers* b, Member* me, i64 which, Rows x, i64 rows) {
  EACH_SHARE(from, to, me, rows)
    for (i64 row = from; row < to; row++) {
      layer_norm(net, which, x, row);
      if (b->narrow.scales) quantize(x, row, net->width / PANEL, b->narrow);
    }
  return b->narrow.scales ? b->narrow : x;
}

static Rows wide_part(const Buffers* b, i64 part, i64 panels) {
  if (!b->wide.scales) return from_panel(b->wide, part * panels);
  return (Rows){at(b->wide, part * panels / 2, 0), b->wide.stride, b->wide.scales + part * BLOCK_ROWS};
}

// For one block, all of a layer that follows its attention, but for the last LayerNorm.
static void finish_layer(const Network* net, const Buffers* b, Member* me, i64 layer, i64 first, i64 rows) {
  const Matrix *output = net->matrices + layer * (2 + 2 * net->parts) + 1, *up = output + 1;
  const Matrix* down = up + net->parts;
  const i64 panels = net->width / PANEL, part_panels = up->outputs / PANEL;
  Rows x = from_row(b->x, first), input = from_row(b->attended, first);
  if (output->units) {
    EACH_SHARE(from, to, me, rows)
      for (i64 row = from; row < to; row++) quantize(input, row, output->inputs / PANEL, b->narrow);
    input = b->narrow;
  }
  EACH_SHARE(from, to, me, panels) multiply(output, from, to, input, rows, x, ADD, 0);
  input = normalize(net, b, me, 2 * layer + 1, x, rows);
  EACH_TASK(part, me, net->parts) {
    const Rows wide = wide_part(b, part, part_panels);
    const Rows activated = wide.scales ? from_panel(b->activated, me->index * part_panels) : wide;
    multiply(up + part, 0, part_panels, input, rows, activated, ACTIVATE, net->activation);
    for (i64 row = 0; wide.scales && row < rows; row++) quantize(activated, row, part_panels, wide);
  }
  EACH_SHARE(from, to, me, panels)
    for (i64 part = 0; part < net->parts; part++)
      multiply(down + part, from, to, wide_part(b, part, part_panels), rows, x, ADD, 0);
}

static void attend_all(const Network* net, const Batch* batch, const Buffers* b, Member* me, int first_only) {
  const i64 panels = net->head_width / PANEL, inner = net->heads * panels;
  EACH_TASK(head, me, net->heads)
    for (i64 text = 0; text < batch->texts; text++) {
      const i64 start = batch->starts[text], length = batch->starts[text + 1] - start;
      const Rows own = from_row(from_panel(b->qkv, head * panels), start);
      const Rows out = from_row(from_panel(b->attended, head * panels), first_only ? text : start);
      const float* bias = net->bias ? net->bias + head * (2 * net->longest + PANEL) + net->longest : 0;
      attend(own, from_panel(own, inner), from_panel(own, 2 * inner), panels, first_only ? 1 : length,
             length, bias, out, b->scratch + me->index * b->scratch_size);
    }
  if (first_only)
    EACH_TASK(panel, me, net->width / PANEL)
      for (i64 text = 0; text < batch->texts; text++)
        memmove(at(b->x, panel, text), at(b->x, panel, batch->starts[text]), 4 * PANEL);
}

// From the attention of the layer before, or from the embeddings, up to this layer's attention.
static void advance(const Network* net, const Batch* batch, const Buffers* b, Member* me, i64 layer) {
  const int first_only = batch->first_only && layer == net->layers;
  const i64 tokens = first_only ? batch->texts : batch->starts[batch->texts];
  const Matrix* qkv = net->matrices + layer * (2 + 2 * net->parts);
  if (layer) attend_all(net, batch, b, me, first_only);
  for (i64 block = 0, blocks = DIVIDE_UP(tokens, BLOCK_ROWS); block < blocks; block++) {
    const i64 first = block * tokens / blocks, rows = (block + 1) * tokens / blocks - first;
    if (layer) {
      finish_layer(net, b, me, layer - 1, first, rows);
    } else {
      EACH_SHARE(from, to, me, rows)
        for (i64 row = first + from; row < first + to; row++)
          embed(net, batch->ids[row], batch->types[row], b->positions[row], b->x, row);
    }
    const Rows input = normalize(net, b, me, 2 * layer, from_row(b->x, first), rows);
    if (layer < net->layers)
      EACH_SHARE(from, to, me, qkv->outputs / PANEL)
        multiply(qkv, from, to, input, rows, from_row(b->qkv, first), SET, 0);
  }
}

int panel_width(void) { return PANEL; }

// Elsewhere integers give the same answers, but floats are quicker.
int prefers_integers(void) {
#ifdef X86
  return 1;
#else
  return 0;
#endif
}

int activation_terms(i64 integer) { return integer ? ROUGH_TERMS : EXACT_TERMS; }

// How many floats a batch's `memory` must hold.
void measure(const Network* net, const Batch* batch, i64* size) { *size = lay_out(net, batch).size; }

void encode(const Network* net, const Batch* batch) {
  const Buffers b = lay_out(net, batch);
  for (i64 text = 0; text < batch->texts; text++)
    for (i64 row = batch->starts[text], last = net->padding_id; row < batch->starts[text + 1]; row++)
      b.positions[row] = batch->ids[row] == net->padding_id ? net->padding_id : ++last;
  for (i64 layer = 0; layer <= net->layers; layer++) {
    // Asked anew for each layer, so a batch takes the cores that others leave, and gives them back.
    const i64 running = *batch->running, share = batch->threads / MAX(running, 1);
    Team team = {0};
#pragma omp parallel num_threads(MAX(MIN(share, batch->most_threads), 1))
    {
      Member me = join(&team);
      advance(net, batch, &b, &me, layer);
    }
  }
}

// Each text's sum of its tokens by `weights`, which is [texts][columns], or the maximum of those
// whose weight is not 0. `out` is [texts][width].
void pool(const Network* net, const Batch* batch, const float* weights, i64 columns, i64 maximum, float* out) {
  const Rows x = lay_out(net, batch).x;
  for (i64 text = 0; text < batch->texts; text++, weights += columns, out += net->width) {
    const i64 start = batch->first_only ? text : batch->starts[text];
    const i64 length = batch->first_only ? 1 : batch->starts[text + 1] - start;
    for (i64 column = 0; column < net->width; column += LANES) {
      floats result = splat(maximum ? -INFINITY : 0);
      for (i64 token = 0; token < length; token++) {
        const floats state = load(column_at(x, start + token, column));
        if (!weights[token]) continue;
        if (maximum) result = larger(result, state);
        else result += state * weights[token];
      }
      store(out + column, result);
    }
  }
}
