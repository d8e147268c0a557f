// Stands in for the kernels' ptx.cuh, so that the kernels compile as host code.
#pragma once

#include <types.cuh>

#include "block.h"

#define INLINE inline
#define OUT_OF_LINE inline
#define KERNEL(threads, blocks_per_sm)
#define memcpy __builtin_memcpy

using block::block_index;
using block::commit_copies;
using block::shared_memory;
using block::synchronize_block;
using block::synchronize_block_or;
using block::synchronize_warp;
using block::thread_index;

template <int Bytes, bool Cached>
void copy_async(void* to, const void* from, int valid) {
  block::start_copy(to, from, valid, Bytes);
}

template <int Bytes, bool Cached>
void copy_async_if(void* to, const void* from, bool valid) {
  copy_async<Bytes, Cached>(to, from, valid ? Bytes : 0);
}

template <int Pending>
void await_copies() {
  block::finish_copies(Pending);
}

inline void publish_to_wgmma() { block::publish_copies(); }

template <int Registers>
void give_up_registers() {}

template <int Registers>
void take_registers() {}

template <int Lanes>
u32 shuffle_xor(u32 word, int distance) {
  return block::exchange({word}, Lanes)[thread_index() % Lanes ^ distance].word[0];
}

template <int Lanes>
u32 shuffle(u32 word, int lane) {
  return block::exchange({word}, Lanes)[lane & (Lanes - 1)].word[0];
}

template <int Lanes>
u32 reduce_maximum(u32 word) {
  const block::Message* lanes = block::exchange({word}, Lanes);
  for (int nth = 0; nth < Lanes; ++nth)
    word = word < lanes[nth].word[0] ? lanes[nth].word[0] : word;
  return word;
}

inline u32 warp_ballot(bool it_is) {
  const block::Message* lanes = block::exchange({it_is}, 32);
  u32 bits = 0;
  for (int nth = 0; nth < 32; ++nth) bits |= lanes[nth].word[0] << nth;
  return bits;
}

inline int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }
inline u32 count_bits(u32 bits) { return __builtin_popcount(bits); }
inline int count_leading_zeros(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
inline u32 rotate_left(u32 word, int bits) { return word << bits | word >> (32 - bits); }

template <class T>
T load_read_only(const T* from) {
  return *from;
}

template <class T>
void add_atomically(T* to, T term) {
  T old, sum;
  __atomic_load(to, &old, __ATOMIC_RELAXED);
  if constexpr (is_float<T>) {
    sum = old + term;
  } else {
    __builtin_add_overflow(old, term, &sum);
  }
  __atomic_store(to, &sum, __ATOMIC_RELAXED);  // No other fiber runs in between.
}

template <class T>
T unknown_to_compiler(T place) {
  return place;
}

inline f32 fused_multiply_add(f32 x, f32 y, f32 z) { return __builtin_fmaf(x, y, z); }
inline f64 fused_multiply_add(f64 x, f64 y, f64 z) { return __builtin_fma(x, y, z); }

// CUDA has these beside the C library's functions.
template <class T>
T rsqrt(T x) {
  return 1 / __builtin_sqrtl(x);
}

// By Newton's method from 0, which approaches the root from below.
template <class T>
T erfinv(T x) {
  const long double size = __builtin_fabsl(x);
  if (!(size < 1)) return size == 1 ? x * __builtin_inf() : __builtin_nan("");
  long double y = 0;
  for (long double step = 1; step > y * 1e-12; y += step) {
    const long double gap = size < 0.5 ? size - __builtin_erfl(y) : __builtin_erfcl(y) - (1 - size);
    step = gap * __builtin_expl(y * y) * 0.886226925452758013649L;
  }
  return __builtin_copysignl(y, x);
}

inline f32 approximate_reciprocal(f32 x) {
  auto flushed = [](f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? 0 * x : x; };
  return flushed(1 / flushed(x));
}

inline f64 approximate_reciprocal(f64 x) {
  auto high_word = [](f64 x) {
    if (__builtin_fabs(x) < 0x1p-1022) return 0 * x;
    return x != x ? x : __builtin_bit_cast(f64, __builtin_bit_cast(u64, x) >> 32 << 32);
  };
  return high_word(1 / high_word(x));
}

inline f32 approximate_rsqrt(f32 x) {
  return x < 0x1p-126f ? __builtin_inff() : approximate_reciprocal(__builtin_sqrtf(x));
}

inline f64 approximate_rsqrt(f64 x) {
  return x < 0x1p-1022 ? __builtin_inf() : approximate_reciprocal(__builtin_sqrt(x));
}

inline f32 approximate_quotient(f32 x, f32 y) { return x / y; }
inline f32 approximate_exp2(f32 x) { return __builtin_exp2f(x); }

inline f32 maximum_or_nan(f32 x, f32 y) {
  return x > y || x != x || (x == y && __builtin_signbit(y)) ? x : y;
}

inline f32 minimum_or_nan(f32 x, f32 y) { return -maximum_or_nan(-x, -y); }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int nth = 0; nth < 4; ++nth)
    result |= (bytes >> 8 * (selector >> 4 * nth & 7) & 255) << 8 * nth;
  return result;
}

inline f32 widen(f16 x) { return __builtin_bit_cast(_Float16, x); }
inline f16 round_to_f16(f32 x) { return __builtin_bit_cast(f16, static_cast<_Float16>(x)); }

inline bf16 round_to_bf16(f32 x) {
  u32 bits = __builtin_bit_cast(u32, x);
  return {static_cast<u16>(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline u32 round_to_bf16s(f32 low, f32 high) {
  return u32{round_to_bf16(high).bits} << 16 | round_to_bf16(low).bits;
}

inline u32 round_to_tf32(u32 bits) {
  bool finite = (bits & 0x7f800000) != 0x7f800000;
  return finite ? (bits + 0x1000) & 0xffffe000 : bits;
}

template <class T>
auto unpack(u64 bits, int nth) {
  T element = __builtin_bit_cast(Pack<T, 8 / sizeof(T)>, bits).element[nth];
  if constexpr (same<T, f16>) {
    return widen(element);
  } else if constexpr (same<T, bf16>) {
    return __builtin_bit_cast(f32, u32{element.bits} << 16);
  } else {
    return element;
  }
}

template <class A, class B, class Sum, class Word, int Words>
void mma(A, B, Sum (&d)[4], const Word (&a)[2 * Words], const Word (&b)[Words]) {
  block::Message mine = {};
  for (int nth = 0; nth < 2 * Words; ++nth) memcpy(&mine.word[nth], a + nth, sizeof(Word));
  for (int nth = 0; nth < Words; ++nth) memcpy(&mine.word[4 + nth], b + nth, sizeof(Word));
  const block::Message* lanes = block::exchange(mine, 32);
  int group = thread_index() % 32 / 4, quad = thread_index() % 4;
  for (int nth = 0; nth < 4; ++nth) {
    for (int word = 0; word < 4 * Words; ++word) {
      u64 left = lanes[4 * group + word % 4].word[nth / 2 + word / 4 * 2];
      u64 right = lanes[4 * (2 * quad + nth % 2) + word % 4].word[4 + word / 4];
      for (unsigned k = 0; k < sizeof(Word) / sizeof(A); ++k) {
        d[nth] += unpack<A>(left, k) * unpack<B>(right, k);
      }
    }
  }
}
