// Adds up the partial sums of each group that was summed in several parts, in a fixed order.
//
// Such a group passes boundaries between stretches. Each boundary has a few blocks, and those of
// all its boundaries share its elements. Where its parts are many, threads share them too.

#include "segments.cuh"

enum TotalAxis { ELEMENTS, PARTIALS, GROUPS, STRETCH, SHORT, BLOCKS, BOUNDARIES, FIRST_OUTER };

using Sum = plan::Accumulator;

// A thread loads `share` elements of several parts at once, since it mostly waits for them.
constexpr int share = 32 / sizeof(Sum), parts_at_once = 4, most_slices = 32;
// Its elements lie this far apart, so that its neighbours fill the sectors between them.
constexpr int step = plan::threads / most_slices;

// The buffer's place for this block along the outer axes, over which `index` is unravelled.
template <class Operand>
INLINE auto* outer_origin(const Arguments& arguments, u32 index) {
  const auto& buffer = arguments.buffer[Operand::layout.buffer];
  auto* origin = static_cast<typename Operand::Element*>(buffer.data);
  for (int axis = FIRST_OUTER; axis < plan::axis_count; ++axis) {
    u32 extent = arguments.extent[axis];
    origin += index % extent * buffer.stride[axis];
    index /= extent;
  }
  return origin;
}

INLINE void add_part(Sum (&sums)[share], const plan::Partials::Element* part, int inside) {
  part = unknown_to_compiler(part);
#pragma unroll
  for (int nth = 0; nth < share; ++nth) {
    sums[nth] = sums[nth] + (nth * step < inside ? convert<Sum>(part[nth * step]) : Sum{});
  }
}

// Leaves the totals with the first `width` threads.
INLINE void add_slices(Sum (&sums)[share], u32 width) {
  auto* mailbox = reinterpret_cast<Sum*>(shared_memory()) + thread_index();
#pragma unroll
  for (u32 nth = 0; nth < share; ++nth) mailbox[nth * plan::threads] = sums[nth];
  synchronize_block();
  for (u32 other = width; thread_index() < width && other < plan::threads; other += width) {
#pragma unroll
    for (u32 nth = 0; nth < share; ++nth) {
      sums[nth] = sums[nth] + mailbox[nth * plan::threads + other];
    }
  }
  synchronize_block();
}

KERNEL(plan::threads, 4) void sbgemm(const Arguments arguments) {
  i64 elements = arguments.extent[ELEMENTS];
  u32 groups = arguments.extent[GROUPS], size = arguments.extent[STRETCH];
  u32 per_boundary = arguments.extent[BLOCKS], boundaries = arguments.extent[BOUNDARIES];
  u32 rank = block_index() % per_boundary, stretch = block_index() / per_boundary % boundaries + 1;
  u32 outer = block_index() / per_boundary / boundaries;

  // The rows after the last group are in no sum, so their number does not matter.
  u32 row = stretch * size;
  Segment segment = Segments{outer_origin<plan::Ends>(arguments, outer), groups, 0}.holding(row);
  bool is_long = segment.group < groups && segment.length > arguments.extent[SHORT];
  if (!is_long || segment.start == row) return;

  u32 first_stretch = segment.start / size;
  u32 parts = ceil_divide(segment.end(), size) - first_stretch, slices = 1;
  while (slices < most_slices && slices * parts_at_once < parts) slices *= 2;
  u32 width = plan::threads / slices, slice = thread_index() / width;
  i64 block = i64{stretch - first_stretch - 1} * per_boundary + rank;
  i64 blocks = i64{parts - 1} * per_boundary;

  auto* partials = outer_origin<plan::Partials>(arguments, outer);
  partials += partial_number(segment, first_stretch, size) * elements;
  auto* totals = outer_origin<plan::D>(arguments, outer) + segment.group * elements;
  for (i64 first = block * width * share; first < elements; first += blocks * width * share) {
    i64 element = first + thread_index() % width / step * step * share + thread_index() % step;
    int inside = least<i64>(elements - element, step * share);
    Sum sums[share] = {};
#pragma unroll 1
    for (u32 passed = slice; passed < parts; passed += parts_at_once * slices) {
#pragma unroll
      for (u32 ahead = 0; ahead < parts_at_once; ++ahead) {
        u32 part = passed + ahead * slices;
        add_part(sums, partials + part * elements + element, part < parts ? inside : 0);
      }
    }
    if (slices > 1) add_slices(sums, width);
#pragma unroll
    for (int nth = 0; nth < share; ++nth) {
      if (slice > 0 || nth * step >= inside) break;
      totals[element + nth * step] = convert<plan::D::Element>(sums[nth]);
    }
  }
}
