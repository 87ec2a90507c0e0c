// A CUDA device that computes nothing. Preloaded, it stands in for the CUDA runtime, the driver, NVML and cuBLAS.
// Entry points that no file here defines succeed and do nothing; library.py generates them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <mutex>
#include <string>

// gpu.cpp: the GPU that gpus.py describes in the environment.
struct Gpu {
  std::string name;
  int major, minor;
  int multiprocessors;
  int shared_bytes_per_block;
  size_t memory_bytes;
};
const Gpu& gpu();

// streams.cpp: adds work to the graph that `stream` is capturing, or else to the trace.
void enqueue(void* stream, const std::string& line);
bool is_capturing(void* stream);
cudaError_t block_host(const std::string& call);

// trace.cpp
void write_trace(const std::string& line);

// errors.cpp: prints the cause, and keeps the error for cudaGetLastError.
cudaError_t fail(cudaError_t error, const std::string& cause);

// Libraries call in before this one's constructors have run and after its destructors, so each global is made on
// first use and never destroyed.
template <typename State>
State& global() {
  static State* state = new State;
  return *state;
}

// One lock guards every global.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(global<std::recursive_mutex>()) {}
};

// Streams, events, modules and contexts need nothing but an address of their own.
template <typename Handle>
void make_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
}
