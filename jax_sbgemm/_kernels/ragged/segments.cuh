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
    u32 skipped = step * count_bits(ballot(probe < count && holds(passed + probe)));
    passed += skipped;
    count = least(step - 1, count - skipped);
  }
  return passed;
}

struct Segment {
  u32 group, start, length;
};

// Segments are cut into parts of `part_size` rows, a block for each. Some blocks find none.
struct Part {
  Segment segment;
  u32 nth;
  bool exists;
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
  INLINE Part parts_in_order(u32 number, u32 part_size) const {
    auto is_passed = [&](u32 group) { return end(group) / part_size + group + 1 <= number; };
    Segment segment = (*this)[count_leading(groups, is_passed)];
    u32 nth = number - segment.start / part_size - segment.group;
    return {segment, nth, nth * part_size < segment.length};
  }

  // For sums, where a long part that started late would leave the GPU idle. The first numbers are
  // spread over the rows, `step` apart, so a group holds one for each part of `step` rows or more.
  // Each group has a further number, for a shorter last part. An empty sum is still a result.
  INLINE Part long_parts_first(u32 number, u32 count, u32 part_size) const {
    u32 spread = count - groups, step = ceil_divide(rows, spread);
    if (number < spread) {
      Segment segment = holding(number * step);
      u32 nth = (number * step - segment.start) / step;
      bool is_long = i64(nth) * part_size + step <= segment.length;
      return {segment, nth, is_long && segment.group < groups};
    }
    Segment segment = (*this)[number - spread];
    u32 rest = segment.length % part_size;
    return {segment, segment.length / part_size, segment.length == 0 || (rest > 0 && rest < step)};
  }
};

// Where a segment of several parts keeps their partial sums. Short segments need no room there.
INLINE u32 first_partial(Segment segment, u32 part_size) { return 2 * (segment.start / part_size); }
