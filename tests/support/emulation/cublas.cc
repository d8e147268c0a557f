// A strict, column-major stand-in for cuBLAS. It refuses whatever the manual does not allow, and
// like the real one it lets NaN through a zero alpha.
#include <algorithm>
#include <atomic>
#include <bit>
#include <complex>
#include <cstdint>

extern "C" bool has_context();

namespace {

constexpr int kInvalidValue = 7, kNotSupported = 15;
enum Type { kF32 = 0, kF64 = 1, kF16 = 2, kC64 = 4, kC128 = 5, kBF16 = 14 };
enum Compute { k32F = 68, k64F = 70, kTF32 = 77 };
using Number = std::complex<double>;

struct Handle {
  void* stream = nullptr;
  void* workspace = nullptr;
  int math_mode = 0;
};

Number Read(const void* data, int type, int64_t at) {
  switch (type) {
    case kF16:
      return static_cast<double>(static_cast<const _Float16*>(data)[at]);
    case kBF16:
      return std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[at]} << 16);
    case kF32:
      return static_cast<const float*>(data)[at];
    case kF64:
      return static_cast<const double*>(data)[at];
    case kC64:
      return static_cast<const std::complex<float>*>(data)[at];
    default:
      return static_cast<const Number*>(data)[at];
  }
}

void Write(void* data, int type, int64_t at, Number value) {
  uint32_t bits = std::bit_cast<uint32_t>(static_cast<float>(value.real()));
  if (type == kF16) static_cast<_Float16*>(data)[at] = value.real();
  if (type == kBF16) static_cast<uint16_t*>(data)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type == kF32) static_cast<float*>(data)[at] = value.real();
  if (type == kF64) static_cast<double*>(data)[at] = value.real();
  if (type == kC64) static_cast<std::complex<float>*>(data)[at] = value;
  if (type == kC128) static_cast<Number*>(data)[at] = value;
}

bool Supported(int a, int b, int c, int compute) {
  if (a != b) return false;
  if (a == kF16 || a == kBF16) return compute == k32F && (c == a || c == kF32);
  if (a == kF64 || a == kC128) return compute == k64F && c == a;
  return (compute == k32F || compute == kTF32) && c == a;
}

double RoundToTF32(double x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(static_cast<float>(x)) + 0x1000) & ~0x1fffu);
}

template <Type type>
int Geam(Handle* handle, int op_a, int op_b, int64_t m, int64_t n, const void* alpha_at,
         const void* a, int64_t lda, const void* beta_at, const void* b, int64_t ldb, void* c,
         int64_t ldc) {
  bool fits = lda >= (op_a ? n : m) && ldb >= (op_b ? n : m) && ldc >= m;
  if (!has_context() || !handle->stream || !fits || std::min(m, n) < 1 || c == a || c == b) {
    return kInvalidValue;
  }
  auto term = [&](Number scalar, const void* data, int op, int64_t ld, int64_t i, int64_t j) {
    Number x = Read(data, type, op ? j + i * ld : i + j * ld);
    if (type == kF32 || type == kF64) return Number(scalar.real() * x.real());
    return scalar * (op == 2 ? std::conj(x) : x);
  };
  Number alpha = Read(alpha_at, type, 0), beta = Read(beta_at, type, 0);
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t i = 0; i < m; ++i) {
      Number addend = beta == 0.0 ? 0.0 : term(beta, b, op_b, ldb, i, j);
      Write(c, type, i + j * ldc, term(alpha, a, op_a, lda, i, j) + addend);
    }
  }
  return 0;
}

}  // namespace

extern "C" {

const char* cublasGetStatusString(int status) {
  return status == kNotSupported ? "CUBLAS_STATUS_NOT_SUPPORTED" : "CUBLAS_STATUS_INVALID_VALUE";
}

std::atomic<int> created_handles;

int cublasCreate_v2(Handle** handle) {
  ++created_handles;
  return *handle = new Handle, has_context() ? 0 : kInvalidValue;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  handle->workspace = nullptr;
  return 0;
}

int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
  handle->workspace = workspace;
  return reinterpret_cast<uintptr_t>(workspace) % 256 == 0 && bytes >= 16 << 10 ? 0 : kInvalidValue;
}

int cublasSetPointerMode_v2(Handle*, int mode) {
  return mode == 0 || mode == 1 ? 0 : kInvalidValue;
}
int cublasSetMathMode(Handle* handle, int mode) { return handle->math_mode = mode, 0; }

int cublasGemmStridedBatchedEx_64(Handle* handle, int op_a, int op_b, int64_t m, int64_t n,
                                  int64_t k, const void* alpha_at, const void* a, int a_type,
                                  int64_t lda, long long a_stride, const void* b, int b_type,
                                  int64_t ldb, long long b_stride, const void* beta_at, void* c,
                                  int c_type, int64_t ldc, long long c_stride, int64_t batch,
                                  int compute, int) {
  bool ready = has_context() && handle->stream && handle->workspace && handle->math_mode == 16;
  bool fits = lda >= (op_a ? k : m) && ldb >= (op_b ? n : k) && ldc >= m;
  if (!ready || !fits || std::min({m, n, k, batch}) < 1 || (batch > 1 && c_stride == 0)) {
    return kInvalidValue;
  }
  if (!Supported(a_type, b_type, c_type, compute)) return kNotSupported;

  auto element = [&](const void* data, int op, int64_t ld, int64_t start, int64_t i, int64_t j) {
    Number x = Read(data, a_type, start + (op ? j + i * ld : i + j * ld));
    if (compute == kTF32) x = {RoundToTF32(x.real()), RoundToTF32(x.imag())};
    return op == 2 ? std::conj(x) : x;
  };
  bool complex = a_type == kC64 || a_type == kC128;
  auto times = [&](Number x, Number y) { return complex ? x * y : Number(x.real() * y.real()); };
  int scalar_type = c_type == kF16 || c_type == kBF16 ? kF32 : c_type;
  Number alpha = Read(alpha_at, scalar_type, 0), beta = Read(beta_at, scalar_type, 0);
  for (int64_t item = 0; item < batch; ++item) {
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) {
        Number sum = 0;
        for (int64_t l = 0; l < k; ++l) {
          sum += times(element(a, op_a, lda, item * a_stride, i, l),
                       element(b, op_b, ldb, item * b_stride, l, j));
        }
        int64_t at = item * c_stride + i + j * ldc;
        Number addend = beta == 0.0 ? 0.0 : times(beta, Read(c, c_type, at));
        Write(c, c_type, at, times(alpha, sum) + addend);
      }
    }
  }
  return 0;
}

#define DEFINE_GEAM(name, type)                                                               \
  int name(Handle* handle, int op_a, int op_b, int64_t m, int64_t n, const void* alpha,       \
           const void* a, int64_t lda, const void* beta, const void* b, int64_t ldb, void* c, \
           int64_t ldc) {                                                                     \
    return Geam<type>(handle, op_a, op_b, m, n, alpha, a, lda, beta, b, ldb, c, ldc);         \
  }

DEFINE_GEAM(cublasSgeam_64, kF32)
DEFINE_GEAM(cublasDgeam_64, kF64)
DEFINE_GEAM(cublasCgeam_64, kC64)
DEFINE_GEAM(cublasZgeam_64, kC128)

}  // extern "C"
