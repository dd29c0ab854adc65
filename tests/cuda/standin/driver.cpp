// A stand-in libcuda.so.1: the driver calls that greenroom makes, on top of machine.h.
// The functions named standin_* are the tests' controls. It gives no timings.

#include <dlfcn.h>
#include <unistd.h>

#include <set>

#include "launch.h"
#include "machine.h"

namespace {

constexpr int ARCHITECTURES[DEVICES] = {90, 80};  // Unlike, so a cubin for the wrong one shows.

struct Module {
  int device;
  void* library;
};

struct Function {
  int device;
  const Translated* code;
};

struct Injection {
  CUresult status;
  long skip, times;
};

struct Controls {
  std::map<std::string, u64> counts;
  std::map<std::string, Injection> injections;
  std::vector<std::pair<u64, u64>> unreadable;
  u64 limits[2] = {~0ull, ~0ull};  // For device memory, then for pinned memory.
};

Machine& machine = *new Machine;  // Never destroyed: daemon threads can outlive main().
Controls& controls = *new Controls;
std::deque<Event>& events = *new std::deque<Event>;
std::set<long>& closed_gates = *new std::set<long>;
u64 live_bytes[2];
bool initialised;
int (*translate)(const void* cubin, char* path, int path_bytes);
int context_handles[DEVICES];
thread_local std::vector<int> contexts;

CUcontext context_of(int device) { return (CUcontext)&context_handles[device]; }
int device_of(CUcontext context) { return (int*)context - context_handles; }

CUresult misuse(CUresult status, const std::string& problem) {
  machine.report(problem);
  return status;
}

// What every call does first.
CUresult enter(const std::string& name, bool needs_context) {
  ++controls.counts[name];
  if (!initialised) return misuse(CUDA_ERROR_NOT_INITIALIZED, name + " before cuInit");
  if (needs_context && contexts.empty()) {
    return misuse(CUDA_ERROR_INVALID_CONTEXT, name + " with no context");
  }
  if (!needs_context) return CUDA_SUCCESS;
  machine.make_some_progress();
  if (const auto found = controls.injections.find(name); found != controls.injections.end()) {
    Injection& injection = found->second;
    if (injection.skip-- <= 0 && injection.times-- > 0) return injection.status;
  }
  return machine.sticky[contexts.back()];
}

#define ENTER(needs_context)                 \
  std::unique_lock lock(machine.mutex);      \
  if (CUresult status = enter(__func__, needs_context)) return status

#define STREAM(handle)                                                              \
  Stream& stream = (u64)handle <= 1 ? machine.streams[contexts.back()] : *(Stream*)handle; \
  if (stream.destroyed) return misuse(CUDA_ERROR_INVALID_HANDLE, "use of a destroyed stream")

#define OWN_STREAM(handle) \
  STREAM(handle);          \
  if (stream.device != contexts.back()) return misuse(CUDA_ERROR_INVALID_HANDLE, "wrong context")

#define EVENT(handle)              \
  Event& event = *(Event*)handle;  \
  if (event.destroyed) return misuse(CUDA_ERROR_INVALID_HANDLE, "use of a destroyed event")

void count_blocking_call() {
  if (gettid() == getpid()) ++controls.counts["blocked_main_thread"];
}

CUresult allocate(int device, u64 size, u64* address) {
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  const int kind = device == HOST;
  if (live_bytes[kind] + size > controls.limits[kind]) return CUDA_ERROR_OUT_OF_MEMORY;
  live_bytes[kind] += size;
  *address = machine.allocate(device, size).base;
  return CUDA_SUCCESS;
}

void release(Allocation& allocation) {
  live_bytes[allocation.device == HOST] -= allocation.size;
  machine.release(allocation);
}

CUresult free_now(u64 address, bool pinned) {
  count_blocking_call();
  Allocation* found = machine.near(address);
  if (!found || found->base != address || found->freed || (found->device == HOST) != pinned) {
    return misuse(CUDA_ERROR_INVALID_VALUE, "bad free");
  }
  for (const Access& access : found->accesses) {
    if (!machine.host.covers(access.stream, access.step)) {
      machine.report("use after free: freed with no wait for the work that uses it");
      break;
    }
  }
  release(*found);
  return CUDA_SUCCESS;
}

CUresult copy(std::unique_lock<std::mutex>& lock, Stream& stream, u64 to, u64 from, u64 size) {
  for (const auto& [start, stop] : controls.unreadable) {
    if (start < from + size && from < stop) return CUDA_ERROR_INVALID_VALUE;
  }
  if (size == 0) return CUDA_SUCCESS;
  Allocation *source = machine.near(from), *destination = machine.near(to);
  try {  // The driver checks a copy's range at once, and that error is not sticky.
    if (source) machine.resolve(from, size);
    if (destination) machine.resolve(to, size);
  } catch (const Fault&) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  controls.counts["copied_bytes"] += size;
  if (!source || !destination) ++controls.counts["pageable_copies"];
  // The driver stages a pageable source before it returns, and waits to fill a pageable target.
  std::vector<u8> staged;
  if (!source) staged.assign((u8*)from, (u8*)from + size);
  machine.enqueue(stream, [=](const Operation& op) {
    const u8* bytes = source ? machine.touch(op, from, size, false) : staged.data();
    memmove(destination ? machine.touch(op, to, size, true) : (u8*)to, bytes, size);
  });
  if (source && source->device == HOST) {
    machine.watches.push_back({from, {(u8*)from, (u8*)from + size}, stream.id, stream.queued});
  }
  if (!destination) {
    count_blocking_call();
    machine.wait(lock, stream, stream.queued, stream.clock);
  }
  return machine.sticky[stream.device];
}

template <typename T>
CUresult fill(Stream& stream, u64 address, T value, u64 count) {
  if (address % sizeof(T)) return misuse(CUDA_ERROR_INVALID_VALUE, "misaligned fill");
  machine.enqueue(stream, [=](const Operation& op) {
    std::fill_n((T*)machine.touch(op, address, count * sizeof(T), true), count, value);
  });
  return CUDA_SUCCESS;
}

// A kernel's accesses are marked byte by byte, then checked as ranges when it ends.
struct RunningKernel {
  enum : u8 { READ = 1, WRITTEN = 2 };
  int device;
  std::map<Allocation*, std::vector<u8>> marks;
  u64 wide_stores = 0;

