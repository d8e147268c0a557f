// Runs the CPU kernel that a call carries, on the threads that XLA lends.
#include "cpu_handler.h"

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <shared_mutex>
#include <thread>
#include <utility>
#include <vector>

#include "handlers.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace sbgemm {
namespace {

// As jax_sbgemm/_regions/cpu/kernel.py defines it.
using Kernel = void (*)(void* const* buffers, void* scratch, int32_t problems, int32_t part,
                        int32_t start, int32_t groups);

// A part takes 10 us or more, and waking a thread about as long as a few.
constexpr int64_t kPartsOfAThread = 3, kWokenByEach = 3;

struct Kernels {
  std::shared_mutex mutex;
  std::map<std::string, Kernel, std::less<>> by_digest;
  CpuLoader loader;
};

// It outlives the interpreter, whose function it holds.
Kernels& kernels() {
  static auto& all = *new Kernels;
  return all;
}

Kernel Find(std::string_view digest) {
  std::shared_lock lock(kernels().mutex);
  auto found = kernels().by_digest.find(digest);
  return found == kernels().by_digest.end() ? nullptr : found->second;
}

// XLA flushes subnormal numbers to zero. So does every thread here, so that all give the same bits.
class ScopedFlush {
 public:
  ScopedFlush() : before_(Get()) { Set(before_ | kFlush); }
  ~ScopedFlush() { Set(before_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  uint64_t before_;
};

void* ThreadsScratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines.resize(bytes / sizeof(Line) + 1);
  return lines.data();
}

// A thread starts on the same stretch of the batch in every call, as its cache may still have that.
size_t ThreadsNumber() {
  static std::atomic<size_t> count{0};
  thread_local size_t number = count++;
  return number;
}

// The parts depend only on the batch, so a sum over it has one order whoever takes them.
struct Job : std::enable_shared_from_this<Job> {
  struct alignas(64) Stretch {
    std::atomic<int64_t> taken{0};
  };

  Kernel kernel;
  std::vector<void*> buffers;
  int64_t problems, width, groups_of_part, scratch_bytes, parts;
  ffi::ThreadPool* pool;
  std::vector<Stretch> stretches;
  std::atomic<int64_t> done{0}, helpers_to_wake{0};

  // The call waits while a part is taken and not done. Only then do its pool and buffers last.
  void Work() {
    void* scratch = ThreadsScratch(scratch_bytes);
    ScopedFlush flush;
    int64_t count = stretches.size(), finished = 0;
    for (int64_t turn = 0; turn < count; ++turn) {
      int64_t nth = (ThreadsNumber() + turn) % count;
      int64_t first = parts * nth / count, end = parts * (nth + 1) / count;
      for (int64_t part; (part = first + stretches[nth].taken++) < end; ++finished) {
        if (!finished) WakeHelpers();
        int64_t start = part * groups_of_part * width;
        int64_t groups = std::min(groups_of_part, (problems - start + width - 1) / width);
        kernel(buffers.data(), scratch, problems, part, start, groups);
      }
    }
    done += finished;
  }

  // Waking a thread takes microseconds, so each wakes only a few more.
  void WakeHelpers() noexcept {
    for (int count = 0; count < kWokenByEach && helpers_to_wake-- > 0; ++count) {
      pool->Schedule([job = shared_from_this()] {
        try {
          job->Work();
        } catch (const std::bad_alloc&) {  // The others then take its parts.
        }
      });
    }
  }
};

ffi::Error Execute(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view code, std::string_view processor, std::string_view digest,
                   ffi::Span<const int64_t> numbers, ffi::Span<const int64_t> sizes,
                   ffi::Span<const int64_t> overwritten) {
  return ReportErrors([&] {
    auto job = std::make_shared<Job>();
    if (!(job->kernel = Find(digest))) {
      kernels().loader(code, processor, digest);
      Expect((job->kernel = Find(digest)), "its kernel did not load");
    }
    auto buffers = AllBuffers(operands, results, overwritten);
    Expect(buffers.size() == sizes.size(), "wrong number of buffers");
    for (size_t index = 0; index < buffers.size(); ++index) {
      Expect(static_cast<int64_t>(buffers[index].size_bytes()) == sizes[index],
             "the kernel was compiled for other sizes");
      job->buffers.push_back(buffers[index].untyped_data());
    }
    Expect(numbers.size() == 4 && numbers[1] > 0 && numbers[2] > 0, "bad numbers");
    job->problems = numbers[0], job->width = numbers[1];
    job->groups_of_part = numbers[2], job->scratch_bytes = numbers[3];
    int64_t of_part = job->groups_of_part * job->width;
    job->parts = (job->problems + of_part - 1) / of_part;

    job->pool = &pool;
    int64_t threads =
        std::max<int64_t>(std::min(pool.num_threads(), job->parts / kPartsOfAThread), 1);
    job->stretches = std::vector<Job::Stretch>(threads);
    job->helpers_to_wake = threads - 1;
    job->Work();
    // It waits only for parts that are running, so a busy pool cannot hold it up.
    while (job->done < job->parts) std::this_thread::yield();
  });
}

}  // namespace

void SetCpuLoader(CpuLoader loader) { kernels().loader = std::move(loader); }

void AddCpuKernel(const std::string& digest, uintptr_t address) {
  std::lock_guard lock(kernels().mutex);
  kernels().by_digest.emplace(digest, reinterpret_cast<Kernel>(address));
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(SbgemmCpuExecute, Execute,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("code")
                                  .Attr<std::string_view>("processor")
                                  .Attr<std::string_view>("digest")
                                  .Attr<ffi::Span<const int64_t>>("numbers")
                                  .Attr<ffi::Span<const int64_t>>("sizes")
                                  .Attr<ffi::Span<const int64_t>>("overwritten"));

}  // namespace sbgemm
