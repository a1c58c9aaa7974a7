// A stand-in for the CUDA runtime and driver, loaded before torch so that its symbols win.
// Device memory is host memory and all work is synchronous. It describes an H100, hands launches of
// PTX kernels to Python, and refuses kernels that exist only as machine code.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// `shape` is the grid's x, y, z, the block's x, y, z, and the bytes of dynamic shared memory.
typedef int (*LaunchHandler)(const char *ptx, const unsigned *shape, void **arguments);

static struct cudaDeviceProp h100 = {
    .major = 9,
    .minor = 0,
    .totalGlobalMem = 80ull << 30,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 49152,
    .sharedMemPerBlockOptin = 232448,
    .sharedMemPerMultiprocessor = 233472,
    .reservedSharedMemPerBlock = 1024,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .clockRate = 1980000,
    .memoryClockRate = 2619000,
    .cooperativeLaunch = 1,
    .clusterLaunch = 1,
};
static int device_count;
static LaunchHandler launch_handler;

static __thread int current_device;
static __thread cudaError_t last_error;
static __thread char explanation[1024];

// ---- Called from Python

void simulator_configure(const char *name, int devices, LaunchHandler handler) {
  snprintf(h100.name, sizeof h100.name, "%s", name);
  device_count = devices;
  launch_handler = handler;
}

void simulator_explain_failure(const char *text) { snprintf(explanation, sizeof explanation, "%s", text); }

// ---- Errors

static cudaError_t fail(cudaError_t error, const char *text) {
  simulator_explain_failure(text);
  return last_error = error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  // Calls that are not defined here reach the real libcudart, which finds no driver.
  if (error == cudaErrorInsufficientDriver || !*explanation)
    return "the simulated device does not model this CUDA runtime call";
  return explanation;
}

// ---- Devices

static cudaError_t check_device(int device) {
  if (device >= 0 && device < device_count) return cudaSuccess;
  return fail(cudaErrorInvalidDevice, "invalid device ordinal");
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = device_count, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceSynchronize(void) { return cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  cudaError_t error = check_device(device);
  if (!error) current_device = device;
  return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = h100;
  return check_device(device);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = h100.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = h100.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = h100.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = h100.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = h100.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = h100.regsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = h100.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = h100.sharedMemPerBlockOptin; break;
    case cudaDevAttrL2CacheSize: *value = h100.l2CacheSize; break;
    case cudaDevAttrClockRate: *value = h100.clockRate; break;
    case cudaDevAttrMemoryClockRate: *value = h100.memoryClockRate; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = h100.memoryBusWidth; break;
    default:
      snprintf(explanation, sizeof explanation, "the simulated device does not model attribute %d", attribute);
      return last_error = cudaErrorNotSupported;
  }
  return check_device(device);
}

// ---- Memory

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  return posix_memalign(pointer, 512, bytes) ? fail(cudaErrorMemoryAllocation, "out of memory") : cudaSuccess;
}

cudaError_t cudaFree(void *pointer) { return free(pointer), cudaSuccess; }

// Pinned memory is ordinary memory, listed so that `is_pinned` can answer.
static struct Pinned {
  char *start, *end;
  struct Pinned *next;
} *pinned;
static pthread_mutex_t pinned_lock = PTHREAD_MUTEX_INITIALIZER;

// The link to the entry that holds `pointer`, or else the null one at the end of the list.
static struct Pinned **find_pinned(const char *pointer) {
  struct Pinned **link = &pinned;
  while (*link && (pointer < (*link)->start || pointer >= (*link)->end)) link = &(*link)->next;
  return link;
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  struct Pinned *entry = malloc(sizeof *entry);
  if (!entry || cudaMalloc(pointer, bytes)) return free(entry), cudaErrorMemoryAllocation;
  pthread_mutex_lock(&pinned_lock);
  *entry = (struct Pinned){*pointer, (char *)*pointer + bytes, pinned};
  pinned = entry;
  pthread_mutex_unlock(&pinned_lock);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) {
  pthread_mutex_lock(&pinned_lock);
  struct Pinned **link = find_pinned(pointer), *entry = *link;
  if (entry) *link = entry->next;
  pthread_mutex_unlock(&pinned_lock);
  return free(entry), cudaFree(pointer);
}

