// What both copy kernels share. Work is split by bytes, not by buffers, so that one large buffer
// among many small ones does not leave the device waiting for a single block. The unit is a
// chunk: 16 bytes that are aligned at the destination.
//
// copies.py defines THREADS and CHUNKS_PER_THREAD, since it also sizes the grid.

typedef unsigned char u8;  // NVRTC has no <stdint.h>.
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u64 CHUNK = 16;

// A thread's chunks are THREADS apart, so a warp always touches adjacent memory.
constexpr u64 THREAD_STRIDE = THREADS * CHUNK;
constexpr u64 THREAD_REACH = (CHUNKS_PER_THREAD - 1) * THREAD_STRIDE + CHUNK;

// Where this thread's first chunk starts, in bytes from the start of all the work.
__device__ inline u64 first_position() {
  return ((u64)blockIdx.x * THREADS * CHUNKS_PER_THREAD + threadIdx.x) * CHUNK;
}

// The first index in [low, count) whose end lies past `position`. There must be one.
__device__ inline u32 find(const u64* __restrict__ ends, u32 low, u32 count, u64 position) {
  u32 high = count - 1;
  while (low < high) {
    const u32 middle = low + (high - low) / 2;
    if (ends[middle] > position) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// Reads a chunk with the widest loads that its address allows, and never outside it.
__device__ inline uint4 load_chunk(u64 source) {
  if (source % 16 == 0) return *(const uint4*)source;
  if (source % 4 == 0) {
    const u32* words = (const u32*)source;
    return make_uint4(words[0], words[1], words[2], words[3]);
  }
  const u8* bytes = (const u8*)source;
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i, bytes += 4) {
    words[i] = bytes[0] | (u32)bytes[1] << 8 | (u32)bytes[2] << 16 | (u32)bytes[3] << 24;
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// The usual case for a large buffer, which holds all of a thread's chunks. Every load is issued
// before the first store, so that their latencies overlap.
__device__ inline void copy_thread_chunks(u64 destination, u64 source) {
  uint4 values[CHUNKS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < CHUNKS_PER_THREAD; ++i) values[i] = load_chunk(source + i * THREAD_STRIDE);
#pragma unroll
  for (int i = 0; i < CHUNKS_PER_THREAD; ++i) {
    *(uint4*)(destination + i * THREAD_STRIDE) = values[i];
  }
}

// Copies at most one chunk. Only a whole one is sure to be aligned.
__device__ inline void copy_within_chunk(u64 destination, u64 source, u64 size) {
  if (size == CHUNK) {
    *(uint4*)destination = load_chunk(source);
    return;
  }
#pragma unroll 1
  for (u64 i = 0; i < size; ++i) ((u8*)destination)[i] = ((const u8*)source)[i];
}
