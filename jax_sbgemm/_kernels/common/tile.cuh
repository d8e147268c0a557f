// One operand's tile, and its way between global and shared memory. On an H100:
//
// - A 32-byte sector must land on a 32-byte boundary in shared memory, or a memory-bound kernel
//   loses up to 15%. So misaligned rows keep their skew, and padding is weighed against it.
// - Memory is slow at 64-byte pieces, so every copy asks L2 for its whole 128-byte line. Pages
//   depend on it: a block's share of each row is short, and its neighbour takes the rest.
// - An operand of up to 32 KB that every block reads goes through the L1 cache, so that the blocks
//   do not queue at a few lines of L2. A larger one is no faster that way.
// - A pipelined kernel that takes rows 128 bytes at a time loses about 15% where those straddle two
//   cache lines, and 3% where not. Asking L2 for 256 bytes does not help.
// - Copies of under 16 bytes must pass through the L1 cache, which has only what shared memory
//   leaves. A pipelined kernel that streams both factors so takes about 1.3 times as long once an
//   SM's blocks hold over 196 KB.
// - Where one factor is shared, the group's members merge into one wide matrix, so that it is
//   loaded once for many of them. A warp keeps its part in registers, already cut into limbs.

#include "position.cuh"

template <class Operand>
class Tile {
 public:
  using T = typename Operand::Element;
  static constexpr Layout layout = Operand::layout;
  static constexpr bool present = layout.buffer >= 0;

  INLINE Tile(const Arguments& arguments, const Position& position, char* memory,
              void* leaders_tile = nullptr) {
    if constexpr (layout.from_leader) {
      shared_ = static_cast<T*>(leaders_tile);
    } else if constexpr (present) {
      const auto& buffer = arguments.buffer[layout.buffer];
      global_ = static_cast<T*>(buffer.data) + origin<0>(arguments, position);
      if constexpr (layout.sliced) global_ += slice(arguments).start;
      measure<0, layout.outer>(arguments, position);
      measure<1, lines>(arguments, position);
      measure<2, layout.inner>(arguments, position);
      if constexpr (layout.joined) count_[2] = inner_size;
      if constexpr (layout.lookup.buffer >= 0) look_up(arguments, position);
      aligned_ = is_aligned_as_planned(buffer.data);
      if constexpr (has_partial_chunks) at_buffer_end_ = last_chunk_passes_end(arguments);
      shared_ = reinterpret_cast<T*>(memory + layout.offset);
      if (layout.skewed && aligned_) shared_ += reinterpret_cast<u64>(global_) % sector / size;
    }
  }

  INLINE void fetch() const {
    if constexpr (has_partial_chunks) {
      if (aligned_ && at_buffer_end_) return move_aligned<CarefulFetch<layout.cached>, 1>();
    }
    if constexpr (layout.skewed && !layout.flat) {
      if (aligned_ && !ends_within_sum()) return move_aligned<GreedyFetch<layout.cached>, 16>();
    }
    move<Fetch<layout.cached>>();
  }

  INLINE void store() const {
    move<Store>();
    if constexpr (has_partial_chunks) {
      if (aligned_) store_edges();
    }
  }

  INLINE void* start() const { return shared_; }

  INLINE T* of_member(int member) const { return along<GROUP>(shared_, member, 0); }

  // Steps to a thread's `first` index, then by an `offset` that is known when compiling.
  template <int Axis>
  static INLINE T* along(T* from, int first, int offset) {
    constexpr int pitch = layout.pitch(Axis);
    if constexpr (Axis == plan::merged_axis) {
      u32 index = first + offset, size = tile_size<Axis>;
      return along<GROUP>(from, index / size, 0) + index % size * pitch;
    } else {
      return from + first * pitch + offset * pitch;
    }
  }

  // The place of an element of a swizzled tile, were its chunks in order.
  static INLINE u32 in_panels(u32 line, u32 index) {
    constexpr u32 width = 128 / size;
    return (index / width * layout.middle.size + line) * width + index % width;
  }

  static INLINE plan::Accumulator number(T element) {
    return conjugate_if<layout.conjugate>(convert<plan::Accumulator>(element));
  }

  // The BLAS rule: a zero scalar ignores what it scales, NaN included.
  static INLINE plan::Accumulator scale(T scalar, plan::Accumulator x) {
    if constexpr (!present) return x;
    bool ignores = !layout.nonzero && is_zero(number(scalar));
    return ignores ? plan::Accumulator{} : multiply<layout.real>(number(scalar), x);
  }

