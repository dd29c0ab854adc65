// Joins `count` buffers end to end.
//
// `table` has two columns of `count` values: each buffer's address, then where it ends. Positions
// count from `base`, which is the destination rounded down to a chunk; the first buffer goes to
// position `start`. No buffer is empty.

#include "chunk.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
gather(const u64* __restrict__ table, u64 base, u32 start, u32 count) {
  const u64* sources = table;
  const u64* ends = table + count;
  const u64 total = ends[count - 1];
  u64 chunk = first_position();
  u32 index = 0;

#pragma unroll 1
  for (int i = 0; i < CHUNKS_PER_THREAD && chunk < total; ++i, chunk += THREAD_STRIDE) {
    u64 position = max(chunk, (u64)start);
    const u64 stop = min(chunk + CHUNK, total);
    index = find(ends, index, count, position);
    // Several small buffers can meet in one chunk.
    for (u32 next = index; position < stop; ++next) {
      const u64 end = ends[next];
      const u64 source = sources[next] + position - (next ? ends[next - 1] : start);
      if (i == 0 && position == chunk && chunk + THREAD_REACH <= end) {
        copy_thread_chunks(base + position, source);
        return;
      }
      const u64 size = min(stop, end) - position;
      copy_within_chunk(base + position, source, size);
      position += size;
    }
  }
}
