// Hopper's products by a warpgroup, which is four warps. They read both factors from shared memory,
// and run on while the threads do other work. The host emulation in the tests replaces this file.
#pragma once

#include <ptx.cuh>

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Between a thread's writes to shared memory and the barrier after which a product reads them.
INLINE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` of the committed groups are running.
template <int Pending>
INLINE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that a sum changes until it is awaited. No access moves past this.
INLINE void pin(f32& sum) { asm volatile("" : "+f"(sum)::"memory"); }

#define SUMS_4(at) "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_64(at) SUMS_16(at), SUMS_16(at + 16), SUMS_16(at + 32), SUMS_16(at + 48)
#define SUMS_128(at) SUMS_64(at), SUMS_64(at + 64)

#define NAMES_64                                                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, " \
  "%56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                              \
  NAMES_64                                                                                     \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// Starts adding a 64 x 16 by 16 x n product to the sums. Lane 4g + q of warp w holds row 16w + g at
// columns 2q and 2q + 1, then the row 8 below, and then the same for each further 8 columns.
// `a` and `b` are descriptors. A factor is transposed if its lines do not run along K.
#define DEFINE_WGMMA(T, n, sums, others)                                                       \
  template <bool TransposedA, bool TransposedB>                                                \
  INLINE void wgmma(T, f32(&d)[sums], u64 a, u64 b) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #T "." #T " {" NAMES_##sums \
                 "}, " others ";"                                                              \
                 : SUMS_##sums(0)                                                              \
                 : "l"(a), "l"(b), "n"(int{TransposedA}), "n"(int{TransposedB}));              \
  }

#define DEFINE_WGMMAS(T)                                  \
  DEFINE_WGMMA(T, 128, 64, "%64, %65, 1, 1, 1, %66, %67") \
  DEFINE_WGMMA(T, 256, 128, "%128, %129, 1, 1, 1, %130, %131")

DEFINE_WGMMAS(f16)
DEFINE_WGMMAS(bf16)
