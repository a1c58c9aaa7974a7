// A stand-in for the CUDA runtime and driver, loaded before torch so that its symbols win.
// Device memory is host memory and all work is synchronous. It describes an H100, hands launches of
// PTX kernels to Python, and refuses kernels that exist only as machine code.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_abi.h"

typedef int (*LaunchHandler)(const char *ptx, const unsigned *shape, void **arguments);

enum { SHARED_PER_BLOCK = 49152, SHARED_PER_MULTIPROCESSOR = 233472, SHARED_RESERVED = 1024 };
static const size_t MEMORY = 80ull << 30;

static const Property H100[] = {
    {75, 4, {360, 360}, 9},                                           // major
    {76, 4, {364, 364}, 0},                                           // minor
    {NONE, 8, {288, 288}, MEMORY},                                    // totalGlobalMem
    {16, 4, {388, 384}, 132},                                         // multiProcessorCount
    {10, 4, {308, 308}, 32},                                          // warpSize
    {1, 4, {320, 320}, 1024},                                         // maxThreadsPerBlock
    {39, 4, {624, 604}, 2048},                                        // maxThreadsPerMultiProcessor
    {106, 4, {712, 688}, 32},                                         // maxBlocksPerMultiProcessor
    {2, 4, {324, 324}, 1024},                                         // maxThreadsDim
    {3, 4, {328, 328}, 1024},
    {4, 4, {332, 332}, 64},
    {5, 4, {336, 336}, 2147483647},                                   // maxGridSize
    {6, 4, {340, 340}, 65535},
    {7, 4, {344, 344}, 65535},
    {12, 4, {304, 304}, 65536},                                       // regsPerBlock
    {82, 4, {648, 632}, 65536},                                       // regsPerMultiprocessor
    {8, 8, {296, 296}, SHARED_PER_BLOCK},                             // sharedMemPerBlock
    {97, 8, {696, 672}, SHARED_PER_MULTIPROCESSOR - SHARED_RESERVED}, // sharedMemPerBlockOptin
    {81, 8, {640, 624}, SHARED_PER_MULTIPROCESSOR},                   // sharedMemPerMultiprocessor
    {111, 8, {720, 696}, SHARED_RESERVED},                            // reservedSharedMemPerBlock
    {38, 4, {616, 596}, 50 << 20},                                    // l2CacheSize
    {37, 4, {612, 592}, 5120},                                        // memoryBusWidth
    {13, 4, {348, NONE}, 1980000},                                    // clockRate
    {36, 4, {608, NONE}, 2619000},                                    // memoryClockRate
    {95, 4, {688, 668}, 1},                                           // cooperativeLaunch
    {120, 4, {772, 748}, 1},                                          // clusterLaunch
};
static const Property *const H100_END = H100 + sizeof H100 / sizeof *H100;

static char device_name[256];
static int device_count, cuda_version;
static LaunchHandler launch_handler;

static __thread int current_device;
static __thread Status last_error;
static __thread char explanation[1024];

// ---- Called from Python

void simulator_configure(const char *name, int devices, int version, LaunchHandler handler) {
  snprintf(device_name, sizeof device_name, "%s", name);
  device_count = devices, cuda_version = version;
  launch_handler = handler;
}

void simulator_explain_failure(const char *text) { snprintf(explanation, sizeof explanation, "%s", text); }

// ---- Errors

static Status fail(Status error, const char *text) {
  simulator_explain_failure(text);
  return last_error = error;
}

Status cudaPeekAtLastError(void) { return last_error; }

Status cudaGetLastError(void) {
  Status error = last_error;
  last_error = SUCCESS;
  return error;
}

const char *cudaGetErrorString(Status error) {
  if (error == SUCCESS) return "no error";
  // Calls that are not defined here reach the real libcudart, which finds no driver.
  if (error == INSUFFICIENT_DRIVER || !*explanation)
    return "the simulated device does not model this CUDA runtime call";
  return explanation;
}

// ---- Devices

static Status check_device(int device) {
  if (device >= 0 && device < device_count) return SUCCESS;
  return fail(INVALID_DEVICE, "invalid device ordinal");
}

Status cudaGetDeviceCount(int *count) { return *count = device_count, SUCCESS; }
Status cudaGetDevice(int *device) { return *device = current_device, SUCCESS; }
Status cudaDriverGetVersion(int *version) { return *version = cuda_version, SUCCESS; }
Status cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, SUCCESS; }
Status cudaDeviceSynchronize(void) { return SUCCESS; }

Status cudaSetDevice(int device) {
  Status error = check_device(device);
  if (!error) current_device = device;
  return error;
}

