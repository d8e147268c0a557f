// alpha * sums + beta * C, rounded once into D's tile.

// How many of the group's matrices have threads of their own.
constexpr u32 separate_members =
    plan::group_is_summed || plan::merged_axis != NONE ? 1 : tile_size<GROUP>;

template <class Result = plan::D>
class Epilogue {
 public:
  INLINE Epilogue(const Arguments& arguments, const Position& position, char* memory)
      : alpha_(arguments, position, memory),
        beta_(arguments, position, memory),
        c_(arguments, position, memory),
        d_(arguments, position, memory) {}

  static constexpr bool has_inputs = Tile<plan::Alpha>::present || Tile<plan::C>::present;

  INLINE void fetch() const {
    alpha_.fetch();
    beta_.fetch();
    c_.fetch();
  }

  template <ThreadLayout columns>
  INLINE void write(const Sums<columns>& sums, int member) const {
    constexpr int width = Result::layout.vector_along(COLUMN, columns.run);
    if (sums.coordinate.k != 0) return;
    Place place = {member, sums.coordinate.row * plan::rows.run,
                   sums.coordinate.column * columns.run};
    auto alpha = read<1>(alpha_, {member}).element[0];
    auto beta = read<1>(beta_, {member}).element[0];
#pragma unroll
    for (int i = 0; i < plan::rows.share; ++i) {
      place.row = index_offset<plan::rows>(i);
#pragma unroll
      for (int j = 0; j < columns.share; j += width) {
        place.column = index_offset<columns>(j);
        if (!inside<ROW, plan::rows>(place.first_row, place.row)) continue;
        if (!inside<COLUMN, columns>(place.first_column, place.column)) continue;
        if constexpr (varies<plan::Alpha>) alpha = read<1>(alpha_, place).element[0];
        if constexpr (varies<plan::Beta>) beta = read<1>(beta_, place).element[0];
        auto c = read<width>(c_, place);
        Pack<D, width> d;
#pragma unroll
        for (int nth = 0; nth < width; ++nth) {
          d.element[nth] = combine(alpha, sums.value[i][j + nth], beta, c.element[nth]);
        }
        *reinterpret_cast<Pack<D, width>*>(place.in(d_)) = d;
      }
    }
  }

  INLINE void store() const { d_.store(); }

 private:
  using D = typename Result::Element;

  // Whether a scalar differs between the sums of one thread.
  template <class Scalar>
  static constexpr bool varies = plan::merged_axis != NONE && Scalar::layout.pitch(GROUP) != 0;

  struct Place {
    int member, first_row = 0, first_column = 0, row = 0, column = 0;

    template <class Operand>
    INLINE auto* in(const Tile<Operand>& tile) const {
      auto* start = tile.template along<ROW>(tile.of_member(member), first_row, row);
      return tile.template along<COLUMN>(start, first_column, column);
    }
  };

  template <int Axis, ThreadLayout thread_layout>
  static INLINE bool inside(int first, int offset) {
    return (thread_layout.threads - 1) * thread_layout.run + offset < merged_size<Axis> ||
           first + offset < merged_size<Axis>;
  }

  // `Width` neighbouring columns.
  template <int Width, class Operand>
  static INLINE auto read(const Tile<Operand>& tile, const Place& place) {
    Pack<typename Operand::Element, Width> elements = {};
    if constexpr (Tile<Operand>::present && Operand::layout.vector_along(COLUMN, Width) == Width) {
      elements = *reinterpret_cast<decltype(&elements)>(place.in(tile));
    } else if constexpr (Tile<Operand>::present) {
      constexpr int pitch = Operand::layout.pitch(COLUMN);
#pragma unroll
      for (int nth = 0; nth < Width; ++nth) elements.element[nth] = place.in(tile)[nth * pitch];
    }
    return elements;
  }

  static INLINE D combine(plan::Alpha::Element alpha, plan::Accumulator sum,
                          plan::Beta::Element beta, plan::C::Element c) {
    sum = Tile<plan::Alpha>::scale(alpha, sum);
    if constexpr (Tile<plan::C>::present) {
      sum = sum + Tile<plan::Beta>::scale(beta, Tile<plan::C>::number(c));
    }
    return convert<D>(sum);
  }

  Tile<plan::Alpha> alpha_;
  Tile<plan::Beta> beta_;
  Tile<plan::C> c_;
  Tile<Result> d_;
};
