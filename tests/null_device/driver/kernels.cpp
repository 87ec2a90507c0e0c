// Kernel launches. Each is checked against the GPU's limits and written to the trace; none runs.
#include <cxxabi.h>

#include <map>
#include <vector>

#include "null_device.h"

static const unsigned MAX_GRID_HEIGHT = 65535;

using KernelNames = std::map<const void*, std::string>;

static std::string name_of(const void* kernel) {
  Lock lock;
  std::string& name = global<KernelNames>()[kernel];
  if (name.rfind("_Z", 0) == 0) {
    // The template arguments tell FlashAttention's variants apart.
    char* readable = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr);
    if (readable) name = readable;
    free(readable);
  }
  return name;
}

static cudaError_t launch(const void* kernel, dim3 grid, size_t shared_bytes, void* stream) {
  using std::to_string;
  std::string line =
      "launch " + to_string(grid.x) + "," + to_string(grid.y) + "," + to_string(grid.z) + " " + name_of(kernel);
  if (!grid.x || !grid.y || !grid.z || grid.y > MAX_GRID_HEIGHT || grid.z > MAX_GRID_HEIGHT) {
    return fail(cudaErrorInvalidConfiguration, "no GPU has this grid: " + line);
  }
  if (shared_bytes > size_t(gpu().shared_bytes_per_block)) {
    return fail(cudaErrorInvalidValue, to_string(shared_bytes) + " bytes of shared memory are too many: " + line);
  }
  enqueue(stream, line);
  return cudaSuccess;
}

// nvcc turns `kernel<<<grid, block, shared_bytes, stream>>>` into a push of those four, a pop and a launch.
struct CallConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
static thread_local std::vector<CallConfiguration> configurations;

extern "C" {

// Through the runtime: the compiled kernels of PyTorch, vLLM and FlashAttention 2 and 3.

void** __cudaRegisterFatBinary(void*) { return new void*; }

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  Lock lock;
  global<KernelNames>()[kernel] = name;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configurations.back().grid;
  *block = configurations.back().block;
  *shared_bytes = configurations.back().shared_bytes;
  *stream = configurations.back().stream;
  configurations.pop_back();
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3, void**, size_t shared_bytes, void* stream) {
  return launch(kernel, grid, shared_bytes, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  return launch(kernel, grid, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  return launch(kernel, config->gridDim, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  // PyTorch's kernels dispatch on this. They are not built for 8.9, which runs the code of 8.6.
  attributes->ptxVersion = attributes->binaryVersion = gpu().major * 10 + std::min(gpu().minor, 6);
  attributes->maxDynamicSharedSizeBytes = gpu().shared_bytes_per_block;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int threads,
                                                                   size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void*, const cudaLaunchConfig_t*) {
  *clusters = 16;
  return cudaSuccess;
}

// Through the driver: the kernels of Triton and Inductor.

CUresult cuModuleLoad(CUmodule* module, const char*) {
  make_handle(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  Lock lock;
  make_handle(kernel);
  global<KernelNames>()[*kernel] = name;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

// The driver numbers these errors as the runtime does.
CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                        unsigned shared_bytes, CUstream stream, void**, void**) {
  return CUresult(launch(kernel, dim3(x, y, z), shared_bytes, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  return CUresult(launch(kernel, grid, config->sharedMemBytes, config->hStream));
}
}
