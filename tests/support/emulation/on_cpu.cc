// Lets XLA's CPU backend call the shipped handlers, by answering their request for a stream.
#include <cstring>
#include <vector>

#include "xla/ffi/api/c_api.h"

// Which GPU the calls run on, for the tests to set. Each has one stream and one context.
int current_gpu = 0;

namespace {

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* arguments) {
  static int streams[2];
  arguments->stream = &streams[current_gpu];
  return nullptr;
}

XLA_FFI_Error* CallWithStream(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Api* real = frame->api;
  std::vector<char> copy(real->struct_size + sizeof(XLA_FFI_Api));
  auto* api = static_cast<XLA_FFI_Api*>(std::memcpy(copy.data(), real, real->struct_size));
  api->XLA_FFI_Stream_Get = GetStream;
  frame->api = api;
  XLA_FFI_Error* error = handler(frame);
  frame->api = real;
  return error;
}

}  // namespace

extern "C" {

XLA_FFI_Handler* kernel_handler;
XLA_FFI_Handler* cublas_handler;
XLA_FFI_Handler* geam_handler;

XLA_FFI_Error* kernel_on_cpu(XLA_FFI_CallFrame* frame) {
  return CallWithStream(kernel_handler, frame);
}

XLA_FFI_Error* cublas_on_cpu(XLA_FFI_CallFrame* frame) {
  return CallWithStream(cublas_handler, frame);
}

XLA_FFI_Error* geam_on_cpu(XLA_FFI_CallFrame* frame) { return CallWithStream(geam_handler, frame); }

}  // extern "C"
