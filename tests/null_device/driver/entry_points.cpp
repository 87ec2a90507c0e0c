// Callers that look driver functions up by name get those of this library.
#include <dlfcn.h>

#include "null_device.h"

static void* newest_version_of(const std::string& name) {
  static void* this_library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (const char* version : {"_v3", "_v2", ""}) {
    if (void* function = dlsym(this_library, (name + version).c_str())) return function;
  }
  return nullptr;
}

extern "C" {

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  *function = newest_version_of(name);
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = newest_version_of(name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// NVIDIA's own runtime asks for private tables. Told that they exist, it would jump through null pointers.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
}
