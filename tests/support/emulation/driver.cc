// A stand-in for the CUDA driver. Its "cubin" is text: the numbers of axes, buffers and results,
// 1 if it has slices, the item sizes, and the command that runs the kernel on the host.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "launch.h"

namespace {

constexpr int kInvalidValue = 1, kInvalidContext = 201, kLaunchFailed = 719;

struct Program {
  Launch launch;
  std::string command;
  unsigned most_shared_bytes = 48 << 10;
  void* context = nullptr;  // Of a function, which runs in no other.
};

thread_local std::vector<void*> pushed_contexts;

}  // namespace

extern "C" {

// For the tests to read and set.
std::atomic<int> loaded_libraries = 0, microseconds_to_load = 0;

bool has_context() { return !pushed_contexts.empty(); }

int cuGetErrorString(int, const char** text) { return *text = "the stand-in driver failed", 0; }
int cuStreamGetCtx(void* stream, void** context) { return *context = stream, 0; }
int cuCtxPushCurrent_v2(void* context) { return pushed_contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(void**) { return pushed_contexts.pop_back(), 0; }

int cuLibraryLoadData(Program** library, const char* cubin, ...) {
  ++loaded_libraries;
  usleep(microseconds_to_load);
  Program* program = *library = new Program;
  std::istringstream text(cubin);
  text >> program->launch.axes >> program->launch.buffers >> program->launch.results;
  text >> program->launch.has_slices;
  for (int nth = 0; text && nth < program->launch.buffers; ++nth) {
    text >> program->launch.item_size[nth];
  }
  return std::getline(text, program->command) ? 0 : kInvalidValue;
}

int cuLibraryGetKernel(Program** kernel, Program* library, const char*) {
  return *kernel = library, 0;
}

int cuKernelGetFunction(Program** function, Program* kernel) {
  if (!has_context()) return kInvalidValue;
  *function = new Program(*kernel);
  return (*function)->context = pushed_contexts.back(), 0;
}

int cuFuncSetAttribute(Program* function, int attribute, int value) {
  function->most_shared_bytes = value;
  return attribute == 8 && value <= 227 << 10 ? 0 : kInvalidValue;
}

int cuLaunchKernel(Program* function, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, void*, int64_t** parameters, void**) {
  if (!blocks || threads > 1024 || shared_bytes > function->most_shared_bytes) return kInvalidValue;
  if (!has_context() || function->context != pushed_contexts.back()) return kInvalidContext;
  Launch launch = function->launch;
  launch.blocks = blocks;
  launch.threads = threads;
  launch.shared_bytes = shared_bytes;
  const int64_t* arguments = parameters[0];
  auto data = [&](int buffer) {
    return reinterpret_cast<void*>(arguments[launch.pointer_word(buffer)]);
  };

  char path[] = "/tmp/sbgemm-launch-XXXXXX";
  FILE* file = fdopen(mkstemp(path), "wb");
  std::fwrite(&launch, sizeof launch, 1, file);
  std::fwrite(arguments, sizeof(int64_t), launch.words(), file);
  for (int buffer = 0; buffer < launch.inputs(); ++buffer) {
    std::fwrite(data(buffer), 1, launch.bytes(arguments, buffer), file);
  }
  std::fclose(file);

  FILE* output = popen((function->command + " < " + path).c_str(), "r");
  bool complete = true;
  for (int buffer = launch.inputs(); buffer < launch.buffers; ++buffer) {
    size_t bytes = launch.bytes(arguments, buffer);
    complete &= std::fread(data(buffer), 1, bytes, output) == bytes;
  }
  bool clean = pclose(output) == 0;
  unlink(path);
  return complete && clean ? 0 : kLaunchFailed;
}

}  // extern "C"
