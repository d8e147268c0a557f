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
  // Throws unless the buffers agree on every extent.
  Axes(const std::vector<ffi::AnyBuffer>& buffers, ffi::Span<const int32_t> axis_of_dimension,
       size_t count);

  size_t count() const { return extents_.size(); }
  // 1 for an axis that no buffer has.
  int64_t extent(size_t axis) const { return extents_[axis] < 0 ? 1 : extents_[axis]; }
  // In elements; 0 for a buffer that lacks the axis.
  int64_t stride(size_t buffer, size_t axis) const { return strides_[buffer * count() + axis]; }

 private:
  std::vector<int64_t> extents_;
  std::vector<int64_t> strides_;
};

}  // namespace sbgemm
