// A launch as the stand-in driver writes it to a file for a kernel's program: this header, the
// kernel's parameter, then each input. The program answers with the results' bytes.
#pragma once

#include <cstdint>

struct Launch {
  int64_t blocks, threads, shared_bytes, axes, buffers, results, has_slices, item_size[128];

  int64_t inputs() const { return buffers - results; }
  int64_t words() const { return pointer_word(buffers) + 2 * buffers * has_slices; }
  int64_t pointer_word(int buffer) const { return axes + buffer * (1 + axes); }

  int64_t bytes(const int64_t* arguments, int buffer) const {
    const int64_t* slice = arguments + pointer_word(buffers) + 2 * buffer;
    if (has_slices) return slice[1] * item_size[buffer];
    const int64_t* stride = arguments + pointer_word(buffer) + 1;
    int64_t last = 0;
    for (int axis = 0; axis < axes; ++axis) last += (arguments[axis] - 1) * stride[axis];
    return (last + 1) * item_size[buffer];
  }
};
