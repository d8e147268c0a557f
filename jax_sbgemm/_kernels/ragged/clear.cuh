// Zeroes the rows after a single group, in place. Often there are none, and it returns at once.

enum ClearAxis { ELEMENTS, ROWS, GROUPS, BLOCKS };

KERNEL(plan::threads, 1) void sbgemm(const Arguments arguments) {
  auto* ends = static_cast<const i32*>(arguments.buffer[plan::Ends::layout.buffer].data);
  auto* result = static_cast<plan::D::Element*>(arguments.buffer[plan::D::layout.buffer].data);
  i64 row = arguments.extent[ELEMENTS], step = arguments.extent[BLOCKS] * plan::threads;
  i64 first = load_read_only(ends) * row + block_index() * plan::threads + thread_index();
  for (i64 nth = first; nth < arguments.extent[ROWS] * row; nth += step) result[nth] = {};
}
