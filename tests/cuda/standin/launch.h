// What a kernel that ptx.py translated gets from the stand-in, and what it gives back.

#pragma once

#include <cstring>

struct Launch {
  const unsigned char* parameters;
  unsigned blocks, threads;
  void* state;
  // Checks one load or store, and says where its bytes really are.
  unsigned char* (*access)(void* state, unsigned long long address, unsigned size, bool write);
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
