// Makes `count` unrelated copies in one launch: rows into a padded batch, or a batch out to its
// requests.
//
// `table` has four columns of `count` values: source, destination, size, and the running total of
// the bytes in every chunk that the destinations touch. No copy is empty, and none overlap.

#include "chunk.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
batch_copy(const u64* __restrict__ table, u32 count) {
  const u64* sources = table;
  const u64* destinations = sources + count;
  const u64* sizes = destinations + count;
  const u64* ends = sizes + count;
  const u64 total = ends[count - 1];
  u64 position = first_position();
  u32 index = 0;

#pragma unroll 1
  for (int i = 0; i < CHUNKS_PER_THREAD && position < total; ++i, position += THREAD_STRIDE) {
    index = find(ends, index, count, position);
    const u64 destination = destinations[index];
    const u64 end = destination + sizes[index];
    const u64 chunk = destination / CHUNK * CHUNK + position - (index ? ends[index - 1] : 0);
    const u64 first = max(chunk, destination);
    const u64 source = sources[index] + first - destination;
    if (i == 0 && first == chunk && chunk + THREAD_REACH <= end) {
      copy_thread_chunks(first, source);
      return;
    }
    copy_within_chunk(first, source, min(chunk + CHUNK, end) - first);
  }
}
