// D = alpha * op(A) @ op(B) + beta * C by cublasGemmStridedBatchedEx.
//
// The operands are A, B, then C if `has_c` (it shares D's memory), then alpha and beta on the
// device, or neither: alpha is then 1, and beta is 1 with a C and 0 without.
#include <cstdint>

#include "axes.h"
#include "cublas_calls.h"
#include "handlers.h"
#include "libraries.h"

namespace sbgemm {
namespace {

// cuBLAS strides over kBatch. Each further axis is a loop of calls.
enum Axis { kRow, kColumn, kK, kBatch, kFirstLooped };
enum Buffer { kA, kB, kD };

constexpr uintptr_t kWorkspaceAlignment = 256;

int CudaType(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return 0;
    case ffi::F64:
      return 1;
    case ffi::F16:
      return 2;
    case ffi::C64:
      return 4;
    case ffi::C128:
      return 5;
    case ffi::BF16:
      return 14;
    default:
      throw std::runtime_error("malformed call: cuBLAS lacks this element type");
  }
}

ffi::DataType ScalarType(const ffi::AnyBuffer& d) {
  return d.element_type() == ffi::F16 || d.element_type() == ffi::BF16 ? ffi::F32
                                                                       : d.element_type();
}

// A real number followed by a zero is also a complex one.
const void* HostScalar(bool one, ffi::DataType type) {
  alignas(16) static constexpr float kSingleOne[] = {1, 0};
  alignas(16) static constexpr double kDoubleOne[] = {1, 0}, kZero[] = {0, 0};
  if (!one) return kZero;
  if (type == ffi::F64 || type == ffi::C128) return kDoubleOne;
  return kSingleOne;
}

void Prepare(CublasHandle handle, Stream stream, const ffi::AnyBuffer& workspace,
             bool device_scalars) {
  Expect(workspace.size_bytes() > kWorkspaceAlignment, "no workspace");
  char* start = static_cast<char*>(workspace.untyped_data());
  start += -reinterpret_cast<uintptr_t>(start) % kWorkspaceAlignment;
  // Setting the stream drops the workspace, so it goes first.
  CheckCublas(cublas().cublasSetStream_v2(handle, stream), "set cuBLAS's stream");
  CheckCublas(
      cublas().cublasSetWorkspace_v2(handle, start, workspace.size_bytes() - kWorkspaceAlignment),
      "set cuBLAS's workspace");
  CheckCublas(cublas().cublasSetPointerMode_v2(
                  handle, device_scalars ? kPointerModeDevice : kPointerModeHost),
              "set cuBLAS's pointer mode");
  // Otherwise a split k may be summed in half precision.
  CheckCublas(cublas().cublasSetMathMode(handle, kDisallowReducedPrecisionReduction),
              "set cuBLAS's math mode");
}

ffi::Error Initialize(Stream stream, ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ReportErrors([&] {
    ScopedContext context(stream);
    Lease creates_the_handle(context.get());
  });
}

ffi::Error Execute(Stream stream, ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> d,
                   ffi::Result<ffi::AnyBuffer> workspace,
                   ffi::Span<const int32_t> axis_of_dimension, int32_t looped_axes, int32_t op_a,
                   int32_t op_b, int32_t compute_type, bool has_c) {
  return ReportErrors([&] {
    std::vector<ffi::AnyBuffer> inputs = Buffers(operands);
    size_t matrices = has_c ? 3 : 2;
    bool device_scalars = inputs.size() == matrices + 2;
    Expect(device_scalars || inputs.size() == matrices, "wrong number of buffers");
    Expect(!has_c || inputs[2].untyped_data() == d->untyped_data(), "C does not alias D");
    ExpectApart(*d, *workspace);
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!has_c || index != 2) ExpectApart(*d, inputs[index]);
      ExpectApart(*workspace, inputs[index]);
    }
    Expect(looped_axes >= 0, "a negative number of axes");
    for (size_t index = matrices; index < inputs.size(); ++index) {
      Expect(inputs[index].element_type() == ScalarType(*d) && inputs[index].element_count() == 1,
             "alpha or beta is not one number of the compute type");
    }
    const void* alpha =
        device_scalars ? inputs[matrices].untyped_data() : HostScalar(true, ScalarType(*d));
    const void* beta =
        device_scalars ? inputs[matrices + 1].untyped_data() : HostScalar(has_c, ScalarType(*d));

    std::vector<ffi::AnyBuffer> buffers = {inputs[0], inputs[1], *d};
    Axes axes(buffers, axis_of_dimension, kFirstLooped + looped_axes);
    if (d->element_count() == 0) return;
    int64_t lda = op_a == kOpN ? Pitch(axes, kA, kRow, kK) : Pitch(axes, kA, kK, kRow);
    int64_t ldb = op_b == kOpN ? Pitch(axes, kB, kK, kColumn) : Pitch(axes, kB, kColumn, kK);
    int64_t ldd = Pitch(axes, kD, kRow, kColumn);

    int64_t calls = CountCalls(axes, kFirstLooped);
    auto start = [&](Buffer buffer, int64_t call) {
      return static_cast<char*>(buffers[buffer].untyped_data()) +
             OffsetOfCall(axes, buffer, kFirstLooped, call) *
                 ffi::ByteWidth(buffers[buffer].element_type());
    };

    ScopedContext context(stream);
    Lease handle(context.get());
    Prepare(handle.get(), stream, *workspace, device_scalars);
    for (int64_t call = 0; call < calls; ++call) {
      // Column-major cuBLAS sees every matrix transposed, and D^T = op(B)^T @ op(A)^T.
      CheckCublas(cublas().cublasGemmStridedBatchedEx_64(
                      handle.get(), op_b, op_a, axes.extent(kColumn), axes.extent(kRow),
                      axes.extent(kK), alpha,                                                //
                      start(kB, call), CudaType(buffers[kB]), ldb, axes.stride(kB, kBatch),  //
                      start(kA, call), CudaType(buffers[kA]), lda, axes.stride(kA, kBatch),  //
                      beta, start(kD, call), CudaType(*d), ldd, axes.stride(kD, kBatch),
                      axes.extent(kBatch), compute_type, kGemmDefault),
                  "run cublasGemmStridedBatchedEx");
    }
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(SbgemmCublasInitialize, Initialize,
                              ffi::Ffi::BindInitialize()
                                  .Ctx<ffi::PlatformStream<Stream>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(SbgemmCublasExecute, Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<Stream>>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<ffi::Span<const int32_t>>("axis_of_dimension")
                                  .Attr<int32_t>("looped_axes")
                                  .Attr<int32_t>("op_a")
                                  .Attr<int32_t>("op_b")
                                  .Attr<int32_t>("compute_type")
                                  .Attr<bool>("has_c"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace sbgemm
