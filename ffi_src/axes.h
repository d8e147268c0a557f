// Extents and strides of a call's axes, read off its buffers at run time.
#pragma once

#include <cstdint>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace sbgemm {

namespace ffi = xla::ffi;

class Axes {
 public:
  // `axis_of_dimension` gives the axis of every dimension of every buffer in turn, or -1 for a
  // dimension of size 1. Neighbouring dimensions with the same axis count as one.
  // `slices` has four numbers for each dimension of which only a slice counts, in the same order:
  // its place in `axis_of_dimension`, a start, a step and a size.
  // Throws unless the buffers agree on every extent, and every slice lies within its buffer.
  Axes(const std::vector<ffi::AnyBuffer>& buffers, ffi::Span<const int32_t> axis_of_dimension,
       size_t count, ffi::Span<const int64_t> slices = {});

  // Gives an axis its extent, unless a buffer has the axis.
  void assume(size_t axis, int64_t extent) {
    if (extents_[axis] < 0) extents_[axis] = extent;
  }

  size_t count() const { return extents_.size(); }
  // 1 for an axis that no buffer has, if none was assumed.
  int64_t extent(size_t axis) const { return extents_[axis] < 0 ? 1 : extents_[axis]; }
  // In elements; 0 for a buffer that lacks the axis.
  int64_t stride(size_t buffer, size_t axis) const { return strides_[buffer * count() + axis]; }
  // In elements, from the start of the buffer to that of its slice.
  int64_t start(size_t buffer) const { return starts_[buffer]; }

 private:
  std::vector<int64_t> extents_;
  std::vector<int64_t> strides_;
  std::vector<int64_t> starts_;
};

}  // namespace sbgemm
