// The file that lists what the device was asked to do, an event a line. trace.py reads it.
#include <cstdio>

#include "null_device.h"

static FILE* trace = nullptr;

void write_trace(const std::string& line) {
  Lock lock;
  if (trace) fprintf(trace, "%s\n", line.c_str());
}

extern "C" {

void null_device_start_trace(const char* path) {
  Lock lock;
  trace = fopen(path, "w");
  // By lines, so that a crash leaves the events that led to it.
  setlinebuf(trace);
}

void null_device_write(const char* line) { write_trace(line); }
void null_device_enqueue(void* stream, const char* line) { enqueue(stream, line); }
}