static Status describe_device(char *properties, int layout, int device) {
  memset(properties, 0, PROPERTIES_BYTES[layout]);
  strcpy(properties, device_name);
  for (const Property *p = H100; p < H100_END; p++)
    if (p->offset[layout] != NONE) memcpy(properties + p->offset[layout], &p->value, p->bytes);
  return check_device(device);
}

Status cudaGetDeviceProperties_v2(char *properties, int device) { return describe_device(properties, CUDA_12, device); }
Status cudaGetDeviceProperties(char *properties, int device) { return describe_device(properties, CUDA_13, device); }

Status cudaDeviceGetAttribute(int *value, int attribute, int device) {
  for (const Property *p = H100; p < H100_END; p++)
    if (p->attribute == attribute) return *value = p->value, check_device(device);
  snprintf(explanation, sizeof explanation, "the simulated device does not model attribute %d", attribute);
  return last_error = NOT_SUPPORTED;
}

// ---- Memory

// Device memory and pinned memory are ordinary memory. The list tells them from the rest.
static struct Allocation {
  char *start, *end;
  MemoryType type;
  struct Allocation *next;
} *allocations;
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

// The link to the entry that holds `pointer`, or else the null one at the end of the list.
static struct Allocation **find_allocation(const char *pointer) {
  struct Allocation **link = &allocations;
  while (*link && (pointer < (*link)->start || pointer >= (*link)->end)) link = &(*link)->next;
  return link;
}

static Status allocate(void **pointer, size_t bytes, MemoryType type) {
  struct Allocation *entry = malloc(sizeof *entry);
  bytes += !bytes;  // so that it can be found again
  if (!entry || posix_memalign(pointer, 512, bytes)) return free(entry), fail(OUT_OF_MEMORY, "out of memory");
  pthread_mutex_lock(&allocations_lock);
  *entry = (struct Allocation){*pointer, (char *)*pointer + bytes, type, allocations};
  allocations = entry;
  pthread_mutex_unlock(&allocations_lock);
  return SUCCESS;
}

Status cudaMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, DEVICE); }
Status cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return allocate(pointer, bytes, HOST); }

Status cudaFree(void *pointer) {
  pthread_mutex_lock(&allocations_lock);
  struct Allocation **link = find_allocation(pointer), *entry = *link;
  if (entry) *link = entry->next;
  pthread_mutex_unlock(&allocations_lock);
  return free(entry), free(pointer), SUCCESS;
}

Status cudaFreeHost(void *pointer) { return cudaFree(pointer); }

Status cudaPointerGetAttributes(PointerAttributes *attributes, const void *pointer) {
  pthread_mutex_lock(&allocations_lock);
  const struct Allocation *entry = *find_allocation(pointer);
  *attributes = (PointerAttributes){.type = entry ? entry->type : UNREGISTERED, .device = current_device};
  pthread_mutex_unlock(&allocations_lock);
  return SUCCESS;
}

// Called from Python. Writes the start and end of as many allocations as fit, and counts them all.
size_t simulator_allocations(char *(*ranges)[2], size_t capacity) {
  size_t count = 0;
  pthread_mutex_lock(&allocations_lock);
  for (const struct Allocation *entry = allocations; entry; entry = entry->next, count++)
    if (count < capacity) ranges[count][0] = entry->start, ranges[count][1] = entry->end;
  pthread_mutex_unlock(&allocations_lock);
  return count;
}

Status cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = MEMORY;
  return SUCCESS;
}

Status cudaMemcpy(void *to, const void *from, size_t bytes, int kind) {
  memmove(to, from, bytes);
  return SUCCESS;
}

Status cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

Status cudaMemsetAsync(void *to, int value, size_t bytes, void *stream) {
  memset(to, value, bytes);
  return SUCCESS;
}

// ---- Streams and events: with synchronous work they need only be distinct

static void *new_handle(void) {
  static uintptr_t last = 0x1000;
  return (void *)__atomic_add_fetch(&last, 0x100, __ATOMIC_RELAXED);
}

Status cudaStreamCreateWithPriority(void **stream, unsigned flags, int priority) {
  return *stream = new_handle(), SUCCESS;
}

Status cudaEventCreateWithFlags(void **event, unsigned flags) {
  return *event = new_handle(), SUCCESS;
}

Status cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = -5, SUCCESS;
}

Status cudaStreamIsCapturing(void *stream, int *status) { return *status = NOT_CAPTURING, SUCCESS; }
Status cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = NOT_CAPTURING, SUCCESS; }
Status cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = NOT_CAPTURING, SUCCESS; }

Status cudaStreamBeginCapture(void *stream, int mode) {
  return fail(NOT_SUPPORTED, "the simulated device does not model CUDA graphs");
}

Status cudaEventElapsedTime(float *milliseconds, void *start, void *end) {
  return fail(NOT_SUPPORTED, "the simulated device does not model time");
}

