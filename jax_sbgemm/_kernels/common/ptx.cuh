// Every instruction that C++ cannot spell. The host emulation in the tests replaces this file.
#pragma once

#include "types.cuh"

#define INLINE __device__ __forceinline__
#define OUT_OF_LINE __device__ __noinline__
#define KERNEL(threads, blocks_per_sm) \
  extern "C" __global__ __launch_bounds__(threads, greatest(blocks_per_sm - FEWER_BLOCKS, 1))

INLINE unsigned thread_index() { return threadIdx.x; }
INLINE unsigned block_index() { return blockIdx.x; }
INLINE void synchronize_block() { __syncthreads(); }
// The same, which also says whether it is true for any thread.
INLINE bool synchronize_block_or(bool it_is) { return __syncthreads_or(it_is); }
INLINE void synchronize_warp() { __syncwarp(); }

// A swizzle goes by the address, and repeats after 1,024 bytes.
INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// Starts copying `valid` bytes from global to shared memory, and zeroes the rest of `Bytes`.
// The copy passes through the L1 cache if it is `Cached`, as all narrower than 16 bytes must.
// L2 fetches the whole line, since memory is slow in halves, and a neighbour will want the rest.
template <int Bytes, bool Cached>
INLINE void copy_async(void* to, const void* from, int valid) {
  u32 address = __cvta_generic_to_shared(to);
  if constexpr (Bytes == 16 && !Cached) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(valid));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(address), "l"(from),
                 "r"(valid), "n"(Bytes));
  }
}

// The same for all of `Bytes` or none, which takes fewer instructions.
template <int Bytes, bool Cached>
INLINE void copy_async_if(void* to, const void* from, bool valid) {
  u32 address = __cvta_generic_to_shared(to);
  if constexpr (Bytes == 16 && !Cached) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(address),
        "l"(from), "r"(u32{valid}));
  } else {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;"
        "  cp.async.ca.shared.global.L2::128B [%0], [%1], %3, skip; }" ::"r"(address),
        "l"(from), "r"(u32{valid}), "n"(Bytes));
  }
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Between a thread's writes to shared memory and the barrier after which a wgmma reads them.
INLINE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// On Hopper, a whole warpgroup can give up registers, for another to take.
template <int Registers>
INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Exchanges words within an aligned team of `Lanes` threads, all of which must call.
template <int Lanes>
INLINE u32 shuffle_xor(u32 word, int distance) {
  u32 team = (0xffffffffu >> (32 - Lanes)) << (threadIdx.x % 32 / Lanes * Lanes);
  return __shfl_xor_sync(team, word, distance);
}

// The word of one lane in an aligned team of `Lanes` threads. The whole warp must call.
template <int Lanes>
INLINE u32 shuffle(u32 word, int lane) {
  return __shfl_sync(~0u, word, lane, Lanes);
}

// The largest word of an aligned team of `Lanes` threads. The whole warp must call.
template <int Lanes>
INLINE u32 reduce_maximum(u32 word) {
  if constexpr (Lanes == 32) return __reduce_max_sync(~0u, word);
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    word = max(word, __shfl_xor_sync(~0u, word, distance));
  }
  return word;
}

// A bit for each lane. The whole warp must call.
INLINE u32 warp_ballot(bool it_is) { return __ballot_sync(~0u, it_is); }
// -1 if none is set.
INLINE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

INLINE u32 count_bits(u32 bits) { return __popc(bits); }
INLINE int count_leading_zeros(u32 bits) { return __clz(bits); }
INLINE u32 rotate_left(u32 word, int bits) { return __funnelshift_l(word, word, bits); }

// Of what no thread writes, so that the load may pass the stores before it.
template <class T>
INLINE T load_read_only(const T* from) {
  const auto as = [&]<class Word>(Word) {
    const Word word = __ldg(reinterpret_cast<const Word*>(from));
    T value;
    memcpy(&value, &word, sizeof value);
    return value;
  };
  if constexpr (sizeof(T) == 1) return as(u8{});
  if constexpr (sizeof(T) == 2) return as(u16{});
  if constexpr (sizeof(T) == 4) return as(u32{});
  if constexpr (sizeof(T) == 8) return as(uint2{});
  if constexpr (sizeof(T) == 16) return as(uint4{});
}

