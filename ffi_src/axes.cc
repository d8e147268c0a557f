#include "axes.h"

#include <algorithm>

#include "handlers.h"

namespace sbgemm {
namespace {

struct Slice {
  int64_t start, step, size;
};

// Of the dimension with this place among all, whose own size is `whole`.
Slice FindSlice(ffi::Span<const int64_t> slices, size_t place, int64_t whole) {
  for (size_t at = 0; at < slices.size(); at += 4) {
    if (slices[at] != static_cast<int64_t>(place)) continue;
    auto [start, step, size] = Slice{slices[at + 1], slices[at + 2], slices[at + 3]};
    bool starts_within = start >= 0 && start < whole && step > 0 && step <= whole && size > 0;
    Expect(starts_within && size - 1 <= (whole - 1 - start) / step, "a slice passes its buffer");
    return {start, step, size};
  }
  return {0, 1, whole};
}

}  // namespace

Axes::Axes(const std::vector<ffi::AnyBuffer>& buffers, ffi::Span<const int32_t> axis_of_dimension,
           size_t count, ffi::Span<const int64_t> slices)
    : extents_(count, -1), strides_(buffers.size() * count, 0), starts_(buffers.size(), 0) {
  Expect(slices.size() % 4 == 0, "a slice is not four numbers");
  size_t first = 0;
  std::vector<int64_t> own(count);
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    auto dimensions = buffers[buffer].dimensions();
    Expect(first + dimensions.size() <= axis_of_dimension.size(), "more dimensions than axes");
    std::fill(own.begin(), own.end(), -1);
    int64_t next_stride = 1;
    int32_t previous = -1;
    for (size_t dimension = dimensions.size(); dimension-- > 0;) {
      int32_t axis = axis_of_dimension[first + dimension];
      Slice slice = FindSlice(slices, first + dimension, dimensions[dimension]);
      int64_t stride = next_stride * slice.step;
      starts_[buffer] += next_stride * slice.start;
      next_stride *= dimensions[dimension];
      if (axis < 0) {
        Expect(slice.size == 1, "a dimension without an axis is not of size 1");
        continue;
      }
      Expect(static_cast<size_t>(axis) < count, "an axis is out of range");
      if (axis != previous) {
        Expect(own[axis] < 0, "the dimensions of an axis are not neighbours");
        own[axis] = 1;
        strides_[buffer * count + axis] = stride;
      }
      Expect(stride == strides_[buffer * count + axis] * own[axis], "a slice parts an axis");
      own[axis] *= slice.size;
      previous = axis;
    }
    for (size_t axis = 0; axis < count; ++axis) {
      if (own[axis] < 0) continue;
      Expect(extents_[axis] < 0 || extents_[axis] == own[axis], "buffers disagree on an extent");
      extents_[axis] = own[axis];
    }
    first += dimensions.size();
  }
  Expect(first == axis_of_dimension.size(), "fewer dimensions than axes");
}

}  // namespace sbgemm