// torch asks only whether host memory is pinned.
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  pthread_mutex_lock(&pinned_lock);
  enum cudaMemoryType type = *find_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  pthread_mutex_unlock(&pinned_lock);
  *attributes = (struct cudaPointerAttributes){.type = type, .device = current_device};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = h100.totalGlobalMem;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  memmove(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  memset(to, value, bytes);
  return cudaSuccess;
}

// ---- Streams and events: with synchronous work they need only be distinct

static void *new_handle(void) {
  static uintptr_t last = 0x1000;
  return (void *)__atomic_add_fetch(&last, 0x100, __ATOMIC_RELAXED);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return *stream = new_handle(), cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return *event = new_handle(), cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return fail(cudaErrorNotSupported, "the simulated device does not model CUDA graphs");
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return fail(cudaErrorNotSupported, "the simulated device does not model time");
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return cudaSuccess; }

// ---- Kernels in machine code

static cudaError_t refuse_kernel(void) {
  return fail(cudaErrorNotSupported, "the simulated device has no model of this op's compiled CUDA kernel");
}

// Every `kernel<<<...>>>` starts here, and is skipped if this returns non-zero.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  return refuse_kernel();
}

// Many callers ignore the result of these, and ask cudaGetLastError.
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return refuse_kernel();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return refuse_kernel();
}

// ---- The driver, which nvFuser reaches through cudaGetDriverEntryPointByVersion

// A module, and the one function in it, is its PTX text.
static CUresult load_module(char **module, const char *image) {
  if (!strstr(image, ".version")) {
    simulator_explain_failure("the simulated device runs PTX, not machine code");
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  *module = strdup(image);
  return *module ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult unload_module(char *module) { return free(module), CUDA_SUCCESS; }
static CUresult get_function(char **function, char *module) { return *function = module, CUDA_SUCCESS; }
static CUresult set_function_attribute(void) { return CUDA_SUCCESS; }

static CUresult get_function_attribute(int *value, CUfunction_attribute attribute) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? h100.sharedMemPerBlock : 0;
  return CUDA_SUCCESS;
}

// Without ptxas the register count is unknown. nvFuser sizes cooperative grids for one block an SM.
static CUresult max_active_blocks(int *blocks) { return *blocks = 1, CUDA_SUCCESS; }
static CUresult max_active_clusters(int *clusters) { return *clusters = 1, CUDA_SUCCESS; }
static CUresult max_cluster_size(int *blocks) { return *blocks = 8, CUDA_SUCCESS; }

static CUresult available_shared_bytes(size_t *bytes, void *function, int blocks) {
  *bytes = h100.sharedMemPerMultiprocessor / blocks - h100.reservedSharedMemPerBlock;
  return CUDA_SUCCESS;
}

static CUresult error_name(CUresult error, const char **text) { return *text = "SIMULATOR_ERROR", CUDA_SUCCESS; }
static CUresult error_string(CUresult error, const char **text) { return *text = explanation, CUDA_SUCCESS; }

static CUresult launch(const CUlaunchConfig *config, const char *ptx, void **arguments) {
  const unsigned shape[] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                            config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  return launch_handler(ptx, shape, arguments) ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device);
}

// torch calls these two directly.
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)&h100, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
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

static CUresult unmodelled_driver_call(void) {
  simulator_explain_failure("the simulated device does not model this CUDA driver call");
  return CUDA_ERROR_NOT_SUPPORTED;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = unmodelled_driver_call;
  for (size_t i = 0; i < sizeof driver / sizeof *driver; i++)
    if (!strcmp(name, driver[i].name)) *function = driver[i].function;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
