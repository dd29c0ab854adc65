// Two imaginary GPUs, and the checks on what is done with them.
//
// Streams only queue work. It runs later, in an order that a seed picks from those that CUDA
// allows. Races are found with vector clocks, so they are reported whichever order was picked.

#pragma once

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

using u8 = unsigned char;
using u64 = unsigned long long;

constexpr int DEVICES = 2;
constexpr int HOST = -1;

// For each stream, how many of its operations are known to come first.
struct Clock : std::map<int, u64> {
  bool covers(int stream, u64 step) const {
    const auto found = find(stream);
    return found != end() && found->second >= step;
  }
  void join(const Clock& other) {
    for (const auto& [stream, step] : other) (*this)[stream] = std::max((*this)[stream], step);
  }
};

struct Operation {
  int stream = 0;
  u64 step = 0;
  Clock clock;
  std::function<bool()> ready;
  std::function<void(const Operation&)> run;
};

struct Stream {
  int id, device;
  bool destroyed = false;
  u64 queued = 0, done = 0;
  Clock clock;
  std::deque<Operation> queue;
};

struct Event {
  int device;
  bool destroyed = false;
  Stream* stream = nullptr;
  u64 step = 0;
  Clock clock;
};

struct Access {
  u64 start, stop;
  bool write;
  int stream;
  u64 step;
};

struct Allocation {
  u64 base, size;
  int device;  // HOST when it is pinned.
  u8* bytes;
  bool freed = false;
  std::vector<u8> storage, written;  // For device memory only.
  std::vector<Access> accesses;
};

// What a pinned source held when a copy from it was queued.
struct Watch {
  u64 address;
  std::vector<u8> bytes;
  int stream;
  u64 step;
};

// Ends an operation that would have crashed a real device.
struct Fault {
  CUresult status;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable changed;
  std::mt19937_64 random;
  std::string problems;
  std::deque<Stream> streams;  // The first DEVICES are the default streams.
  std::list<Stream*> busy;
  std::map<u64, Allocation> allocations;  // Addresses are never reused.
  std::list<Watch> watches;
  Clock host;  // What the host has waited for.
  CUresult sticky[DEVICES] = {};
  u64 eagerness = 0;  // How many operations may run during a call that does not wait.

  Machine() {
    for (int device = 0; device < DEVICES; ++device) streams.push_back({device, device});
  }

  void report(const std::string& problem) {
    if (problems.size() < 4000) problems += problem + "\n";
  }

  [[noreturn]] void crash(CUresult status, const std::string& problem) {
    report(problem);
    throw Fault{status};
  }

  Allocation& allocate(int device, u64 size) {
    // The host cannot touch a device address, nor the page after a pinned buffer.
    const u64 pages = (size + 4095) / 4096 * 4096;
    void* mapping =
        mmap(nullptr, pages + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Allocation& made = allocations[(u64)mapping] = {(u64)mapping, size, device, (u8*)mapping};
    if (device == HOST) {
      mprotect(mapping, pages, PROT_READ | PROT_WRITE);
    } else {
      made.storage.resize(size);
      made.written.resize(size);
      made.bytes = made.storage.data();
    }
    memset(made.bytes, 0xA5, size);
    return made;
  }

  void release(Allocation& allocation) {
    allocation.freed = true;
    std::vector<u8>().swap(allocation.storage);
    std::vector<u8>().swap(allocation.written);
    allocation.accesses.clear();
    if (allocation.device != HOST) return;
    drop_watches(allocation.base, allocation.size);
    mmap((void*)allocation.base, allocation.size, PROT_NONE,
         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }

  // The allocation that an address is in or just past. Null for ordinary host memory.
  Allocation* near(u64 address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Allocation& found = std::prev(after)->second;
    return address - found.base < (found.size + 4095) / 4096 * 4096 + 4096 ? &found : nullptr;
  }

  Allocation& resolve(u64 address, u64 size) {
    Allocation* found = near(address);
    if (!found) crash(CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds: not device or pinned memory");
    if (found->freed) crash(CUDA_ERROR_ILLEGAL_ADDRESS, "use after free");
    if (address - found->base + size > found->size) {
      crash(CUDA_ERROR_ILLEGAL_ADDRESS,
            "out of bounds: " + std::to_string(size) + " bytes at offset " +
                std::to_string(address - found->base) + " of " + std::to_string(found->size));
    }
    return *found;
  }

  void check_order(const Operation& op, Allocation& allocation, u64 start, u64 stop, bool write) {
    for (const Access& earlier : allocation.accesses) {
      const bool overlap = earlier.start < stop && start < earlier.stop;
      if (overlap && (write || earlier.write) && !op.clock.covers(earlier.stream, earlier.step)) {
        report("race: nothing orders streams " + std::to_string(earlier.stream) + " and " +
               std::to_string(op.stream) + " at offset " + std::to_string(start));
        break;
      }
    }
    allocation.accesses.push_back({start, stop, write, op.stream, op.step});
  }

  // Checks and records one access, and says where its bytes really are.
  u8* touch(const Operation& op, u64 address, u64 size, bool write) {
    Allocation& allocation = resolve(address, size);
    const u64 start = address - allocation.base;
    check_order(op, allocation, start, start + size, write);
    if (allocation.device == HOST) {
      if (write) drop_watches(address, size);
    } else if (write) {
      memset(&allocation.written[start], 1, size);
    } else if (memchr(&allocation.written[start], 0, size)) {
      report("read of unset memory at offset " + std::to_string(start));
    }
    return allocation.bytes + start;
  }

  void drop_watches(u64 address, u64 size) {
    watches.remove_if([&](const Watch& watch) {
      return watch.address < address + size && address < watch.address + watch.bytes.size();
    });
  }

  void enqueue(Stream& stream, std::function<void(const Operation&)> run,
               std::function<bool()> ready = nullptr) {
    stream.clock.join(host);
    stream.clock[stream.id] = ++stream.queued;
    if (stream.queue.empty()) busy.push_back(&stream);
    stream.queue.push_back({stream.id, stream.queued, stream.clock, ready, run});
  }

  // Runs the next operation of one stream, if any has one that is ready.
  bool step() {
    std::vector<Stream*> ready;
    for (Stream* stream : busy) {
      const Operation& next = stream->queue.front();
      if (!next.ready || next.ready()) ready.push_back(stream);
    }
    if (ready.empty()) return false;
    Stream& stream = *ready[random() % ready.size()];
    const Operation op = std::move(stream.queue.front());
    stream.queue.pop_front();
    if (stream.queue.empty()) busy.remove(&stream);
    try {
      if (op.run && !sticky[stream.device]) op.run(op);
    } catch (const Fault& fault) {
      sticky[stream.device] = fault.status;
    }
    stream.done = op.step;
    changed.notify_all();
    return true;
  }

  void make_some_progress() {
    for (u64 steps = random() % (eagerness + 1); steps && step(); --steps) {
    }
  }

  // Blocks until a stream has got as far as `target`, of which the host then knows.
  void wait(std::unique_lock<std::mutex>& lock, Stream& stream, u64 target, Clock clock) {
    while (stream.done < target) {
      if (step()) continue;
      if (changed.wait_for(lock, std::chrono::seconds(20)) == std::cv_status::timeout) {
        return report("deadlock: waiting for a stream that is held");
      }
    }
    host.join(clock);
    watches.remove_if([&](const Watch& watch) {
      if (!host.covers(watch.stream, watch.step)) return false;
      if (memcmp((void*)watch.address, watch.bytes.data(), watch.bytes.size())) {
        report("pinned memory was rewritten while a copy from it was in flight");
      }
      return true;
    });
  }
};
