// The little of CUDA's binary interface that runtime.c needs, for CUDA 12 and 13. No wheel that torch
// requires has usable headers of torch's own CUDA version.
#pragma once
#include <stddef.h>

// The runtime's cudaError_t and the driver's CUresult, which agree on these.
typedef enum {
  SUCCESS = 0,
  OUT_OF_MEMORY = 2,
  INSUFFICIENT_DRIVER = 35,
  INVALID_DEVICE = 101,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
} Status;

typedef enum { UNREGISTERED, HOST, DEVICE } MemoryType;

enum { NOT_CAPTURING = 0, FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8 };

// The beginnings of cudaPointerAttributes and CUlaunchConfig.
typedef struct {
  MemoryType type;
  int device;
  const void *device_pointer, *host_pointer;
} PointerAttributes;

typedef struct {
  unsigned shape[7];  // the grid's x, y, z, the block's x, y, z, and the bytes of dynamic shared memory
} LaunchConfig;

enum { CUDA_12, CUDA_13, NONE = -1 };
static const size_t PROPERTIES_BYTES[] = {[CUDA_12] = 1032, [CUDA_13] = 1008};

// One fact about a device: its cudaDeviceAttr, and its size and offsets in cudaDeviceProp.
typedef struct {
  int attribute, bytes, offset[2];
  size_t value;
} Property;
