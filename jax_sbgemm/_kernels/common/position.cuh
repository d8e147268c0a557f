// A problem's extents and strides, and which part of it a block works on.

template <int Axis>
constexpr int tile_size = plan::spans[Axis].size;

// Where the whole group shares one factor, the other factor's matrices are joined along
// `merged_axis` into one tall or wide matrix.
template <int Axis>
constexpr int merged_size = tile_size<Axis> * (Axis == plan::merged_axis ? tile_size<GROUP> : 1);

template <int Axis>
constexpr i64 known_extent = plan::spans[Axis].extent;

template <int Axis>
INLINE i64 extent(const Arguments& arguments) {
  constexpr i64 known = known_extent<Axis>;
  return known == unknown ? arguments.extent[plan::first_axis + Axis] : known;
}

template <class Operand, int Axis>
INLINE i64 stride(const Arguments& arguments) {
  constexpr i64 known = Operand::strides[Axis];
  const auto& buffer = arguments.buffer[Operand::layout.buffer];
  return known == unknown ? buffer.stride[plan::first_axis + Axis] : known;
}

struct Position {
  u32 tile[plan::axis_count] = {};
  // Along the ragged axis, the tiles cover only the block's own rows.
  u32 first_row = 0, row_count = 0;
  bool is_partial = false;  // Whether other blocks have rows of the same sum.

  template <int Axis>
  INLINE u32 tiles_along(const Arguments& arguments) const {
    if constexpr (Axis == plan::ragged_axis) {
      return ceil_divide<u32>(row_count, tile_size<Axis>);
    } else {
      return ceil_divide<u64>(extent<Axis>(arguments), tile_size<Axis>);
    }
  }

  template <int... Axes>
  INLINE u32 count_tiles(const Arguments& arguments, AxisList<Axes...>) const {
    return (tiles_along<Axes>(arguments) * ... * 1u);
  }

  // Unravels `index` over the axes, the first of them fastest.
  template <int Axis, int... Slower>
  INLINE void move(const Arguments& arguments, u32 index, AxisList<Axis, Slower...>) {
    if constexpr (sizeof...(Slower) == 0) {
      tile[Axis] = index;
    } else {
      u32 tiles = tiles_along<Axis>(arguments);
      tile[Axis] = index % tiles;
      move(arguments, index / tiles, AxisList<Slower...>{});
    }
  }
  INLINE void move(const Arguments&, u32, AxisList<>) {}

  template <int Axis>
  INLINE i64 start() const {
    return i64{tile[Axis]} * tile_size<Axis> + (Axis == plan::ragged_axis ? first_row : 0);
  }

  // How much of the tile lies inside the problem.
  template <int Axis>
  INLINE int count(const Arguments& arguments) const {
    if constexpr (Axis == NONE) {
      return 1;
    } else if constexpr (Axis == plan::ragged_axis) {
      return least<u32>(tile_size<Axis>, row_count - tile[Axis] * tile_size<Axis>);
    } else if constexpr (known_extent<Axis> % tile_size<Axis> == 0) {
      return tile_size<Axis>;
    } else if constexpr (known_extent<Axis> != unknown) {
      bool is_last = tile[Axis] == tiles_along<Axis>(arguments) - 1;
      return is_last ? known_extent<Axis> % tile_size<Axis> : tile_size<Axis>;
    } else {
      return least<i64>(tile_size<Axis>, extent<Axis>(arguments) - start<Axis>());
    }
  }
};

INLINE Position locate(const Arguments& arguments, u32 block) {
  Position position;
  position.move(arguments, block, plan::GridAxes{});
  return position;
}
