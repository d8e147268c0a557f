// Stands in for the kernels' wgmma.cuh.
#pragma once

#include <ptx.cuh>

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory();
}

inline void begin_wgmmas() {}
using block::commit_wgmmas;

template <int Pending>
void await_wgmmas() {
  block::finish_wgmmas(Pending);
}

inline void pin(f32&) {}
inline void pin(u32&) {}

template <class T>
constexpr block::Type type_of = same<T, f16>    ? block::F16
                                : same<T, bf16> ? block::BF16
                                : same<T, i8>   ? block::I8
                                                : block::U8;

template <bool TransposedA, bool TransposedB, class T, int Sums>
void wgmma(T, f32 (&d)[Sums], u64 a, u64 b) {
  block::start_wgmma({d, 2 * Sums, type_of<T>, true, {a, TransposedA}, {b, TransposedB}});
}

template <bool Adds, class T, class Sum, int Sums>
void wgmma(T, Sum (&d)[Sums], const u32 (&a)[4], u64 b) {
  block::Wgmma wgmma = {d, 2 * Sums, type_of<T>, Adds, {}, {b}};
  const block::Message* quad = block::exchange({a[0], a[1], a[2], a[3]}, 4);
  for (int nth = 0; nth < 16; ++nth)
    wgmma.rows[nth / 4 % 2][nth / 8 * 4 + nth % 4] = quad[nth % 4].word[nth / 4];
  block::start_wgmma(wgmma);
}