 private:
  // Those that copy it. Consumers help with all but the factors.
  static constexpr bool is_factor = same<Operand, plan::A> || same<Operand, plan::B>;
  static constexpr int threads = plan::threads + (is_factor ? 0 : plan::consumers);
  static constexpr int size = sizeof(T);
  // A sector that lands across two of shared memory's is fetched twice.
  static constexpr int sector = 32;
  static constexpr int planned_width = layout.copy_bytes / size;
  static constexpr bool has_partial_chunks = planned_width > 1 && (layout.flat || layout.skewed);
  // As a copy sees the tile: joined lines are one.
  static constexpr Dimension lines = layout.joined ? Dimension{NONE, 1, 0} : layout.middle;
  static constexpr u32 middle_size = lines.size;
  static constexpr u32 inner_size = layout.inner.size * (layout.joined ? layout.middle.size : 1);
  static constexpr int elements = layout.outer.size * middle_size * inner_size;
  // The dimension that a copy cuts into stripes.
  static constexpr int major = layout.outer.size > 1 ? 0 : 1;
  static constexpr Dimension across = major == 0 ? layout.outer : lines;
  static constexpr bool looks_up_layers =
      layout.lookup.buffer >= 0 && across.axis == layout.lookup.axis;

  // A template, since only some kernels' arguments have slices.
  template <class SlicedArguments>
  static INLINE auto slice(const SlicedArguments& arguments) {
    return arguments.slice[layout.buffer];
  }

  template <int Axis>
  static INLINE i64 origin(const Arguments& arguments, const Position& position) {
    if constexpr (Axis == plan::axis_count) {
      return 0;
    } else {
      return position.start<Axis>() * stride<Operand, Axis>(arguments) +
             origin<Axis + 1>(arguments, position);
    }
  }

  template <int Axis>
  static INLINE i64 buffer_length(const Arguments& arguments) {
    if constexpr (layout.sliced) {
      return slice(arguments).buffer_length;
    } else if constexpr (Axis == plan::axis_count) {
      return 0;
    } else {
      return greatest(extent<Axis>(arguments) * stride<Operand, Axis>(arguments),
                      buffer_length<Axis + 1>(arguments));
    }
  }

  template <int Nth, Dimension dimension>
  INLINE void measure(const Arguments& arguments, const Position& position) {
    count_[Nth] = position.count<dimension.axis>(arguments);
    if constexpr (dimension.axis != NONE) stride_[Nth] = stride<Operand, dimension.axis>(arguments);
  }

  INLINE void look_up(const Arguments& arguments, const Position& position) {
    lookup_ = static_cast<const i32*>(arguments.buffer[layout.lookup.buffer].data);
    lookup_ += position.start<layout.lookup.axis>();
    i64 step = stride<Operand, layout.lookup.table_axis>(arguments);
    if constexpr (looks_up_layers) {
      stride_[major] = step;
    } else {
      global_ += load_read_only(lookup_) * step;
    }
  }

  static INLINE int skew(const T* pointer) {
    return reinterpret_cast<u64>(pointer) % layout.copy_bytes / size;
  }

  // The plan saw the whole array. A view or a shard of it may lie differently.
  INLINE bool is_aligned_as_planned(const void* buffer) const {
    if constexpr (planned_width == 1) return true;
    u32 stray = skew(global_);
    if constexpr (layout.skewed)
      stray = stray % layout.vector | skew(static_cast<const T*>(buffer));
    if constexpr (!layout.flat) {
      stray |=
          ((stride_[0] - layout.outer.pitch) | (stride_[1] - lines.pitch)) & (planned_width - 1);
      stray |= stride_[2] != 1;
      if constexpr (!layout.skewed) stray |= count_[2] % planned_width;
    }
    return stray == 0;
  }

  INLINE bool last_chunk_passes_end(const Arguments& arguments) const {
    i64 length = buffer_length<0>(arguments);
    i64 last = global_ - static_cast<T*>(arguments.buffer[layout.buffer].data);
#pragma unroll
    for (int nth = 0; nth < 3; ++nth) last += (count_[nth] - 1) * stride_[nth];
    return length - last < planned_width && length % planned_width != 0;
  }

  // Only in a sum does it matter what follows the end of a line.
  INLINE bool ends_within_sum() const {
    constexpr int axis = layout.inner.axis;
    return (axis == K || (axis == GROUP && plan::group_is_summed)) && count_[2] < inner_size;
  }

  template <class Move>
  INLINE void move() const {
    if constexpr (present) {
      if (aligned_) {
        move_aligned<Move, 16>();
      } else {
        move_lines<Move, 1, false, 1>();
      }
    }
  }

  template <class Move, int Unroll>
  INLINE void move_aligned() const {
    int count = count_[0] * count_[1] * count_[2];
    if constexpr (!layout.flat) {
      move_lines<Move, planned_width, layout.skewed, Unroll>();
    } else if (Unroll > 1 && count == elements) {
      move_run<Move, Unroll>(elements);
    } else {
      move_run<Move, 1>(count);
    }
  }

