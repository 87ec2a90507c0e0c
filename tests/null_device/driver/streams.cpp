// Streams, events and CUDA graphs. A graph is the list of trace lines that it captured; a replay writes them again.
// As on a GPU, a capture fails if the host waits for the device during it, or if a side stream is left unjoined.
#include <map>
#include <vector>

#include "null_device.h"

using Graph = std::vector<std::string>;

// Where a stream stands in a capture: for each stream, how many pieces of its work this one has waited for.
using Progress = std::map<void*, int>;

// PyTorch captures one graph at a time.
struct Capture {
  Graph* graph = nullptr;
  unsigned long long id = 0;
  std::map<void*, Progress> streams;
  std::map<cudaEvent_t, Progress> events;
};

static Capture& capture() { return global<Capture>(); }

bool is_capturing(void* stream) {
  Lock lock;
  return capture().streams.count(stream);
}

void enqueue(void* stream, const std::string& line) {
  Lock lock;
  if (!is_capturing(stream)) return write_trace(line);
  capture().graph->push_back(line);
  capture().streams[stream][stream]++;
}

cudaError_t block_host(const std::string& call) {
  Lock lock;
  if (capture().graph) return fail(cudaErrorStreamCaptureUnsupported, call + " during a graph capture");
  write_trace("sync " + call);
  return cudaSuccess;
}

static bool has_joined_every_stream(void* origin) {
  for (auto& [stream, progress] : capture().streams) {
    if (capture().streams[origin][stream] < progress[stream]) return false;
  }
  return true;
}

extern "C" {

cudaError_t cudaDeviceSynchronize() { return block_host("cudaDeviceSynchronize"); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return block_host("cudaStreamSynchronize"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return block_host("cudaEventSynchronize"); }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  make_handle(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  make_handle(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

// Autotuners divide by it.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock;
  capture().events.erase(event);
  if (is_capturing(stream)) capture().events[event] = capture().streams[stream];
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// Waiting for a captured event draws a side stream into the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Lock lock;
  if (!capture().events.count(event)) return cudaSuccess;
  Progress& progress = capture().streams[stream];
  for (auto [other, done] : capture().events[event]) progress[other] = std::max(progress[other], done);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Lock lock;
  capture().graph = new Graph;
  capture().id++;
  capture().streams[stream] = {};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock;
  bool is_joined = has_joined_every_stream(stream);
  *graph = reinterpret_cast<cudaGraph_t>(capture().graph);
  capture() = {.id = capture().id};
  return is_joined ? cudaSuccess : fail(cudaErrorStreamCaptureUnjoined, "a capture left a side stream unjoined");
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* num_dependencies) {
  Lock lock;
  if (id) *id = capture().id;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture().graph);
  if (num_dependencies) *num_dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const std::string& line : *reinterpret_cast<Graph*>(executable)) enqueue(stream, line);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* bytes) {
  *static_cast<size_t*>(bytes) = 0;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  if (!is_capturing(stream)) function(argument);
  return cudaSuccess;
}
}
