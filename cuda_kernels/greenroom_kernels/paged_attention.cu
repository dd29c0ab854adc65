// Attention for sequences that have one query each, with keys and values read where they lie.
//
// `attend` gives a block to each split of one sequence's keys, for HEADS query heads that share a
// KV head. `combine` then joins the splits' sums. `store` writes a step's new keys and values.
//
// A cache is [KV heads, slots, CHANNELS]. The compiler is given CHANNELS, HEADS, THREADS, and one
// of FLOAT32, FLOAT16 and BFLOAT16.

typedef long long i64;

constexpr int WIDTH = 8;  // The channels that one thread takes.
constexpr int PARTS = CHANNELS / WIDTH;
// The neighbouring threads of a warp that share a key. Those past PARTS are idle.
constexpr int LANES = PARTS <= 4 ? 4 : PARTS <= 8 ? 8 : PARTS <= 16 ? 16 : 32;
constexpr int TEAMS = THREADS / LANES;
constexpr int KEYS = 4;  // For each team at once, so that many loads are in flight.
constexpr float LOWEST = -1e30f;  // Not infinity, whose difference from itself is no number.
constexpr int PARTIAL = CHANNELS + 2;  // A split's weighted sum, highest score and total weight.

#ifdef FLOAT32
typedef float Element;
__device__ float widen(Element x) { return x; }
__device__ Element narrow(float x) { return x; }
#else
typedef unsigned short Element;
__device__ float widen(Element x) {
#ifdef FLOAT16
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
#else
  return __uint_as_float((unsigned)x << 16);
#endif
}
__device__ Element narrow(float x) {
  Element rounded;
#ifdef FLOAT16
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
#else
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
#endif
  return rounded;
}
#endif

// WIDTH channels, moved 16 bytes at a time.
union Part {
  uint4 words[WIDTH * sizeof(Element) / 16];
  Element channels[WIDTH];
};

__device__ Part load(const Element* from) {
  Part part;
#pragma unroll
  for (int i = 0; i < sizeof(Part) / 16; ++i) part.words[i] = ((const uint4*)from)[i];
  return part;
}

__device__ void save(Element* to, const Part& part) {
#pragma unroll
  for (int i = 0; i < sizeof(Part) / 16; ++i) ((uint4*)to)[i] = part.words[i];
}

// New keys and values are [tokens, KV heads, CHANNELS].
extern "C" __global__ void __launch_bounds__(THREADS)
store(Element* key_cache, Element* value_cache, const Element* __restrict__ keys,
      const Element* __restrict__ values, const i64* __restrict__ slot_mapping, i64 slots,
      int tokens, int kv_heads) {
  const int at = blockIdx.x * THREADS + threadIdx.x;
  const int row = at / PARTS, token = row / kv_heads;
  if (token >= tokens) return;
  const i64 to = (row % kv_heads * slots + slot_mapping[token]) * CHANNELS + at % PARTS * WIDTH;
  save(key_cache + to, load(keys + (i64)at * WIDTH));
  save(value_cache + to, load(values + (i64)at * WIDTH));
}

