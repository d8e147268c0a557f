#include "axes.h"

#include <algorithm>

#include "handlers.h"

namespace sbgemm {

Axes::Axes(const std::vector<ffi::AnyBuffer>& buffers, ffi::Span<const int32_t> axis_of_dimension,
           size_t count)
    : extents_(count, -1), strides_(buffers.size() * count, 0) {
  size_t first = 0;
  std::vector<int64_t> own(count);
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    auto dimensions = buffers[buffer].dimensions();
    Expect(first + dimensions.size() <= axis_of_dimension.size(), "more dimensions than axes");
    std::fill(own.begin(), own.end(), -1);
    int64_t stride = 1;
    int32_t previous = -1;
    for (size_t dimension = dimensions.size(); dimension-- > 0;) {
      int32_t axis = axis_of_dimension[first + dimension];
      if (axis < 0) {
        Expect(dimensions[dimension] == 1, "a dimension without an axis is not of size 1");
        continue;
      }
      Expect(static_cast<size_t>(axis) < count, "an axis is out of range");
      if (axis != previous) {
        Expect(own[axis] < 0, "the dimensions of an axis are not neighbours");
        own[axis] = 1;
        strides_[buffer * count + axis] = stride;
      }
      own[axis] *= dimensions[dimension];
      stride *= dimensions[dimension];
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
