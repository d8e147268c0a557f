// Adds up the partial sums of each group that was summed in several parts, in a fixed order.
//
// Such a group holds rows that are multiples of `part_size`. Each multiple has a few blocks, and
// those of all its multiples share its elements. Where its parts are many, threads share them too.

#include "segments.cuh"

enum TotalAxis { ELEMENTS, PARTIALS, GROUPS, PART_SIZE, SHARES, MULTIPLES, FIRST_OUTER };

constexpr u32 least_parts_of_thread = 8, most_slices = 32;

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

KERNEL(plan::threads, 1) void sbgemm(const Arguments arguments) {
  using Sum = plan::Accumulator;
  i64 elements = arguments.extent[ELEMENTS];
  u32 groups = arguments.extent[GROUPS], part_size = arguments.extent[PART_SIZE];
  u32 shares = arguments.extent[SHARES], multiples = arguments.extent[MULTIPLES];
  u32 share = block_index() % shares, multiple = block_index() / shares % multiples;
  u32 outer = block_index() / shares / multiples;

  // The rows after the last group are in no sum, so their number does not matter.
  u32 row = multiple * part_size;
  Segment segment = Segments{outer_origin<plan::Ends>(arguments, outer), groups, 0}.holding(row);
  if (segment.group == groups || segment.length <= part_size) return;

  u32 parts = ceil_divide(segment.length, part_size), slices = 1;
  while (slices < most_slices && 2 * slices * least_parts_of_thread <= parts) slices *= 2;
  u32 width = plan::threads / slices, slice = thread_index() / width;
  u32 first_multiple = ceil_divide(segment.start, part_size);
  u32 end_multiple = ceil_divide(segment.start + segment.length, part_size);
  i64 rank = (multiple - first_multiple) * shares + share;
  i64 blocks = (end_multiple - first_multiple) * shares;

  auto* partials = outer_origin<plan::Partials>(arguments, outer);
  partials += first_partial(segment, part_size) * elements;
  auto* totals = outer_origin<plan::D>(arguments, outer) + segment.group * elements;
  auto* mailbox = reinterpret_cast<Sum*>(shared_memory());
  for (i64 first = rank * width; first < elements; first += blocks * width) {
    i64 element = first + thread_index() % width;
    Sum sum = {};
#pragma unroll least_parts_of_thread
    for (u32 part = slice; part < (element < elements ? parts : 0); part += slices) {
      sum = sum + convert<Sum>(partials[part * elements + element]);
    }
    if (slices > 1) {
      mailbox[thread_index()] = sum;
      synchronize_block();
      for (u32 other = 1; other < (slice == 0 ? slices : 0); ++other) {
        sum = sum + mailbox[other * width + thread_index()];
      }
      synchronize_block();
    }
    if (slice == 0 && element < elements) totals[element] = convert<plan::D::Element>(sum);
  }
}
