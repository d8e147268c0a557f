// The vocabulary in which the planner describes a kernel. A generated stub includes this file,
// fills the namespace `plan`, and includes its kernel's header. A pair does so twice, in two
// namespaces, so the headers that read `plan` have no include guards.
#pragma once

#include "chunk.cuh"

// A kernel's parameter, which the handler packs from the call's buffers.
template <int Axes, int Buffers>
struct ArgumentsFor {
  i64 extent[Axes];
  struct {
    void* data;
    i64 stride[Axes];
  } buffer[Buffers];
};

// The parameter of a kernel with an operand that is a slice of its buffer.
template <int Axes, int Buffers>
struct SlicedArgumentsFor : ArgumentsFor<Axes, Buffers> {
  struct {
    i64 start, buffer_length;  // In elements.
  } slice[Buffers];
};

// A tile spans the first four axes. GROUP is a batch axis, or one that the product is summed
// over. SPLIT numbers the partial sums of split-K. Further axes follow it.
enum Axis { NONE = -1, ROW, COLUMN, K, GROUP, SPLIT };

template <int... Axes>
struct AxisList {};

// For an extent or a stride that the kernel reads from its arguments.
constexpr i64 unknown = -1;

struct Span {
  int size;  // What a tile covers of the axis.
  i64 extent;
};

struct Dimension {
  int axis;
  int size;
  int pitch;  // In elements of shared memory.
};

// Along `axis`, an operand's row m is the one that the buffer's entry m names along `table_axis`.
struct Lookup {
  int buffer = -1, axis = NONE, table_axis = NONE;
};

// Where an operand's tile lies in shared memory, and how it gets there.
struct Layout {
  int buffer = -1;                 // Its place among the call's buffers; -1 if there is none.
  Dimension outer, middle, inner;  // In the buffer's own order.
  int offset;                      // In bytes.
  int copy_bytes;                  // The width of one access to global memory.
  int vector;                      // Elements along `inner` in the widest aligned shared access.
  bool flat;                       // The tile is one run in global memory.
  // Lines start off a multiple of `copy_bytes`. They keep that skew in shared memory, so that
  // the aligned chunks around them can be copied at full width.
  bool skewed;
  // Every block reads it. Past the L1 cache, they would all queue at the same few lines of L2.
  bool cached;
  bool for_follower;  // In a pair: the follower reads this tile of the leader's too.
  bool from_leader;   // In a pair: this is that tile, so the follower does not copy it in.
  bool conjugate;
  bool nonzero;  // A scalar that needs no zero rule.
  bool real;     // A complex scalar with no imaginary part.
  bool sliced;   // The operand is a slice of its buffer.
  bool joined;   // The lines along `middle` adjoin in both memories, and are copied as one.
  Lookup lookup;
  // Lines are cut into panels of 128 bytes, which lie one after another. Within a panel, chunk c of
  // line l lies at c ^ (l % 8), so that neither a line nor a column has bank conflicts.
  bool swizzled;

  INLINE constexpr int pitch(int axis) const {
    if (inner.axis == axis) return inner.pitch;
    if (middle.axis == axis) return middle.pitch;
    return outer.axis == axis ? outer.pitch : 0;
  }

  // The widest shared access for a thread that holds `run` neighbours along an axis.
  INLINE constexpr int vector_along(int axis, int run) const {
    return inner.axis == axis ? least(vector, power_of_two_in(run)) : 1;
  }
};

// What a thread does. Usually it is both, but a block may have producers and consumers.
struct Role {
  bool copies, multiplies;
};
constexpr Role BOTH = {true, true}, PRODUCER = {true, false}, CONSUMER = {false, true};

// Which indices along an axis each thread has: `share` of them, in runs of `run` neighbours.
// With 2 threads, a share of 4 and runs of 2:   index   0 1 2 3 4 5 6 7
//                                               thread  0 0 1 1 0 0 1 1
struct ThreadLayout {
  int threads, share, run;

  INLINE constexpr int span() const { return threads * share; }
};

// A thread's nth index, less its first, which is `run` times its coordinate.
template <ThreadLayout thread_layout>
INLINE int index_offset(int nth) {
  return nth / thread_layout.run * thread_layout.threads * thread_layout.run +
         nth % thread_layout.run;
}