  template <class Move, int Unroll>
  INLINE void move_run(int count) const {
    constexpr int width = planned_width, most_skew = layout.skewed ? width - 1 : 0;
    constexpr int chunks = ceil_divide<int>(elements + most_skew, width);
    int lead = layout.skewed ? skew(global_) : 0;
#pragma unroll Unroll
    for (int pass = 0; pass < chunks; pass += threads) {
      int chunk = pass + thread_index(), first = chunk * width - lead;
      if (pass + threads > chunks && chunk >= chunks) break;
      T* shared = shared_ + (layout.skewed ? first : padded(first));
      bool may_be_partial = layout.skewed ? pass == 0 : count % width != 0;
      if (may_be_partial || (layout.skewed && (pass + threads) * width > count)) {
        Move::template partial<width>(shared, global_ + first, greatest(-first, 0),
                                      least(greatest(count - first, 0), width));
      } else {
        Move::template whole<width>(shared, global_ + first, count == elements || first < count);
      }
    }
  }

  // The tile is cut into stripes across its outermost dimension. A thread finds a chunk of the
  // first stripe, then takes the same chunk of each other stripe with next to no arithmetic.
  template <class Move, int Width, bool Skewed, int Unroll>
  INLINE void move_lines() const {
    constexpr u32 per_line = ceil_divide<u32>(inner_size + Skewed * (Width - 1), Width);
    constexpr u32 per_layer = major == 0 ? middle_size * per_line : per_line;
    // Lines that lie this many layers apart have the same skew. With a swizzle it is 8.
    constexpr int period = Skewed ? Width / power_of_two_in(across.pitch | Width) : 1;
    constexpr int stripe = best_stripe(across.size, per_layer, layout.swizzled ? 8 : period);
    constexpr int layer_pitch = layout.swizzled ? 128 / size : across.pitch;

    // Beside wgmma every instruction counts, so the compiler is shown that there is no loop.
    constexpr bool is_one_pass =
        (layout.swizzled || plan::consumers > 0) && stripe * per_layer <= threads;
#pragma unroll 1
    for (u32 chunk = thread_index(); chunk < stripe * per_layer; chunk += threads) {
      int layer = chunk / per_layer, line = chunk % per_layer / per_line;
      int first = chunk % per_line * Width;
      T* global = global_ + (looks_up_layers ? 0 : layer * stride_[major]) + line * stride_[1];
      if constexpr (Skewed) first -= skew(global);
      global += Width > 1 ? first : first * stride_[2];
      T* shared = shared_ + layer * across.pitch + line * lines.pitch + first;
      if constexpr (layout.swizzled) {
        shared = shared_ + in_panels(layer, first ^ (layer % 8 * 16 / size));
      }
      int end = line < count_[1] ? least(greatest(count_[2] - first, 0), Width) : 0;
      int layers_inside = end > 0 ? count_[major] - layer : 0;
#pragma unroll Unroll
      for (int below = 0; below < across.size; below += stripe) {
        if (below + stripe > across.size && below + layer >= across.size) break;
        if constexpr (Skewed) {
          Move::template partial<Width>(shared, global, greatest(-first, 0),
                                        below < layers_inside ? end : 0);
        } else if constexpr (looks_up_layers) {
          i64 row = below < layers_inside ? load_read_only(lookup_ + layer + below) : 0;
          Move::template whole<Width>(shared, global + row * stride_[major], below < layers_inside);
        } else {
          Move::template whole<Width>(shared, global, below < layers_inside);
        }
        shared += stripe * layer_pitch;
        if constexpr (!looks_up_layers) global += stripe * stride_[major];
      }
      if (is_one_pass) break;
    }
  }

  // What each line has before its first whole chunk and after its last. A thread takes one
  // element, so that an edge is one write for the warp and not one for each element.
  INLINE void store_edges() const {
    constexpr u32 width = planned_width, runs = layout.flat ? 1 : elements / inner_size;
    int count = layout.flat ? count_[0] * count_[1] * count_[2] : count_[2];
    if (!layout.skewed && count % width == 0) return;
#pragma unroll 4
    for (u32 slot = thread_index(); slot < runs * 2 * width; slot += threads) {
      int outer = slot / (2 * width) / middle_size, middle = slot / (2 * width) % middle_size;
      T* line = global_ + outer * stride_[0] + middle * stride_[1];
      int head = (width - skew(line)) % width, tail = count - (skew(line) + count) % width;
      bool in_head = slot % (2 * width) < width;
      int index = slot % width + (in_head ? 0 : tail);
      if (outer < count_[0] && middle < count_[1] && index < count && in_head == (index < head)) {
        int place = outer * layout.outer.pitch + middle * layout.middle.pitch + index;
        line[index] = shared_[layout.flat ? padded(index) : place];
      }
    }
  }

  // Finding a chunk costs about as much as moving six.
  static INLINE constexpr int best_stripe(int layers, int per_layer, int period) {
    int best = layers, least_cost = ceil_divide(layers * per_layer, threads) * 7;
    for (int stripe = period; stripe < least(layers, threads + 1); stripe += period) {
      int cost = ceil_divide(stripe * per_layer, threads) * (6 + ceil_divide(layers, stripe));
      if (cost < least_cost) best = stripe, least_cost = cost;
    }
    return best;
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
  T* shared_ = nullptr;
  const i32* lookup_;
  i64 stride_[3] = {};
  int count_[3];
  bool aligned_;
  bool at_buffer_end_ = false;
};
