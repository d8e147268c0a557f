// Stands in for the kernels' wgmma.cuh.
#pragma once

#include <ptx.cuh>

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - shared_memory();
}

inline void publish_to_wgmma() { block::publish_copies(); }
inline void begin_wgmmas() {}
using block::commit_wgmmas;

template <int Pending>
void await_wgmmas() {
  block::finish_wgmmas(Pending);
}

inline void pin(f32&) {}

template <bool TransposedA, bool TransposedB, class T, int Sums>
void wgmma(T, f32 (&d)[Sums], u64 a, u64 b) {
  block::start_wgmma({d, 2 * Sums, same<T, bf16>, {a, TransposedA}, {b, TransposedB}});
}
