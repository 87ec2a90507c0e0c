// CUDA's error reporting.
#include <cstdio>
#include <utility>

#include "null_device.h"

static thread_local cudaError_t last_error = cudaSuccess;
static const char* const MESSAGE = "an error on the null device; look for a line above that begins with its name";

cudaError_t fail(cudaError_t error, const std::string& cause) {
  fprintf(stderr, "null device: %s\n", cause.c_str());
  return last_error = error;
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t) { return MESSAGE; }
const char* cudaGetErrorName(cudaError_t) { return MESSAGE; }
const char* nvmlErrorString(int) { return MESSAGE; }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = MESSAGE;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
}
