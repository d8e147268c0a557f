// Moves a block's problems between global and shared memory. The stub has all that lies between.
#pragma once

#include "division.cuh"
#include "layout.cuh"
#include "pivot.cuh"

// Where an array of the call lies in shared memory. All but the offset count elements.
struct Port {
  int buffer, offset;
  int size, row, pitch;  // Of one problem.
  int stride;            // From one problem to the next, or 0 if they share the array.
  i64 total;             // Of an array that lacks a batch axis or is sliced, and otherwise 0.
  i64 step;              // From one slice of a stack to the next, or 0 if they follow one another.
  int chunk;       // With strides, what one aligned copy can move. 0 if they scatter a problem.
  bool is_cached;  // Whether its copies pass through the L1 cache.
};

// What a problem's or an element's number adds to an address in global memory.
template <i64 Unit, i64 Extent, i64 Stride>
struct Digit {
  static INLINE i64 of(u32 number) { return number / u32{Unit} % u32{Extent} * Stride; }
};

template <class... Parts>
struct Digits {
  static INLINE i64 of(u32 number) { return (Parts::of(number) + ... + 0); }
};

template <i64 Start, class Problem, class Element>
struct Strided {
  static INLINE i64 of(i64 problem, int element, int) {
    return Start + Problem::of(problem) + Element::of(element);
  }
};

// Whole problems follow one another.
struct Packed {
  static INLINE i64 of(i64 problem, int element, int size) { return problem * size + element; }
};

// A result that is the same for all problems. The first one stores it.
struct Common {
  static INLINE i64 of(i64, int element, int) { return element; }
};

INLINE void finish_loading() {
  commit_copies();
  await_copies<0>();
}

// The compiler sees only how it is aligned. If it saw more bits, it would OR offsets into it, and
// each address would take a register of its own.
template <int Chunk>
INLINE int as_base(int index) {
  return unknown_to_compiler(index & -Chunk) & -Chunk | index & (Chunk - 1);
}

// After the ballot the compiler knows that a warp stays together, and checks that before no
// shuffle.
INLINE bool any_in_block(bool it_is) { return warp_ballot(synchronize_block_or(it_is)); }

template <u64 Lanes, u64... Later>
INLINE bool is_among(int lane) {
  if constexpr (sizeof...(Later) > 0)
    return lane < 64 ? Lanes >> lane & 1 : is_among<Later...>(lane - 64);
  return Lanes >> lane & 1;
}

template <int... Entries>
INLINE int look_up(int lane) {
  static constexpr int entries[] = {Entries...};
  return entries[lane];
}

// A complex entry takes two numbers.
template <class T, u64... Bits>
INLINE T from_table(int at) {
  static constexpr u64 bits[] = {Bits...};
  if constexpr (is_complex<T>) return op::from_bits<T>(bits[2 * at], bits[2 * at + 1]);
  return op::from_bits<T>(bits[at]);
}

template <class Table, class Arguments, class Index>
INLINE auto fetch(const Arguments& arguments, Index at, i64 offset) {
  using T = typename Table::Element;
  const T* table = static_cast<const T*>(arguments.buffer[Table::port.buffer].data);
  return load_read_only(table + at + offset);
}

template <class T>
INLINE void accumulate(T* to, T term) {
  if constexpr (is_complex<T>) {
    add_atomically(&to->real, term.real);
    add_atomically(&to->imaginary, term.imaginary);
  } else {
    add_atomically(to, term);
  }
}

// A block's problems, one for each team of `Lanes` threads.
template <int Lanes, int Threads>
struct Group {
  static constexpr int teams = Threads / Lanes;
  i64 first, problems;

  static INLINE int lane() { return thread_index() % Lanes; }
  static INLINE int team() { return thread_index() / Lanes; }
  INLINE bool has_problem() const { return first + team() < problems; }
  INLINE u32 problem() const { return least(first + team(), problems - 1); }

  template <class T>
  static INLINE T* buffer(int offset, int stride) {
    return reinterpret_cast<T*>(shared_memory() + offset) + team() * stride;
  }

  // A team past the end of the batch repeats the last problem. A scan's stack has many slices.
  template <class Array, class Arguments>
  INLINE void start_loading(const Arguments& arguments, int slice = 0) const {
    each_chunk<Array, true>(arguments, slice, []<int Width>(auto* shared, auto* global) {
      Fetch<Array::port.is_cached>::template whole<Width>(shared, global, true);
    });
  }

  template <class Array, class Arguments>
  INLINE void store(const Arguments& arguments, int slice = 0) const {
    if (same<typename Array::Strides, Common> && first + team() > 0) return;
    each_chunk<Array, false>(arguments, slice, []<int Width>(auto* shared, auto* global) {
      using Chunk = Pack<typename Array::Element, Width>;
      *reinterpret_cast<Chunk*>(global) = *reinterpret_cast<Chunk*>(shared);
    });
  }

