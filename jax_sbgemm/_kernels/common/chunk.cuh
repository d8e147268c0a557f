// Moves one aligned chunk of `Width` elements between global and shared memory. A chunk is
// `whole`, wholly outside the problem, or, at a ragged or skewed edge, `partial`.
#pragma once

#include "arithmetic.cuh"

// Starts a copy to shared memory. What lies outside the problem becomes zero.
template <bool Cached>
struct Fetch {
  template <int Width, class T>
  static INLINE void whole(T* shared, const T* global, bool inside) {
    if constexpr (Width * sizeof(T) >= 4) {
      copy_async_if<Width * sizeof(T), Cached>(shared, global, inside);
    } else {
      static_assert(Width == 1);
      *shared = inside ? *global : T{};
    }
  }

  // Elements before `begin` are a neighbour's, and harmless.
  template <int Width, class T>
  static INLINE void partial(T* shared, const T* global, int /*begin*/, int end) {
    copy_async<Width * sizeof(T), Cached>(shared, global, end * sizeof(T));
  }
};

// Takes a neighbour's elements at both ends, in a third of the instructions.
template <bool Cached>
struct GreedyFetch : Fetch<Cached> {
  template <int Width, class T>
  static INLINE void partial(T* shared, const T* global, int /*begin*/, int end) {
    Fetch<Cached>::template whole<Width>(shared, global, end > 0);
  }
};

// A partial copy still reads its whole chunk, which at the end of a buffer it must not.
template <bool Cached>
struct CarefulFetch : Fetch<Cached> {
  template <int Width, class T>
  static INLINE void partial(T* shared, const T* global, int /*begin*/, int end) {
    if (end == 0 || end == Width) {
      Fetch<Cached>::template whole<Width>(shared, global, end > 0);
    } else {
#pragma unroll
      for (int nth = 0; nth < Width; ++nth) {
        Fetch<Cached>::template whole<1>(shared + nth, global + nth, nth < end);
      }
    }
  }
};

struct Store {
  template <int Width, class T>
  static INLINE void whole(const T* shared, T* global, bool inside) {
    if (!inside) return;
    if constexpr (Width * sizeof(T) >= 4) {
      using Words = Pack<u32, Width * sizeof(T) / 4>;
      *reinterpret_cast<Words*>(global) = *reinterpret_cast<const Words*>(shared);
    } else {
      *global = *shared;
    }
  }

  // `Tile::store_edges` writes the rest.
  template <int Width, class T>
  static INLINE void partial(const T* shared, T* global, int begin, int end) {
    whole<Width>(shared, global, begin == 0 && end == Width);
  }
};
