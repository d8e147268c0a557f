// One operand's tile, and its way between global and shared memory.
#pragma once

#include "call.cuh"

template <class Operand>
class Tile {
 public:
  using T = typename Operand::Element;
  static constexpr Layout layout = Operand::layout;
  static constexpr bool present = layout.buffer >= 0;

  INLINE Tile(const Arguments& arguments, const Position& position, char* memory) {
    if constexpr (present) {
      const auto& buffer = arguments.buffer[layout.buffer];
      global_ = static_cast<T*>(buffer.data) + origin<0>(buffer.stride, position);
      measure<0, layout.outer>(arguments, position);
      measure<1, layout.middle>(arguments, position);
      measure<2, layout.inner>(arguments, position);
      aligned_ = is_aligned_as_planned(buffer.data);
      shared_ = reinterpret_cast<T*>(memory + layout.offset);
      if (layout.skewed && aligned_) shared_ += skew(global_);
    }
  }

  // Starts the copy to shared memory. What lies outside the problem becomes zero.
  INLINE void fetch() const {
    for_each_chunk([]<int Width>(Pack<T, Width>* shared, const T* global, int, int end) {
      if constexpr (Width * size >= 4) {
        copy_async<Width * size>(shared, global, end * size);
      } else {
        static_assert(Width == 1);
        shared->element[0] = end > 0 ? *global : T{};
      }
    });
  }

  INLINE void store() const {
    for_each_chunk([]<int Width>(const Pack<T, Width>* shared, T* global, int begin, int end) {
      if (begin == 0 && end == Width) {
        using Bits = Pack<u32, greatest(Width * size / 4, 1)>;
        if constexpr (Width * size >= 4) {
          *reinterpret_cast<Bits*>(global) = *reinterpret_cast<const Bits*>(shared);
        } else {
          *reinterpret_cast<Pack<T, Width>*>(global) = *shared;
        }
      } else {
#pragma unroll 1
        for (int index = begin; index < end; ++index) global[index] = shared->element[index];
      }
    });
  }

  template <int First, int Second>
  INLINE T* at(int member, int first, int second) const {
    constexpr int member_pitch = layout.pitch(GROUP);
    constexpr int first_pitch = layout.pitch(First), second_pitch = layout.pitch(Second);
    return shared_ + member * member_pitch + first * first_pitch + second * second_pitch;
  }

  static INLINE plan::Accumulator number(T element) {
    return conjugate_if<layout.conjugate>(convert<plan::Accumulator>(element));
  }

  // The value of alpha or beta for one member of the group.
  INLINE plan::Accumulator scalar(int member) const {
    if constexpr (present) return number(*at<ROW, COLUMN>(member, 0, 0));
    return {};
  }

 private:
  static constexpr int size = sizeof(T);
  static constexpr int planned_width = layout.copy_bytes / size;
  static constexpr u32 inner_size = layout.inner.size, middle_size = layout.middle.size;
  static constexpr u32 lines = layout.outer.size * middle_size;

  template <int Axis>
  static INLINE i64 origin(const i64* stride, const Position& position) {
    if constexpr (Axis == plan::axis_count) {
      return 0;
    } else if constexpr (layout.axes >> Axis & 1) {
      return position.start<Axis>() * stride[Axis] + origin<Axis + 1>(stride, position);
    } else {
      return origin<Axis + 1>(stride, position);
    }
  }

  template <int Nth, Dimension dimension>
  INLINE void measure(const Arguments& arguments, const Position& position) {
    count_[Nth] = position.count<dimension.axis>(arguments);
    if constexpr (dimension.axis != NONE) {
      stride_[Nth] = arguments.buffer[layout.buffer].stride[dimension.axis];
    }
  }

  static INLINE int skew(const T* pointer) {
    return reinterpret_cast<u64>(pointer) % layout.copy_bytes / size;
  }

  // The plan saw the whole array. A view or a shard of it may lie differently.
  INLINE bool is_aligned_as_planned(const void* buffer) const {
    if constexpr (planned_width == 1) return true;
    u32 stray = skew(global_);
    if constexpr (layout.skewed) stray = stray % layout.vector | skew(static_cast<const T*>(buffer));
    if constexpr (!layout.flat) {
      stray |= ((stride_[0] - layout.outer.pitch) | (stride_[1] - layout.middle.pitch)) &
               (planned_width - 1);
      stray |= stride_[2] != 1;
    }
    return stray == 0;
  }

  // Calls move(shared, global, begin, end) on this thread's chunks, of which only the elements
  // from `begin` to `end` belong to the problem.
  template <class Move>
  INLINE void for_each_chunk(Move move) const {
    if constexpr (present) {
      if (aligned_) {
        walk<planned_width, layout.flat, layout.skewed, 16>(move);
      } else {
        walk<1, false, false, 1>(move);
      }
    }
  }

  template <int Width, bool Flat, bool Skewed, int Unroll, class Move>
  INLINE void walk(Move move) const {
    constexpr u32 line_size = Flat ? lines * inner_size : inner_size;
    constexpr u32 chunks_per_line = ceil_divide<u32>(line_size + Skewed * (Width - 1), Width);
    constexpr u32 chunks = Flat ? chunks_per_line : lines * chunks_per_line;
#pragma unroll Unroll
    for (u32 pass = 0; pass < chunks; pass += plan::threads) {
      u32 chunk = pass + thread_index();
      if (chunks % plan::threads != 0 && chunk >= chunks) break;
      T *shared, *global = global_;
      int first, count;
      if constexpr (Flat) {
        first = chunk * Width - (Skewed ? skew(global) : 0);
        count = count_[0] * count_[1] * count_[2];
        shared = shared_ + (Skewed ? first : padded(first));
      } else {
        // Spelt out where a pass is whole lines, so that a thread's column is seen to be fixed.
        constexpr bool even = plan::threads % chunks_per_line == 0;
        u32 line = even ? pass / chunks_per_line + thread_index() / chunks_per_line
                        : chunk / chunks_per_line;
        int outer = layout.outer.size > 1 ? line / middle_size : 0;
        int middle = line - outer * middle_size;
        global += outer * stride_[0] + middle * stride_[1];
        first = (even ? thread_index() : chunk) % chunks_per_line * Width;
        if constexpr (Skewed) first -= skew(global);
        bool inside = outer < count_[0] && middle < count_[1];
        count = inside ? count_[2] : -Width;
        shared = shared_ + outer * layout.outer.pitch + middle * layout.middle.pitch + first;
      }
      global += Flat || Width > 1 ? first : first * stride_[2];
      move(reinterpret_cast<Pack<T, Width>*>(shared), global, Skewed ? greatest(-first, 0) : 0,
           least(greatest(count - first, 0), Width));
    }
  }

  // The place in shared memory of a flat tile's element.
  static INLINE int padded(u32 element) {
    constexpr int line_padding = middle_size > 1 ? layout.middle.pitch - inner_size : 0;
    constexpr int plane_padding =
        layout.outer.size > 1 ? layout.outer.pitch - middle_size * layout.middle.pitch : 0;
    return element + element / inner_size * line_padding +
           element / (inner_size * middle_size) * plane_padding;
  }

  T* global_;
  T* shared_;
  i64 stride_[3] = {};
  int count_[3];
  bool aligned_;
};
