// What the runtime, the driver and NVML say about the GPU. vLLM and FlashAttention choose their kernels by it.
#include <cstdlib>
#include <cstring>

#include "null_device.h"

static const int CUDA_13 = 13000;

static long number_in(const char* variable) { return atol(getenv(variable)); }

const Gpu& gpu() {
  static const Gpu* described = new Gpu{
      getenv("NULL_GPU_NAME"),
      int(number_in("NULL_GPU_CAPABILITY") / 10),
      int(number_in("NULL_GPU_CAPABILITY") % 10),
      int(number_in("NULL_GPU_MULTIPROCESSORS")),
      int(number_in("NULL_GPU_SHARED_KIB") << 10),
      size_t(number_in("NULL_GPU_MEMORY_GIB")) << 30,
  };
  return *described;
}

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return gpu().major;
    case cudaDevAttrComputeCapabilityMinor: return gpu().minor;
    case cudaDevAttrMultiProcessorCount: return gpu().multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu().shared_bytes_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu().shared_bytes_per_block + 1024;

    // The rest is alike on every GPU, or has no say in the choice of an attention kernel.
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2'000'000;
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case cudaDevAttrClusterLaunch:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrUnifiedAddressing:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

// Each interface has an error type of its own, in which 0 is success.
template <typename Error, typename Value>
static Error answer(Value* destination, Value value) {
  *destination = value;
  return Error(0);
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer<cudaError_t>(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer<cudaError_t>(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer<cudaError_t>(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer<cudaError_t>(version, CUDA_13); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer<cudaError_t>(value, attribute(which));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, gpu().name.c_str());
  properties->major = gpu().major;
  properties->minor = gpu().minor;
  properties->totalGlobalMem = gpu().memory_bytes;
  properties->multiProcessorCount = gpu().multiprocessors;
  properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties->warpSize = attribute(cudaDevAttrWarpSize);
  properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  properties->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  properties->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  properties->canMapHostMemory = attribute(cudaDevAttrCanMapHostMemory);
  properties->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

CUresult cuDeviceGetCount(int* count) { return answer<CUresult>(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int) { return answer<CUresult>(device, 0); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer<CUresult>(device, 0); }
CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext) { return answer<CUresult>(device, 0); }
CUresult cuDriverGetVersion(int* version) { return answer<CUresult>(version, CUDA_13); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  // The driver numbers its attributes as the runtime does.
  return answer<CUresult>(value, attribute(which));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static char the_only_context;
  return answer<CUresult>(context, reinterpret_cast<CUcontext>(&the_only_context));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer<CUresult>(is_active, 1);
}

int nvmlDeviceGetCount_v2(unsigned* count) { return answer<int>(count, 1u); }

int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) {
  make_handle(device);
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = gpu().major;
  return answer<int>(minor, gpu().minor);
}

int nvmlDeviceGetName(void*, char* name, unsigned size) {
  strncpy(name, gpu().name.c_str(), size);
  return 0;
}

int nvmlDeviceGetUUID(void*, char* uuid, unsigned size) {
  strncpy(uuid, "GPU-00000000-0000-0000-0000-000000000000", size);
  return 0;
}
}