template <class T>
INLINE void add_atomically(T* to, T term) {
  if constexpr (same<T, i64>) {
    atomicAdd(reinterpret_cast<u64*>(to), term);
  } else {
    atomicAdd(to, term);
  }
}

// So that constant offsets from it stay offsets, and are not each added up from its parts.
template <class T>
INLINE T* unknown_to_compiler(T* global) {
  u64 address = __cvta_generic_to_global(global);
  asm("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

INLINE int unknown_to_compiler(int index) {
  asm("" : "+r"(index));
  return index;
}

// x * y + z, rounded once.
INLINE f32 fused_multiply_add(f32 x, f32 y, f32 z) { return __fmaf_rn(x, y, z); }
INLINE f64 fused_multiply_add(f64 x, f64 y, f64 z) { return __fma_rn(x, y, z); }

// To 23 bits in f32 and 20 in f64. Subnormal numbers count as zero, as arguments and as results.
INLINE f32 approximate_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE f64 approximate_reciprocal(f64 x) {
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

// Likewise.
INLINE f32 approximate_rsqrt(f32 x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE f64 approximate_rsqrt(f64 x) {
  asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

// To 2 ulps, over the whole range.
INLINE f32 approximate_quotient(f32 x, f32 y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE f32 approximate_exp2(f32 x) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Both count -0 as less than +0.
INLINE f32 maximum_or_nan(f32 x, f32 y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE f32 minimum_or_nan(f32 x, f32 y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Byte i of the result is byte (selector >> 4i) & 7 of high:low.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

INLINE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

INLINE f16 round_to_f16(f32 x) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}

INLINE u32 round_to_bf16s(f32 low, f32 high) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

// The instruction for two is four times as fast as that for one.
INLINE bf16 round_to_bf16(f32 x) { return {static_cast<u16>(round_to_bf16s(x, 0))}; }

INLINE u32 round_to_tf32(u32 bits) {
  u32 rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

// A warp adds a 16 x 32-byte by 32-byte x 8 product to its 16 x 8 sums. Lane 4g + q holds
//   a: rows g and g + 8 at k word q, then the same at k word q + 4,
//   b: column g at those two k words,
//   d: row g at columns 2q and 2q + 1, then row g + 8.
#define DEFINE_MMA(A, B, Sum, constraint, shape_and_types)                            \
  INLINE void mma(A, B, Sum(&d)[4], const u32(&a)[4], const u32(&b)[2]) {             \
    asm volatile("mma.sync.aligned." shape_and_types                                  \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
                 : "+" constraint(d[0]), "+" constraint(d[1]), "+" constraint(d[2]),  \
                   "+" constraint(d[3])                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
  }

DEFINE_MMA(f16, f16, f32, "f", "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(bf16, bf16, f32, "f", "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(f32, f32, f32, "f", "m16n8k8.row.col.f32.tf32.tf32.f32")
DEFINE_MMA(i8, i8, u32, "r", "m16n8k32.row.col.s32.s8.s8.s32")
DEFINE_MMA(i8, u8, u32, "r", "m16n8k32.row.col.s32.s8.u8.s32")
DEFINE_MMA(u8, i8, u32, "r", "m16n8k32.row.col.s32.u8.s8.s32")
DEFINE_MMA(u8, u8, u32, "r", "m16n8k32.row.col.s32.u8.u8.s32")

// The same over half of k: word q alone.
#define DEFINE_SHORT_MMA(A, B, types)                                       \
  INLINE void mma(A, B, u32(&d)[4], const u32(&a)[2], const u32(&b)[1]) {   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32." types             \
                 ".s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])           \
                 : "r"(a[0]), "r"(a[1]), "r"(b[0]));                        \
  }

DEFINE_SHORT_MMA(i8, i8, "s8.s8")
DEFINE_SHORT_MMA(i8, u8, "s8.u8")
DEFINE_SHORT_MMA(u8, i8, "u8.s8")
DEFINE_SHORT_MMA(u8, u8, "u8.u8")

// The full k, with a number in place of each word.
INLINE void mma(f64, f64, f64 (&d)[4], const f64 (&a)[4], const f64 (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
  for (int nth = 0; nth < 4; ++nth) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(d[nth % 2 * 2]), "+d"(d[nth % 2 * 2 + 1])
                 : "d"(a[nth]), "d"(b[nth / 2]));
  }
#endif
}
