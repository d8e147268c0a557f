// Hopper's products by a warpgroup, which is four warps. They read B from shared memory, and run on
// while the threads do other work. The host emulation in the tests replaces this file.
//
// PTX numbers its operands, so the stub spells those that depend on the product's width: WIDTH,
// the SUMS' numbers, those of the INPUT_s after them, and EACH_SUM with its constraint.
#pragma once

#include <ptx.cuh>

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` of the committed groups are running.
template <int Pending>
INLINE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that a register is in use until its product is awaited. No access
// moves past this.
INLINE void pin(f32& word) { asm volatile("" : "+f"(word)::"memory"); }
INLINE void pin(u32& word) { asm volatile("" : "+r"(word)::"memory"); }

#define WGMMA(k_and_types) "wgmma.mma_async.sync.aligned.m64n" WIDTH k_and_types " {" SUMS "}, "

// Starts adding a 64 x 16 by 16 x n product to the sums. Lane 4g + q of warp w holds row 16w + g at
// columns 2q and 2q + 1, then the row 8 below, and then the same for each further 8 columns.
// `a` and `b` are descriptors. A factor is transposed if its lines do not run along K.
#define DEFINE_WGMMA(T)                                                                           \
  template <bool TransposedA, bool TransposedB, int Sums>                                         \
  INLINE void wgmma(T, f32(&d)[Sums], u64 a, u64 b) {                                             \
    asm volatile(WGMMA("k16.f32." #T "." #T) INPUT_0 "," INPUT_1 ", 1, 1, 1," INPUT_2 "," INPUT_3 \
                                                     ";"                                          \
                 : EACH_SUM("+f", d)                                                              \
                 : "l"(a), "l"(b), "n"(int{TransposedA}), "n"(int{TransposedB}));                 \
  }

DEFINE_WGMMA(f16)
DEFINE_WGMMA(bf16)

// The same over 32 bytes of k, with A in a warp's registers as for `mma`, and B's lines along K.
// Unless it `Adds`, the product replaces the sums.
#define DEFINE_WGMMA_OF_REGISTERS(T, Sum, constraint, k_and_types, options)                      \
  template <bool Adds, int Sums>                                                                 \
  INLINE void wgmma(T, Sum(&d)[Sums], const u32(&a)[4], u64 b) {                                 \
    asm volatile(WGMMA(k_and_types) "{" INPUT_0 "," INPUT_1 "," INPUT_2 "," INPUT_3 "}," INPUT_4 \
                                    "," INPUT_5 options ";"                                      \
                 : EACH_SUM(constraint, d)                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Adds}));          \
  }

DEFINE_WGMMA_OF_REGISTERS(bf16, f32, "+f", "k16.f32.bf16.bf16", ", 1, 1, 0")
DEFINE_WGMMA_OF_REGISTERS(i8, u32, "+r", "k32.s32.s8.s8", "")
DEFINE_WGMMA_OF_REGISTERS(u8, u32, "+r", "k32.s32.u8.u8", "")
