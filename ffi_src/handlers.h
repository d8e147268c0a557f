// The XLA FFI handlers, and what they share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace sbgemm {

namespace ffi = xla::ffi;

// Whatever loads or allocates runs in the initialize stage, so that a CUDA graph can capture the
// execute stage.
XLA_FFI_DECLARE_HANDLER_SYMBOL(SbgemmKernelInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SbgemmKernelExecute);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SbgemmCublasInitialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SbgemmCublasExecute);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SbgemmGeamExecute);
XLA_FFI_DECLARE_HANDLER_SYMBOL(SbgemmCpuExecute);

inline void Expect(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(std::string("malformed call: ") + otherwise);
}

// Blocks run in no fixed order, so a result that lay over another buffer would be silently wrong.
// jax_sbgemm/_routes/aliasing.py keeps XLA from arranging that.
inline void ExpectApart(const ffi::AnyBuffer& result, const ffi::AnyBuffer& other) {
  auto start = [](const ffi::AnyBuffer& x) {
    return reinterpret_cast<uintptr_t>(x.untyped_data());
  };
  auto end = [&](const ffi::AnyBuffer& x) { return start(x) + x.size_bytes(); };
  if (std::max(start(result), start(other)) < std::min(end(result), end(other))) {
    throw std::runtime_error(
        "a result overlaps another buffer of the same call, and would be wrong. Please report "
        "this. Meanwhile, set XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
  }
}

// An exception that reached XLA would abort the process.
template <class Body>
ffi::Error ReportErrors(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_sbgemm: ") + error.what());
  }
}

inline std::vector<ffi::AnyBuffer> Buffers(ffi::RemainingArgs operands) {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t index = 0; index < operands.size(); ++index) {
    auto operand = operands.get<ffi::AnyBuffer>(index);
    Expect(operand.has_value(), "an operand is not an array");
    buffers.push_back(*operand);
  }
  return buffers;
}

// `overwritten` may give each result an operand that it can lie exactly over, or -1.
inline std::vector<ffi::AnyBuffer> AllBuffers(ffi::RemainingArgs operands,
                                              ffi::RemainingRets results,
                                              ffi::Span<const int64_t> overwritten) {
  std::vector<ffi::AnyBuffer> buffers = Buffers(operands);
  for (size_t index = 0; index < results.size(); ++index) {
    auto found = results.get<ffi::AnyBuffer>(index);
    Expect(found.has_value(), "a result is not an array");
    const ffi::AnyBuffer& result = **found;
    for (size_t other = 0; other < buffers.size(); ++other) {
      bool may = index < overwritten.size() && overwritten[index] == static_cast<int64_t>(other);
      if (!may || result.untyped_data() != buffers[other].untyped_data()) {
        ExpectApart(result, buffers[other]);
      }
    }
    buffers.push_back(result);
  }
  return buffers;
}

}  // namespace sbgemm
