// Device and pinned memory. Both are host pages that cost nothing until they are written, and no kernel writes,
// so an 80 GiB KV cache is free. Copies are real: the host reads back what it stored.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "null_device.h"

static const size_t ALIGNMENT = 2 << 20;
// What a real driver keeps for itself.
static const size_t CONTEXT_BYTES = 500 << 20;
// Only weights and KV caches are filled or moved in larger pieces, and nothing reads them.
static const size_t LARGEST_WRITE = 16 << 20;

class Allocations {
 public:
  void* allocate(size_t size) {
    void* pages = mmap(nullptr, size + ALIGNMENT, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    void* start = reinterpret_cast<void*>((uintptr_t(pages) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    add(start, size);
    return start;
  }

  void free(void* start) { munmap(start, remove(start)); }

  void add(void* start, size_t size) {
    Lock lock;
    sizes_[uintptr_t(start)] = size;
    total_bytes += size;
  }

  size_t remove(void* start) {
    Lock lock;
    auto entry = sizes_.extract(uintptr_t(start));
    size_t size = entry ? entry.mapped() : 0;
    total_bytes -= size;
    return size;
  }

  bool contains(const void* pointer) const {
    Lock lock;
    auto next = sizes_.upper_bound(uintptr_t(pointer));
    if (next == sizes_.begin()) return false;
    auto [start, size] = *std::prev(next);
    return uintptr_t(pointer) < start + size;
  }

  size_t total_bytes = 0;

 private:
  std::map<uintptr_t, size_t> sizes_;
};

struct Memory {
  Allocations device, pinned;
  // The driver can also reserve addresses and back them later, which is how vLLM grows its KV cache.
  Allocations reserved;
  size_t backing_bytes = 0;
};

static Memory& memory() { return global<Memory>(); }

static size_t free_bytes() {
  return gpu().memory_bytes - CONTEXT_BYTES - memory().device.total_bytes - memory().backing_bytes;
}

static bool is_on_device(const void* pointer) {
  return memory().device.contains(pointer) || memory().reserved.contains(pointer);
}

static bool is_visible_to_kernels(const void* pointer) {
  return is_on_device(pointer) || memory().pinned.contains(pointer);
}

static void copy(void* destination, const void* source, size_t size) {
  if (size <= LARGEST_WRITE || !is_on_device(destination)) memmove(destination, source, size);
}

extern "C" {

size_t null_device_pinned_bytes() { return memory().pinned.total_bytes; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = free_bytes();
  *total = gpu().memory_bytes;
  return cudaSuccess;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) { return CUresult(cudaMemGetInfo(free, total)); }

struct NvmlMemory {
  size_t total, free, used;
};

int nvmlDeviceGetMemoryInfo(void*, NvmlMemory* info) {
  *info = {gpu().memory_bytes, free_bytes(), gpu().memory_bytes - free_bytes()};
  return 0;
}

cudaError_t cudaMalloc(void** start, size_t size) {
  if (size > free_bytes()) return fail(cudaErrorMemoryAllocation, "out of device memory");
  *start = memory().device.allocate(size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) {
  memory().device.free(start);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  *start = memory().pinned.allocate(size);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* start) {
  memory().pinned.free(start);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  memory().pinned.add(start, size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  memory().pinned.remove(start);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned) {
  *on_device = on_host;
  return cudaSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *size = ALIGNMENT;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *start = CUdeviceptr(memory().reserved.allocate(size));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  memory().reserved.free(reinterpret_cast<void*>(start));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* backing, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  Lock lock;
  if (size > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  memory().backing_bytes += size;
  *backing = CUmemGenericAllocationHandle(new size_t(size));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle backing) {
  Lock lock;
  memory().backing_bytes -= *reinterpret_cast<size_t*>(backing);
  return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (memory().pinned.contains(pointer)) attributes->type = cudaMemoryTypeHost;
  if (is_on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

// Triton asks this of each pointer that it hands to a kernel, so a tensor left on the CPU fails as on a GPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (!is_visible_to_kernels(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER || which == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
    *static_cast<CUdeviceptr*>(value) = pointer;
  } else {
    *static_cast<int*>(value) = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind) {
  copy(destination, source, size);
  return block_host("cudaMemcpy");
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  enqueue(stream, "launch 1,1,1 memcpy");
  if (!is_capturing(stream)) copy(destination, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* destination, int value, size_t size) {
  if (size <= LARGEST_WRITE) memset(destination, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t stream) {
  enqueue(stream, "launch 1,1,1 memset");
  return is_capturing(stream) ? cudaSuccess : cudaMemset(destination, value, size);
}
}