// Queries are [sequences, heads, CHANNELS], key_slots [sequences, most_keys], and partials
// [sequences, heads, splits, PARTIAL]. A soft_cap of 0 is none.
extern "C" __global__ void __launch_bounds__(THREADS)
attend(float* __restrict__ partials, const Element* __restrict__ queries,
       const Element* __restrict__ key_cache, const Element* __restrict__ value_cache,
       const i64* __restrict__ key_slots, const i64* __restrict__ key_counts, i64 slots,
       int most_keys, int heads, int kv_heads, int splits, float scale, float soft_cap) {
  const int split = blockIdx.x % splits, first_row = blockIdx.x / splits * HEADS;
  const int sequence = first_row / heads, kv_head = first_row % heads / (heads / kv_heads);
  const int team = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const bool idle = lane >= PARTS;
  const int channel = idle ? 0 : lane * WIDTH;
  const int count = key_counts[sequence], share = (count + splits - 1) / splits;
  const int start = split * share, stop = min(start + share, count);
  const i64* own_slots = key_slots + (i64)sequence * most_keys;

  float query[HEADS][WIDTH], sum[HEADS][WIDTH], highest[HEADS], total[HEADS];
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    const Part part = load(queries + (i64)(first_row + h) * CHANNELS + channel);
    highest[h] = LOWEST, total[h] = 0;
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      query[h][c] = idle ? 0 : widen(part.channels[c]) * scale;
      sum[h][c] = 0;
    }
  }

  // Every thread makes the same number of rounds, since a shuffle needs its whole warp.
  for (int round = start; round < stop; round += TEAMS * KEYS) {
    Part keys[KEYS], values[KEYS];
#pragma unroll
    for (int k = 0; k < KEYS; ++k) {
      // Past the end it reads the last key again, and gives it no weight.
      const i64 slot = own_slots[min(round + k * TEAMS + team, stop - 1)];
      const i64 at = (kv_head * slots + slot) * CHANNELS + channel;
      keys[k] = load(key_cache + at), values[k] = load(value_cache + at);
    }
#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      float scores[KEYS], top = highest[h];
#pragma unroll
      for (int k = 0; k < KEYS; ++k) {
        float score = 0;
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) score += query[h][c] * widen(keys[k].channels[c]);
#pragma unroll
        for (int gap = LANES / 2; gap; gap /= 2) score += __shfl_xor_sync(~0u, score, gap);
        if (soft_cap > 0) score = soft_cap * (1 - 2 / (__expf(2 * score / soft_cap) + 1));
        scores[k] = score;
        top = fmaxf(top, score);
      }
      const float fade = __expf(highest[h] - top);
      highest[h] = top, total[h] *= fade;
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) sum[h][c] *= fade;
#pragma unroll
      for (int k = 0; k < KEYS; ++k) {
        const float weight = round + k * TEAMS + team < stop ? __expf(scores[k] - top) : 0;
        total[h] += weight;
#pragma unroll
        for (int c = 0; c < WIDTH; ++c) sum[h][c] += weight * widen(values[k].channels[c]);
      }
    }
  }

  __shared__ float shared[HEADS][TEAMS][PARTIAL];
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    if (lane == 0) shared[h][team][CHANNELS] = highest[h], shared[h][team][CHANNELS + 1] = total[h];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      if (!idle) shared[h][team][channel + c] = sum[h][c];
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < HEADS * PARTIAL; at += THREADS) {
    const int h = at / PARTIAL, c = at % PARTIAL;
    float top = LOWEST, joined = 0;
    for (int t = 0; t < TEAMS; ++t) top = fmaxf(top, shared[h][t][CHANNELS]);
    for (int t = 0; t < TEAMS; ++t) joined += shared[h][t][c] * __expf(shared[h][t][CHANNELS] - top);
    partials[((i64)(first_row + h) * splits + split) * PARTIAL + c] = c == CHANNELS ? top : joined;
  }
}

// One thread for each channel of `out`, which is like the queries. `sink_logits` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
combine(Element* __restrict__ out, const float* __restrict__ partials,
        const float* __restrict__ sink_logits, int rows, int heads, int splits) {
  const int at = blockIdx.x * THREADS + threadIdx.x, row = at / CHANNELS;
  if (row >= rows) return;
  const float* own = partials + (i64)row * splits * PARTIAL;
  const float sink = sink_logits ? sink_logits[row % heads] : LOWEST;
  float top = sink, sum = 0;
  for (int s = 0; s < splits; ++s) top = fmaxf(top, own[s * PARTIAL + CHANNELS]);
  float total = __expf(sink - top);  // With no keys and no sink this is 1, which gives zeros.
  for (int s = 0; s < splits; ++s) {
    const float fade = __expf(own[s * PARTIAL + CHANNELS] - top);
    sum += fade * own[s * PARTIAL + at % CHANNELS];
    total += fade * own[s * PARTIAL + CHANNELS + 1];
  }
  out[at] = narrow(sum / total);
}
