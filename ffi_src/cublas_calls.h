// What the two cuBLAS handlers share.
#pragma once

#include <map>
#include <mutex>

#include "axes.h"
#include "handlers.h"
#include "libraries.h"

namespace sbgemm {

// Exclusive use of a context's one handle, since its stream and workspace are state. The first
// lease, in the initialize stage, creates it: that allocates, which would break a graph's capture.
// Later ones wait their turn. A handle is never destroyed, as that would synchronise the device.
class Lease {
 public:
  explicit Lease(Context context) : slot_(SlotOf(context)), lock_(slot_.mutex) {
    if (slot_.handle) return;
    CublasHandle created;
    CheckCublas(cublas().cublasCreate_v2(&created), "create a cuBLAS handle");
    slot_.handle = created;
  }

  CublasHandle get() const { return slot_.handle; }

 private:
  struct Slot {
    std::mutex mutex;
    CublasHandle handle = nullptr;
  };

  static Slot& SlotOf(Context context) {
    static std::mutex mutex;
    static auto& slots = *new std::map<Context, Slot>;
    std::lock_guard lock(mutex);
    return slots[context];
  }

  Slot& slot_;
  std::lock_guard<std::mutex> lock_;
};

// The leading dimension of a matrix that is stored along `inner`, one `outer` after another.
inline int64_t Pitch(const Axes& axes, size_t buffer, size_t outer, size_t inner) {
  Expect(axes.extent(inner) == 1 || axes.stride(buffer, inner) == 1, "a matrix is not contiguous");
  int64_t pitch = axes.extent(outer) == 1 ? axes.extent(inner) : axes.stride(buffer, outer);
  Expect(pitch >= axes.extent(inner), "a matrix lacks an axis");
  return pitch;
}

// The axes from `first_looped` on are loops of calls.
inline int64_t CountCalls(const Axes& axes, size_t first_looped) {
  int64_t calls = 1;
  for (size_t axis = first_looped; axis < axes.count(); ++axis) calls *= axes.extent(axis);
  return calls;
}

// In elements.
inline int64_t OffsetOfCall(const Axes& axes, size_t buffer, size_t first_looped, int64_t call) {
  int64_t offset = 0;
  for (size_t axis = first_looped; axis < axes.count(); ++axis) {
    offset += call % axes.extent(axis) * axes.stride(buffer, axis);
    call /= axes.extent(axis);
  }
  return offset;
}

}  // namespace sbgemm