  static u8* access(void* state, u64 address, unsigned size, bool write) {
    RunningKernel& self = *(RunningKernel*)state;
    if (address % size) {
      machine.crash(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access of " + std::to_string(size));
    }
    Allocation& allocation = machine.resolve(address, size);
    if (allocation.device != HOST && allocation.device != self.device) {
      machine.crash(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel touched another device's memory");
    }
    std::vector<u8>& marks = self.marks[&allocation];
    marks.resize(allocation.size);
    const u64 start = address - allocation.base;
    for (u64 i = start; i < start + size; ++i) {
      if (write && marks[i] == WRITTEN) machine.report("race: one kernel wrote a byte twice");
      if (write && allocation.device != HOST && marks[i] == READ && !allocation.written[i]) {
        machine.report("read of unset memory at offset " + std::to_string(i));
      }
      marks[i] = write ? WRITTEN : std::max<u8>(marks[i], READ);
    }
    self.wide_stores += write && size == 16;
    return allocation.bytes + start;
  }

  void finish(const Operation& op) {
    controls.counts["wide_stores"] += wide_stores;
    for (const auto& [allocation, bytes] : marks) {
      for (u64 start = 0, stop = 0; start < bytes.size(); start = stop) {
        while (stop < bytes.size() && bytes[stop] == bytes[start]) ++stop;
        if (!bytes[start]) continue;
        machine.touch(op, allocation->base + start, stop - start, bytes[start] == WRITTEN);
      }
    }
  }
};

}  // namespace

extern "C" {

// Devices and contexts

CUresult cuInit(unsigned) {
  initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// NVRTC asks any driver that it finds for a private table, and crashes if this is missing.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* result) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*function) *function = dlsym(self, name);
  if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER(false);
  *count = DEVICES;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  ENTER(false);
  *device = index;
  return 0 <= index && index < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "Stand-in GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER(false);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) {
    *value = ARCHITECTURES[device] / 10;
  } else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) {
    *value = ARCHITECTURES[device] % 10;
  } else {
    return misuse(CUDA_ERROR_NOT_SUPPORTED, "this device attribute is not modelled");
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(false);
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(device_of(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = contexts.empty() ? nullptr : context_of(contexts.back());
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER(false);
  if (contexts.empty()) return misuse(CUDA_ERROR_INVALID_CONTEXT, "a pop with no context");
  if (context) *context = context_of(contexts.back());
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  ENTER(true);
  count_blocking_call();
  for (size_t i = 0; i < machine.streams.size(); ++i) {
    Stream& stream = machine.streams[i];
    if (stream.device == contexts.back()) machine.wait(lock, stream, stream.queued, stream.clock);
  }
  return machine.sticky[contexts.back()];
}

// Streams and events

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  ENTER(true);
  if (flags != CU_STREAM_NON_BLOCKING) {
    return misuse(CUDA_ERROR_NOT_SUPPORTED, "blocking streams are not modelled");
  }
  machine.streams.push_back({(int)machine.streams.size(), contexts.back()});
  *handle = (CUstream)&machine.streams.back();
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream handle) {
  ENTER(true);
  STREAM(handle);
  stream.destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned) {
  ENTER(true);
  STREAM(stream_handle);
  EVENT(event_handle);
  if (!event.stream) return CUDA_SUCCESS;
  stream.clock.join(event.clock);
  machine.enqueue(stream, nullptr,
                  [other = event.stream, step = event.step] { return other->done >= step; });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* handle, unsigned) {
  ENTER(true);
  events.push_back({contexts.back()});
  *handle = (CUevent)&events.back();
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent handle) {
  ENTER(true);
  EVENT(handle);
  event.destroyed = true;
  event.clock.clear();
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  ENTER(true);
  STREAM(stream_handle);
  EVENT(event_handle);
  if (event.device != stream.device) {
    return misuse(CUDA_ERROR_INVALID_HANDLE, "wrong context: an event on another device's stream");
  }
  machine.enqueue(stream, nullptr);
  event = {event.device, false, &stream, stream.queued, stream.clock};
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
  ENTER(true);
  EVENT(handle);
  count_blocking_call();
  if (event.stream) machine.wait(lock, *event.stream, event.step, event.clock);
  return machine.sticky[event.device];
}

// Memory

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER(true);
  count_blocking_call();
  return allocate(contexts.back(), size, address);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(true);
  return free_now(address, false);
}

CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
  ENTER(true);
  count_blocking_call();
  return allocate(HOST, size, (u64*)address);
}

CUresult cuMemFreeHost(void* address) {
  ENTER(true);
  return free_now((u64)address, true);
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  ENTER(true);
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return misuse(CUDA_ERROR_INVALID_VALUE, "bad pool properties");
  }
  *pool = (CUmemoryPool) new int(properties->location.id);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  ENTER(true);
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  ENTER(true);
  delete (int*)pool;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                 CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  if (CUresult status = allocate(*(int*)pool, size, address)) return status;
  // Counted as a write, so that any use which is not ordered after it is a race.
  machine.enqueue(stream, [base = *address, size](const Operation& op) {
    machine.check_order(op, machine.resolve(base, size), 0, size, true);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  machine.enqueue(stream, [address](const Operation& op) {
    Allocation& allocation = machine.resolve(address, 1);
    machine.check_order(op, allocation, 0, allocation.size, true);
    release(allocation);
  });
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  ENTER(true);
  const Allocation* found = machine.near(address);
  if (found && (found->freed || address - found->base >= found->size)) found = nullptr;
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      const unsigned kind = found && found->device == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      *(unsigned*)values[i] = found ? kind : 0;
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
      *(CUdeviceptr*)values[i] = found ? address : 0;
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
      *(CUdeviceptr*)values[i] = found ? found->base : 0;
    } else {
      return misuse(CUDA_ERROR_NOT_SUPPORTED, "this pointer attribute is not modelled");
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  return copy(lock, stream, to, from, size);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  const Allocation *source = machine.near(from), *destination = machine.near(to);
  if (!source || source->device != device_of(from_context) || !destination ||
      destination->device != device_of(to_context)) {
    return misuse(CUDA_ERROR_INVALID_VALUE, "wrong context for a peer copy");
  }
  return copy(lock, stream, to, from, size);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                            CUmemcpyAttributes* attributes, size_t*, size_t attribute_count,
                            CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  if (attribute_count != 1 || attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
    return misuse(CUDA_ERROR_NOT_SUPPORTED, "these copy attributes are not modelled");
  }
  for (size_t i = 0; i < count; ++i) {
    if (CUresult status = copy(lock, stream, to[i], from[i], sizes[i])) return status;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  return fill(stream, address, value, count);
}

CUresult cuMemsetD16Async(CUdeviceptr address, unsigned short value, size_t count, CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  return fill(stream, address, value, count);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream handle) {
  ENTER(true);
  OWN_STREAM(handle);
  return fill(stream, address, value, count);
}

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  char path[4096];
  const bool translated = translate(cubin, path, sizeof path);  // Python: not under the lock.
  ENTER(true);
  void* library = translated ? dlopen(path, RTLD_NOW) : nullptr;
  if (!library) return misuse(CUDA_ERROR_INVALID_IMAGE, std::string("cannot translate: ") + path);
  *module = (CUmodule) new Module{contexts.back(), library};
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER(true);
  delete (Module*)module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  ENTER(true);
  const Module& module = *(Module*)handle;
  const auto* code = (Translated*)dlsym(module.library, (std::string("kernel_") + name).c_str());
  if (!code) return CUDA_ERROR_NOT_FOUND;
  if ((int)code->architecture != ARCHITECTURES[module.device]) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *function = (CUfunction) new Function{module.device, code};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function_handle, unsigned blocks, unsigned grid_y,
                        unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
                        unsigned shared_bytes, CUstream handle, void** pointers, void** extra) {
  ENTER(true);
  OWN_STREAM(handle);
  const Function function = *(Function*)function_handle;
  if (function.device != stream.device) return misuse(CUDA_ERROR_INVALID_HANDLE, "wrong context");
  if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes || pointers || !extra ||
      extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != CU_LAUNCH_PARAM_END) {
    return misuse(CUDA_ERROR_NOT_SUPPORTED, "this kind of launch is not modelled");
  }
  const size_t size = *(size_t*)extra[3];
  if (!blocks || !threads || threads > function.code->max_threads ||
      size != function.code->parameter_bytes) {
    return misuse(CUDA_ERROR_INVALID_VALUE, "bad launch: its grid or its parameters do not fit");
  }
  const std::vector<u8> parameters((u8*)extra[1], (u8*)extra[1] + size);
  machine.enqueue(stream, [=](const Operation& op) {
    RunningKernel running{function.device};
    function.code->run({parameters.data(), blocks, threads, &running, RunningKernel::access,
                        [](const char* problem) { machine.report(problem); }});
    running.finish(op);
  });
  return CUDA_SUCCESS;
}

// The tests' controls

void standin_set_translator(decltype(translate) function) { translate = function; }

// Runs all queued work, as if the host had waited for it.
void standin_drain() {
  std::unique_lock lock(machine.mutex);
  closed_gates.clear();
  for (size_t i = 0; i < machine.streams.size(); ++i) {
    Stream& stream = machine.streams[i];
    if (!stream.clock.empty()) machine.wait(lock, stream, stream.queued, stream.clock);
  }
}

// Starts afresh, except that whatever is allocated stays valid.
void standin_reset(u64 seed) {
  standin_drain();
  std::unique_lock lock(machine.mutex);
  for (Stream& stream : machine.streams) stream.clock.clear();
  for (auto& [base, allocation] : machine.allocations) allocation.accesses.clear();
  machine.host.clear();
  machine.problems.clear();
  machine.random.seed(seed);
  machine.eagerness = seed % 4;  // At zero nothing runs until the host waits.
  std::fill_n(machine.sticky, DEVICES, CUDA_SUCCESS);
  controls = {};
}

void standin_take_problems(char* text, int size) {
  std::unique_lock lock(machine.mutex);
  snprintf(text, size, "%s", machine.problems.c_str());
  machine.problems.clear();
}

u64 standin_count(const char* name) {
  std::unique_lock lock(machine.mutex);
  const auto& counts = controls.counts;
  const auto found = counts.count(name) ? counts.find(name) : counts.find(name + std::string("_v2"));
  return found == counts.end() ? 0 : found->second;
}

// Device bytes, pinned bytes, streams and events.
void standin_live(u64* live) {
  std::unique_lock lock(machine.mutex);
  const auto alive = [](const auto& handle) { return !handle.destroyed; };
  live[0] = live_bytes[0];
  live[1] = live_bytes[1];
  live[2] = std::count_if(machine.streams.begin() + DEVICES, machine.streams.end(), alive);
  live[3] = std::count_if(events.begin(), events.end(), alive);
}

void standin_fail(const char* name, int status, long skip, long times) {
  std::unique_lock lock(machine.mutex);
  for (const char* suffix : {"", "_v2"}) {
    controls.injections[name + std::string(suffix)] = {(CUresult)status, skip, times};
  }
}

void standin_fail_copies_from(u64 address, u64 size) {
  std::unique_lock lock(machine.mutex);
  controls.unreadable.emplace_back(address, address + size);
}

void standin_limit_memory(bool pinned, u64 more_bytes) {
  std::unique_lock lock(machine.mutex);
  controls.limits[pinned] = live_bytes[pinned] + more_bytes;
}

// Queues work that crashes the device, as a model's faulty kernel would.
void standin_crash(Stream* stream) {
  std::unique_lock lock(machine.mutex);
  machine.enqueue(*stream, [](const Operation&) { throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS}; });
}

// Queues work that lasts until its gate is opened.
long standin_hold(Stream* stream) {
  std::unique_lock lock(machine.mutex);
  static long gates = 0;
  const long gate = *closed_gates.insert(++gates).first;
  machine.enqueue(*stream, nullptr, [gate] { return !closed_gates.count(gate); });
  return gate;
}

void standin_open(long gate) {
  std::unique_lock lock(machine.mutex);
  closed_gates.erase(gate);
  machine.changed.notify_all();
}

// Runs everything that is not held back, without telling the host. Returns the bytes that have
// been written to device memory that is still allocated.
u64 standin_run_ready() {
  std::unique_lock lock(machine.mutex);
  while (machine.step()) {
  }
  u64 written = 0;
  for (const auto& [base, allocation] : machine.allocations) {
    written += std::count(allocation.written.begin(), allocation.written.end(), 1);
  }
  return written;
}

}  // extern "C"
