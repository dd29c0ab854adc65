// What a kernel that ptx.py translated gets from the stand-in, and what it gives back.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

struct Launch {
  const unsigned char* parameters;
  unsigned blocks, threads;
  void* state;
  // Checks one load or store, and says where its bytes really are.
  unsigned char* (*access)(void* state, unsigned long long address, unsigned size, bool write);
  void (*report)(const char* problem);
};

struct Translated {
  void (*run)(const Launch&);
  unsigned parameter_bytes, max_threads, architecture;
};

// PTX's `prmt`: each of four selectors picks one of eight bytes, or spreads that byte's sign.
inline unsigned permute(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    unsigned byte = both >> 8 * (selectors & 7) & 0xFF;
    if (selectors & 8) byte = byte & 0x80 ? 0xFF : 0;
    result |= byte << 8 * i;
  }
  return result;
}

// A register holds a float as its bits.
inline float as_float(uint64_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

inline uint32_t as_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

inline float from_half(uint16_t bits) {
  _Float16 value;
  memcpy(&value, &bits, 2);
  return value;
}

inline uint16_t to_half(float wide) {
  const _Float16 value = wide;
  uint16_t bits;
  memcpy(&bits, &value, 2);
  return bits;
}

inline uint16_t to_bfloat16(float wide) {
  const uint32_t bits = as_bits(wide);
  return std::isnan(wide) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// What a block's threads have in common.
struct Block {
  static constexpr unsigned MANY = ~0u;
  // The barrier after which a byte of shared memory was last used, and by which thread.
  struct Use {
    int barrier = -1;
    unsigned thread;
  };

  const Launch& launch;
  unsigned index;
  std::vector<unsigned char> shared;
  std::vector<Use> writes{shared.size()}, reads{shared.size()};
  int barrier = 0;
  uint32_t offered[2][1024];  // Two, so that a thread's next shuffle leaves its last alone.

  unsigned char* access(unsigned thread, uint64_t address, unsigned size, bool write) {
    static unsigned char nowhere[16];
    if (address % size || address + size > shared.size()) {
      launch.report("overrun or misaligned access of shared memory");
      return nowhere;
    }
    for (uint64_t i = address; i < address + size; ++i) {
      const auto rival = [&](Use use) { return use.barrier == barrier && use.thread != thread; };
      if (rival(writes[i]) || (write && rival(reads[i]))) launch.report("race in shared memory");
      if (!write && writes[i].barrier < 0) launch.report("read of unset shared memory");
      (write ? writes : reads)[i] = {barrier, !write && rival(reads[i]) ? MANY : thread};
    }
    return &shared[address];
  }
};

enum Stop { ENDED, AT_SHUFFLE, AT_BARRIER };

// Each thread runs until it has to wait for others. `Thread::resume` says where that was.
template <class Thread>
void run_block(const Launch& launch, unsigned index, unsigned shared_bytes) {
  Block block{launch, index, std::vector<unsigned char>(shared_bytes)};
  std::vector<Thread> threads(launch.threads);
  for (bool more = true; more; ++block.barrier) {
    more = false;
    for (unsigned first = 0; first < launch.threads; first += 32) {
      for (unsigned shuffling = 1; shuffling;) {
        shuffling = 0;
        for (unsigned id = first; id < first + 32 && id < launch.threads; ++id) {
          const Stop stop = threads[id].run(launch, block, id);
          shuffling += stop == AT_SHUFFLE && threads[id].resume == threads[first].resume;
          more |= stop == AT_BARRIER;
          if (stop == AT_SHUFFLE && shuffling != id - first + 1) shuffling = 33;
        }
        if (shuffling && shuffling != 32) return launch.report("a warp parted at a shuffle");
      }
    }
  }
}
