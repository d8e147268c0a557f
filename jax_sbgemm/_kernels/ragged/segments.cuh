// Finds rows among the groups. A group's rows are its segment; `ends` has where each one ends.
#pragma once

#include "arithmetic.cuh"

// For how many of the indices below `count` it holds, if those come first. The whole warp must
// call: its lanes probe 32 places at once, so 4,096 groups take three loads one after another.
template <class Holds>
INLINE u32 count_leading(u32 count, Holds holds) {
  u32 passed = 0, lane = thread_index() % 32;
  while (count > 0) {
    u32 step = ceil_divide(count, 32u), probe = (lane + 1) * step - 1;
    u32 skipped = step * count_bits(warp_ballot(probe < count && holds(passed + probe)));
    passed += skipped;
    count = least(step - 1, count - skipped);
  }
  return passed;
}

struct Segment {
  u32 group, start, length;

  INLINE u32 end() const { return start + length; }
};

// `ends` never falls, and stays within the rows. The rows after the last count as one more group.
struct Segments {
  const i32* ends;
  u32 groups, rows;

  INLINE u32 end(u32 group) const { return load_read_only(ends + group); }

  INLINE Segment operator[](u32 group) const {
    u32 start = group > 0 ? end(group - 1) : 0;
    return {group, start, (group < groups ? end(group) : rows) - start};
  }

  INLINE Segment holding(u32 row) const {
    return (*this)[count_leading(groups, [&](u32 group) { return end(group) <= row; })];
  }

  // Group g's parts are numbered from start / part_size + g. That leaves room for all of them and
  // at most one number over, and needs no count of the parts before.
  INLINE Segment having_part(u32 number, u32 part_size) const {
    auto is_passed = [&](u32 group) { return end(group) / part_size + group + 1 <= number; };
    return (*this)[count_leading(groups, is_passed)];
  }
};

// Where a segment keeps its partial sum over the rows of one stretch. Those of a segment adjoin,
// and two for each stretch are room enough, since only one segment can pass each boundary.
INLINE u32 partial_number(Segment segment, u32 stretch, u32 stretch_size) {
  return segment.start / stretch_size + stretch;
}
