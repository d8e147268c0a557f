// D = alpha * op(A) + beta * op(B) by cublas<t>geam, one call for each matrix of a batch.
//
// All five buffers have one element type, and the scalars are on the device.
#include <cstdint>

#include "axes.h"
#include "cublas_calls.h"
#include "handlers.h"
#include "libraries.h"

namespace sbgemm {
namespace {

enum Axis { kRow, kColumn, kFirstLooped };
enum Buffer { kA, kB, kD };

Geam GeamFor(ffi::DataType type) {
  switch (type) {
    case ffi::F32:
      return cublas().cublasSgeam_64;
    case ffi::F64:
      return cublas().cublasDgeam_64;
    case ffi::C64:
      return cublas().cublasCgeam_64;
    case ffi::C128:
      return cublas().cublasZgeam_64;
    default:
      throw std::runtime_error("malformed call: geam lacks this element type");
  }
}

int64_t PitchFor(const Axes& axes, Buffer buffer, int op) {
  return op == kOpN ? Pitch(axes, buffer, kRow, kColumn) : Pitch(axes, buffer, kColumn, kRow);
}

ffi::Error Execute(Stream stream, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::AnyBuffer alpha,
                   ffi::AnyBuffer beta, ffi::Result<ffi::AnyBuffer> d,
                   ffi::Span<const int32_t> axis_of_dimension, int32_t looped_axes, int32_t op_a,
                   int32_t op_b) {
  return ReportErrors([&] {
    for (const ffi::AnyBuffer& input : {a, b, alpha, beta}) {
      Expect(input.element_type() == d->element_type(), "the element types differ");
      ExpectApart(*d, input);
    }
    Expect(alpha.element_count() == 1 && beta.element_count() == 1, "a scalar is not one number");
    Expect(looped_axes >= 0, "a negative number of axes");
    std::vector<ffi::AnyBuffer> buffers = {a, b, *d};
    Axes axes(buffers, axis_of_dimension, kFirstLooped + looped_axes);
    if (d->element_count() == 0) return;
    Geam geam = GeamFor(d->element_type());
    auto start = [&](Buffer buffer, int64_t call) {
      return static_cast<char*>(buffers[buffer].untyped_data()) +
             OffsetOfCall(axes, buffer, kFirstLooped, call) * ffi::ByteWidth(d->element_type());
    };

    ScopedContext context(stream);
    Lease handle(context.get());
    CheckCublas(cublas().cublasSetStream_v2(handle.get(), stream), "set cuBLAS's stream");
    CheckCublas(cublas().cublasSetPointerMode_v2(handle.get(), kPointerModeDevice),
                "set cuBLAS's pointer mode");
    for (int64_t call = 0; call < CountCalls(axes, kFirstLooped); ++call) {
      // Column-major cuBLAS sees every matrix transposed, which changes no op of a sum.
      CheckCublas(geam(handle.get(), op_a, op_b, axes.extent(kColumn), axes.extent(kRow),
                       alpha.untyped_data(), start(kA, call), PitchFor(axes, kA, op_a),
                       beta.untyped_data(), start(kB, call), PitchFor(axes, kB, op_b),
                       start(kD, call), PitchFor(axes, kD, kOpN)),
                  "run cuBLAS's geam");
    }
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SbgemmGeamExecute, Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<Stream>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<ffi::Span<const int32_t>>("axis_of_dimension")
                                  .Attr<int32_t>("looped_axes")
                                  .Attr<int32_t>("op_a")
                                  .Attr<int32_t>("op_b"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace sbgemm