Status cudaThreadExchangeStreamCaptureMode(int *mode) { return SUCCESS; }
Status cudaStreamQuery(void *stream) { return SUCCESS; }
Status cudaStreamSynchronize(void *stream) { return SUCCESS; }
Status cudaStreamWaitEvent(void *stream, void *event, unsigned flags) { return SUCCESS; }
Status cudaEventRecord(void *event, void *stream) { return SUCCESS; }
Status cudaEventRecordWithFlags(void *event, void *stream, unsigned flags) { return SUCCESS; }
Status cudaEventQuery(void *event) { return SUCCESS; }
Status cudaEventSynchronize(void *event) { return SUCCESS; }
Status cudaEventDestroy(void *event) { return SUCCESS; }

// ---- Kernels in machine code

static Status refuse_kernel(void) {
  return fail(NOT_SUPPORTED, "the simulated device has no model of this op's compiled CUDA kernel");
}

// Every `kernel<<<...>>>` starts here, and is skipped if this returns non-zero.
unsigned __cudaPushCallConfiguration(void) { return refuse_kernel(); }

// Many callers ignore the result of these, and ask cudaGetLastError.
Status cudaLaunchKernel(void) { return refuse_kernel(); }
Status cudaLaunchKernelExC(void) { return refuse_kernel(); }

// ---- The driver, which nvFuser reaches through cudaGetDriverEntryPointByVersion

// A module, and the one function in it, is its PTX text.
static Status load_module(char **module, const char *image) {
  if (!strstr(image, ".version")) {
    simulator_explain_failure("the simulated device runs PTX, not machine code");
    return NOT_SUPPORTED;
  }
  *module = strdup(image);
  return *module ? SUCCESS : OUT_OF_MEMORY;
}

static Status unload_module(char *module) { return free(module), SUCCESS; }
static Status get_function(char **function, char *module) { return *function = module, SUCCESS; }
static Status set_function_attribute(void) { return SUCCESS; }

static Status get_function_attribute(int *value, int attribute) {
  *value = attribute == FUNCTION_MAX_DYNAMIC_SHARED_BYTES ? SHARED_PER_BLOCK : 0;
  return SUCCESS;
}

// Without ptxas the register count is unknown. nvFuser sizes cooperative grids for one block an SM.
static Status max_active_blocks(int *blocks) { return *blocks = 1, SUCCESS; }
static Status max_active_clusters(int *clusters) { return *clusters = 1, SUCCESS; }
static Status max_cluster_size(int *blocks) { return *blocks = 8, SUCCESS; }

static Status available_shared_bytes(size_t *bytes, void *function, int blocks) {
  *bytes = SHARED_PER_MULTIPROCESSOR / blocks - SHARED_RESERVED;
  return SUCCESS;
}

static Status error_name(Status error, const char **text) { return *text = "SIMULATOR_ERROR", SUCCESS; }
static Status error_string(Status error, const char **text) { return *text = explanation, SUCCESS; }

static Status launch(const LaunchConfig *config, const char *ptx, void **arguments) {
  return launch_handler(ptx, config->shape, arguments) ? LAUNCH_FAILED : SUCCESS;
}

Status cuDeviceGetAttribute(int *value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

// torch calls these two directly.
Status cuCtxGetCurrent(void **context) { return *context = device_name, SUCCESS; }

Status cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return *flags = 0, *active = 1, SUCCESS;
}

static const struct {
  const char *name;
  void *function;
} driver[] = {
    {"cuDeviceGetAttribute", cuDeviceGetAttribute},
    {"cuFuncGetAttribute", get_function_attribute},
    {"cuFuncSetAttribute", set_function_attribute},
    {"cuGetErrorName", error_name},
    {"cuGetErrorString", error_string},
    {"cuLaunchKernelEx", launch},
    {"cuModuleGetFunction", get_function},
    {"cuModuleLoadData", load_module},
    {"cuModuleLoadDataEx", load_module},
    {"cuModuleUnload", unload_module},
    {"cuOccupancyAvailableDynamicSMemPerBlock", available_shared_bytes},
    {"cuOccupancyMaxActiveBlocksPerMultiprocessor", max_active_blocks},
    {"cuOccupancyMaxActiveClusters", max_active_clusters},
    {"cuOccupancyMaxPotentialClusterSize", max_cluster_size},
};

static Status unmodelled_driver_call(void) {
  simulator_explain_failure("the simulated device does not model this CUDA driver call");
  return NOT_SUPPORTED;
}

Status cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                        unsigned long long flags, int *result) {
  *function = unmodelled_driver_call;
  for (size_t i = 0; i < sizeof driver / sizeof *driver; i++)
    if (!strcmp(name, driver[i].name)) *function = driver[i].function;
  if (result) *result = SUCCESS;
  return SUCCESS;
}
