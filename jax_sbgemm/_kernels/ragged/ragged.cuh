// The entry point for a ragged product. A block finds a part of one group's rows, and for those it
// is a block of an ordinary product.

#include "roles.cuh"
#include "segments.cuh"

template <int Axis = 0>
INLINE const i32* find_ends(const Arguments& arguments, const Position& position) {
  if constexpr (Axis == plan::axis_count) {
    return static_cast<const i32*>(arguments.buffer[plan::Ends::layout.buffer].data);
  } else {
    i64 offset = position.tile[Axis] * stride<plan::Ends, Axis>(arguments);
    return find_ends<Axis + 1>(arguments, position) + offset;
  }
}

INLINE void store_zeros(const Arguments& arguments, const Position& position) {
  auto* words = reinterpret_cast<u32*>(shared_memory() + plan::D::layout.offset);
  for (u32 nth = thread_index(); nth < plan::result_bytes / 4; nth += block_threads) words[nth] = 0;
  synchronize_block();
  Tile<plan::D>(arguments, position, shared_memory()).store();
}

// Each group's rows are cut into parts of one tile, a block for each. Some blocks find none.
template <Role role>
INLINE void multiply_rows(const Arguments& arguments, Position position, Segments segments) {
  constexpr u32 size = tile_size<plan::ragged_axis>;
  u32 number = position.tile[plan::parts_axis];
  Segment segment = segments.having_part(number, size);
  u32 passed = (number - segment.start / size - segment.group) * size;
  if (passed >= segment.length) return;
  position.first_row = segment.start + passed;
  position.row_count = least(segment.length - passed, size);
  if (segment.group == segments.groups) return store_zeros(arguments, position);
  position.tile[plan::groups_axis] = segment.group;
  run<role>(arguments, position);
}

// The rows are cut into equal stretches. A block for each sums what the long groups have of it, so
// no group keeps the GPU waiting. Then each short group has a block, and these fill in the gaps.
template <Role role>
INLINE void sum_rows(const Arguments& arguments, Position position, Segments segments) {
  u32 size = extent<plan::stretch_axis>(arguments), most = extent<plan::short_axis>(arguments);
  u32 stretches = extent<plan::parts_axis>(arguments) - segments.groups;
  u32 number = position.tile[plan::parts_axis];
  bool is_stretch = number < stretches;
  u32 start = is_stretch ? number * size : 0;
  u32 end = is_stretch ? least(start + size, segments.rows) : segments.rows;
  Segment segment = is_stretch ? segments.holding(start) : segments[number - stretches];
  while (segment.group < segments.groups) {
    if (is_stretch == (segment.length > most)) {
      position.first_row = greatest(segment.start, start);
      position.row_count = least(segment.end(), end) - position.first_row;
      position.is_partial = position.row_count < segment.length;
      position.tile[plan::groups_axis] = segment.group;
      position.tile[plan::partials_axis] = partial_number(segment, number, size);
      run<role>(arguments, position);
    }
    if (!is_stretch || segment.end() >= end) return;
    // No long group fits into the rows that this skips.
    segment = segments.holding(least(segment.end() + most, end - 1));
    synchronize_block();
  }
}

KERNEL(block_threads, plan::blocks_per_sm) void sbgemm(const Arguments arguments) {
  Position position = locate(arguments, block_index());
  u32 groups = extent<plan::groups_axis>(arguments), rows = extent<plan::ragged_axis>(arguments);
  Segments segments{find_ends(arguments, position), groups, rows};
  in_each_role([&]<Role role> {
    if constexpr (plan::sums_rows) {
      sum_rows<role>(arguments, position, segments);
    } else {
      multiply_rows<role>(arguments, position, segments);
    }
  });
}