  // Neighbouring threads add neighbouring elements, so that a run takes one turn of the L2 cache.
  template <class Array, class Places, class Arguments>
  INLINE void scatter(const Arguments& arguments) const {
    using T = typename Array::Element;
    constexpr u32 size = Array::port.size, run = size / Places::port.size;
    const T* updates = buffer<T>(Array::port.offset, 0);
    const auto* places = buffer<typename Places::Element>(Places::port.offset, 0);
    T* target = static_cast<T*>(arguments.buffer[Array::port.buffer].data);
    const u32 count = least<i64>(teams, problems - first) * size;
#pragma unroll 4
    for (u32 at = thread_index(); at < count; at += Threads) {
      const auto start = places[place<Places>(at / run)];
      if (start >= 0) accumulate(target + start + at % run, updates[place<Array>(at)]);
    }
  }

  template <class Array>
  static INLINE void clear_sums() {
    using T = typename Array::Element;
    constexpr Port port = Array::port;
    T* sums = buffer<T>(port.offset, port.stride);
    for (int at = lane(); at < port.size; at += Lanes) sums[place<Array>(at)] = T{};
  }

  // Adds up the teams' sums in their order, as this block's part of the sum over the batch.
  template <class Array, class Arguments>
  static INLINE void store_sums(const Arguments& arguments) {
    using T = typename Array::Element;
    constexpr Port port = Array::port;
    T* parts = static_cast<T*>(arguments.buffer[port.buffer].data);
    for (int at = thread_index(); at < port.size; at += Threads) {
      const T* sums = buffer<T>(port.offset, 0) + place<Array>(at);
      T total = sums[0];
      for (int nth = 1; nth < teams; ++nth) total = op::add(total, sums[nth * port.stride]);
      parts[i64{block_index()} * port.size + at] = total;
    }
  }

 private:
  // In shared memory, of an element that is numbered through all of the block's problems.
  template <class Array>
  static INLINE int place(u32 at) {
    constexpr Port port = Array::port;
    constexpr int rows = port.size / port.row;
    constexpr int gap = port.stride ? port.stride - rows * port.pitch : 0;
    return at + at / port.row * (port.pitch - port.row) + at / port.size * gap;
  }

  template <class Array, bool IsLoad, class Arguments, class Move>
  INLINE void each_chunk(const Arguments& arguments, int slice, Move move) const {
    using T = typename Array::Element;
    constexpr Port port = Array::port;
    constexpr bool is_shared = port.stride == 0;
    constexpr int count = port.size * (is_shared ? 1 : teams);
    constexpr int widest =
        port.chunk ? port.chunk : least<int>(16 / sizeof(T), power_of_two_in(count));
    constexpr int width = widest * sizeof(T) < 4 ? 1 : widest;
    T* shared = buffer<T>(port.offset, 0);
    T* global = static_cast<T*>(arguments.buffer[port.buffer].data);
    global += slice * (port.step ? port.step : port.total ? port.total : problems * port.size);

    const bool is_aligned = reinterpret_cast<u64>(global) % (width * sizeof(T)) == 0;
    const bool is_full = is_shared || first + teams <= problems;
    if constexpr (count <= Threads && !same<typename Array::Strides, Common>) {
      // One copy either way, and this needs no branch. A scan may have dozens of such arrays.
      const int at = thread_index();
      const i64 problem = is_shared ? 0 : first + at / port.size;
      const i64 from = Array::Strides::of(least(problem, problems - 1), at % port.size, port.size);
      if ((count == Threads || at < count) && (IsLoad || problem < problems)) {
        move.template operator()<1>(shared + place<Array>(at), global + from);
      }
    } else if (same<typename Array::Strides, Packed> && is_aligned && is_full) {
      if (!is_shared) global += first * port.size;
      // Where the padding repeats from step to step, a thread works out only one address.
      constexpr int step = Threads * width;
      constexpr bool repeats =
          step % port.size == 0 || (port.size % step == 0 && step % port.row == 0);
      const int own = thread_index() * width;
      global = unknown_to_compiler(global + own);
#pragma unroll
      for (int done = 0; done < count; done += step) {
        const int at = done + own;
        if (done + step <= count || at < count) {
          const int to = repeats ? place<Array>(done) + place<Array>(own) : place<Array>(at);
          move.template operator()<width>(shared + to, global + done);
        }
      }
    } else if (port.chunk && is_aligned && is_full) {
#pragma unroll 4
      for (u32 at = thread_index() * width; at < count; at += Threads * width) {
        const i64 from = Array::Strides::of(first + at / port.size, at % port.size, port.size);
        move.template operator()<width>(shared + place<Array>(at), global + from);
      }
    } else if (is_shared) {
#pragma unroll 1
      for (int at = thread_index(); at < count; at += Threads) {
        move.template operator()<1>(shared + place<Array>(at), global + at);
      }
    } else if (IsLoad || has_problem()) {
      const i64 problem = least(first + team(), problems - 1);
#pragma unroll 1
      for (int at = lane(); at < port.size; at += Lanes) {
        move.template operator()<1>(shared + team() * port.stride + place<Array>(at),
                                    global + Array::Strides::of(problem, at, port.size));
      }
    }
  }
};
