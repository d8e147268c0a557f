// The entry point for a ragged product. A block finds its part of one group's rows, and from
// there on is a block of an ordinary product.

#include "segments.cuh"

using plan::sums_rows;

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
  for (u32 nth = thread_index(); nth < plan::result_bytes / 4; nth += plan::threads) words[nth] = 0;
  synchronize_block();
  Tile<plan::D>(arguments, position, shared_memory()).store();
}

KERNEL(plan::threads, plan::blocks_per_sm) void sbgemm(const Arguments arguments) {
  Position position = locate(arguments, block_index());
  u32 groups = extent<plan::groups_axis>(arguments), rows = extent<plan::ragged_axis>(arguments);
  u32 part_size =
      sums_rows ? extent<plan::part_size_axis>(arguments) : tile_size<plan::ragged_axis>;
  u32 number = position.tile[plan::parts_axis], count = extent<plan::parts_axis>(arguments);
  Segments segments{find_ends(arguments, position), groups, rows};
  auto [segment, nth, exists] = sums_rows ? segments.long_parts_first(number, count, part_size)
                                          : segments.parts_in_order(number, part_size);
  if (!exists) return;
  position.first_row = segment.start + nth * part_size;
  position.row_count = least(segment.length - nth * part_size, part_size);
  if (!sums_rows && segment.group == groups) return store_zeros(arguments, position);
  position.tile[plan::groups_axis] = segment.group;
  position.tile[plan::partials_axis] = first_partial(segment, part_size) + nth;
  position.is_partial = segment.length > part_size;
  run(arguments, position);
}
