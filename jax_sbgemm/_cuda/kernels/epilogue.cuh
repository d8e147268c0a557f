// alpha * sums + beta * C, rounded once into D's tile.
#pragma once

#include "fragment.cuh"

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

  template <Deal columns>
  INLINE void write(const Sums<columns>& sums, int member) const {
    constexpr int width = plan::D::layout.vector_along(COLUMN, columns.run);
    if (sums.seat.depth != 0) return;
    plan::Accumulator alpha = alpha_.scalar(member), beta = beta_.scalar(member);
    int first_row = sums.seat.row * plan::rows.run, first_column = sums.seat.column * columns.run;
    const C* first_c = c_.at<ROW, COLUMN>(member, first_row, first_column);
    D* first_d = d_.at<ROW, COLUMN>(member, first_row, first_column);
#pragma unroll
    for (int i = 0; i < plan::rows.count; ++i) {
      int row = dealt_offset<plan::rows>(i);
#pragma unroll
      for (int j = 0; j < columns.count; j += width) {
        int column = dealt_offset<columns>(j);
        if (!inside<ROW, plan::rows>(first_row, row)) continue;
        if (!inside<COLUMN, columns>(first_column, column)) continue;
        Pack<C, width> c = read_c<width>(first_c + offset<plan::C>(row, column));
        Pack<D, width> d;
#pragma unroll
        for (int nth = 0; nth < width; ++nth) {
          d.element[nth] = combine(alpha, sums.value[i][j + nth], beta, c.element[nth]);
        }
        *reinterpret_cast<Pack<D, width>*>(first_d + offset<plan::D>(row, column)) = d;
      }
    }
  }

  INLINE void store() const { d_.store(); }

 private:
  using C = plan::C::Element;
  using D = plan::D::Element;

  template <int Axis, Deal deal>
  static INLINE bool inside(int first, int offset) {
    return (deal.threads - 1) * deal.run + offset < tile_size<Axis> ||
           first + offset < tile_size<Axis>;
  }

  template <class Operand>
  static INLINE int offset(int row, int column) {
    constexpr int row_pitch = Operand::layout.pitch(ROW);
    constexpr int column_pitch = Operand::layout.pitch(COLUMN);
    return row * row_pitch + column * column_pitch;
  }

  template <int Width>
  static INLINE auto read_c(const C* from) {
    Pack<C, Width> c = {};
    if constexpr (Tile<plan::C>::present && plan::C::layout.vector_along(COLUMN, Width) == Width) {
      c = *reinterpret_cast<const Pack<C, Width>*>(from);
    } else if constexpr (Tile<plan::C>::present) {
#pragma unroll
      for (int nth = 0; nth < Width; ++nth) c.element[nth] = from[offset<plan::C>(0, nth)];
    }
    return c;
  }

  static INLINE D combine(plan::Accumulator alpha, plan::Accumulator sum, plan::Accumulator beta,
                          C c) {
    if constexpr (Tile<plan::Alpha>::present) sum = scaled(alpha, sum);
    if constexpr (Tile<plan::Beta>::present) {
      sum = sum + scaled(beta, Tile<plan::C>::number(c));
    } else if constexpr (Tile<plan::C>::present) {
      sum = sum + Tile<plan::C>::number(c);
    }
    return convert<D>(sum);
  }

  Tile<plan::Alpha> alpha_;
  Tile<plan::Beta> beta_;
  Tile<plan::C> c_;
  Tile<plan::D> d_;
};
