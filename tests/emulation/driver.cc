// A stand-in for the CUDA driver. Its "cubin" is text: the numbers of axes, buffers and results,
// the item sizes, and the command that runs the kernel on the host.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

#include "launch.h"

namespace {

constexpr int kInvalidValue = 1, kLaunchFailed = 719;

struct Program {
  Launch launch;
  std::string command;
  unsigned most_shared_bytes = 48 << 10;
};

thread_local int pushed_contexts = 0;

}  // namespace

extern "C" {

bool has_context() { return pushed_contexts > 0; }

int cuGetErrorString(int, const char** text) { return *text = "the stand-in driver failed", 0; }
int cuStreamGetCtx(void* stream, void** context) { return *context = stream, 0; }
int cuCtxPushCurrent_v2(void*) { return ++pushed_contexts, 0; }
int cuCtxPopCurrent_v2(void**) { return --pushed_contexts, 0; }

int cuLibraryLoadData(Program** library, const char* cubin, ...) {
  Program* program = *library = new Program;
  std::istringstream text(cubin);
  text >> program->launch.axes >> program->launch.buffers >> program->launch.results;
  for (int nth = 0; text && nth < program->launch.buffers; ++nth) {
    text >> program->launch.item_size[nth];
  }
  return std::getline(text, program->command) ? 0 : kInvalidValue;
}

int cuLibraryGetKernel(Program** kernel, Program* library, const char*) {
  return *kernel = library, 0;
}

int cuKernelGetFunction(Program** function, Program* kernel) {
  return *function = kernel, has_context() ? 0 : kInvalidValue;
}

int cuFuncSetAttribute(Program* function, int attribute, int value) {
  function->most_shared_bytes = value;
  return attribute == 8 && value <= 227 << 10 ? 0 : kInvalidValue;
}

int cuLaunchKernel(Program* function, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, void*, int64_t** parameters, void**) {
  if (!blocks || threads > 1024 || shared_bytes > function->most_shared_bytes) return kInvalidValue;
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
